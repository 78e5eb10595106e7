"""Many small reads of files that never change."""

import os
import threading
import uuid
from functools import cache

from data_prep import scratch, storage

_COPIED_BYTES = 1 << 30
"""Remote files are copied to the local disk up to this much; the rest are read where they are."""

_lock = threading.Lock()
_copied = 0


def read(url: str, start: int, end: int) -> bytes:
    with _lock:
        path = _local(url)
    if path is None:
        return storage.read(url, start, end)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, end - start, start)
    finally:
        os.close(descriptor)


@cache
def _local(url: str) -> str | None:
    global _copied
    if storage.is_local(url):
        return storage.absolute(url)
    if _copied >= _COPIED_BYTES or (_copied := _copied + storage.size(url)) > _COPIED_BYTES:
        return None
    storage.download(url, path := storage.join(scratch.own(), uuid.uuid4().hex))
    return path
