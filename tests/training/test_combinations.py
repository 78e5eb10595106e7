"""Random series of commands on one run, each judged by a plain model of what should happen.

All of a command is real but the arithmetic of a step: its losses are made up, and every weight that
it saves has a value that names the step and the command.
"""

import errno
import itertools
import random
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.numpy import load_file

from data_prep.errors import RunError
from pipeline.launch import capacity, ray_workers
from pipeline.resolve import defaults
from pipeline.resolve.run import ResolvedRun
from pipeline.run import log
from pipeline.run.folder import RunFolder
from pipeline.stages import export, prepare
from pipeline.stages import run as stages
from tests.support import prepare_once, small_recipe, words
from tests.training.pool import WorkerContext
from training.checkpoint import checkpoints
from training.checkpoint.state import Progress
from training.job.events import CheckpointPartSaved, StepFinished
from training.parallel.region import Region, Slice
from training.trackers.metrics import read_metrics
from training.worker import loop

LENGTH, BATCH, RATE = 16, 3, 0.01
FIRST = {"train.steps": 12, "train.eval_every": 2, "train.checkpoint_every": 4, "train.phases": []}
FIRST |= {"train.keep_best": False, "train.patience": None, "train.keep_checkpoints": None}
FIRST |= {"train.milestones": [], "cluster.workers": 1}


class Worker:
    """Stands in for the trainer, its engine and its evaluator."""

    precision, counters = "fp32", None

    def __init__(self, job, context, command):
        self.job, self.context, self.engine, self._command = job, context, self, command

    def note(self, text):
        pass

    def utilisation(self, *_):
        return 0

    def local_batch(self, step):
        return list(map(self.job.positions(step), range(self.job.phase(step).batch_size)))

    def step(self, step, rows, signals):
        self._step, job = step, self.job
        loss = self._command.loss(step) + 3 * any(row in self._command.bad_rows for row in rows)
        record = {"step": step, "loss": loss, "grad_norm": 1.0, "tokens": 1}
        record |= {"lr": job.schedule.learning_rate(step, job.train), "signals": signals()}
        return record | {"batch": [job.phase(step).seq_len, rows]}

    def evaluate(self, step):
        return {"valid_loss": self._command.held_out(step, self.job.phase(step).seq_len)}

    def pieces_to_save(self):
        for name, shape in self.job.arch.shapes().items():
            size, rank, workers = int(np.prod(shape)), self.context.rank, self.context.world_size
            start, stop = size * rank // workers, size * (rank + 1) // workers
            values = torch.full([stop - start], float(self._command.weight(self._step)))
            yield name, Region(Slice.whole(size), start, stop - start), {"weight": values}


@dataclass
class Command:
    keys: dict
    number: int = 0
    curve: list = field(default_factory=lambda: [0] * 99)
    """What is added to each step's held-out loss."""
    diverges_at: int = 99
    crashes_at: int | None = None
    """The step that is logged, but after which no checkpoint counts any more."""
    bad_rows: range = range(0)

    def loss(self, step):
        return 50.0 if step >= self.diverges_at else 5 - step / 1000

    def held_out(self, step, length):
        return self.loss(step) + self.curve[step] + length  # each length has its own level

    def weight(self, step):
        return 100 * self.number + step

    def supervise(self, course, cluster, _):
        [job], events = course.begin(cluster.workers).args, []
        for rank in range(cluster.workers):
            context = WorkerContext(rank, cluster.workers, 1, None, "", events=events)
            with (
                mock.patch.object(loop.state, "restore", return_value=Progress(job.resume)),
                mock.patch.object(loop, "Evaluator", lambda worker: worker),
                mock.patch.object(loop, "_describe"),
            ):
                loop.run(Worker(job, context, self))

        def time_of(event):  # a save takes a step's time
            return event.record["step"] if isinstance(event, StepFinished) else event.step + 1.5

        for event in sorted(events, key=time_of):
            if isinstance(event, CheckpointPartSaved) and event.step >= (self.crashes_at or 99):
                raise RunError("crashed")
            course.receive(event)


class Expected:
    """What the docs say of a run, step by step and with every row in a list."""

    def __init__(self):
        self.keys, self.steps, self.saved = dict(FIRST), [], {}
        self.changes = []
        """The step of each override, with the rows that it leaves out."""
        self.has_ended = False

    def phase(self, step, keys=None):
        """Its length of rows, its batch size, and the step since which it has had that length."""
        length, batch, since = LENGTH, BATCH, 1
        for phase in (keys or self.keys)["train.phases"]:
            if phase["from_step"] <= step:
                since = since if phase.get("seq_len", length) == length else phase["from_step"]
                length, batch = phase.get("seq_len", length), phase.get("batch_size", batch)
        return length, batch, since

    def batches(self, keys=None):
        """Those of all steps, with None for step 0."""
        gone, counters = {row for _, rows in self.changes for row in rows}, {}
        found = [None]
        for step in range(1, 60):
            length, batch, _ = self.phase(step, keys)
            rows = counters.setdefault(length, itertools.count())
            fresh = (row for row in rows if (length, row) not in gone)
            found.append([length, list(itertools.islice(fresh, batch))])
        return found

    def lowest(self, name, steps):
        return min(
            (step for step in sorted(steps) if name in self.steps[step - 1]),
            key=lambda step: self.steps[step - 1][name],
            default=None,
        )

    @property
    def ranks(self):
        return self.keys["train.keep_best"] or self.keys["train.patience"]

    @property
    def last_phase(self):
        return range(self.phase(self.keys["train.steps"])[2], len(self.steps) + 1)

    @property
    def best(self):
        return self.lowest("valid_loss", set(self.saved) & set(self.last_phase))

    @property
    def final(self):
        return (self.ranks and self.best) or len(self.steps)

    def is_at_its_end(self):
        patience, steered = self.keys["train.patience"], max([0, *(s for s, _ in self.changes)])
        if len(self.steps) == self.keys["train.steps"]:
            return True
        recent = [s for s in self.last_phase if s > steered and "valid_loss" in self.steps[s - 1]]
        if not patience or len(self.steps) not in recent:
            return False
        return recent[::-1].index(self.lowest("valid_loss", recent)) >= patience

    def steer(self, given):
        old, self.keys = self.keys, self.keys | {k: v for k, v in given.items() if k in FIRST}
        if back := given.get("resume.step"):
            self.steps, self.changes = self.steps[:back], [c for c in self.changes if c[0] < back]
            self.saved = {s: why for s, why in self.saved.items() if s < back} | {back: "due"}
        if not self.saved:
            self.changes, self.first_steps = [], self.keys["train.steps"]
        elif self.keys["train.steps"] != [self.first_steps, *self.lengths()][-1]:
            self.changes.append((len(self.steps), Longer(self.keys["train.steps"])))
        if "resume.lr" in given:
            self.changes.append((len(self.steps), []))
        if "resume.skip" in given:
            first, last = map(int, given["resume.skip"].split("-"))
            versions = [self.batches(), *([self.batches(old)] if self.saved else [])]
            batches = [batch for each in versions for batch in each[first : last + 1]]
            rows = [(length, row) for length, rows in batches for row in rows]
            self.changes.append((len(self.steps), rows))

    def lengths(self):
        return [change.steps for _, change in self.changes if isinstance(change, Longer)]

    def train(self, command):
        keys, batches, stop_at = self.keys, self.batches(), command.keys.get("train.stop_at") or 99
        while not self.is_at_its_end() and len(self.steps) < stop_at:
            step = len(self.steps) + 1
            record = {"loss": command.loss(step), "batch": batches[step]}
            if step % keys["train.eval_every"] == 0 or step == keys["train.steps"]:
                record["valid_loss"] = command.held_out(step, self.phase(step)[0])
            self.steps.append(record | {"weight": command.weight(step)})
            every = keys["train.checkpoint_every"]
            is_due = step in (stop_at, *keys["train.milestones"]) or (every and step % every == 0)
            is_due = is_due or self.is_at_its_end()
            rivals = {step, *self.saved} & set(self.last_phase)
            if is_due or (self.ranks and self.lowest("valid_loss", rivals) == step):
                if step >= (command.crashes_at or 99):
                    self.steps, self.has_ended = self.steps[: max(self.saved, default=0)], False
                    return "crashed"
                self.saved[step] = "due" if is_due else "best"
                self.prune(step)
        self.has_ended = self.is_at_its_end()

    def prune(self, newest):
        by_phase = itertools.groupby(sorted(self.saved), lambda step: self.phase(step)[2])
        phases = [list(steps) for _, steps in by_phase]
        kept = {newest, *self.keys["train.milestones"]}
        kept |= {self.lowest("valid_loss", steps) for steps in phases}
        every, count = self.keys["train.checkpoint_every"], self.keys["train.keep_checkpoints"]
        for step, why in list(self.saved.items()):
            if why == "best" and step not in kept and not (every and step % every == 0):
                del self.saved[step]
        if count:
            kept |= set(sorted(self.saved)[-count:])
            for steps in phases:
                sound = [step for step in steps if self.steps[step - 1]["loss"] < 10] or steps
                if not kept & set(sound):
                    kept.add(self.lowest("loss", sound))
            self.saved = {step: why for step, why in self.saved.items() if step in kept}


class Longer(list):
    """An override that leaves out no rows, and gives the run so many steps."""

    def __init__(self, steps):
        self.steps = steps


@pytest.fixture
def play(tmp_path, corpus, pieces):
    """Gives a run one command after another, and compares all that each leaves behind."""
    settings = {"data.input": corpus, "data.max_documents": 12, "data.seq_len": LENGTH}
    settings |= {"model.hidden": 6, "model.layers": 1, "out": tmp_path / "run", "train.lr": RATE}
    settings |= {"train.batch_size": BATCH, "train.warmup_steps": 2, "train.decay": "linear"}
    settings |= {"train.final_lr_share": 0, "train.trackers": []}
    prepare_once(small_recipe("gpt2", settings | FIRST), pieces)
    run, expected = RunFolder.at(str(tmp_path / "run")), Expected()

    def execute(command):
        recipe = defaults.load(run.url, words({"train.stop_at": None} | command.keys))
        with (
            mock.patch.object(ray_workers, "supervise", command.supervise),
            mock.patch.object(capacity, "check"),
            mock.patch.object(log, "kept_in", nullcontext),
            mock.patch.object(prepare, "_run_job", lambda job, _: job.run_here()),
        ):
            return stages.run(ResolvedRun(recipe))

    def give(command):
        print(command.keys, command.diverges_at, command.crashes_at)  # shown on a failure
        rates = [record["lr"] for record in read_metrics(run.metrics)]
        expected.steer(command.keys)
        start = len(expected.steps)
        if expected.train(command) == "crashed":
            with pytest.raises(RunError, match="crashed"):
                execute(command)
            return None
        result, records = execute(command), read_metrics(run.metrics)

        for name in ("batch", "loss", "valid_loss"):
            assert [r.get(name) for r in records] == [r.get(name) for r in expected.steps], name
        assert [record["lr"] for record in records[:start]] == rates[:start]
        if "resume.lr" in command.keys and len(records) > start:
            assert records[start]["lr"] == approx(command.keys["resume.lr"])
        assert checkpoints.steps_in(run.checkpoints) == sorted(expected.saved)
        assert (result["step"], bool(result["model"])) == (len(records), expected.has_ended)
        if expected.has_ended:
            weight = expected.steps[expected.final - 1]["weight"]
            assert weight_in(result["model"]) == weight
            assert result.get("best_step") == (expected.best if expected.ranks else None)
            assert ResolvedRun(defaults.load(run.url, words(command.keys))).is_finished
        return result

    give.run, give.expected, give.execute = run, expected, execute
    return give


def weight_in(model):
    weights = load_file(f"{model}/model.safetensors").values()
    [value] = np.unique(np.concatenate([weight.ravel() for weight in weights]))
    return value


def random_command(rng, number, expected):
    keys, saved = {}, sorted(expected.saved)

    def maybe(chance, key, *values):
        if rng.random() < (chance if number else 2 * chance):
            keys[key] = rng.choice(values)

    maybe(0.3, "train.keep_best", True, True, False)
    maybe(0.25, "train.patience", None, 1, 2, 3)
    maybe(0.3, "train.keep_checkpoints", None, 1, 1, 2)
    maybe(0.15, "train.eval_every", 1, 2, 3, 5)
    maybe(0.15, "train.checkpoint_every", None, 2, 3, 4)
    maybe(0.4, "cluster.workers", 1, 2, 3)
    steps, at = expected.keys["train.steps"], len(expected.steps)
    if saved and rng.random() < 0.4:
        at = keys["resume.step"] = rng.choice(saved)
        keys["resume.lr"] = RATE / (number + 1)  # so it is no repeat
    if rng.random() < (0.7 if at == steps else 0.2):
        steps = keys["train.steps"] = steps + rng.randint(1, 6)
    if at == steps:
        keys.pop("resume.lr", None)
        keys.pop("resume.step", None)
        return Command(keys, number)

    def later():
        return rng.randint(at + 1, steps)

    maybe(0.2, "train.milestones", [*expected.keys["train.milestones"], later()])
    maybe(0.2, "train.stop_at", later())
    if rng.random() < 0.4:
        past = [phase for phase in expected.keys["train.phases"] if phase["from_step"] <= at]
        kinds = [{"seq_len": 24}, {"seq_len": 24}, {"seq_len": LENGTH}, {"batch_size": 5}]
        starts = sorted({later() for _ in range(rng.randint(0, 2))})
        keys["train.phases"] = past + [{"from_step": step} | rng.choice(kinds) for step in starts]
    if rng.random() < 0.35:
        first = later()
        keys["resume.skip"] = f"{first}-{first + number}"  # so it is no repeat
    curve = [rng.choice([0, 0.25, 0.5, 0.75, 1]) - step / 16 for step in range(99)]
    diverges_at = later() if rng.random() < 0.25 else 99
    return Command(keys, number, curve, diverges_at, later() if rng.random() < 0.2 else None)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 46])
def test_any_series_of_commands_does_what_the_docs_say(play, seed):
    rng = random.Random(seed)
    for number in range(6):
        play(random_command(rng, number, play.expected))
    assert play(Command({}, 6))["model"]


FALLING = [-step / 10 for step in range(99)]


def lowest_at(best):
    return [abs(step - best) for step in range(99)]


def test_patience_and_the_best_step_hold_within_the_last_phase(play):
    keys = {"train.patience": 2, "train.phases": [{"from_step": 7, "seq_len": 24}]}
    result = play(Command(keys, curve=lowest_at(2)[:7] + FALLING[7:]))
    assert (result["step"], result["best_step"]) == (12, 12)


def test_the_keys_of_the_best_step_can_be_changed_later(play, tmp_path):
    first = play(Command({"train.patience": 2, "train.checkpoint_every": None}, 1, lowest_at(4)))
    assert (first["step"], first["best_step"]) == (8, 4)
    assert checkpoints.steps_in(play.run.checkpoints) == [4, 8]
    assert weight_in(play(Command({"train.patience": None}, 2, lowest_at(4)))["model"]) == 212
    assert weight_in(play(Command({"train.keep_best": True}, 3))["model"]) == 104
    assert export.export_step(play.run, None, str(tmp_path / "to")) == 4

    Path(play.run.model, "README.md").write_text("My own card.")
    for step in (4, 8, 12):
        checkpoints.remove(play.run.checkpoints, step)
    assert weight_in(play.execute(Command({}))["model"]) == 104


def test_a_worse_retry_from_a_milestone_gives_a_model(play):
    keys = {"train.keep_best": True, "train.keep_checkpoints": 1, "train.milestones": [5]}
    play(Command(keys, 1, FALLING))
    assert play(Command({"resume.step": 5}, 2, lowest_at(0)))["best_step"] == 6


@pytest.mark.parametrize(("eval_every", "kept"), [(2, [4, 12]), (100, [6, 12])])
def test_a_checkpoint_from_before_a_divergence_stays(play, eval_every, kept):
    keys = {"train.keep_checkpoints": 1, "train.checkpoint_every": 2}
    play(Command(keys | {"train.eval_every": eval_every}, 1, lowest_at(4), diverges_at=7))
    assert checkpoints.steps_in(play.run.checkpoints) == kept


def test_a_damaged_best_checkpoint_gives_way_to_the_next_best(play):
    play(Command({"train.keep_best": True, "train.stop_at": 10}, 1, lowest_at(5)))
    [file] = Path(checkpoints.folder_of(play.run.checkpoints, 6)).glob("*.safetensors")
    file.write_bytes(file.read_bytes()[::-1])
    assert weight_in(play.execute(Command({}, 2, lowest_at(5)))["model"]) == 104


def test_a_skip_across_a_new_length_leaves_out_all_its_batches(play):
    play(Command({"train.phases": [{"from_step": 9, "seq_len": 24}]}))
    before = [record["batch"] for record in read_metrics(play.run.metrics)]
    play(Command({"resume.step": 4, "resume.skip": "7-10"}))
    after = [record["batch"] for record in read_metrics(play.run.metrics)]
    assert not any(batch in after for batch in before[6:10])
    assert (after[:6], after[8:10]) == (before[:6], before[10:])


def test_going_back_to_the_same_step_with_other_keys_is_no_repeat(play):
    play(Command({}))
    others = [{"train.phases": [{"from_step": 5, key: 24}]} for key in ("seq_len", "batch_size")]
    for number, keys in enumerate([*others, {"train.steps": 13}], 1):
        result = play(Command({"resume.step": 4} | keys, number))
        assert weight_in(result["model"]) // 100 == number
        assert play.execute(Command({"resume.step": 4} | keys, 9)) == result
        assert weight_in(result["model"]) // 100 == number


LONG = {"train.steps": 80, "train.eval_every": 20, "train.checkpoint_every": 8}


def rows_of_steps(first, last):
    return range(BATCH * (first - 1), BATCH * last)


def taken(run):
    return [row for record in read_metrics(run.metrics) for row in record["batch"][1]]


def spikes_of(run):
    return [event["step"] for event in read_metrics(run.events) if event["event"] == "spike"]


@pytest.mark.parametrize(
    "earlier",
    [
        [],
        [{"train.checkpoint_every": None}],
        [{"train.checkpoint_every": 3, "train.keep_checkpoints": 1, "cluster.workers": 2}],
        [{"train.stop_at": step, "train.keep_checkpoints": 1} for step in (48, 53, 54, 55)],
    ],
)
def test_a_spike_leaves_out_the_same_rows_wherever_the_run_saves_or_stops(play, earlier):
    for keys in [*earlier, {}]:
        first = LONG if not play.run.has_trained else {}
        result = play.execute(Command(first | keys, bad_rows=rows_of_steps(53, 60)))
    assert taken(play.run) == [*rows_of_steps(1, 40), *rows_of_steps(71, 110)]
    assert spikes_of(play.run) == [55] and result["model"]
    assert read_metrics(f"{play.run.superseded}/1/metrics.jsonl")[-1]["loss"] > 7
    starts = [event["step"] for event in read_metrics(play.run.events) if event["event"] == "start"]
    assert starts.count(0) == 1 + (earlier[:1] == [{"train.checkpoint_every": None}])


def test_a_long_spike_takes_more_tries_and_a_lasting_one_is_given_up(play):
    play.execute(Command(LONG, bad_rows=rows_of_steps(53, 100)))
    assert taken(play.run) == [*rows_of_steps(1, 40), *rows_of_steps(161, 200)]
    assert play.execute(Command({"resume.step": 32}, diverges_at=53))["step"] == 80
    assert spikes_of(play.run) == [55, 43, 55, 55, 55, 55]
    assert taken(play.run) == [*rows_of_steps(1, 40), *rows_of_steps(431, 470)]


def test_a_spike_does_not_take_back_a_users_step_or_repeat_it(play):
    play.execute(Command(LONG | {"train.max_spikes": 0}, bad_rows=rows_of_steps(53, 60)))
    assert not spikes_of(play.run)
    keys = {"resume.step": 48, "train.max_spikes": 1, "train.keep_checkpoints": 1}
    for number in (1, 2):
        command = Command(keys | {"train.checkpoint_every": 2}, number)
        command.bad_rows = rows_of_steps(53, 60)
        assert weight_in(play.execute(command)["model"]) == 180
    assert taken(play.run) == [*rows_of_steps(1, 48), *rows_of_steps(79, 110)]
    assert [event["step"] for event in read_metrics(play.run.events)] == [0, 48, 55, 48]


@pytest.mark.parametrize("phase", [{"seq_len": 24}, {"dropout": 0.5}, {"batch_size": 1}])
def test_a_phase_may_raise_the_loss(play, phase):
    play.execute(Command(LONG | {"train.phases": [{"from_step": 53} | phase]}, diverges_at=53))
    assert not spikes_of(play.run)


def raised_by(function):
    with pytest.raises(Exception, match=r"\w") as error:
        function()
    return error.value


@pytest.mark.parametrize(
    ("errors", "is_retried"),
    [
        (
            [
                raised_by(lambda: torch.ones(704) + torch.ones(640)),
                raised_by(lambda: torch.ones(3)[5]),
                KeyError("connection"),
                RuntimeError("CUDA error: device-side assert triggered"),
            ],
            False,
        ),
        (
            [
                RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"),
                torch.distributed.DistStoreError("wait failed"),
                RuntimeError("CUDA error: uncorrectable ECC error encountered"),
                OSError(errno.ESTALE, "Stale file handle"),
                MemoryError(),
            ],
            True,
        ),
    ],
)
def test_only_a_failure_that_need_not_repeat_is_retried(play, errors, is_retried):
    class Failing(Command):
        def supervise(self, course, *others):
            for error in errors:
                with nullcontext() if is_retried else pytest.raises(RunError, match="traceback"):
                    course.examine(error)
            super().supervise(course, *others)

    play(Failing({}))
