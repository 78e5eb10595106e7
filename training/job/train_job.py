"""All that a worker is told. It needs no torch, so the driver can make it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from data_prep.objectives.base import Objective
from data_prep.tasks.settings import TaskSettings
from training.job.best import Best, Ranking
from training.model.architecture import Architecture
from training.optim.schedule import Schedule, phase_at, position, rows_before, rows_of
from training.parallel.split import Parallelism
from training.settings import DistillSettings, TrainSettings

_HEAD_RATE = 10
"""A new head's learning rate, over the one that suits the trained weights below it."""


class Teacher(NamedTuple):
    folder: str
    arch: Architecture
    settings: DistillSettings
    is_stored: bool = False
    """Whether the rows hold its head's outputs."""
    logits: str | None = None
    """The folder of its stored logits, if the student learns from those."""

    @property
    def runs(self) -> bool:
        """Whether the workers compute with it in each step."""
        is_stored = self.is_stored or self.logits
        return self.settings.compares_states or bool(self.settings.soft and not is_stored)


class Scoring(NamedTuple):
    """How a task's examples are scored during training."""

    task: TaskSettings
    language: str
    search: dict[str, Any] | None
    """The generation settings, if the task writes text."""


class Mix(NamedTuple):
    """How batches are drawn from shards that keep their sources apart."""

    weights: list[float] | None
    """The sources' sizes serve if there are none."""
    share: float
    """Only so much of each source is read."""


class Phase(NamedTuple):
    """What holds from one step on, until the next phase."""

    from_step: int
    seq_len: int
    batch_size: int
    dropout: float
    shards: str
    rope_base: float | None = None
    """Where it is not the model's first."""
    shards_name: str = ""
    """Names its shards wherever the run's folder lies. The run's own have no name."""


@dataclass(frozen=True)
class TrainJob:
    arch: Architecture
    objective: Objective
    train: TrainSettings
    seq_len: int
    seed: int
    shards: str
    checkpoints: str
    schedule: Schedule
    init: str | None = None
    """The folder of the imported weights that it starts from."""
    resume: int = 0
    """The step of the checkpoint to go on from; 0 starts anew."""
    lease: str | None = None
    """A file that is gone once another process has taken the run over."""
    teacher: Teacher | None = None
    frozen_steps: int = 0
    """For so many steps, only a new source encoder and what it feeds are trained."""
    first_new_piece: int | None = None
    """The lowest id that was added to the vocabulary of the model that it starts from."""
    data_seed: int | None = None
    """The seed of the shards and of all that is held out, if that is not `seed`."""
    parallel: Parallelism = field(default_factory=Parallelism)
    hang_timeout: float = 900
    """The seconds after which the driver replaces a worker that makes no progress."""
    run_flops: float | None = None
    """For a trial, the `flops` of the run that it stands for."""
    phases: tuple[Phase, ...] = ()
    """The changes to the settings above, in order."""
    tokenizer: str | None = None
    """Its folder, without which the held-out loss is not given in bits per byte."""
    benchmarks: dict[str, list["Question"]] = field(default_factory=dict)
    mask_documents: bool = False
    is_chat: bool = False
    """Whether its rows hold conversations."""
    unlikelihood: float = 0
    mix: Mix | None = None
    is_scored_first: bool = False
    """Whether it continues a model, which is then evaluated before the first step too."""
    scoring: Scoring | None = None
    ranking: Ranking = field(default_factory=Ranking)
    best: Best | None = None
    """The best evaluation up to `resume`, if the run exports its best."""
    steered_at: int = 0
    """The step after which the last override holds. No spike takes the run back before it."""

    @property
    def _all_phases(self) -> tuple[Phase, ...]:
        first = Phase(1, self.seq_len, self.train.batch_size, self.arch.dropout, self.shards)
        return first, *self.phases

    def phase(self, step: int) -> Phase:
        return phase_at(self._all_phases, max(step, 1))

    def locality(self, step: int) -> float:
        """The strength of the distance penalty. A model that is continued needs none."""
        if self.init or not self.train.locality_share:
            return 0.0
        return self.schedule.fade(step, self.train.locality_share, self.train)

    def rates(self, step: int, lr: float) -> tuple[float, float | None]:
        """The rate of the new weights in a step, and that of the others unless they are frozen."""
        alone = self.train.head_steps
        if self.frozen_steps or not (alone and self.init):
            return lr, None if step <= self.frozen_steps else lr
        return _HEAD_RATE * lr, None if step <= alone else lr * min(1, step / alone - 1)

    @property
    def softmax_stride(self) -> int:
        """1 for the whole softmax, which a task and a student always take."""
        return 1 if self.teacher or not self.noise else self.train.softmax_stride

    @property
    def has_matching_head(self) -> bool:
        return self.train.matching_head and self.objective.pairs and not self.init

    def positions(self, step: int) -> Callable[[int], int]:
        """Gives the position in its phase's shards of each row of a step's batch."""
        name, left_out = self.phase(step).shards_name, self.schedule.left_out
        first = rows_before(self._all_phases, step)
        return lambda row: position(left_out, name, first + row)

    def positions_left(self) -> Iterator[tuple[Phase, range]]:
        """Those that the steps after `resume` take, each with a phase that has their shards."""
        phases = {phase.shards_name: phase for phase in self._all_phases}
        steps = self.resume + 1, self.train.last_step
        for name, start, stop in rows_of(self.schedule.left_out, self._all_phases, *steps):
            yield phases[name], range(start, stop)

    @property
    def flops(self) -> float:
        """Roughly the whole run's arithmetic, which decides whether compiling repays its time."""
        tokens = self.train.steps * self.train.batch_size * self.seq_len
        return self.run_flops or 6 * self.arch.active_parameters * tokens

    @property
    def noise(self) -> Objective | None:
        """The objective that made the stored rows; None for a task's, which take no noise."""
        return None if self.arch.head or self.is_chat else self.objective


class WorkerContext(Protocol):
    """What a worker knows of itself and of the others."""

    rank: int
    world_size: int
    local_world_size: int
    """Workers that share this one's machine."""
    gpu: int | None
    host: str
    """The address at which the others reach this worker."""

    def broadcast(self, value: Any, /) -> Any:
        """Give every worker what the first one passed."""

    def emit(self, event: Any, /, is_step: bool = False) -> None:
        """Send the driver an event. The first one that `is_step` ends the start-up time."""

    def report_progress(self) -> None:
        """Tell the supervisor that this worker does not hang."""

    def must_leave(self) -> bool:
        """Whether this worker was asked to save and end."""


class Continuation(NamedTuple):
    ids: np.ndarray
    """The context's tokens, and then its own."""
    start: int
    """The position of the first token that is scored."""


class Question(NamedTuple):
    options: list[Continuation]
    chars: list[int]
    """The length of each option's text."""
    answer: int
