"""The steps of `data.like`: sample the corpus, learn a classifier, and keep its best documents.

Each piece stores its documents' scores. The threshold comes from their histogram, so the share is
exact and memory is flat. The other documents are then marked, as duplicates are.
"""

import heapq
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from data_prep import cleaning, seeds
from data_prep.corpus import clean_tokens
from data_prep.corpus.clean_tokens import UNLIKE
from data_prep.corpus.dropped import NEAREST
from data_prep.corpus.sieve import Sieve
from data_prep.errors import InputError
from data_prep.filters import likeness
from data_prep.filters.base import Score
from data_prep.filters.likeness import PASSAGE_CHARS
from data_prep.io import ranges, storage
from data_prep.io.run_paths import RunPaths
from data_prep.readers.base import Record
from data_prep.readers.reading import WHOLE
from data_prep.readers.sources import Source, expand, is_document
from data_prep.settings import DataSettings
from data_prep.steps import Step, WorkDir
from data_prep.streams import batched
from data_prep.tokenizer.decoder import Decoder

SAMPLED_PARTS = 32
PASSAGES = 1 << 15
"""The classifier learns from at most so many of the corpus, and of the examples."""
_MOST_READ_CHARS = 1 << 26
_SCORE = np.dtype("<f2")
_LEVELS = np.unique(np.arange(1 << 16, dtype="<u2").view(_SCORE).astype(float))[:-1]
"""Every value that a stored score can have, in order."""


def example_files(data: DataSettings, out: str) -> Sequence[Source]:
    return expand(data.like, "data.like", data, out, lambda _: None) if data.like else []


def examples(data: DataSettings, out: str, decoder: Decoder | None) -> list[str]:
    """The passages of `data.like`. A file is read as the corpus is, or else by the default keys."""

    def passages(file: Source) -> list[str]:
        try:
            found = _passages(file.ids_or_text(data, decoder), data.repair)
        except InputError:
            with suppress(InputError):
                return _passages(file.ids_or_text(usual, None), data.repair)
            raise
        return found or _passages(file.ids_or_text(usual, None), data.repair)

    usual = DataSettings.model_validate({})
    found = (passage for file in example_files(data, out) for passage in passages(file))
    if not (chosen := heapq.nsmallest(PASSAGES, found, _hash)):
        raise InputError(f"data.like: there is no text in {data.like}")
    return chosen


def _passages(records: Iterable[Record], repairs: bool) -> list[str]:
    texts = (cleaning.repaired(r.text) if repairs else r.text for r in _start_of(records))
    return [t[at : at + PASSAGE_CHARS] for t in texts for at in range(0, len(t), PASSAGE_CHARS)]


def _start_of(records: Iterable[Record], most: int = _MOST_READ_CHARS) -> Iterator[Record]:
    chars = 0
    for record in filter(is_document, records):
        yield record
        if (chars := chars + len(record.text)) >= most:
            return


def _hash(text: str, salt: int = 0) -> int:
    return zlib.crc32(text.encode(errors="replace"), salt)


def passage_of(text: str) -> str:
    """The part of a document that stands for it in the sample."""
    start = _hash(text) % max(1, len(text) - PASSAGE_CHARS)
    return text[start : start + PASSAGE_CHARS]


class Like:
    def __init__(
        self,
        work: WorkDir,
        run: RunPaths,
        data: DataSettings,
        pieces: Callable[[], Iterable[str]],
    ) -> None:
        """`pieces` gives their names in order, once all are tokenized."""
        self._work, self._run, self._data, self._pieces = work, run, data, pieces
        self._share, self._has_copies = data.like_share, data.dedup != "none"

    def store_examples(self, decoder: Decoder | None) -> None:
        storage.write_json(self._work / "examples", examples(self._data, self._run.url, decoder))

    def plan_sampling(self, sizes: Sequence[int]) -> dict[str, Any]:
        """Some parts from all over the corpus. Each gives passages by its size."""
        count = min(len(sizes), SAMPLED_PARTS)
        parts = sorted(seeds.permuted(n, len(sizes), "like") for n in range(count))
        total = sum(sizes[part] or 1 for part in parts)
        quotas = {str(part): math.ceil(PASSAGES * (sizes[part] or 1) / total) for part in parts}
        return {"items": parts, "quotas": quotas}

    def sample(
        self,
        part: int,
        sources: list[Source],
        read: Callable[[Source], Iterator[Record]],
        clean: cleaning.Cleaning,
    ) -> None:
        """Store passages of the documents with the lowest hashes, of those that cleaning keeps."""
        records, salt = _start_of(chain.from_iterable(map(read, sources))), 0
        if first := next(records, None):
            records = chain([first], records)
        else:  # a file that cannot be split, such as one row group, is all in its first part
            whole = read(sources[0]._replace(span=WHOLE))
            records, salt = _start_of(whole, _MOST_READ_CHARS // 4), part
        quota = self._work.plan("sample")["quotas"][str(part)]
        held: list[tuple[int, str]] = []
        for record in records:
            key = -_hash(record.text, salt)
            if len(held) < quota or key > held[0][0]:
                text, reason = clean(record.text, record.url, record.language)
                if not reason:
                    push = heapq.heappush if len(held) < quota else heapq.heapreplace
                    push(held, (key, passage_of(text)))
        storage.write_json(self._work / f"sample-{part}", [text for _, text in sorted(held)])

    def learn(self) -> None:
        urls = [self._work / f"sample-{part}" for part in self._work.plan("sample")["items"]]
        sample = [text for url in urls for text in storage.read_json(url)]
        if not sample:
            raise InputError(
                "data.like has no text of the corpus to learn from: the other cleaning keys drop "
                "every document of its sample. Loosen them."
            )
        weights = likeness.learn(storage.read_json(self._work / "examples"), sample, self._share)
        storage.write(self._work / "likeness", weights.tobytes())

    def store_scores(self, piece: str, texts: list[str]) -> None:
        most = np.finfo(_SCORE).max
        found = likeness.scores(_weights(self._work), texts).clip(-most, most)
        storage.write(self._work / f"{piece}.scores", found.astype(_SCORE).tobytes())

    def step(self) -> Step:
        return Step("choose", "pieces sifted", self._work, self._plan_choosing, self._choose)

    def _read(self, piece: str) -> tuple[np.ndarray, np.ndarray]:
        """Each document's verdict so far, and its score; NaN if it is a duplicate."""
        found = np.frombuffer(storage.read(self._work / f"{piece}.scores"), _SCORE).astype(float)
        verdicts = np.zeros(len(found), np.uint8)
        if self._has_copies:
            stored = clean_tokens.read_verdicts(self._run.tokens, piece)
            verdicts = np.where(stored == UNLIKE, verdicts, stored)  # this may be a second try
        return verdicts, np.where(verdicts, np.nan, found)

    def _all_scores(self, pieces: list[str]) -> Iterator[np.ndarray]:
        for some in batched(pieces, 32):
            for verdicts, found in ranges.each(self._read, some, self._work.folder):
                yield found[verdicts == 0]

    def _plan_choosing(self) -> dict[str, Any]:
        """The threshold, and how many documents with just that score each piece keeps."""
        pieces = list(self._pieces())
        counts = np.zeros(len(_LEVELS), np.int64)
        for found in self._all_scores(pieces):
            np.add.at(counts, _LEVELS.searchsorted(found), 1)
        above = counts[::-1].cumsum()[::-1] - counts
        wanted = likeness.wanted(int(counts.sum()), self._share)
        level = int(np.argmax(above < max(1, wanted)))
        threshold, left, ties = float(_LEVELS[level]), wanted - int(above[level]), {}
        for piece, found in zip(pieces, self._all_scores(pieces), strict=True):
            ties[piece] = min(left, int((found == threshold).sum()))
            left -= ties[piece]
        return {"items": pieces, "threshold": threshold if wanted else 0, "ties": ties}

    def _choose(self, piece: str) -> dict[str, Any]:
        plan, (verdicts, found) = self._work.plan("choose"), self._read(piece)
        threshold = plan["threshold"]
        verdicts[found < threshold] = UNLIKE
        verdicts[np.flatnonzero(found == threshold)[plan["ties"][piece] :]] = UNLIKE
        sieve = Sieve(self._run, self._work, piece)
        result = sieve.store(verdicts, {UNLIKE: likeness.UNLIKE})
        for verdict in (0, UNLIKE):
            side = np.flatnonzero(verdicts == verdict)
            for at in side[np.abs(found[side] - threshold).argsort(kind="stable")[:NEAREST]]:
                score = Score(likeness.NAME, float(found[at]), threshold, not verdict)
                result["samples"].append(sieve.opening(at).as_scored(score))
        return result


@lru_cache(1)  # lasts as long as a worker. The work folder is its key since it names the inputs
def _weights(work: WorkDir) -> np.ndarray:
    return np.frombuffer(storage.read(work / "likeness"), "<f4")
