"""The shard format: a WebDataset tar of `.npz` members, each a block of padded rows.

All full blocks of a shard take the same number of bytes, so any row is found by arithmetic.
A table beside each tar holds each row's lengths and checksum, for readers of single rows.
"""

import io
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from data_prep.errors import InputError
from data_prep.io import ranges, storage
from data_prep.objectives.base import Row
from data_prep.streams import batched

BLOCK_ROWS = 64
TABLE = np.dtype("<u4")
_ZIP_ENTRY = struct.Struct("<4s22xHH")
_HEAD_BYTES = 256
"""Enough for an array's zip header and its `.npy` header."""


@dataclass(frozen=True)
class Shard:
    name: str
    rows: int
    block_rows: int
    block_bytes: int
    """From the start of one tar member's header to the next."""
    size: int
    sha256: str

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows)

    @property
    def table(self) -> str:
        return f"{self.name.removesuffix('.tar')}.rows"

    def rows_in(self, block: int) -> int:
        return min(self.block_rows, self.rows - block * self.block_rows)


def _member_name(name: str, block: int) -> str:
    return f"{name.removesuffix('.tar')}-{block:06d}.npz"


def write_shard(
    folder: str, name: str, rows: Iterable[Row], widths: dict[str, int], limit: int
) -> Shard:
    """Write rows whose fields fit `widths`, and whose numbers are all below `limit`."""
    dtype = np.dtype("<u2" if limit <= 1 << 16 else "<u4")
    count = stride = 0
    table = []
    with storage.writing(storage.join(folder, name)) as path:
        # Not `webdataset.TarWriter`: importing it loads torch into every Beam worker.
        with tarfile.TarFile(path, "w", format=tarfile.USTAR_FORMAT, copybufsize=1 << 24) as tar:
            for block in batched(rows, BLOCK_ROWS):
                content, entries = _pack(block, widths, dtype)
                table.append(entries)
                member = tarfile.TarInfo(_member_name(name, count // BLOCK_ROWS))
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
                stride = stride or tar.offset
                count += len(block)
        shard = Shard(name, count, BLOCK_ROWS, stride, storage.size(path), storage.sha256(path))
        storage.write(storage.join(folder, shard.table), b"".join(table))
    return shard


def _pack(rows: list[Row], widths: dict[str, int], dtype: np.dtype) -> tuple[bytes, bytes]:
    """A block, and its part of the table."""
    arrays: dict[str, np.ndarray] = {}
    for field, width in widths.items():
        values = [row[field] for row in rows]
        lengths = np.array(list(map(len, values)), "<u4")
        padded = np.zeros((len(rows), width), dtype)
        for index, each in enumerate(values):
            padded[index, : len(each)] = each
        arrays |= {field: padded, f"{field}_length": lengths}
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    lengths = np.stack([arrays[f"{field}_length"] for field in widths], 1)
    checksums = row_checksums(lengths, [arrays[field] for field in widths])
    return content.getvalue(), np.column_stack([lengths, checksums]).tobytes()


def row_checksums(lengths: np.ndarray, padded: list[np.ndarray]) -> np.ndarray:
    """For each row, the CRC-32 of its fields' lengths and then of its padded fields."""
    rows = np.hstack([array.view(np.uint8) for array in (lengths, *padded)])
    return np.fromiter(map(zlib.crc32, rows), TABLE)


def read_block(folder: str, shard: Shard, block: int) -> list[Row]:
    """A block's rows, by one ranged read. Its name and its checksums are verified."""
    url = storage.join(folder, shard.name)
    try:
        start = block * shard.block_bytes
        content = storage.read(url, start, start + shard.block_bytes)
        member = tarfile.TarInfo.frombuf(content[: tarfile.BLOCKSIZE], "ascii", "strict")
        if member.name != _member_name(shard.name, block):
            raise ValueError(f"it holds {member.name}")
        body = content[tarfile.BLOCKSIZE : tarfile.BLOCKSIZE + member.size]
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            arrays = {
                name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
                for name in archive.namelist()
            }
        fields = {
            field: (array.astype(np.int64), arrays[f"{field}_length"].tolist())
            for field, array in arrays.items()
            if not field.endswith("_length")
        }
        count = len(arrays["original"])
    except (FileNotFoundError, KeyError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise damaged(url, f"block {block}: {error}") from None
    return [
        {field: array[index, : lengths[index]] for field, (array, lengths) in fields.items()}
        for index in range(count)
    ]


def damaged(url: str, cause: str) -> InputError:
    return InputError(
        f"the shard {url} is damaged ({cause}). Restore it, or delete the shards folder and run "
        "again: the same corpus gives the same shards."
    )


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
    """Reads a few rows of a block by byte range, so that a worker fetches little but its own."""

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
                return self._by_range(shard, block, wanted)
        rows = read_block(self._folder, shard, block)
        return [rows[row] for row in wanted]

    def _by_range(self, shard: Shard, block: int, wanted: Sequence[int]) -> list[Row]:
        arrays = self._arrays(shard, block)
        fields = [name for name in arrays if not name.endswith("_length")]
        around, spans = range(min(wanted), max(wanted) + 1), _spans(sorted(wanted))
        requests = [(name, span) for name in fields for span in spans]
        if shard.name in self._without_table:
            requests += [(f"{name}_length", around) for name in fields]
        else:
            width = len(fields) + 1
            url = storage.join(self._folder, shard.table)
            arrays["table"] = _Array(url, 4 * width * block * shard.block_rows, TABLE, width)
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
        return [_checked(stored[row], fields) for row in wanted]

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
        [found] = row_checksums(stored["table"][None, :-1], [row[None] for row in padded])
        is_sound = found == checksum
    else:
        lengths = [int(stored[f"{name}_length"][0]) for name in fields]
        pairs = zip(padded, lengths, strict=True)
        is_sound = all(n <= len(values) and not values[n:].any() for values, n in pairs)
    if not is_sound:
        raise ValueError("a row is damaged")
    named = zip(fields, padded, lengths, strict=True)
    return {name: values[:length].astype(np.int64) for name, values, length in named}
