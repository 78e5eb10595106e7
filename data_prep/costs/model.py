"""What a preparation will come to, from a sample of its corpus that is cleaned in this process.

The seconds below are those of one Zen 3 core. The requests are those that S3 gets.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from data_prep.cleaning import Cleaning, evaluation_hashes, masked
from data_prep.corpus import build, duplicates, like
from data_prep.corpus.clean_tokens import BAD, DOCUMENT, TOKEN
from data_prep.costs import estimate
from data_prep.filters import hashing, likeness
from data_prep.filters.base import Score
from data_prep.io import ranges
from data_prep.io.secrets import hidden_url
from data_prep.objectives.base import CutAtSentences, Objective
from data_prep.readers import files
from data_prep.readers.base import Reading, Record
from data_prep.readers.sources import Source, spread
from data_prep.settings import DataSettings, TokenizerSettings
from data_prep.shards import windows
from data_prep.tokenizer.decoder import Decoder

_SECONDS_FOR_EACH = 0.4
_LEAST_BYTES = 50_000
_PLACES = 8
"""A sample is taken from so many files, or parts of files, if they hold enough."""
_SENTENCEPIECE_S = 35e-9  # for each byte of text
_OTHER_TOKENIZER_S = 700e-9
_SENTENCES_S = 18e-9
_LIKENESS_S = 20e-9
_SELECT_S = 15e-9  # for each token
_STORE_S = 12e-9  # for each byte of a shard
_ROW_S = 10e-6

_READ = 2
"""Requests to read a whole file, or to find that it is missing."""
_WORK_FILE = 1 + _READ + 1
"""It is written, read and deleted."""
_ITEM = _READ + _WORK_FILE
"""The marker of a step's item is a work file that is first looked for."""
_JOB = 150


class Survey(NamedTuple):
    """Totals for a corpus. Duplicates count as kept."""

    text_bytes: float
    kept_bytes: float
    kept_documents: float
    seconds: float
    """On one core of this machine, for reading, cleaning and MinHash."""


def survey(corpus: Sequence[Source], data: DataSettings, decoder: Decoder | None = None) -> Survey:
    """Scale what the starts of a few of these whole files hold to all of them."""
    clean = Cleaning(data)
    sample = list(islice(spread(corpus), _PLACES))
    for record in islice(sample[0].records(Reading(sample[0].url, data, decoder)), 5):
        clean("" if record.problem else record.text)  # which loads the libraries and the models
    totals = np.sum(
        [_measure(file, Reading(file.url, data, decoder), clean) for file in sample], axis=0
    )
    scale = sum(file.size for file in corpus) / max(1, sum(file.size for file in sample))
    return Survey(*(scale * totals).tolist())


def _measure(file: Source, reading: Reading, clean: Cleaning) -> np.ndarray:
    """A `Survey`'s fields for one file, from as much of it as a moment allows."""
    data, totals = reading.data, np.zeros(4)
    position, began = 0, time.process_time()
    for record in file.records(reading):
        totals[3] = time.process_time() - began
        has_chunks = reading.found["format"] not in ("parquet", "zip") and not reading.reads_ids
        # A reader takes a chunk at a time. When it takes the next, those before are used up.
        is_between_chunks = reading.position() != position or not has_chunks
        if totals[3] > _SECONDS_FOR_EACH and totals[0] > _LEAST_BYTES and is_between_chunks:
            if has_chunks:
                return totals * max(1, file.size * files.expansion(file.url) / position)
            pieces = reading.decoder.size if reading.decoder else 0
            return totals * max(1, estimate.text_bytes(file, pieces) / totals[0])
        position = reading.position()
        if not record.problem:
            text, reason = clean(record.text, record.url, record.language)
            totals[:3] += len(record.text.encode()), 0 if reason else len(text.encode()), not reason
            if data.dedup == "near" and not reason:
                hashing.band_keys(hashing.word_hashes(text))
    totals[3] = time.process_time() - began
    return totals


class Outcome(NamedTuple):
    place: str
    """The page's URL, or else where it stands in its file."""
    text: str
    """As it is kept, or as it was when it was dropped."""
    chars: int
    """How many it had when it was read."""
    reason: str | None
    scores: list[Score]


def clean_sample(
    sources: Sequence[Source],
    excluded: list[Source],
    data: DataSettings,
    count: int,
    decoder: Decoder | None = None,
) -> Iterator[Outcome]:
    """What becomes of each of so many records. Duplicates are looked for among those alone."""
    clean = Cleaning(data, evaluation_hashes(excluded, data) if excluded else None)
    seen: set[int] = set()
    for source, record in _sample(sources, data, count, decoder):
        scores: list[Score] = []
        text, reason = record.text, BAD if record.problem else None
        if not reason:
            text, reason = clean(text, record.url, record.language, scores.append)
        if not reason and data.dedup != "none":
            exact, near = hashing.text_hash(text, 0), data.dedup == "near"
            bands = hashing.band_keys(hashing.word_hashes(text)).tolist() if near else []
            kind = 1 if exact in seen else 2 if seen.intersection(bands) else 0
            reason = hashing.REASONS[kind] or None
            seen.update([exact, *bands])
        # A part of a file does not know how many lines come before it.
        place = source.url if source.span[0] else record.place(source.url)
        place = hidden_url(masked(record.url, data)) if record.url else place
        text = masked(text, data) if reason else text
        yield Outcome(place, text, len(record.text), reason, scores)


def most_like(cleaned: Iterable[Outcome], examples: list[str], share: float) -> Iterator[Outcome]:
    """The outcomes after `data.like`, which learns from these documents alone."""
    outcomes = list(cleaned)
    texts = [outcome.text for outcome in outcomes if not outcome.reason]
    sample = list(map(like.passage_of, texts[:: 1 + len(texts) // like.PASSAGES]))
    found = likeness.scores(likeness.learn(examples, sample, share), texts)
    best, numbers = likeness.best(found, share), iter(range(len(texts)))
    is_best = np.isin(np.arange(len(texts)), best)
    for outcome in outcomes:
        if not outcome.reason:
            n = next(numbers)
            score = Score(likeness.NAME, found[n].item(), found[best[-1]].item(), is_best[n].item())
            reason = None if score.passes else likeness.UNLIKE
            outcome = outcome._replace(reason=reason, scores=[*outcome.scores, score])
        yield outcome


def _sample(
    sources: Sequence[Source], data: DataSettings, count: int, decoder: Decoder | None
) -> Iterator[tuple[Source, Record]]:
    places = min(_PLACES, len(sources))
    begun = []
    for number, source in enumerate(spread(sources)):
        records = source.records(Reading(source.url, data, decoder))
        for record in islice(records, -(-count // max(1, places - number))):
            count -= 1
            yield source, record
        if not count:
            return
        begun += [(source, records)] if number < places else []
    rest = ((source, record) for source, records in begun for record in records)
    yield from islice(rest, count)


class Shards:
    """The shards for one sequence length."""

    def __init__(
        self, tokens: float, documents: float, objective: Objective, data: DataSettings, size: int
    ) -> None:
        """`size` is that of the vocabulary."""
        self.tokens, self.objective, self.data = tokens, objective, data
        self.rows = estimate.rows(round(tokens), objective, data.seq_len)  # in one copy
        if objective.pairs:  # a document's last row is half empty, and some are made short
            self.rows = round(1.1 * self.rows + documents / 2)
        self.bytes = self.rows * estimate.row_bytes(objective, data, size)

    def seconds(self, noise_for_a_row: float) -> float:
        rows = self.rows * self.objective.stored_copies(self.data)
        return self.tokens * _SELECT_S + self.bytes * _STORE_S + rows * (_ROW_S + noise_for_a_row)

    def requests(self, pieces: int) -> float:
        kinds = 1 + isinstance(self.objective, CutAtSentences)  # of files: tokens, and perhaps cuts
        work_files = 2 * kinds * pieces  # for two splits
        total: float = pieces * (_ITEM + 4 * _READ) + 2 * work_files
        stride = self.objective.window(self.data.seq_len)[1]
        copied = min(1, ranges.COPIED_BYTES / max(1, TOKEN.itemsize * self.tokens))
        held = self.data.holdout
        for share, copies in ((1 - held, self.objective.stored_copies(self.data)), (held, 1)):
            rows = math.ceil(share * self.rows)
            shards = windows.shard_count(rows, stride)
            reads = min(rows, shards * windows.reads_per_shard(rows * stride))
            total += copies * (shards * (_ITEM + 2) + kinds * reads * (1 - copied))
        return total + 3 * work_files * copied


class Tokens:
    """The clean tokens of some sources, as those are split for the workers."""

    def __init__(
        self, sources: Sequence[Source], found: Survey, data: DataSettings, vocab_size: int
    ) -> None:
        self.sources, self.found, self._data = sources, found, data
        stored = found.kept_bytes / estimate.bytes_per_token(vocab_size)
        share = data.like_share if data.like else 1
        self.count, self.documents = share * stored, share * found.kept_documents
        self.bytes = TOKEN.itemsize * stored + DOCUMENT.itemsize * found.kept_documents
        parts = [size for _, size in build.gathered(sources)]
        size = max(1, sum(parts))
        per_byte = found.text_bytes / size / build.piece_chars(size)
        self._parts, self.pieces, self._stored_pieces = len(parts), 0, 0
        for part in parts:
            count = max(1, math.ceil(part * per_byte))
            self.pieces += count
            self._stored_pieces += 0 if build.is_minor(part, size) else count - 1
        keys = {"none": 0, "exact": 1, "near": 1 + hashing.BANDS}[data.dedup]
        self._keys = keys * found.kept_documents
        text = self._stored_pieces / self.pieces * found.text_bytes
        self.work_bytes = max(text, 3 * duplicates.PAIR.itemsize * self._keys)
        """The stored text, or later the keys, of which the shuffle makes two more copies."""

    def seconds(self, tokenizer: TokenizerSettings, objective: Objective) -> float:
        path = tokenizer.path
        is_sentencepiece = path.endswith(".model") if path else tokenizer.algorithm != "byte_bpe"
        encoding = _SENTENCEPIECE_S if is_sentencepiece else _OTHER_TOKENIZER_S
        sentences = _SENTENCES_S if objective.uses_sentences or not is_sentencepiece else 0
        found, encoding = self.found, 0 if self._data.format == "tokens" else encoding
        scoring = _LIKENESS_S if self._data.like else 0
        return (
            found.seconds + encoding * found.text_bytes + (sentences + scoring) * found.kept_bytes
        )

    def requests(self) -> float:
        reading = sum(
            2 + math.ceil(max(0, source.size - files.HEAD_BYTES) / files.REMOTE_READ)
            for source in self.sources
        )
        borders = 7 * sum(source.span[1] is not None for source in self.sources)
        parts = self._parts * (_ITEM + 3 * _READ)
        stored = self._stored_pieces * (_ITEM + _WORK_FILE + 2 * _READ)
        deduplication = self._deduplication() if self._keys else 0
        choosing = _ITEM + _WORK_FILE + 4 * _READ + 9 if self._data.like else 0  # 9 examples
        pieces = (2 + choosing) * self.pieces
        return _JOB + reading + borders + parts + stored + pieces + deduplication

    def _deduplication(self) -> float:
        search = duplicates.side_for(self._keys / duplicates.KEYS_IN_BUCKET)
        judge = duplicates.side_for(self.pieces / duplicates.PIECES_IN_BUCKET)
        shuffles = sum(4 * side**3 + side**2 * (3 * _ITEM + 4) for side in (search, judge))
        return shuffles + search**2 * _WORK_FILE + self.pieces * (_WORK_FILE + 2 * _READ)


def peak_bytes(tokens: Tokens, shards: list[Shards]) -> float:
    """While shards are written, the tokens are there twice: also as split and mixed."""
    return tokens.bytes + max(tokens.work_bytes, tokens.bytes + sum(s.bytes for s in shards))
