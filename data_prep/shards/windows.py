"""A split's tokens as numbered windows: at fixed distances, or where the objective cut them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, Self

import numpy as np

from data_prep.io import ranges, storage
from data_prep.objectives.base import Cut, Window
from data_prep.shards.stream import Extent, Stream, read_tokens

Found = tuple[Window, object]
"""A window, and something that differs between documents where that is known."""
Runs = list[tuple[int, int]]
"""The first and the end of each of some ranges of windows."""

_RECORD = np.dtype([(field, "<u8") for field in (*Cut._fields, "source")])


class Windows(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def stride(self) -> int:
        """The most tokens that a row adds."""

    def read(self, runs: Runs) -> list[Found]: ...

    def split_tail(self, other: Self, share: float) -> tuple[Self, Self]:
        """These and the other's together, cut anew so that the second is their last `share`."""


@dataclass(frozen=True)
class Strided:
    stream: Stream
    length: int
    stride: int

    @property
    def rows(self) -> int:
        # The stream's last token is an end token, which makes no row by itself.
        return -(-max(len(self.stream) - 1, 0) // self.stride)

    def read(self, runs: Runs) -> list[Found]:
        extents: list[Extent] = []
        spans, held = [], 0
        for first, end in runs:
            low = first * self.stride
            size = min((end - 1) * self.stride + self.length, len(self.stream)) - low
            extents += self.stream.within(low, low + size)
            starts = range(0, (end - first) * self.stride, self.stride)
            spans += [slice(held + at, held + min(at + self.length, size)) for at in starts]
            held += size
        whole = read_tokens(extents)
        return [(whole.part(span), None) for span in spans]

    def split_tail(self, other: "Strided", share: float) -> tuple["Strided", "Strided"]:
        whole = Stream(self.stream.extents + other.stream.extents)
        total = len(whole)
        cut = max(2, total - max(round(share * total), min(self.stride, total // 4)))
        head, tail = whole.part(0, cut), whole.part(cut, total)
        return Strided(head, self.length, self.stride), Strided(tail, self.length, self.stride)


def cuts_url(tokens_url: str) -> str:
    return tokens_url + ".cuts"


def write_cuts(tokens_url: str, cuts: Iterable[Cut], sources: list[int]) -> int:
    """Store the cuts of one token file, whose documents are from `sources`, and count them."""
    records = np.fromiter(((*cut, sources[cut.document]) for cut in cuts), _RECORD)
    storage.write(cuts_url(tokens_url), records.tobytes())
    return len(records)


@dataclass(frozen=True)
class Listed:
    cuts: Stream
    """For each token file, a range of its cuts."""
    stride: int

    @property
    def rows(self) -> int:
        return len(self.cuts)

    def read(self, runs: Runs) -> list[Found]:
        size, listed = _RECORD.itemsize, [e for run in runs for e in self.cuts.within(*run)]
        content = ranges.read((cuts_url(url), at * size, (at + n) * size) for url, at, n in listed)
        records = iter(np.frombuffer(content, _RECORD).tolist())
        places: list[Any] = []
        extents, held = [], 0
        for url, _, count in listed:
            cuts = list(islice(records, count))
            low, span = cuts[0][0], cuts[-1][0] + cuts[-1][1] - cuts[0][0]
            extents.append(Extent(url, low, span))
            places += [(url, held + at - low, *rest) for at, *rest in cuts]
            held += span
        tokens, sentences, words, *_ = read_tokens(extents)
        return [
            (
                Window(tokens[at : at + n], sentences[at : at + n], words[at : at + n], source),
                (url, d),
            )
            for url, at, n, d, source in places
        ]

    def split_tail(self, other: "Listed", share: float) -> tuple["Listed", "Listed"]:
        whole = Stream(self.cuts.extents + other.cuts.extents)
        total = len(whole)
        cut = max(1, total - max(1, round(share * total)))
        return Listed(whole.part(0, cut), self.stride), Listed(whole.part(cut, total), self.stride)
