"""The driver's part in training: it alone writes the metrics, and makes checkpoints count.

So workers that outlive their driver, or die in the middle of a save, change nothing.
"""

from data_prep.io.run_paths import RunPaths
from training.checkpoint import checkpoints
from training.checkpoint.parts import Part
from training.events import CheckpointPartSaved, Event, StepFinished
from training.job import TrainJob
from training.trackers import TRACKERS


class CheckpointCoordinator:
    def __init__(self, job: TrainJob, run: RunPaths, shards_digest: str) -> None:
        self._job = job
        self._shards_digest = shards_digest
        self._trackers = [make(run) for make in TRACKERS.values()]
        for tracker in self._trackers:
            tracker.start(job.resume)
        self._parts: dict[int, dict[int, Part]] = {}
        self.reached = self.saved = job.resume

    def receive(self, event: Event) -> None:
        match event:
            case StepFinished(record=record):
                for tracker in self._trackers:
                    tracker.log(record)
                self.reached = record["step"]
            case CheckpointPartSaved(step=step):
                parts = self._parts.setdefault(step, {})
                parts[event.rank] = event.part
                if len(parts) == event.world_size:
                    self._commit(event)

    def _commit(self, last: CheckpointPartSaved) -> None:
        job = self._job
        step = last.step
        parts = self._parts.pop(step)
        for tracker in self._trackers:
            tracker.flush()  # a resumed run will not take these steps again
        checkpoints.commit(
            job.checkpoints,
            step,
            job.arch.shapes(),
            [parts[rank] for rank in sorted(parts)],
            tokens_seen=last.tokens_seen,
            skipped=last.skipped,
            counters=last.counters,
            shards=self._shards_digest,
        )
        self.saved = step
        if job.train.keep_checkpoints:
            checkpoints.prune(
                job.checkpoints, step, job.train.keep_checkpoints, job.train.milestones
            )
