"""The training stage, as the driver sees it."""

import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.shards.manifest import Manifest
from pipeline import process
from pipeline.display import Display, Update
from pipeline.launch import capacity, ray_workers
from pipeline.recipe.schema import Recipe
from pipeline.run import events, resume_overrides
from pipeline.run.folder import RunFolder
from pipeline.run.lease import Lease
from training.checkpoint import checkpoints, imported
from training.checkpoint.checkpoints import Checkpoint, DamagedError
from training.checkpoint.coordinator import CheckpointCoordinator
from training.job import TrainJob, WorkerContext
from training.worker import work

_READ_BYTES = 1 << 30
"""A larger checkpoint is checked by the workers as they load it, not by the driver before."""


def job_of(recipe: Recipe, run: RunFolder, manifest: Manifest, resume: int = 0) -> TrainJob:
    arch, schedule = recipe.architecture(manifest.vocabulary), resume_overrides.schedule(run)
    known = imported.names(run / "init") if arch.source_layers else ()
    two_steps = known and "source_tokens" not in known  # a new encoder before a trained model
    frozen = recipe.task.frozen_share * (schedule.first_steps or recipe.train.steps)
    return TrainJob(
        arch=arch,
        objective=recipe.objective,
        train=recipe.train,
        seq_len=recipe.data.seq_len,
        seed=recipe.seed,
        shards=run / "shards",
        checkpoints=run / "checkpoints",
        schedule=schedule,
        init=run / "init" if recipe.imported else None,
        resume=resume,
        teacher=recipe.teacher_in(run / "teacher"),
        frozen_steps=int(frozen) if two_steps else 0,
    )


def train(recipe: Recipe, run: RunFolder, lease: Lease, display: Display) -> int:
    """Train what is left, and return the step of the newest checkpoint."""
    manifest = Manifest.load(run / "shards")
    course = _Training(recipe, run, manifest, lease, display)
    if course.done:
        return course.saved
    manifest.verify(run / "shards")
    capacity.check(recipe, manifest.vocabulary)
    _note_passes(recipe, manifest, display)
    with display.bar("Training") as course.update, process.noting(signal.SIGTERM, course.stop):
        course.update(0, None, "starting the workers")
        ray_workers.supervise(course, recipe.cluster, run.url)
    if not course.done:
        course.tell("stop", f"Stopped by SIGTERM, with a checkpoint of step {course.saved}.")
        raise KeyboardInterrupt
    return course.saved


def _note_passes(recipe: Recipe, manifest: Manifest, display: Display) -> None:
    passes = recipe.train.steps * recipe.train.batch_size / manifest.splits["train"]["rows"]
    stored = recipe.objective.noisy and not (recipe.objective.online or recipe.task.name)
    if stored and passes > len(manifest.train):
        display.note(
            f"Training makes {passes:.1f} passes and outlasts data.noised_copies="
            f"{len(manifest.train)}, so noise will repeat. objective.online=true avoids that."
        )


class _Training:
    """A run's training, over as many groups of workers as it takes."""

    update: Update

    def __init__(
        self, recipe: Recipe, run: RunFolder, manifest: Manifest, lease: Lease, display: Display
    ) -> None:
        self._recipe, self._run, self._manifest = recipe, run, manifest
        self._lease, self._note = lease, display.note
        self._ledger: CheckpointCoordinator | None = None
        self._suspicious, self._held_out = False, ""
        self._resume = self._newest()
        self.stop = threading.Event()

    @property
    def saved(self) -> int:
        return self._ledger.saved if self._ledger else self._resume

    @property
    def done(self) -> bool:
        return self.saved >= self._recipe.train.last_step

    def _newest(self) -> int:
        def unread(saved: Checkpoint) -> bool:
            loaded = saved.step < self._recipe.train.last_step and not self._suspicious
            return loaded and sum(saved.files.values()) > _READ_BYTES

        saved = checkpoints.latest_valid(self._run / "checkpoints", self._note, unread)
        goes_on = saved and saved.step < self._recipe.train.last_step
        if saved and goes_on and saved.shards != self._manifest.digest:
            raise InputError(
                f"the shards in {self._run.shown} are not those that its checkpoints learnt from. "
                "Restore the corpus and delete the shards folder, or choose another out=."
            )
        return saved.step if saved else 0

    def begin(self, workers: int) -> Callable[[WorkerContext], None]:
        self._lease.check()
        run, root = self._run, self._run / "checkpoints"
        if self._ledger:
            self._resume = self._newest()
        for step in (step for step in checkpoints.steps_in(root) if step > self._resume):
            if checkpoints.is_complete(root, step):  # and damaged
                there = checkpoints.folder_of(run / "superseded/damaged", step)
                storage.move(checkpoints.folder_of(root, step), there)
            checkpoints.remove(root, step)
        if self._resume:
            self._note(f"Resuming from step {self._resume}.")
        job = job_of(self._recipe, run, self._manifest, self._resume)
        self._ledger = CheckpointCoordinator(job, run / "metrics.jsonl", self._manifest.digest)
        events.record(run, "start", self._resume, workers=workers, zero=self._recipe.train.zero)
        return partial(work, replace(job, lease=self._lease.url))

    def receive(self, event: dict[str, Any]) -> None:
        assert self._ledger
        self._lease.check()
        self._ledger.receive(event)
        if "note" in event:
            self._note(event["note"])
        elif record := event.get("step"):
            if "valid_loss" in record:
                self._held_out = f", held-out {record['valid_loss']:.3f}"
            skipped = f", {record['skipped']} skipped (gradient not finite)"
            self.update(
                record["step"],
                self._recipe.train.last_step,
                f"step {record['step']}/{self._recipe.train.steps}, loss {record['loss']:.3f}"
                f"{self._held_out}, {record['tokens_per_s']:,.0f} tokens/s"
                f"{skipped * bool(record['skipped'])}",
            )

    def stopping(self) -> bool:
        stepping = self._ledger and self._ledger.reached > self._resume
        if self.stop.is_set() and not stepping:
            raise KeyboardInterrupt  # there is nothing to save
        return self.stop.is_set()

    def examine(self, error: BaseException) -> None:
        if isinstance(error, DamagedError) and not self._suspicious:
            self._suspicious = True
        elif isinstance(error, InputError | RunError) or process.is_disk_error(error):
            raise error
        traceback.print_exception(error)  # into the log

    def tell(self, kind: str, text: str) -> None:
        self._note(text)
        self._lease.check()
        events.record(self._run, kind, self._ledger.reached if self._ledger else 0, text=text)
