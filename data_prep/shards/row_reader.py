"""Reads a few rows of a block by byte range, so that a worker fetches little but its own."""

import io
import struct
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from data_prep.io import ranges, storage
from data_prep.objectives.base import Row
from data_prep.shards import tars
from data_prep.shards.tars import Shard

_ZIP_ENTRY = struct.Struct("<4s22xHH")
_HEAD_BYTES = 256
"""Enough for an array's zip header and its `.npy` header."""


class _Array(NamedTuple):
    """A stored array with one entry for each row of a block."""

    url: str
    offset: int
    dtype: np.dtype
    width: int

    def read(self, span: range) -> np.ndarray:
        size = self.width * self.dtype.itemsize
        start, stop = (self.offset + row * size for row in (span.start, span.stop))
        values = np.frombuffer(storage.read(self.url, start, stop), self.dtype)
        return values.reshape(len(span), self.width)


class RowReader:
    def __init__(self, folder: str, shards_are_alike: bool) -> None:
        """If all shards have the same fields and widths, their headers are read only once."""
        self._folder = folder
        self._shards_are_alike = shards_are_alike
        self._layouts: dict[tuple[object, ...], dict[str, _Array]] = {}
        self._without_table: set[str] = set()

    def read(self, shard: Shard, block: int, wanted: Sequence[int]) -> list[Row]:
        """These rows of a block. It is read whole if they are half of it, or seem damaged."""
        if 2 * len(wanted) < shard.rows_in(block):
            with suppress(FileNotFoundError, ValueError, struct.error):
                found = self._by_range(shard, block, sorted(wanted))
                return [found[row] for row in wanted]
        rows = tars.read_block(self._folder, shard, block)
        return [rows[row] for row in wanted]

    def _by_range(self, shard: Shard, block: int, wanted: list[int]) -> dict[int, Row]:
        arrays = self._arrays(shard, block)
        fields = [name for name in arrays if not name.endswith("_length")]
        around = range(wanted[0], wanted[-1] + 1)
        spans = _spans(wanted)
        requests = [(name, span) for name in fields for span in spans]
        if shard.name in self._without_table:
            requests += [(f"{name}_length", around) for name in fields]
        else:
            width = len(fields) + 1
            url = storage.join(self._folder, shard.table)
            arrays["table"] = _Array(url, 4 * width * block * shard.block_rows, tars.TABLE, width)
            requests.append(("table", around))
        try:
            read = list(ranges.each(lambda r: arrays[r[0]].read(r[1]), requests, self._folder))
        except FileNotFoundError:
            if shard.name in self._without_table:
                raise
            self._without_table.add(shard.name)
            return self._by_range(shard, block, wanted)
        stored: dict[int, dict[str, np.ndarray]] = {row: {} for row in around}
        for (name, span), values in zip(requests, read, strict=True):
            for row, entry in zip(span, values, strict=True):
                stored[row][name] = entry
        return {row: _checked(stored[row], fields) for row in wanted}

    def _arrays(self, shard: Shard, block: int) -> dict[str, _Array]:
        url = storage.join(self._folder, shard.name)
        start = block * shard.block_bytes
        key = (self._shards_are_alike or shard.name, shard.block_bytes, shard.rows_in(block))
        if key not in self._layouts:
            self._layouts[key] = _layout(url, start)
        layout = self._layouts[key].items()
        return {name: _Array(url, start + a.offset, a.dtype, a.width) for name, a in layout}


def _layout(url: str, start: int) -> dict[str, _Array]:
    """The arrays of the block that begins here, with their offsets in that block."""
    arrays: dict[str, _Array] = {}
    offset = tarfile.BLOCKSIZE
    while True:
        head = io.BytesIO(storage.read(url, start + offset, start + offset + _HEAD_BYTES))
        signature, name_bytes, extra_bytes = _ZIP_ENTRY.unpack(head.read(_ZIP_ENTRY.size))
        if signature == b"PK\1\2" and arrays:  # the zip's directory
            return arrays
        name = head.read(name_bytes).decode().removesuffix(".npy")
        head.read(extra_bytes)
        np.lib.format.read_magic(head)
        shape, _, dtype = np.lib.format.read_array_header_1_0(head)
        array = _Array(url, offset + head.tell(), dtype, shape[1] if len(shape) > 1 else 1)
        arrays[name] = array
        offset = array.offset + shape[0] * array.width * dtype.itemsize


def _spans(wanted: list[int]) -> list[range]:
    """Few spans that cover these sorted rows, and at most half as many others."""
    spare = len(wanted) // 2
    cuts = []
    for before, after in sorted(pairwise(wanted), key=lambda pair: pair[1] - pair[0]):
        spare -= after - before - 1
        if spare < 0:
            cuts += [before + 1, after]
    ends = [wanted[0], *sorted(cuts), wanted[-1] + 1]
    return [range(start, stop) for start, stop in zip(ends[::2], ends[1::2], strict=True)]


def _checked(stored: dict[str, np.ndarray], fields: list[str]) -> Row:
    """One row without its padding. Raises ValueError unless it is sound."""
    padded = [stored[name] for name in fields]
    if "table" in stored:
        *lengths, checksum = stored["table"].tolist()
        [found] = tars.row_checksums(stored["table"][None, :-1], [row[None] for row in padded])
        is_sound = found == checksum
    else:
        lengths = [int(stored[f"{name}_length"][0]) for name in fields]
        pairs = zip(padded, lengths, strict=True)
        is_sound = all(n <= len(values) and not values[n:].any() for values, n in pairs)
    if not is_sound:
        raise ValueError("a row is damaged")
    named = zip(fields, padded, lengths, strict=True)
    return {name: values[:length].astype(np.int64) for name, values, length in named}
