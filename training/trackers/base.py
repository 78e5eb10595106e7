"""What a tracker does, and how one appends to a file on any storage."""

import time
from abc import ABC, abstractmethod
from typing import Any, Literal

from data_prep.io import storage
from data_prep.io.run_paths import RunPaths

Record = dict[str, Any]
Ending = Literal["finished", "failed", "killed"]
"""How a command's training has ended. It is killed by Ctrl-C or a signal."""

PART_BYTES = 64 << 10
_UPLOAD_EVERY_S = 5


def numbers_in(record: Record) -> dict[str, float]:
    """The fields that can be drawn as a curve over the steps. Each layer's load is one."""
    loads = {f"expert_load/{n}": each for n, each in enumerate(record.get("expert_load", ()))}
    return loads | {k: v for k, v in record.items() if isinstance(v, int | float) and k != "step"}


class Tracker:
    def __init__(self, run: RunPaths) -> None:
        self._run = run

    def start(self, step: int) -> None:
        """Go on after this step, and forget what a stopped run logged beyond it."""

    def log(self, record: Record) -> None:
        """Record the metrics of the step `record["step"]`."""

    def flush(self) -> None:
        """Make all that was logged durable. It is called before each checkpoint counts."""

    def close(self, ending: Ending) -> None:
        """End this command's part of the record."""


class FileTracker(Tracker, ABC):
    """Appends to a local file. Remote storage cannot append, so it gets the file in parts.

    The newest part is uploaded now and then. Nothing is uploaded at the close, since the steps
    after the last checkpoint will be taken again.
    """

    @abstractmethod
    def _next_part(self, size: int) -> str:
        """The URL of the part that follows a full one of this size."""

    def _open(self, url: str, content: bytes) -> None:
        """Go on in this file, which holds `content` if it is remote."""
        self._url, self._is_local = url, storage.is_local(url)
        self._content, self._is_stored, self._due = bytearray(content), True, 0.0

    def _append(self, content: bytes) -> None:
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
