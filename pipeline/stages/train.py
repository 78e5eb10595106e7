"""The training stage, as the driver sees it."""

import signal
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cluster.errors import in_one_line, will_repeat
from data_prep.errors import InputError, RunError
from data_prep.io.secrets import hidden
from pipeline import display, process
from pipeline.launch import capacity, ray_workers
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.resolve.choices import warn_of_passes
from pipeline.resolve.run import ResolvedRun
from pipeline.run import events, resume_overrides
from pipeline.run.folder import RunFolder
from pipeline.run.lease import Lease
from pipeline.stages import export
from training import trackers
from training.checkpoint import checkpoints, imported
from training.checkpoint.checkpoints import Checkpoint
from training.checkpoint.coordinator import CheckpointCoordinator
from training.checkpoint.reading import DamagedError
from training.eval import questions
from training.job import spikes
from training.job.events import (
    CheckpointPartSaved,
    Event,
    LogitsStored,
    Note,
    Restored,
    StepFinished,
)
from training.job.train_job import Question, WorkerContext
from training.trackers import metrics
from training.worker.entry import work

_READ_BYTES = 1 << 30
"""A larger checkpoint is checked by the workers as they load it, not by the driver before."""
_ENOUGH_TARGETS = 2000
"""A token's loss deviates by about 3, so the mean of fewer has a standard error above 0.07."""
_ENOUGH_EXAMPLES = 100


def train_steps(resolved: ResolvedRun, lease: Lease) -> int:
    """Train what is left, and return the step of the newest checkpoint."""
    recipe, run = resolved.recipe, resolved.folder
    job = SupervisedTraining(recipe, run, lease)
    if job.done:
        if metrics.last_record(run.metrics).get("step", 0) > job.saved:
            metrics.MetricsFile(run).start(job.saved)  # it ends before steps that it had taken
        job.pass_over_damaged_bests(is_thorough=True)
        return job.saved
    for folder in resolved.phase_folders.values():
        folder.manifest.verify(folder.shards)
    capacity.check(recipe, run.manifest.vocabulary)
    _check_holdout(recipe, run.manifest.splits["valid"])
    job.benchmarks = _questions(resolved)

    with (
        trackers.closing(job.trackers),
        display.bar("Training") as job.update,
        process.noting(signal.SIGTERM, job.stop),
    ):
        job.update(0, None, "starting the workers")
        ray_workers.supervise(job, recipe.cluster, run.url)
        while job.leave_out_spike() and not job.stop.is_set():
            ray_workers.supervise(job, recipe.cluster, run.url)
        if not job.done:
            job.tell("stop", f"Stopped by SIGTERM, with a checkpoint of step {job.saved}.")
            raise KeyboardInterrupt
    job.pass_over_damaged_bests(is_thorough=False)
    return job.saved


def _questions(resolved: ResolvedRun) -> dict[str, list[Question]]:
    """The questions as `eval` would put them to the run's export."""
    recipe, run = resolved.recipe, resolved.folder
    length = export.rows_at(recipe, recipe.train.steps).trained_len
    usage = imported.usage(run.init) if recipe.imported else {}
    _, start = usage.get("start", (None, None))
    found = {}
    for name, prompts in resolved.prompts.items():
        found[name], cut = questions.encode(prompts, run.tokenizer, recipe.objective, length, start)
        if cut:
            display.note(
                f"Warning: {cut:,} of the {len(prompts):,} questions of {name} are cut to the "
                f"model's {length:,} tokens."
            )
    return found


def warn_of_repeats(resolved: ResolvedRun) -> None:
    """Say when the run repeats a text often, or the noise that is stored in its shards."""
    recipe, folders = resolved.recipe, resolved.phase_folders
    over_text: dict[tuple[str, ...], float] = defaultdict(float)
    over_shards: dict[str, float] = defaultdict(float)
    for phase in reached(recipe):
        rows = folders[phase.shards_name].manifest.splits["train"]["rows"]
        over_text[tuple(phase.data.paths)] += phase.steps * phase.batch_size / rows
        over_shards[phase.shards_name] += phase.steps * phase.batch_size / rows
    for number, passes in enumerate(over_text.values()):
        for line in warn_of_passes(passes, "A phase" if number else "The run"):
            display.note(line)
    for name, passes in over_shards.items():
        copies = len(folders[name].manifest.train)
        if recipe.objective.noisy and not recipe.objective.online and passes > copies:
            display.note(
                f"Training makes {passes:.1f} passes and outlasts data.noised_copies={copies}, so "
                "noise will repeat. For fresh noise, start a new run with objective.online=true, "
                "and with this one as its model.init."
            )


def _check_holdout(recipe: Recipe, valid: dict[str, int]) -> None:
    """Refuse to rank the steps without held-out examples, and warn if there are few."""
    if not valid["rows"]:
        if recipe.train.patience or recipe.train.best_by:
            raise InputError(
                "the best checkpoint is chosen on held-out examples, and this run has none. Give "
                "data.valid or data.holdout, or leave out train.best_by and train.patience."
            )
        return
    if recipe.task.name:
        if valid["documents"] < _ENOUGH_EXAMPLES:
            display.note(
                f"Warning: {valid['documents']} held-out examples are too few to trust the scores. "
                "Give more in data.valid, or raise data.holdout."
            )
        return
    sampled = min(1, recipe.train.eval_examples / valid["rows"])
    targets = round(sampled * valid["tokens"] * recipe.objective.for_scoring().predicted)
    if targets < _ENOUGH_TARGETS:
        key = "train.eval_examples" if sampled < 1 else "data.holdout, or add text"
        display.note(
            f"Warning: the held-out set is too small to trust its loss, with about {targets:,} "
            f"targets. Raise {key}."
        )


class SupervisedTraining:
    """A run's training as a `SupervisedJob`, over as many groups of workers as it takes."""

    update: display.Update
    benchmarks: dict[str, list[Question]]

    def __init__(self, recipe: Recipe, run: RunFolder, lease: Lease) -> None:
        self._recipe, self._train, self._run = recipe, recipe.train, run
        self._lease, self._digest = lease, run.manifest.digest
        self.trackers = trackers.of_run(run, recipe.train.trackers, display.note)
        self._coordinator: CheckpointCoordinator | None = None
        self._suspect_steps: set[int] = set()
        self._held_out = ""
        self._spike: spikes.Spike | None = None
        """The one for which the workers are being ended."""
        self._resume = self._latest_step()
        self._stopped_at = self._resume if run.stopped_early(self._resume) else None
        self.stop = threading.Event()

    @property
    def saved(self) -> int:
        return self._coordinator.saved if self._coordinator else self._resume

    @property
    def done(self) -> bool:
        stopped_at = self._coordinator.stopped_at if self._coordinator else None
        return self.saved >= self._train.last_step or self.saved in (stopped_at, self._stopped_at)

    def _latest_step(self) -> int:
        def is_left_to_workers(saved: Checkpoint) -> bool:
            will_load = saved.step < self._train.last_step and saved.step not in self._suspect_steps
            return will_load and saved.size > _READ_BYTES

        saved = checkpoints.latest_valid(self._run.checkpoints, display.note, is_left_to_workers)
        if not saved:
            return 0
        if saved.step < self._train.last_step and saved.shards != self._digest:
            raise InputError(
                f"the shards in {self._run.shown} are not those that its checkpoints learnt from. "
                "Restore the corpus and delete the shards folder, or choose another out=."
            )
        return saved.step

    def begin(self, workers: int) -> Callable[[WorkerContext], None]:
        self._lease.check()
        run = self._run
        if self._coordinator:
            self._resume = self._latest_step()
        for step in checkpoints.steps_in(run.checkpoints):
            if step > self._resume:
                self._clear_checkpoint(step)
        if self._resume:
            display.note(f"Resuming from step {self._resume}.")
        job = jobs.whole_job(self._recipe, run, run.manifest, self._resume)
        saved = metrics.records_at(run.metrics, set(checkpoints.steps_in(run.checkpoints)))
        self._coordinator = CheckpointCoordinator(job, self.trackers, self._digest, saved)
        recent = range(max(0, self._resume - spikes.HISTORY) + 1, self._resume + 1)
        self._detector = spikes.SpikeDetector(job, metrics.records_at(run.metrics, recent))
        events.record(run, "start", self._resume, workers=workers, zero=self._train.zero)
        return partial(work, replace(job, lease=self._lease.url, benchmarks=self.benchmarks))

    def _clear_checkpoint(self, step: int) -> None:
        """Delete a partial checkpoint. A damaged one is kept, and so is anything unknown."""
        root = self._run.checkpoints
        if not checkpoints.is_complete(root, step):
            checkpoints.remove(root, step)
        aside = f"{self._run.superseded}/damaged"
        if step in checkpoints.steps_in(aside):
            aside = self._run.new_superseded().checkpoints
        checkpoints.set_aside(root, step, aside)

    def pass_over_damaged_bests(self, is_thorough: bool) -> None:
        """Set aside the checkpoint that is to be exported while it is damaged, for the next best.

        Unless this `is_thorough`, a large one is checked only as it is exported.
        """
        run, passed = self._run, {self.saved}
        while (step := run.final_step(self._train.steps)) not in passed:
            passed.add(step)
            try:
                saved = Checkpoint.open(run.checkpoints, step)
                if is_thorough or saved.size <= _READ_BYTES:
                    saved.verify()
            except DamagedError as error:
                display.note(f"Passing over step {step}: {error}.")
                self._clear_checkpoint(step)

    def receive(self, event: Event) -> None:
        assert self._coordinator
        self._lease.check()
        if self._spike and not (
            isinstance(event, CheckpointPartSaved) and event.step <= self._spike.after
        ):
            return  # the workers may be further already, and how far must not matter
        self._coordinator.receive(event)
        match event:
            case Note(text=text):
                display.note(text)
            case LogitsStored(rows=rows, total=total) if rows < total:
                self.update(rows, total, f"storing the teacher's logits, row {rows:,}/{total:,}")
            case LogitsStored(total=total):
                self.update(0, None, "loading the student")
                display.note(f"Stored the teacher's logits for {total:,} rows.")
            case Restored(zero=zero):
                events.correct_start(self._run, zero)
            case StepFinished(record=record):
                self.update(record["step"], self._train.last_step, self._remark(record))
                if spike := self._detector.after(record):
                    self._meet(spike)

    def _meet(self, spike: spikes.Spike) -> None:
        rise = f"A loss spike at step {spike.step}, from {spike.usual:.3f} to {spike.highest:.3f}"
        if spike.skipped:
            self._spike = spike
            span = f"{spike.after + 1}-{spike.after + spike.skipped}"
            self.tell("spike", f"{rise}. Going back, to leave out the batches of steps {span}.")
        else:
            self.tell(
                "spike",
                f"{rise}. The run goes on with it, since it has gone back three times for this "
                "one, or train.max_spikes times in all. Try resume.step with a lower resume.lr.",
            )

    def leave_out_spike(self) -> bool:
        """Go back if the workers have ended for a spike, and return whether they have."""
        spike, run = self._spike, self._run
        if not spike:
            return False
        self._lease.check()
        for tracker in self.trackers:
            tracker.flush()
        for step in checkpoints.steps_in(run.checkpoints):
            if not checkpoints.is_complete(run.checkpoints, step):
                checkpoints.remove(run.checkpoints, step)
        resume_overrides.record(resume_overrides.past_spike(spike, run), run)
        self._spike = self._coordinator = None
        self._resume = self._latest_step()
        return True

    def _remark(self, record: dict[str, Any]) -> str:
        if "valid_loss" in record:
            self._held_out = f", held-out {record['valid_loss']:.3f}"
        for name in self._recipe.score_names[:1]:
            if record.get(f"valid_{name}") is not None:
                self._held_out += f", {name} {record[f'valid_{name}']:.2f}"
        remark = (
            f"step {record['step']}/{self._train.steps}, loss {record['loss']:.3f}"
            f"{self._held_out}, {record['tokens_per_s']:,.0f} tokens/s"
        )
        if record["skipped"]:
            remark += f", {record['skipped']} skipped (gradient not finite)"
        return remark

    def stopping(self) -> bool:
        has_stepped = self._coordinator and self._coordinator.reached > self._resume
        if self.stop.is_set() and not has_stepped:
            raise KeyboardInterrupt  # there is nothing to save
        return self.stop.is_set() or bool(self._spike)

    def examine(self, error: BaseException) -> None:
        if self._spike:
            return  # it is of steps that do not count
        if isinstance(error, DamagedError) and self._resume not in self._suspect_steps:
            self._suspect_steps.add(self._resume)  # the driver checks this one, and no other
        elif isinstance(error, InputError | RunError) or process.is_disk_error(error):
            raise error
        traceback.print_exception(error)  # into the log
        if will_repeat(error):
            cause = f"a worker raised {in_one_line(error)}"
            self.tell("failure", f"Not restarting, since new workers would fail alike: {cause}.")
            log = self._run.show(self._run.log)
            raise RunError(f"{cause}. The traceback is in {log}.") from error

    def tell(self, kind: str, text: str) -> None:
        display.note(text)
        self._lease.check()
        step = self._coordinator.reached if self._coordinator else 0
        events.record(self._run, kind, step, text=hidden(text))
