"""A run's `logits/` folder: what a causal teacher predicts at the targets of the shards' rows.

A part holds some rows of one block. Its name has the shard's checksum, the block's number and a bit
for each of those rows, so a listing tells what is stored, and no part can serve other rows. It has
the 64-bit offset of each row and of the end, and then each row's CRC-32 and its 32-bit words.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.io import ownership, ranges, storage
from data_prep.shards.tars import Shard
from training.checkpoint import imported
from training.data.order import Place
from training.job.train_job import TrainJob

VERSION = 1
_INDEX = "logits.json"
_PART = re.compile(r"([0-9a-f]{16}-\d{6,})-([0-9a-f]+)\.logits")
FOLDER = ownership.Folder(
    rf"logits\.json|{_PART.pattern}",
    lambda url: ownership.is_json_with(storage.join(url, _INDEX), "version", "teacher"),
    _INDEX,
)


def _index(job: TrainJob) -> dict[str, Any]:
    """All that the logits of a row depend on."""
    assert job.teacher
    return {
        "version": VERSION,
        "teacher": imported.digest(job.teacher.folder),
        "temperature": job.teacher.settings.temperature,
        "pieces": job.arch.vocab_size,
        "mask_documents": job.mask_documents,
    }


def differences(folder: str, job: TrainJob) -> list[str] | None:
    """What a folder's logits were made with that the job has otherwise. None if it has none."""
    if not FOLDER.recognises(folder):
        return None
    stored = storage.read_json(storage.join(folder, _INDEX), newest=VERSION)
    return [key for key, value in _index(job).items() if stored.get(key) != value]


def begin(folder: str, job: TrainJob) -> None:
    """Make the folder ready for this job's logits. Those of another teacher are deleted."""
    if differences(folder, job) != []:
        FOLDER.begin(folder)
        storage.write_json(storage.join(folder, _INDEX), _index(job))
        FOLDER.finish(folder)
    storage.remove_partials(folder)


def copy_parts(source: str, target: str) -> None:
    """Give a folder the parts that it lacks of another with the same index."""

    def copy(name: str) -> None:
        storage.copy(storage.join(source, name), storage.join(target, name))

    names = set(filter(_PART.fullmatch, storage.names(source))) - set(storage.names(target))
    list(ranges.each(copy, sorted(names), target))


class StoredLogits:
    """The parts that a folder had when this was made."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._masks: dict[str, list[int]] = {}
        for match in filter(None, map(_PART.fullmatch, storage.names(folder))):
            self._masks.setdefault(match[1], []).append(int(match[2], 16))
        self._offsets = lru_cache(256)(self._read_offsets)

    def rows_of(self, shards: Iterable[Shard]) -> int:
        """How many of their rows have logits."""
        names = (_name(shard, block) for shard in shards for block in range(shard.blocks))
        return sum(mask.bit_count() for name in names for mask in self._masks.get(name, ()))

    def lacking(self, shard: Shard, block: int, rows: Iterable[int]) -> list[int]:
        return sorted(row for row in rows if not self._mask_with(shard, block, row))

    def read(self, places: Sequence[Place]) -> Iterator[np.ndarray]:
        """The words of each of these rows."""
        return ranges.each(self._read_row, places, self._folder)

    def _mask_with(self, shard: Shard, block: int, row: int) -> int:
        return next((m for m in self._masks.get(_name(shard, block), ()) if m >> row & 1), 0)

    def _read_offsets(self, url: str, rows: int) -> list[int]:
        return np.frombuffer(storage.read(url, 0, 8 * rows + 8), "<u8", rows + 1).tolist()

    def _read_row(self, place: Place) -> np.ndarray:
        mask = self._mask_with(place.shard, place.block, place.row)
        url = _url(self._folder, place.shard, place.block, mask)
        number = (mask % (1 << place.row)).bit_count()
        try:
            start, end = self._offsets(url, mask.bit_count())[number : number + 2]
            content = storage.read(url, start, end) if start < end < start + (1 << 30) else b""
            if content[:4] == _checksum(content[4:], place.row):
                return np.frombuffer(content, "<i4", offset=4)
        except (FileNotFoundError, ValueError, OverflowError):
            pass
        raise InputError(
            f"the teacher's logits in {url} are damaged or gone. Delete that file, also from any "
            "run that lent it, and the same command computes them again."
        )


def write_part(folder: str, shard: Shard, block: int, rows: dict[int, np.ndarray]) -> None:
    """Store the words of some rows of a block, by their numbers in it."""
    words = {row: rows[row].astype("<i4").tobytes() for row in sorted(rows)}
    contents = [_checksum(content, row) + content for row, content in words.items()]
    offsets = np.array([*accumulate(map(len, contents), initial=8 * len(rows) + 8)], "<u8")
    url = _url(folder, shard, block, sum(1 << row for row in rows))
    storage.write(url, b"".join([offsets.tobytes(), *contents]))


def _checksum(content: bytes, row: int) -> bytes:
    return zlib.crc32(content, row + 1).to_bytes(4, "little")


def _name(shard: Shard, block: int) -> str:
    return f"{shard.sha256[:16]}-{block:06d}"


def _url(folder: str, shard: Shard, block: int, mask: int) -> str:
    return storage.join(folder, f"{_name(shard, block)}-{mask:x}.logits")
