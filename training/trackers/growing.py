"""A file that grows with each step. Remote storage cannot append, so it gets parts."""

import time
from collections.abc import Callable

from data_prep.io import storage

PART_BYTES = 64 << 10
_UPLOAD_EVERY_S = 5


class GrowingFile:
    """Appends to a local file. A remote one is uploaded now and then, until it is a full part."""

    def __init__(self, url: str, content: bytes, next_part: Callable[[int], str]) -> None:
        """A remote file holds `content`. Given a full part's size, `next_part` names the next."""
        self._url = url
        self._is_local = storage.is_local(url)
        self._content = bytearray(content)
        self._next_part = next_part
        self._is_stored = True
        self._due = 0.0

    def write(self, content: bytes) -> None:
        if self._is_local:
            with open(storage.absolute(self._url), "ab") as file:
                file.write(content)
            return
        if len(self._content) >= PART_BYTES:
            self.flush()
            self._url = self._next_part(len(self._content))
            self._content.clear()
        self._content += content
        self._is_stored = False
        if time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        if self._is_local:
            storage.sync(storage.absolute(self._url))
        elif not self._is_stored:
            storage.write(self._url, bytes(self._content))
            self._is_stored = True
            self._due = time.monotonic() + _UPLOAD_EVERY_S
