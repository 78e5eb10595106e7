"""`metrics.jsonl`, which has one line for each step."""

import json
import math
from contextlib import suppress

from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths
from training.trackers.base import GrowingFile, Record

FILE = ownership.File(lambda url: ownership.is_json_lines_with(url, "step", "batch", "step_s"))


def read_metrics(url: str) -> list[Record]:
    """The records of all whole lines. A killed run may have left half of one."""
    records = []
    for line in _lines(url):
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


class MetricsFile:
    def __init__(self, run: RunPaths) -> None:
        self._url = run.metrics

    def start(self, step: int) -> None:
        FILE.check(self._url)
        lines = _lines(self._url)
        while lines and _step_of(lines[-1]) > step:
            lines.pop()
        self._file = GrowingFile(self._url, b"".join(lines))

    def log(self, record: Record) -> None:
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in record.items()
        }
        self._file.write(json.dumps(finite).encode() + b"\n")

    def flush(self) -> None:
        self._file.flush()


def _lines(url: str) -> list[bytes]:
    return storage.read(url).splitlines(keepends=True) if storage.exists(url) else []


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf
