"""A local folder that passes for remote storage, as `counted://PATH`, and counts its use."""

import os
import shutil
import threading
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import fsspec

_LOCAL = fsspec.filesystem("file")
_lock = threading.Lock()


@dataclass
class Cost:
    requests: int = 0
    bytes: int = 0
    """Sent and received."""
    memory: int = 0
    """The peak of what Python and NumPy allocated."""


_total = Cost()


def _count(size: int = 0) -> None:
    with _lock:
        _total.requests += 1
        _total.bytes += size


class CountedFileSystem(fsspec.AbstractFileSystem):
    protocol = "counted"
    root_marker = "/"

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        content = b""
        try:
            content = _LOCAL.cat_file(path, start, end)
            return content
        finally:
            _count(len(content))

    def put_file(self, source: str, path: str, **_: Any) -> None:
        _count(os.path.getsize(source))
        shutil.copyfile(source, path)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        _count()
        return _LOCAL.info(path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        _count()
        return _LOCAL.ls(path, detail)

    def rm_file(self, path: str) -> None:
        _count()
        os.unlink(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        os.makedirs(path, exist_ok=exist_ok)


fsspec.register_implementation("counted", CountedFileSystem, clobber=True)


@contextmanager
def counting() -> Iterator[Cost]:
    """Yield a cost, which is filled in when the block ends."""
    cost = Cost(-_total.requests, -_total.bytes)
    tracemalloc.start()
    try:
        yield cost
        cost.memory = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    cost.requests += _total.requests
    cost.bytes += _total.bytes
