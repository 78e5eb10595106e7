"""Temporary folders that a killed process does not leave behind for good."""

import atexit
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_PREFIX = "lacuna-tmp-"


@contextmanager
def folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=own(), ignore_cleanup_errors=True) as path:
        yield path


@cache
def own() -> str:
    """This process's folder. Its lock, which the system frees, tells others that it is in use."""
    sweep()
    path = tempfile.mkdtemp(prefix=_PREFIX)
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX)
    Path(path, "locked").touch()
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def sweep() -> None:
    """Remove the folders of processes that have ended."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if path.stat().st_uid == os.getuid() and (path / "locked").exists():
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
                finally:
                    os.close(descriptor)


def clear() -> None:
    """Delete this process's folder, before it ends without running its exit handlers."""
    if own.cache_info().currsize:
        shutil.rmtree(own(), ignore_errors=True)
    sweep()
