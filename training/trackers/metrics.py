"""`metrics.jsonl`: one line for each step; and the same for TensorBoard."""

import json
import math
import posixpath
import time
from contextlib import suppress
from typing import Any

from data_prep.io import ownership, scratch, storage
from training.trackers import tensorboard

Record = dict[str, Any]

FILE = ownership.File(lambda url: ownership.is_json_lines_with(url, "step", "batch", "step_s"))
_UPLOAD_EVERY_S = 5


def read_metrics(url: str) -> list[Record]:
    """The whole lines; a killed run may have left half of one."""
    records = []
    for line in storage.read(url).splitlines() if storage.exists(url) else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


class _Growing:
    """Remote storage cannot append, so it gets the whole of a local copy now and then."""

    def __init__(self, url: str, start: bytes) -> None:
        self._url, self._local, self._due = url, storage.is_local(url), 0.0
        copy = storage.join(scratch.own(), posixpath.basename(url))
        self._path = storage.absolute(url) if self._local else copy
        storage.write(self._path, start)

    def write(self, content: bytes) -> None:
        with open(self._path, "ab") as file:
            file.write(content)
        if not self._local and time.monotonic() > self._due:
            self.flush()

    def flush(self) -> None:
        if self._local:
            return storage.sync(self._path)
        began = time.monotonic()
        storage.upload(self._path, self._url)
        took = time.monotonic() - began
        self._due = began + took + min(max(_UPLOAD_EVERY_S, 20 * took), 60 * _UPLOAD_EVERY_S)


class Metrics:
    def __init__(self, url: str, last_step: int) -> None:
        """Go on after `last_step`, forgetting what a stopped run wrote beyond it."""
        FILE.check(url)
        lines = storage.read(url).splitlines(keepends=True) if storage.exists(url) else []
        while lines and _step(lines[-1]) > last_step:
            lines.pop()
        self._lines = _Growing(url, b"".join(lines))
        name = f"{posixpath.dirname(url)}/tensorboard/events.out.tfevents.{time.time_ns()}"
        self._events = _Growing(name, tensorboard.opening(last_step + 1))

    def add(self, record: Record) -> None:
        self._lines.write(_line(record).encode())
        self._events.write(tensorboard.scalars(record))

    def flush(self) -> None:
        self._lines.flush()
        self._events.flush()


def _step(line: bytes) -> float:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf


def _line(record: Record) -> str:
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(finite) + "\n"
