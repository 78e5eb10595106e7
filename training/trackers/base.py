"""What a tracker does, and a file that it can append to in any storage."""

import posixpath
import time
from typing import Any, Protocol

from data_prep.io import scratch, storage

Record = dict[str, Any]

_UPLOAD_EVERY_S = 5


class Tracker(Protocol):
    def start(self, step: int) -> None:
        """Go on after this step, and forget what a stopped run logged beyond it."""

    def log(self, record: Record) -> None:
        """Record the metrics of the step `record["step"]`."""

    def flush(self) -> None:
        """Make all that was logged durable. It is called before each checkpoint counts."""


class GrowingFile:
    """Remote storage cannot append, so it gets the whole of a local copy now and then."""

    def __init__(self, url: str, start: bytes) -> None:
        self._url = url
        self._is_local = storage.is_local(url)
        self._due = 0.0
        copy = storage.join(scratch.own(), posixpath.basename(url))
        self._path = storage.absolute(url) if self._is_local else copy
        storage.write(self._path, start)

    def write(self, content: bytes) -> None:
        with open(self._path, "ab") as file:
            file.write(content)
        if not self._is_local and time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        if self._is_local:
            return storage.sync(self._path)
        began = time.monotonic()
        storage.upload(self._path, self._url)
        took = time.monotonic() - began
        self._due = began + took + min(max(_UPLOAD_EVERY_S, 20 * took), 60 * _UPLOAD_EVERY_S)
