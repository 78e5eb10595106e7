"""The steps from the user's files to clean tokens."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from data_prep import cache_keys, cache_keys_v1, cleaning
from data_prep.corpus import clean_tokens, dropped
from data_prep.corpus.clean_tokens import WORD, Index
from data_prep.corpus.pieces import Cleaner, Document, Samples
from data_prep.corpus.stats import BAD, CorpusStats
from data_prep.filters import dedup
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.readers.base import Reading
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings
from data_prep.steps import Step, WorkDir
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.encoder import load_encoder
from data_prep.tokenizer.words import word_starts

_GATHERED_BYTES = 1 << 22
PIECE_CHARS = 1 << 23
_PIECE_DOCUMENTS = 1 << 16


@dataclass(frozen=True)
class Corpus:
    """Reads, cleans, tokenizes and deduplicates the sources into a run's tokens folder."""

    sources: list[Source]
    excluded: list[Source]
    data: DataSettings
    languages: list[str] | None
    """The language of each entry of `data.input`, if sentences are to be marked."""
    seed: int
    run: RunPaths

    @cached_property
    def key(self) -> str:
        """The cache key. It is an earlier release's if that has left the same work here."""
        tokenizer = storage.sha256(storage.join(self.run.tokenizer, tokenizers.PIPELINE))
        inputs = cache_keys.of_tokens(
            self.sources, self.excluded, self.data, self.languages, self.seed, tokenizer
        )
        old = cache_keys_v1.tokens_key(inputs)
        work_dir = WorkDir.within(self.run.tokens, old)
        has_begun = self._is_finished(old) or storage.exists(work_dir.folder)
        if has_begun and not self._size_limit_may_matter(work_dir):
            return old
        return cache_keys.key_of(inputs)

    def _size_limit_may_matter(self, work_dir: WorkDir) -> bool:
        """Whether an earlier release's work may rest on a limit, which its key does not hold."""
        if self.data.on_error != "skip":
            return False
        if self.data.max_record_chars < DataSettings.model_fields["max_record_chars"].default:
            return True
        reports = [work_dir / n for n in storage.names(work_dir.folder) if n.startswith("bad-")]
        reports.append(storage.join(self.run.dropped, dropped.BAD_RECORDS))
        chunks = (chunk for url in filter(storage.exists, reports) for chunk in storage.chunks(url))
        return any(b"data.max_record_chars=" in chunk for chunk in chunks)

    @cached_property
    def work_dir(self) -> WorkDir:
        return WorkDir.within(self.run.tokens, self.key)

    @cached_property
    def _files(self) -> dict[str, int]:
        return {url: n for n, url in enumerate(dict.fromkeys(s.url for s in self.sources))}

    @cached_property
    def parts(self) -> list[list[Source]]:
        """The sources in groups: small neighbouring files are read by one worker."""
        parts: list[list[Source]] = []
        held = _GATHERED_BYTES
        for source in self.sources:
            if not parts or held + source.size > _GATHERED_BYTES or source.span[0]:
                parts.append([])
                held = 0
            parts[-1].append(source)
            held += source.size
        return parts

    def _is_finished(self, key: str) -> bool:
        index = Index.find(self.run.tokens)
        return bool(index and index.key == key)

    def begin(self) -> list[Step]:
        """Delete what another key has left, and give the steps that are still needed."""
        if self._is_finished(self.key):
            return []
        if not storage.exists(self.work_dir.folder):
            clean_tokens.FOLDER.begin(self.run.tokens)
        storage.remove_partials(self.run.tokens)
        steps = [
            Step("read", "parts read", self.work_dir, self._plan_reading, self._read),
            Step(
                "tokenize",
                "more pieces tokenized",
                self.work_dir,
                self._plan_rest,
                self._tokenize_stored,
            ),
        ]
        if self.data.dedup != "none":
            steps += [
                Step("match", "buckets searched", self.work_dir, self._plan_buckets, self._match),
                Step("sift", "pieces deduplicated", self.work_dir, self._plan_sifting, self._sift),
            ]
        return steps

    def _plan_reading(self) -> dict[str, Any]:
        if self.excluded:
            hashes = cleaning.evaluation_hashes(self.excluded, self.data)
            storage.write(self.work_dir / "evaluation", hashes.astype("<u8").tobytes())
        # Runners deal items out in turn, so large parts go first.
        sizes = [sum(source.size for source in part) for part in self.parts]
        return {"items": sorted(range(len(sizes)), key=lambda part: -sizes[part])}

    def _read(self, part: int) -> dict[str, Any]:
        """Cut a part into pieces. Tokenize the last, and store the others for any worker."""
        held: list[Document] = []
        pieces = [f"{part:06d}-00000"]
        readings = []
        chars = 0
        with ExitStack() as stack:
            bad = dropped.BadRecords(self.work_dir / f"bad-{part}", stack)
            for source in self.parts[part]:
                reading = Reading(source.url, self.data)
                readings.append(reading)
                file = self._files[source.url]
                for record in source.records(reading):
                    if record.problem:
                        bad.add(file, record)
                        continue
                    if chars >= PIECE_CHARS or len(held) == _PIECE_DOCUMENTS:
                        storage.write(self.work_dir / f"{pieces[-1]}.text", _dump(held))
                        pieces.append(f"{part:06d}-{len(pieces):05d}")
                        held, chars = [], 0
                    held.append(Document(file, record.number, record.text))
                    chars += len(record.text)
        return {
            "pieces": pieces,
            "last": self._tokenize(pieces[-1], held),
            "readings": [[reading.lines, reading.found] for reading in readings],
            "bad": list(bad.counts.items()),
        }

    def _parts_read(self) -> list[dict[str, Any]]:
        return self.work_dir.results("read", list(range(len(self.parts))))

    def _plan_rest(self) -> dict[str, Any]:
        return {"items": [name for part in self._parts_read() for name in part["pieces"][:-1]]}

    def _tokenize_stored(self, piece: str) -> dict[str, Any]:
        return self._tokenize(piece, _load(storage.read(self.work_dir / f"{piece}.text")))

    def _tokenize(self, piece: str, documents: list[Document]) -> dict[str, Any]:
        languages = None
        if self.languages:
            part = self.parts[_part_of(piece)]
            languages = {self._files[s.url]: self.languages[s.entry] for s in part}
        cleaner = _cleaner(
            self.run.tokenizer, self.work_dir, self.data.model_dump_json(), self.seed
        )
        cleaned = cleaner(documents, languages)
        clean_tokens.write_piece(self.run.tokens, piece, cleaned.documents, cleaned.tokens)
        if self.data.dedup != "none":
            dedup.store_keys(
                self.work_dir / f"{piece}.keys", cleaned.documents["hash"], cleaned.bands
            )
        return {
            "documents": len(cleaned.documents),
            "keys": len(cleaned.documents) + sum(map(len, cleaned.bands)),
            "accounts": list(cleaned.stats.rows()),
            "samples": cleaned.samples.found,
        }

    def _pieces(self, parts: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """The result of tokenizing each piece, in the corpus's order."""
        found = {part["pieces"][-1]: part["last"] for part in parts}
        rest = self.work_dir.plan("tokenize")["items"]
        found |= zip(rest, self.work_dir.results("tokenize", rest), strict=True)
        return dict(sorted(found.items()))

    def _plan_buckets(self) -> dict[str, Any]:
        pieces = self._pieces(self._parts_read())
        keys = sum(piece["keys"] for piece in pieces.values())
        buckets = min(1 + keys // dedup.KEYS_IN_BUCKET, dedup.SLOTS)
        return {"items": list(range(buckets)), "pieces": list(pieces)}

    def _match(self, bucket: int) -> None:
        plan = self.work_dir.plan("match")
        keys = [self.work_dir / f"{piece}.keys" for piece in plan["pieces"]]
        dedup.match(keys, bucket, len(plan["items"]), self.work_dir / f"{bucket}.copies")

    def _plan_sifting(self) -> dict[str, Any]:
        return {"items": list(range(len(self.work_dir.plan("match")["pieces"])))}

    def _sift(self, number: int) -> dict[str, Any]:
        """Record which documents of a piece are duplicates, and keep a sample of them."""
        plan = self.work_dir.plan("match")
        piece = plan["pieces"][number]
        documents = clean_tokens.read_documents(self.run.tokens, piece)
        buckets = [self.work_dir / f"{bucket}.copies" for bucket in plan["items"]]
        verdicts = dedup.verdicts(buckets, number, len(documents))
        storage.write(f"{self.run.tokens}/{piece}.copies", verdicts.tobytes())
        starts = clean_tokens.starts_of(documents).tolist()
        stats = CorpusStats()
        samples = Samples()
        for index in np.flatnonzero(verdicts).tolist():
            _, line, length, file = documents[index].tolist()
            reason = dedup.REASONS[verdicts[index]]
            stats.drop(file, reason, 1, length)
            if samples.wants(reason):
                samples.add(
                    reason, Document(file, line, self._opening(piece, starts[index], length))
                )
        return {"accounts": list(stats.rows()), "samples": samples.found}

    def _opening(self, piece: str, start: int, length: int) -> str:
        """The text of a stored document's first tokens."""
        end = start + min(length, 500)
        content = storage.read(f"{self.run.tokens}/{piece}.tokens", 4 * start, 4 * end)
        ids = np.frombuffer(content, clean_tokens.TOKEN) % WORD
        return _decoder(self.run.tokenizer, self.work_dir).decode(ids.tolist())

    def finish(self) -> None:
        """Write what was dropped, and then the index, which marks the tokens as finished."""
        if self._is_finished(self.key):
            return
        parts = self._parts_read()
        pieces = self._pieces(parts)
        sifted = self.data.dedup != "none"
        results = list(pieces.items())
        if sifted:
            numbers = list(range(len(pieces)))
            results += zip(pieces, self.work_dir.results("sift", numbers), strict=True)
        stats = CorpusStats(row for _, result in results for row in result["accounts"])
        files: dict[str, dict[str, Any]] = {}
        lines: dict[int, int] = {}
        before: list[dict[int, int]] = []  # for each part, the lines of its files in earlier ones
        for sources, part in zip(self.parts, parts, strict=True):
            before.append({})
            for source, (count, found) in zip(sources, part["readings"], strict=True):
                blank = {"url": storage.public(source.url), "size": 0, "entry": source.entry}
                files[source.url] = files.get(source.url, blank) | found
                files[source.url]["size"] += source.size
                file = self._files[source.url]
                before[-1][file] = lines.get(file, 0)
                lines[file] = before[-1][file] + count
            for file, count in part["bad"]:
                stats.add(file, BAD, count, 0)

        samples = [(_part_of(piece), s) for piece, result in results for s in result["samples"]]
        bad = [(n, self.work_dir / f"bad-{n}") for n, part in enumerate(parts) if part["bad"]]
        dropped.write(
            self.run.dropped, samples, bad, [file["url"] for file in files.values()], before
        )
        Index(
            key=self.key,
            files=list(files.values()),
            paths=[storage.public(path) for path in self.data.paths],
            weights=self.data.weights,
            pieces={name: piece["documents"] for name, piece in pieces.items()},
            sentences=bool(self.languages),
            sifted=sifted,
            accounts=list(stats.rows()),
        ).save(self.run.tokens)


def _part_of(piece: str) -> int:
    return int(piece.partition("-")[0])


# These caches last as long as a worker. The work folder is in their keys since it names the inputs.
@lru_cache(1)
def _decoder(tokenizer: str, work_dir: WorkDir) -> Any:
    return tokenizers.load_pipeline(tokenizer)


@lru_cache(1)
def _cleaner(tokenizer: str, work_dir: WorkDir, settings: str, seed: int) -> Cleaner:
    data = DataSettings.model_validate_json(settings)
    evaluation = (
        np.frombuffer(storage.read(work_dir / "evaluation"), "<u8") if data.exclude else None
    )
    starts = word_starts(_decoder(tokenizer, work_dir), tokenizers.vocabulary(tokenizer).size)
    return Cleaner(data, seed, load_encoder(tokenizer), starts, evaluation)


def _dump(documents: list[Document]) -> bytes:
    sizes = [(file, number, len(text)) for file, number, text in documents]
    texts = "".join(document.text for document in documents)
    return f"{json.dumps(sizes)}\n{texts}".encode(errors="surrogatepass")


def _load(content: bytes) -> list[Document]:
    sizes, _, texts = content.decode(errors="surrogatepass").partition("\n")
    documents, start = [], 0
    for file, number, length in json.loads(sizes):
        documents.append(Document(file, number, texts[start : start + length]))
        start += length
    return documents
