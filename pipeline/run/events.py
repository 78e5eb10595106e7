"""`events.jsonl`: each start of a run's workers, and what ended them early."""

import json
from datetime import UTC, datetime
from typing import Any

from data_prep.io import storage
from pipeline.run.folder import RunFolder
from training.trackers.metrics import read_metrics

NAME = "events.jsonl"


def read(run: RunFolder) -> list[dict[str, Any]]:
    return read_metrics(run / NAME)


def record(run: RunFolder, kind: str, step: int, **more: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    events = [*read(run), {"time": now, "event": kind, "step": step, **more}]
    storage.write(run / NAME, "".join(json.dumps(event) + "\n" for event in events))
