"""A split's token files as numbered windows, and which of those go into which shard.

The windows are taken in short runs. A copy's runs are permuted over the whole corpus and dealt to
its shards, which shuffle their rows. So a shard mixes text from everywhere, by a bounded number of
ranged reads and with no data passing through Beam.
"""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import NamedTuple, Self

import numpy as np

from data_prep import seeds
from data_prep.corpus.clean_tokens import SENTENCE, TOKEN, WORD
from data_prep.io import ranges, storage
from data_prep.objectives import blocks
from data_prep.objectives.base import Spans, Window

Ranges = list[tuple[int, int]]
"""The start and end of each of some ranges of window numbers."""

_CUTS = ".cuts-{}"
"""Follows a token file's name, with the windows' greatest length."""
_RECORD = np.dtype([(field, "<i8") for field in ("start", "length", "document", "source")])
_STRETCH_TOKENS = 1 << 21
_MIN_SHARD_TOKENS = 1 << 20
_MAX_SHARD_TOKENS = 1 << 24
_WANTED_SHARDS = 64
_READS_PER_SHARD = 4096
LARGE_TOKENS = 1 << 28
"""Up to here, a worker copies the token files to its disk, where small reads cost little."""
_READS_PER_LARGE_SHARD = 64


class Extent(NamedTuple):
    url: str
    start: int
    length: int


class Stream:
    """Parts of files, end to end."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self.extents = [extent for extent in extents if extent.length]
        self._offsets = [0, *accumulate(extent.length for extent in self.extents)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def within(self, start: int, end: int) -> Iterator[Extent]:
        index = bisect.bisect_right(self._offsets, start) - 1
        while index < len(self.extents) and (offset := self._offsets[index]) < end:
            url, first, length = self.extents[index]
            low, high = max(start - offset, 0), min(end - offset, length)
            yield Extent(url, first + low, high - low)
            index += 1


class Located(NamedTuple):
    """Windows in the tokens that were read for them."""

    values: np.ndarray
    spans: Spans
    sources: np.ndarray


def _read(extents: Iterable[tuple[str, int, int]], dtype: np.dtype, suffix: str = "") -> np.ndarray:
    size = dtype.itemsize
    spans = ((url + suffix, at * size, (at + count) * size) for url, at, count in extents)
    return np.frombuffer(ranges.read(spans), dtype)


@dataclass(frozen=True, eq=False)
class Windows(ABC):
    stream: Stream
    length: int
    stride: int
    """The most tokens that a row adds."""
    kept: np.ndarray | None = None
    """Which of the stream's windows these are, unless they are all."""

    @abstractmethod
    def _count(self) -> int: ...

    @abstractmethod
    def _windows(self, wanted: Ranges) -> Located: ...

    @abstractmethod
    def _tail_start(self, total: int, share: float) -> int: ...

    @property
    def rows(self) -> int:
        return self._count() if self.kept is None else len(self.kept)

    @property
    def shards(self) -> int:
        return shard_count(self.rows, self.stride)

    def _locate(self, wanted: Ranges) -> Located:
        if self.kept is not None:
            wanted = [(n, n + 1) for first, end in wanted for n in self.kept[first:end].tolist()]
        return self._windows(wanted)

    def of_shard(
        self, shard: int, with_others: bool, *key: int | str
    ) -> Iterator[tuple[int, Window]]:
        """A shard's windows in their stored order, each with its number in the split."""
        shards, reads = self.shards, reads_per_shard(self.rows * self.stride)
        run_rows = -(-self.rows // (shards * reads))
        runs = -(-self.rows // run_rows)
        slots = np.arange(shard * runs // shards, (shard + 1) * runs // shards)
        firsts = np.sort(seeds.all_permuted(slots, runs, *key, "runs")) * run_rows
        counts = np.minimum(run_rows, self.rows - firsts)
        wanted = list(zip(firsts.tolist(), (firsts + counts).tolist(), strict=True))
        values, (starts, ends, documents), sources = self._locate(wanted)
        order = seeds.generator(*key, "rows", shard).permutation(len(starts))
        numbers = firsts.repeat(counts) + blocks.ranks(counts)
        places = np.stack([starts, ends, sources], 1)[order]
        tokens, sentences, words = _ids(values), values >= SENTENCE, (values & WORD).astype(bool)

        def window(index: int, other: Window | None = None) -> Window:
            low, high, source = places[index].tolist()
            return Window(tokens[low:high], sentences[low:high], words[low:high], source, other)

        # They are made one at a time, since the garbage collector would search a list of them.
        indexes = range(len(order))
        if with_others:
            found = map(window, indexes, map(window, _others(documents[order].tolist())))
        else:
            found = map(window, indexes)
        return zip(numbers[order].tolist(), found, strict=True)

    def without(self, skipped: list[int]) -> Self:
        return replace(self, kept=np.delete(np.arange(self.rows), skipped)) if skipped else self

    def split_tail(self, other: Self, share: float) -> list[Self]:
        """Join these windows with the other's, and split off the last `share` of them."""
        whole = Stream(self.stream.extents + other.stream.extents)
        cut = self._tail_start(len(whole), share)
        parts = whole.within(0, cut), whole.within(cut, len(whole))
        return [replace(self, stream=Stream(extents)) for extents in parts]

    def stretches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The text, a stretch at a time, with the row that each token is in."""
        count = max(1, _STRETCH_TOKENS // self.stride)
        for first in range(0, self.rows, count):
            values, (starts, ends, _), _ = self._locate([(first, min(first + count, self.rows))])
            sizes = np.minimum(ends - starts, self.stride)
            yield (
                _ids(values[starts.repeat(sizes) + blocks.ranks(sizes)]),
                first + blocks.owners(sizes),
            )


class StridedWindows(Windows):
    """Windows of one length that start at fixed distances in a stream of tokens."""

    def _count(self) -> int:
        # The stream's last token is an end token, which makes no row by itself.
        return -(-max(len(self.stream) - 1, 0) // self.stride)

    def _tail_start(self, total: int, share: float) -> int:
        return max(2, total - max(round(share * total), min(self.stride, total // 4)))

    def _windows(self, wanted: Ranges) -> Located:
        firsts, ends = np.array(wanted).T
        lows, counts = firsts * self.stride, ends - firsts
        highs = np.minimum((ends - 1) * self.stride + self.length, len(self.stream))
        runs = map(self.stream.within, lows.tolist(), highs.tolist())
        values = _read(chain.from_iterable(runs), TOKEN)
        starts = blocks.starts_of(highs - lows).repeat(counts) + blocks.ranks(counts) * self.stride
        ends = np.minimum(starts + self.length, (highs - lows).cumsum().repeat(counts))
        unknown = np.zeros_like(starts)
        return Located(values, Spans(starts, ends, unknown), unknown)


def write_cuts(tokens_url: str, length: int, cuts: Spans, sources: np.ndarray) -> None:
    """Store the cuts of one token file, whose documents are from `sources`."""
    starts, ends, documents = cuts
    records = np.rec.fromarrays([starts, ends - starts, documents, sources[documents]], _RECORD)
    storage.write(tokens_url + _CUTS.format(length), records.tobytes())


class ListedWindows(Windows):
    """Windows that an objective has cut. The stream is of the cuts beside the token files."""

    def _count(self) -> int:
        return len(self.stream)

    def _tail_start(self, total: int, share: float) -> int:
        return max(1, total - max(1, round(share * total)))

    def _windows(self, wanted: Ranges) -> Located:
        listed = [extent for span in wanted for extent in self.stream.within(*span)]
        cuts = _read(listed, _RECORD, _CUTS.format(self.length))
        urls, counts = [each.url for each in listed], np.array([each.length for each in listed])
        lows = cuts["start"][blocks.starts_of(counts)]
        sizes = (cuts["start"] + cuts["length"])[counts.cumsum() - 1] - lows
        values = _read(zip(urls, lows.tolist(), sizes.tolist(), strict=True), TOKEN)
        starts = cuts["start"] + (blocks.starts_of(sizes) - lows).repeat(counts)
        files = {url: number << 32 for number, url in enumerate(set(urls))}
        documents = cuts["document"] + np.repeat([files[url] for url in urls], counts)
        return Located(values, Spans(starts, starts + cuts["length"], documents), cuts["source"])


def shard_count(rows: int, stride: int) -> int:
    """The shards of one copy. This depends on the corpus alone, never on the workers."""
    total = rows * stride
    tokens = min(max(total // _WANTED_SHARDS, _MIN_SHARD_TOKENS), _MAX_SHARD_TOKENS)
    return min(rows, -(-total // tokens))


def reads_per_shard(tokens: int) -> int:
    """The runs that a shard is made of, in a split of so many tokens."""
    return _READS_PER_LARGE_SHARD if tokens > LARGE_TOKENS else _READS_PER_SHARD


def _ids(values: np.ndarray) -> np.ndarray:
    return (values & WORD - 1).view("<i4")


def _others(documents: list[int]) -> list[int]:
    """For each window, the next one from another document, if the shard has any."""
    count = len(documents)
    others = [(index + 1) % count for index in range(count)]
    for index in [*reversed(range(count))] * 2:  # twice, for those that reach round the end
        after = (index + 1) % count
        if documents[after] == documents[index] != documents[others[after]]:
            others[index] = others[after]
    return others
