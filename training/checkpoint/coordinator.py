"""The driver's part in training: it alone writes the metrics, and makes checkpoints count.

So workers that outlive their driver, or die in the middle of a save, change nothing.
"""

from typing import Any

from training.checkpoint import checkpoints
from training.checkpoint.checkpoints import Checkpoint, Stored
from training.job import TrainJob
from training.trackers.metrics import Metrics


class CheckpointCoordinator:
    def __init__(self, job: TrainJob, metrics: str, shards: str) -> None:
        """`shards` is their digest."""
        self._job, self._shards = job, shards
        self._metrics = Metrics(metrics, job.resume)
        self._parts: dict[int, dict[int, dict[str, Stored]]] = {}
        self.reached = self.saved = job.resume

    def receive(self, event: dict[str, Any]) -> None:
        if record := event.get("step"):
            self._metrics.add(record)
            self.reached = record["step"]
        elif part := event.get("saved"):
            parts = self._parts.setdefault(part["state"]["step"], {})
            parts[part["rank"]] = part["pieces"]
            if len(parts) == part["workers"]:
                self._commit(part["state"])

    def _commit(self, state: dict[str, Any]) -> None:
        job, step = self._job, state["step"]
        parts = self._parts.pop(step)
        saved = Checkpoint(
            folder=checkpoints.folder_of(job.checkpoints, step),
            shards=self._shards,
            shapes={name: list(shape) for name, shape in job.arch.shapes().items()},
            pieces=checkpoints.merge(parts[rank] for rank in sorted(parts)),
            **state,
        )
        saved.verify_sizes()
        self._metrics.flush()  # a resumed run will not take these steps again
        saved.commit()
        self.saved = step
        if keep := job.train.keep_checkpoints:
            checkpoints.prune(job.checkpoints, step, keep, job.train.milestones)
