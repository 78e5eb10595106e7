"""Reads a checkpoint's weights one at a time, without a request for each piece of each."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from data_prep.io import scratch, storage
from training.checkpoint.checkpoints import Checkpoint
from training.checkpoint.reading import Target
from training.families.weight_mapping import ReadWeight

DISK_BYTES = 4 << 30
"""So much of a remote checkpoint is fetched to the local disk at once."""


@contextmanager
def read_ahead(saved: Checkpoint, order: Sequence[str]) -> Iterator[ReadWeight]:
    """Yield a reader that is quickest if the weights are asked for in this order."""
    with scratch.folder() as folder:
        yield _Reader(saved, list(order), folder)


class _Reader:
    def __init__(self, saved: Checkpoint, order: list[str], folder: str) -> None:
        self._saved = saved
        self._to_come = order
        self._folder = folder
        self._in_memory: dict[str, np.ndarray] = {}
        self._on_disk: dict[str, str] = {}

    def __call__(self, name: str) -> np.ndarray:
        if name in self._to_come:
            del self._to_come[: self._to_come.index(name) + 1]
        if name not in self._in_memory and name not in self._on_disk:
            self._fetch(name)
        if name in self._in_memory:
            return self._in_memory[name]
        return np.fromfile(self._on_disk[name], np.float32).reshape(self._saved.shapes[name])

    def _fetch(self, name: str) -> None:
        saved = self._saved
        if storage.is_local(saved.folder):
            largest = max(saved.whole(each).size for each in saved.shapes)
            self._in_memory.clear()
            self._in_memory = saved.weights(self._next(name, 4 * largest))
            return
        for path in self._on_disk.values():
            os.unlink(path)
        names = self._next(name, DISK_BYTES)
        self._on_disk = {each: os.path.join(self._folder, each) for each in names}
        saved.fill(
            Target(each, "weight", saved.whole(each), partial(_write_at, path))
            for each, path in self._on_disk.items()
        )

    def _next(self, name: str, room: int) -> list[str]:
        """This weight, and as many of the next as fit with it in so many bytes."""
        names: list[str] = []
        for each in dict.fromkeys([name, *self._to_come]):
            room -= 4 * self._saved.whole(each).size
            if names and room < 0:
                break
            names.append(each)
        return names


def _write_at(path: str, at: int, values: np.ndarray) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(4 * at)
        file.write(values.data)
