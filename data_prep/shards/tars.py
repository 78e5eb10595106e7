"""The shard format: a WebDataset tar of `.npz` members, each a block of padded rows.

All full blocks of a shard take the same number of bytes, so any row is found by arithmetic.
A table beside each tar holds each row's lengths and checksum, for readers of single rows.
"""

import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.objectives.base import Row
from data_prep.streams import batched

BLOCK_ROWS = 64
TABLE = np.dtype("<u4")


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
        return _table_of(self.name)

    def rows_in(self, block: int) -> int:
        return min(self.block_rows, self.rows - block * self.block_rows)


def _table_of(name: str) -> str:
    return f"{name.removesuffix('.tar')}.rows"


def _key(name: str, block: int) -> str:
    return f"{name.removesuffix('.tar')}-{block:06d}"


def write_shard(
    folder: str, name: str, rows: Iterable[Row], widths: dict[str, int], limit: int
) -> Shard:
    """Write rows whose fields fit `widths`, and whose numbers are all below `limit`."""
    dtype = np.dtype("<u2" if limit <= 1 << 16 else "<u4")
    count = block_bytes = 0
    table = []
    with storage.writing(storage.join(folder, name)) as path:
        # Not `webdataset.TarWriter`: importing it loads torch into every Beam worker.
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
            for block in batched(rows, BLOCK_ROWS):
                content, entries = _pack(block, widths, dtype)
                table.append(entries)
                member = tarfile.TarInfo(_key(name, count // BLOCK_ROWS) + ".npz")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
                block_bytes = block_bytes or tar.offset
                count += len(block)
        storage.write(storage.join(folder, _table_of(name)), b"".join(table))
        return Shard(name, count, BLOCK_ROWS, block_bytes, storage.size(path), storage.sha256(path))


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
        if member.name != _key(shard.name, block) + ".npz":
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
