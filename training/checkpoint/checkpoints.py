"""The checkpoint format: flat pieces of each tensor in safetensors files, and their index.

A piece says where in its parameter it lies, so any number of workers at any ZeRO stage can read
what any other wrote. The index is written last, and only then does a checkpoint count.
"""

import json
import math
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from data_prep.errors import InputError
from data_prep.io import ownership, storage

VERSION = 1
INDEX = "checkpoint.json"
FILES = r"checkpoint\.json|worker-\d{5,}\.safetensors"


def _looks_like_a_checkpoint(folder: str) -> bool:
    """Whether any of its files starts as an index or a worker's file does."""
    names = filter(re.compile(FILES).fullmatch, storage.names(folder))
    heads = (storage.read(storage.join(folder, name), 0, 256) for name in names)
    return any(re.match(rb'\{"version": \d+, "step"|(?s:.{8})\{"[\w.]+/', head) for head in heads)


_FOLDER = ownership.Folder(FILES, _looks_like_a_checkpoint, INDEX)


class DamagedError(InputError):
    """A checkpoint is incomplete, or differs from its index."""


@dataclass(frozen=True)
class Stored:
    """Where one piece of a tensor is stored."""

    file: str
    offset: int
    """In bytes, from the start of the file."""
    start: int
    """In values, from the start of the flattened tensor."""
    count: int
    crc32: int


def folder_of(root: str, step: int) -> str:
    return storage.join(root, f"step-{step:08d}")


def steps_in(root: str) -> list[int]:
    """The steps of all checkpoints, complete or not, oldest first."""
    matches = (re.fullmatch(r"step-(\d{8,})", name) for name in storage.names(root))
    return sorted(int(match[1]) for match in matches if match)


def stage_pieces(
    folder: str, rank: int, pieces: dict[str, tuple[int, np.ndarray]]
) -> Callable[[], dict[str, Stored]]:
    """Copy one worker's (start, values) for each `parameter/kind` to a local file.

    The values may then change. The function that is returned does the slow rest.
    """
    file = f"worker-{rank:05d}.safetensors"
    spans = {key: (start, len(values)) for key, (start, values) in pieces.items()}
    with ExitStack() as stack:
        path = stack.enter_context(storage.writing(storage.join(folder, file)))
        write_tensors({key: values for key, (_, values) in pieces.items()}, path)
        writing = stack.pop_all()

    def finish() -> dict[str, Stored]:
        stored = {}
        with writing, open(path, "rb") as written:
            size = int.from_bytes(written.read(8), "little")
            header = json.loads(written.read(size))
            for key, (start, count) in spans.items():
                offset = 8 + size + header[key]["data_offsets"][0]
                written.seek(offset)
                stored[key] = Stored(file, offset, start, count, _crc(written, 4 * count))
        return stored

    return finish


def write_tensors(tensors: dict[str, np.ndarray], path: str, **metadata: str) -> None:
    """Write a safetensors file. A full disk raises OSError, as for any other file."""
    try:
        save_file(tensors, path, metadata or None)
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise


def _crc(file: BinaryIO, size: int) -> int:
    crc = 0
    for done in range(0, size, 1 << 20):
        crc = zlib.crc32(file.read(min(1 << 20, size - done)), crc)
    return crc


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    step: int
    tokens_seen: int
    skipped: int
    """Steps left out for a gradient that was not finite."""
    counters: dict[str, Any]
    shards: str
    """The digest of the shards that it was trained on."""
    shapes: dict[str, list[int]]
    pieces: dict[str, list[Stored]]

    def commit(self) -> None:
        index = {"version": VERSION, **asdict(self)}
        del index["folder"]
        storage.write(
            storage.join(self.folder, INDEX), json.dumps(index | {"crc32": _checksum(index)})
        )

    @classmethod
    def open(cls, root: str, step: int) -> "Checkpoint":
        folder = folder_of(root, step)
        url = storage.join(folder, INDEX)
        try:
            index = json.loads(storage.read(url))
            if index["version"] > VERSION:
                storage.check_version(url, index, VERSION)
            if index.pop("crc32") != _checksum(index) or index["step"] != step:
                raise ValueError
        except FileNotFoundError:
            raise DamagedError(f"the checkpoint {folder} is incomplete") from None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(f"the checkpoint {folder} has a damaged {INDEX}") from None
        del index["version"]
        index["pieces"] = {k: [Stored(**p) for p in ps] for k, ps in index["pieces"].items()}
        return cls(folder, **index)

    def read(self, key: str, start: int, count: int) -> np.ndarray:
        """Read a range of the flattened tensor `parameter/kind`."""
        values = np.empty(count, np.float32)
        for piece in self.pieces[key]:
            low, high = max(start, piece.start), min(start + count, piece.start + piece.count)
            if low < high:
                whole = self._read(key, piece)
                values[low - start : high - start] = whole[low - piece.start : high - piece.start]
        return values

    def weight(self, name: str) -> np.ndarray:
        shape = self.shapes[name]
        return self.read(f"{name}/weight", 0, math.prod(shape)).reshape(shape)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: self.weight(name) for name in self.shapes}

    @property
    def files(self) -> dict[str, int]:
        """The size of each of its files."""
        sizes: dict[str, int] = {}
        for piece in (piece for pieces in self.pieces.values() for piece in pieces):
            sizes[piece.file] = max(sizes.get(piece.file, 0), piece.offset + 4 * piece.count)
        return sizes

    def verify_sizes(self) -> None:
        found = storage.sizes(self.folder)
        for file, size in self.files.items():
            if file not in found:
                raise DamagedError(f"the checkpoint {self.folder} lacks {file}")
            if found[file] != size:
                raise DamagedError(f"the checkpoint {self.folder} is damaged in {file} (its size)")

    def verify(self) -> None:
        for key, pieces in self.pieces.items():
            for piece in pieces:
                self._read(key, piece)

    def _read(self, key: str, piece: Stored) -> np.ndarray:
        url = storage.join(self.folder, piece.file)
        try:
            content = storage.read(url, piece.offset, piece.offset + 4 * piece.count)
        except FileNotFoundError:
            raise DamagedError(f"the checkpoint {self.folder} lacks {piece.file}") from None
        if len(content) != 4 * piece.count or zlib.crc32(content) != piece.crc32:
            raise DamagedError(f"the checkpoint {self.folder} is damaged in {piece.file} ({key})")
        return np.frombuffer(content, "<f4")


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def merge(written: Iterable[dict[str, Stored]]) -> dict[str, list[Stored]]:
    pieces: dict[str, list[Stored]] = {}
    for worker in written:
        for key, piece in worker.items():
            pieces.setdefault(key, []).append(piece)
    return pieces


def is_complete(root: str, step: int) -> bool:
    return storage.exists(storage.join(folder_of(root, step), INDEX))


def latest_valid(
    root: str, note: Callable[[str], None], unread: Callable[[Checkpoint], bool] = lambda _: False
) -> Checkpoint | None:
    """The checkpoint to go on from. Each newer one that is damaged is named.

    Where `unread` returns true for a checkpoint, only the sizes of its files are checked.
    """
    damaged = None
    for step in reversed(steps_in(root)):
        try:
            checkpoint = Checkpoint.open(root, step)
            checkpoint.verify_sizes()
            if not unread(checkpoint):
                checkpoint.verify()
            return checkpoint
        except DamagedError as error:
            note(f"Passing over step {step}: {error}.")
            if is_complete(root, step):
                damaged = error
    if damaged:
        raise InputError(
            f"{damaged}, and no older one is sound. Restore it, or delete {root} to start again."
        )
    if steps_in(root):
        note("No checkpoint was ever completed, so training starts again from step 0.")
    return None


def check(root: str, step: int) -> None:
    """Raise if files of the user's lie under the names of this step's checkpoint."""
    _FOLDER.check(folder_of(root, step))


def remove(root: str, step: int) -> None:
    """Delete a checkpoint, unless it is too damaged to be known as one."""
    folder = folder_of(root, step)
    if _FOLDER.is_ours(folder):
        _FOLDER.remove(folder)


def set_aside(root: str, step: int, new_root: str) -> None:
    """Move a checkpoint's files, however damaged they are."""
    anything = replace(_FOLDER, recognises=lambda _: True)
    anything.move(folder_of(root, step), folder_of(new_root, step))


def prune(root: str, newest: int, keep: int, milestones: Collection[int]) -> None:
    """Keep the milestones, and `keep` complete checkpoints up to step `newest`."""
    for step in reversed([step for step in steps_in(root) if step <= newest]):
        if keep and is_complete(root, step):
            keep -= 1
        elif step not in milestones:
            remove(root, step)
