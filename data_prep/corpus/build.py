"""The steps from the user's files to clean tokens."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from data_prep import cache_keys, cache_keys_v1
from data_prep.corpus import clean_tokens, dropped
from data_prep.corpus.clean_tokens import WORD, Index
from data_prep.corpus.pieces import Cleaner, Document, Samples
from data_prep.corpus.stats import BAD, CorpusStats
from data_prep.filters import cleaning, dedup
from data_prep.io import storage
from data_prep.readers.base import Reading
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings
from data_prep.steps import Step, WorkDir
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.encoder import load_encoder
from data_prep.tokenizer.words import word_starts

_GATHERED_BYTES = 1 << 22
PIECE_CHARS, _PIECE_DOCUMENTS = 1 << 23, 1 << 16


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    excluded: list[Source]
    data: DataSettings
    languages: list[str] | None
    """Of each entry of `data.input`, if sentences are to be marked."""
    seed: int
    tokenizer: str
    folder: str
    dropped: str
    """The folder for what was skipped or dropped."""

    @cached_property
    def key(self) -> str:
        """That of an earlier release, if its work is here and is what this one would make."""
        tokenizer = storage.sha256(storage.join(self.tokenizer, tokenizers.PIPELINE))
        inputs = cache_keys.of_tokens(
            self.sources, self.excluded, self.data, self.languages, self.seed, tokenizer
        )
        old = cache_keys_v1.tokens_key(inputs)
        work_dir = WorkDir.within(self.folder, old)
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
        reports.append(storage.join(self.dropped, dropped.BAD_RECORDS))
        chunks = (chunk for url in filter(storage.exists, reports) for chunk in storage.chunks(url))
        return any(b"data.max_record_chars=" in chunk for chunk in chunks)

    @cached_property
    def board(self) -> WorkDir:
        return WorkDir.within(self.folder, self.key)

    @cached_property
    def _files(self) -> dict[str, int]:
        return {url: n for n, url in enumerate(dict.fromkeys(s.url for s in self.sources))}

    @cached_property
    def parts(self) -> list[list[Source]]:
        """Neighbouring files, gathered until they are worth a piece of work."""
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
        index = Index.find(self.folder)
        return bool(index and index.key == key)

    def begin(self) -> list[Step]:
        """Keep what this very work has left before, and give the steps that it still needs."""
        if self._is_finished(self.key):
            return []
        if not storage.exists(self.board.folder):
            clean_tokens.FOLDER.begin(self.folder)
        storage.remove_partials(self.folder)
        step = partial(Step, board=self.board)
        steps = [
            step("read", "parts read", make_plan=self._plan_reading, work=self._read),
            step("tokenize", "more pieces tokenized", make_plan=self._plan_rest, work=self._resume),
        ]
        if self.data.dedup != "none":
            steps += [
                step("match", "buckets searched", make_plan=self._plan_buckets, work=self._match),
                step("sift", "pieces rid of copies", make_plan=self._plan_sifting, work=self._sift),
            ]
        return steps

    def _plan_reading(self) -> dict[str, Any]:
        if self.excluded:
            hashes = cleaning.evaluation_hashes(self.excluded, self.data)
            storage.write(self.board / "evaluation", hashes.astype("<u8").tobytes())
        # Runners deal items out in turn, so large parts go first.
        sizes = [sum(source.size for source in part) for part in self.parts]
        return {"items": sorted(range(len(sizes)), key=lambda part: -sizes[part])}

    def _read(self, part: int) -> dict[str, Any]:
        """The last piece is tokenized at once. Those before it are left for all to share."""
        held: list[Document] = []
        pieces, chars, readings = [f"{part:06d}-00000"], 0, []
        with ExitStack() as stack:
            bad = dropped.BadRecords(self.board / f"bad-{part}", stack)
            for source in self.parts[part]:
                readings.append(reading := Reading(source.url, self.data))
                file = self._files[source.url]
                for record in source.records(reading):
                    if record.problem:
                        bad.add(file, record)
                        continue
                    if chars >= PIECE_CHARS or len(held) == _PIECE_DOCUMENTS:
                        storage.write(self.board / f"{pieces[-1]}.text", _dump(held))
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
        return self.board.results("read", list(range(len(self.parts))))

    def _plan_rest(self) -> dict[str, Any]:
        return {"items": [name for part in self._parts_read() for name in part["pieces"][:-1]]}

    def _resume(self, piece: str) -> dict[str, Any]:
        return self._tokenize(piece, _load(storage.read(self.board / f"{piece}.text")))

    def _tokenize(self, piece: str, documents: list[Document]) -> dict[str, Any]:
        part, named = self.parts[int(piece[:6])], self.languages
        languages = {self._files[s.url]: named[s.entry] for s in part} if named else None
        cleaner = _cleaner(self.tokenizer, self.board, self.data.model_dump_json(), self.seed)
        cleaned = cleaner(documents, languages)
        clean_tokens.write_piece(self.folder, piece, cleaned.documents, cleaned.tokens)
        if self.data.dedup != "none":
            dedup.store_keys(self.board / f"{piece}.keys", cleaned.documents["hash"], cleaned.bands)
        return {
            "documents": len(cleaned.documents),
            "keys": len(cleaned.documents) + sum(map(len, cleaned.bands)),
            "accounts": list(cleaned.accounts.rows()),
            "samples": cleaned.samples.found,
        }

    def _pieces(self, parts: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """What tokenizing each has found, in the corpus's order."""
        found = {part["pieces"][-1]: part["last"] for part in parts}
        rest = self.board.plan("tokenize")["items"]
        found |= zip(rest, self.board.results("tokenize", rest), strict=True)
        return dict(sorted(found.items()))

    def _plan_buckets(self) -> dict[str, Any]:
        pieces = self._pieces(self._parts_read())
        keys = sum(piece["keys"] for piece in pieces.values())
        buckets = min(1 + keys // dedup.KEYS_IN_BUCKET, dedup.SLOTS)
        return {"items": list(range(buckets)), "pieces": list(pieces)}

    def _match(self, bucket: int) -> None:
        plan = self.board.plan("match")
        keys = [self.board / f"{piece}.keys" for piece in plan["pieces"]]
        dedup.match(keys, bucket, len(plan["items"]), self.board / f"{bucket}.copies")

    def _plan_sifting(self) -> dict[str, Any]:
        return {"items": list(range(len(self.board.plan("match")["pieces"])))}

    def _sift(self, number: int) -> dict[str, Any]:
        plan, accounts, samples = self.board.plan("match"), CorpusStats(), Samples()
        documents = clean_tokens.read_documents(self.folder, piece := plan["pieces"][number])
        buckets = [self.board / f"{bucket}.copies" for bucket in plan["items"]]
        verdicts = dedup.verdicts(buckets, number, len(documents))
        storage.write(f"{self.folder}/{piece}.copies", verdicts.tobytes())
        starts = documents["tokens"].cumsum(dtype=np.int64) - documents["tokens"]
        for index in np.flatnonzero(verdicts).tolist():
            (_, line, length, file), reason = (
                documents[index].tolist(),
                dedup.REASONS[verdicts[index]],
            )
            accounts.drop(file, reason, 1, length)
            if samples.wants(reason):
                start, end = 4 * int(starts[index]), 4 * int(starts[index] + min(length, 500))
                ids = np.frombuffer(
                    storage.read(f"{self.folder}/{piece}.tokens", start, end), "<u4"
                )
                text = _decoder(self.tokenizer, self.board).decode((ids % WORD).tolist())
                samples.add(reason, Document(file, line, text))
        return {"accounts": list(accounts.rows()), "samples": samples.found}

    def finish(self) -> None:
        """Write what was dropped, and then the index, which makes the tokens count."""
        if self._is_finished(self.key):
            return
        parts = self._parts_read()
        pieces = self._pieces(parts)
        sifted = self.data.dedup != "none"
        results = list(pieces.items())
        if sifted:
            results += zip(
                pieces, self.board.results("sift", list(range(len(pieces)))), strict=True
            )
        accounts = CorpusStats(row for _, result in results for row in result["accounts"])
        files: dict[str, dict[str, Any]] = {}
        lines: dict[int, int] = {}
        before: list[dict[int, int]] = []  # for each part, the lines of its files in earlier ones
        for sources, part in zip(self.parts, parts, strict=True):
            before.append({})
            for source, (count, found) in zip(sources, part["readings"], strict=True):
                blank = {"url": storage.public(source.url), "size": 0, "entry": source.entry}
                known = files[source.url] = files.get(source.url, blank) | found
                known["size"] += source.size
                file = self._files[source.url]
                before[-1][file] = lines.get(file, 0)
                lines[file] = before[-1][file] + count
            for file, count in part["bad"]:
                accounts.add(file, BAD, count, 0)

        samples = [(int(piece[:6]), s) for piece, result in results for s in result["samples"]]
        bad = [(n, self.board / f"bad-{n}") for n, part in enumerate(parts) if part["bad"]]
        dropped.write(self.dropped, samples, bad, [file["url"] for file in files.values()], before)
        Index(
            key=self.key,
            files=list(files.values()),
            paths=[storage.public(path) for path in self.data.paths],
            weights=self.data.weights,
            pieces={name: piece["documents"] for name, piece in pieces.items()},
            sentences=bool(self.languages),
            sifted=sifted,
            accounts=list(accounts.rows()),
        ).save(self.folder)


@lru_cache(1)
def _decoder(tokenizer: str, board: WorkDir) -> Any:
    return tokenizers.load_pipeline(tokenizer)


@lru_cache(1)
def _cleaner(tokenizer: str, board: WorkDir, settings: str, seed: int) -> Cleaner:
    data = DataSettings.model_validate_json(settings)
    evaluation = np.frombuffer(storage.read(board / "evaluation"), "<u8") if data.exclude else None
    starts = word_starts(_decoder(tokenizer, board), tokenizers.vocabulary(tokenizer).size)
    return Cleaner(data, seed, load_encoder(tokenizer), starts, evaluation)


def _dump(documents: list[Document]) -> bytes:
    sizes = [(file, number, len(text)) for file, number, text in documents]
    texts = "".join(document.text for document in documents)
    return f"{json.dumps(sizes)}\n{texts}".encode(errors="surrogatepass")


def _load(content: bytes) -> list[Document]:
    sizes, _, texts = content.decode(errors="surrogatepass").partition("\n")
    documents, start = [], 0
    for file, number, length in json.loads(sizes):
        documents.append(Document(file, number, texts[start : (start := start + length)]))
    return documents
