"""The steps from the user's files to clean tokens."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import chain, groupby, islice
from operator import attrgetter, itemgetter, or_
from typing import Any

import numpy as np

from data_prep import cache_keys, cleaning
from data_prep.corpus import clean_tokens, dropped, duplicates, like, unfiltered
from data_prep.corpus.clean_tokens import BAD, CorpusStats, Index
from data_prep.corpus.pieces import Cleaner, Document, in_pieces
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.io.secrets import hidden_url
from data_prep.objectives.base import Objective
from data_prep.readers.base import Reading, Record
from data_prep.readers.sources import Source, expand
from data_prep.settings import DataSettings
from data_prep.steps import Step, WorkDir
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.decoder import Decoder

_GATHERED_BYTES = 1 << 22

Part = list[tuple[int, Source]]
"""The sources that one worker reads, each with the number of its file."""
PIECE_CHARS = 1 << 23
_PIECE_DOCUMENTS = 1 << 16
LARGE_BYTES = 1 << 35
"""A larger corpus has pieces of four times the size, and so fewer requests."""
_MANY_PARTS = 128


class Listing:
    """The parts of a corpus, in a work file from which each worker reads only its own.

    It has a line of JSON for each part, and then a table of their offsets and sizes.
    """

    def __init__(self, url: str, sources: Iterable[Source]) -> None:
        self._url = url
        self._secret_urls: dict[int, str] = {}
        """The URLs that hold a password or a signature, which must not be stored."""
        table = []
        with storage.writing(url) as path, open(path, "wb") as stored:
            for part, size in gathered(sources):
                table.append((stored.tell(), size))
                stored.write(json.dumps([self._row(*each) for each in part]).encode() + b"\n")
            self._table = stored.tell()
            stored.write(np.array([*table, (self._table, 0)], "<u8").tobytes())
        self.parts, self.size = len(table), sum(size for _, size in table)

    def _row(self, file: int, source: Source) -> tuple[object, ...]:
        if (shown := hidden_url(source.url)) != source.url:
            self._secret_urls[file] = source.url
        return file, shown, *source[1:]

    def _entries(self, first: int, count: int) -> np.ndarray:
        start = self._table + 16 * first
        content = storage.read(self._url, start, start + 16 * count)
        return np.frombuffer(content, "<u8").reshape(count, 2)

    def sizes(self) -> list[int]:
        return self._entries(0, self.parts)[:, 1].tolist()

    def largest_first(self) -> list[int]:
        sizes = self.sizes()
        return sorted(range(self.parts), key=lambda part: -sizes[part])

    def part(self, number: int) -> Part:
        return self._parse(storage.read(self._url, *self._entries(number, 2)[:, 0].tolist()))

    def all_parts(self) -> Iterator[Part]:
        return map(self._parse, islice(storage.lines(self._url), self.parts))

    def _parse(self, line: bytes) -> Part:
        part = []
        for file, url, size, stamp, limit, entry, (start, end), *rest in json.loads(line):
            url = self._secret_urls.get(file, url)
            part.append((file, Source(url, size, stamp, limit, entry, (start, end), *rest)))
        return part


def gathered(sources: Iterable[Source]) -> Iterator[tuple[Part, int]]:
    """Each part, and its bytes. Small neighbouring files are read by one worker."""
    part: Part = []
    held = 0
    for file, (_, spans) in enumerate(groupby(sources, attrgetter("url"))):
        for source in spans:
            if part and (held + source.size > _GATHERED_BYTES or source.span[0]):
                yield part, held
                part, held = [], 0
            part.append((file, source))
            held += source.size
    if part:
        yield part, held


def piece_chars(corpus_bytes: int) -> int:
    return PIECE_CHARS * (4 if corpus_bytes > LARGE_BYTES else 1)


def is_minor(part_bytes: int, corpus_bytes: int) -> bool:
    """Whether a part is so small that it holds nobody up, and its reader may tokenize it all."""
    return _MANY_PARTS * part_bytes < corpus_bytes


class Corpus:
    """Reads, cleans, tokenizes and deduplicates the sources into a run's tokens folder.

    It is sent to the workers, and so does not keep the sources.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        data: DataSettings,
        objective: Objective,
        seed: int,
        run: RunPaths,
    ) -> None:
        self._data, self._seed, self._run = data, seed, run
        found = (expand(p, "data.exclude", None, run.url, lambda _: None) for p in data.exclude)
        self._excluded = list(chain.from_iterable(found))
        self._languages = None
        """That of each entry of `data.input`, if sentences are to be marked."""
        if objective.uses_sentences or not tokenizers.is_lossless(run.tokenizer):
            self._languages = [objective.language(n, data.language) for n in range(len(data.paths))]
        checksum = tokenizers.checksum(run.tokenizer)
        inputs = cache_keys.of_tokens(
            sources, self._excluded, data, self._languages, seed, checksum
        )
        if data.like:
            inputs["like"] = like.example_files(data, run.url)
        if template := tokenizers.chat_template(run.tokenizer):
            inputs["chat_template"] = template
        self._unfiltered = share = unfiltered.share(data)
        self.key = cache_keys.key_of(inputs | ({"unfiltered": share} if share else {}))

    def is_finished(self) -> bool:
        index = Index.find(self._run.tokens)
        return bool(index and index.key == self.key)

    def begin(self, sources: Sequence[Source]) -> list[Step]:
        """Store what the workers will need, and give the steps."""
        work = self._work = WorkDir.begin(clean_tokens.FOLDER, self._run.tokens, self.key)
        if sent := list(cleaning.loaded_by_rules(self._data, work.folder)):
            storage.write_json(work / "rules", sent)
        self._listing = Listing(work / "listing", sources)
        self._duplicates = None
        if self._data.dedup != "none":
            self._duplicates = duplicates.Duplicates(work, self._run, self._parts_tokenized)
        rest = self._plan_rest, self._tokenize_stored
        steps = [
            Step("read", "parts read", work, self._plan_reading, self._read),
            Step("tokenize", "more pieces tokenized", work, *rest, consumes="{}.text"),
            *(self._duplicates.steps() if self._duplicates else []),
        ]
        if not self._data.like:
            return steps
        self._like = like.Like(work, self._run, self._data, self._pieces)
        reads_ids = self._data.format == "tokens"
        self._like.store_examples(Decoder.load(self._run.tokenizer) if reads_ids else None)
        sampling = Step("sample", "parts sampled", work, self._plan_sampling, self._sample)
        return [sampling, *steps, self._like.step()]

    @property
    def _cleaner(self) -> Cleaner:
        return _cleaner(self._run.tokenizer, self._work, self._data.model_dump_json(), self._seed)

    def _store_evaluation(self) -> None:
        if self._excluded:
            hashes = cleaning.evaluation_hashes(self._excluded, self._data)
            storage.write(self._work / "evaluation", hashes.astype("<u8").tobytes())

    def _plan_sampling(self) -> dict[str, Any]:
        self._store_evaluation()
        return self._like.plan_sampling(self._listing.sizes())

    def _sample(self, number: int) -> None:
        def read(source: Source) -> Iterator[Record]:
            return source.records(Reading(source.url, self._data, self._cleaner.decoder))

        sources = [source for _, source in self._listing.part(number)]
        self._like.sample(number, sources, read, self._cleaner.clean.without_models())

    def _plan_reading(self) -> dict[str, Any]:
        if self._data.like:
            self._like.learn()
        else:
            self._store_evaluation()
        return {"items": self._listing.largest_first()}  # since runners deal items out in turn

    def _read(self, number: int) -> dict[str, Any]:
        """Cut a part into pieces. Tokenize the last, and store the others for any worker."""
        part, size = self._listing.part(number), self._listing.size
        decoder = self._cleaner.decoder
        tokenizes_all = decoder or is_minor(sum(source.size for _, source in part), size)
        readings: list[Any] = []
        stats = CorpusStats()

        def documents() -> Iterator[Document]:
            for file, source in part:
                reading = Reading(source.url, self._data, decoder)
                for record in source.records(reading):
                    if record.problem:
                        stats.add(file, BAD, 1, 0)
                        write_bad(dropped.bad_record(file, record, self._data))
                    else:
                        more = record.url, record.language, record.ids, record.messages
                        yield Document(file, record.number, record.text, *more)
                readings.append([reading.lines, reading.found])

        pieces: dict[str, Any] = {}
        with dropped.json_lines(self._work / f"bad-{number}") as write_bad:
            for held, is_last in in_pieces(documents(), piece_chars(size), _PIECE_DOCUMENTS):
                name = f"{number:06d}-{len(pieces):05d}"
                if is_last or tokenizes_all:
                    pieces[name] = self._tokenize(name, held, part)
                else:
                    pieces[name] = None
                    storage.write(self._work / f"{name}.text", _dump(held))
        return {"pieces": pieces, "readings": readings, "accounts": stats.rows()}

    def _plan_rest(self) -> dict[str, Any]:
        parts = (part["pieces"] for part in self._work.results("read", range(self._listing.parts)))
        return {"items": [name for pieces in parts for name in pieces if not pieces[name]]}

    def _tokenize_stored(self, piece: str) -> dict[str, Any]:
        documents = _load(storage.read(self._work / f"{piece}.text"))
        return self._tokenize(piece, documents, self._listing.part(int(piece.partition("-")[0])))

    def _tokenize(self, piece: str, documents: list[Document], part: Part) -> dict[str, Any]:
        of_entry = self._languages
        languages = {file: of_entry[source.entry] for file, source in part} if of_entry else None
        cleaned = self._cleaner(documents, languages)
        clean_tokens.write_piece(self._run.tokens, piece, cleaned.documents, cleaned.tokens)
        if self._unfiltered:
            self._store_unfiltered(piece, documents, part, languages)
        if self._data.like:
            self._like.store_scores(piece, cleaned.texts)
        if self._duplicates:
            self._duplicates.store_keys(piece, cleaned.keys, cleaned.bands)
        return {
            "documents": len(cleaned.documents),
            "keys": len(cleaned.documents) + sum(map(len, cleaned.bands)),
            "accounts": cleaned.stats.rows(),
            "samples": cleaned.samples,
        }

    def _store_unfiltered(
        self, piece: str, documents: list[Document], part: Part, languages: dict[int, str] | None
    ) -> None:
        entries = {file: source.entry for file, source in part}
        some = unfiltered.candidates(documents, entries, self._data, self._seed)
        cleaner = copy.copy(self._cleaner)
        cleaner.clean = cleaner.clean.for_held_out()
        found = cleaner(some, languages)
        name = piece + unfiltered.SUFFIX
        clean_tokens.write_piece(self._run.tokens, name, found.documents, found.tokens)

    def _parts_tokenized(self) -> Iterator[dict[str, Any]]:
        """The result of reading each part, with those of tokenizing all of its `pieces`."""
        stored = self._work.results("tokenize")
        for part in self._work.results("read", range(self._listing.parts)):
            pieces = {name: result or next(stored) for name, result in part["pieces"].items()}
            yield part | {"pieces": pieces}

    def _pieces(self) -> Iterator[str]:
        parts = self._work.results("read", range(self._listing.parts))
        return (name for part in parts for name in part["pieces"])

    def finish(self) -> None:
        """Write the accounts and what was dropped, and then the index, which marks the end."""
        if self.is_finished():
            return
        totals = CorpusStats()
        entries: list[tuple[int, int]] = []
        pieces: dict[str, int] = {}
        with (
            dropped.recording(self._run.dropped, self._data) as record,
            storage.writing(storage.join(self._run.tokens, clean_tokens.FILES)) as path,
            open(path, "w") as lines,
        ):
            for file, spans in groupby(self._outcomes(pieces, record), itemgetter(0)):
                _, found, accounts = zip(*spans, strict=True)
                described = reduce(or_, found) | {"size": sum(span["size"] for span in found)}
                entry = described["entry"]
                stats = CorpusStats((entry, *account) for account in chain(*accounts))
                print(json.dumps(described | {"accounts": stats.of(entry)}), file=lines)
                for account in stats.rows():
                    totals.add(*account)
                if not entries or entries[-1][1] != entry:
                    entries.append((file, entry))
        Index(
            key=self.key,
            size=self._listing.size,
            entries=entries,
            paths=[storage.public(path) for path in self._data.paths],
            weights=self._data.weights,
            pieces=pieces,
            sentences=bool(self._languages),
            sifted=bool(self._duplicates),
            accounts=totals.rows(),
            unfiltered=self._unfiltered,
            chosen=bool(self._data.like),
            held_apart=True,
        ).save(self._run.tokens)
        self._work.forget_files()

    def _outcomes(
        self, pieces: dict[str, int], record: Callable[[dropped.Entry], None]
    ) -> Iterator[tuple[int, dict[str, Any], list[Any]]]:
        """Each source's file, description and accounts, a part at a time so that memory is flat.

        On the way, `pieces` gets each piece's count of documents, and `record` what was dropped.
        """
        verdicts = self._duplicates.results() if self._duplicates else {}
        choices = self._work.results("choose") if self._data.like else iter(())
        lines = 0
        parts = zip(self._listing.all_parts(), self._parts_tokenized(), strict=True)
        for number, (sources, part) in enumerate(parts):
            own = part["pieces"]
            pieces |= {name: piece["documents"] for name, piece in own.items()}
            results = [*own.values(), *(verdicts[name] for name in own if verdicts)]
            results += islice(choices, len(own))
            stats = CorpusStats(row for result in (part, *results) for row in result["accounts"])
            places = {}
            for (file, source), (count, found) in zip(sources, part["readings"], strict=True):
                url = storage.public(source.url)
                before = lines if source.span[0] else 0  # the parts of a large file come in a row
                places[file], lines = (url, before), before + count
                described = {"url": url, "size": source.size, "entry": source.entry}
                yield file, described | found, stats.of(file)
            bad = storage.read_json_lines(self._work / f"bad-{number}") if part["accounts"] else ()
            for entry in chain(bad, *(result["samples"] for result in results)):
                url, before = places[entry["file"]]
                record(entry | {"file": url, "line": before + entry["line"]})


@lru_cache(1)  # lasts as long as a worker. The work folder is in its key since it names the inputs
def _cleaner(tokenizer: str, work: WorkDir, settings: str, seed: int) -> Cleaner:
    data = DataSettings.model_validate_json(settings)
    evaluation = np.frombuffer(storage.read(work / "evaluation"), "<u8") if data.exclude else None
    sent = storage.read_json(work / "rules") if any(r.needed_file for r in data.rules) else ()
    return Cleaner(cleaning.Cleaning(data, evaluation, sent), seed, tokenizer)


def _dump(documents: list[Document]) -> bytes:
    """The texts stay out of the JSON, which would be slower."""
    described = [(file, line, len(text), *rest) for file, line, text, *rest in documents]
    content = "".join([json.dumps(described), "\n", *(document.text for document in documents)])
    return content.encode(errors="surrogatepass")


def _load(content: bytes) -> list[Document]:
    described, _, texts = content.decode(errors="surrogatepass").partition("\n")
    documents, start = [], 0
    for file, line, length, *rest in json.loads(described):
        documents.append(Document(file, line, texts[start : start + length], *rest))
        start += length
    return documents
