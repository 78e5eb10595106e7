"""A split's tokens as numbered windows: at fixed distances, or where the objective cut them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from data_prep import ranges, storage
from data_prep.noise.base import Cut, Window
from data_prep.stream import Extent, Stream, read_tokens

Found = tuple[Window, object]
"""A window, and something that differs between documents where that is known."""

_RECORD = np.dtype([(field, "<u8") for field in (*Cut._fields, "source")])


class Windows(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def stride(self) -> int:
        """The most tokens that a row adds."""

    def read(self, first: int, end: int) -> list[Found]: ...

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

    def read(self, first: int, end: int) -> list[Found]:
        whole = read_tokens(self.stream, first * self.stride, (end - 1) * self.stride + self.length)
        starts = range(0, (end - first) * self.stride, self.stride)
        return [(whole.part(slice(start, start + self.length)), None) for start in starts]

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

    def read(self, first: int, end: int) -> list[Found]:
        found: list[Found] = []
        for url, start, count in self.cuts.part(first, end).extents:
            size = _RECORD.itemsize
            content = ranges.read(cuts_url(url), start * size, (start + count) * size)
            cuts = np.frombuffer(content, _RECORD).tolist()
            low, span = cuts[0][0], cuts[-1][0] + cuts[-1][1] - cuts[0][0]
            whole = read_tokens(Stream([Extent(url, low, span)]), 0, span)
            for at, length, document, source in cuts:
                window = whole.part(slice(at - low, at - low + length))._replace(source=source)
                found.append((window, (url, document)))
        return found

    def split_tail(self, other: "Listed", share: float) -> tuple["Listed", "Listed"]:
        whole = Stream(self.cuts.extents + other.cuts.extents)
        total = len(whole)
        cut = max(1, total - max(1, round(share * total)))
        return Listed(whole.part(0, cut), self.stride), Listed(whole.part(cut, total), self.stride)
