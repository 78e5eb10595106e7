"""`metrics.jsonl`: one line for each step."""

import json
import math
from contextlib import suppress
from typing import Any

from data_prep import storage

Record = dict[str, Any]


def read_metrics(url: str) -> list[Record]:
    """The whole lines; a killed run may have left half of one."""
    records = []
    for line in storage.read(url).splitlines() if storage.exists(url) else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


class Metrics:
    def __init__(self, url: str, last_step: int) -> None:
        """Go on after `last_step`, forgetting what a stopped run wrote beyond it."""
        self._path = storage.absolute(url)
        kept = (record for record in read_metrics(url) if record["step"] <= last_step)
        storage.write(url, "".join(map(_line, kept)))

    def add(self, record: Record) -> None:
        with open(self._path, "a") as file:
            file.write(_line(record))


def _line(record: Record) -> str:
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    return json.dumps(finite) + "\n"
