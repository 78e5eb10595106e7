"""Each step's learning rate and batch: a function of the step and of the resume overrides."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from training.settings import TrainSettings


@dataclass(frozen=True)
class Change:
    """A resume override, which holds for the steps `after` a checkpoint."""

    after: int
    key: str
    """`train.steps`, `resume.lr` or `resume.skip`."""
    value: Any


class _Phase(NamedTuple):
    """Steps over which the rate falls from `high` towards the share `low` of that."""

    after: int
    last: int
    high: float
    low: float

    def rate(self, step: int, train: TrainSettings) -> float:
        if step <= self.after:
            return self.high * step / self.after  # the warm-up
        done = min(1, (step - 1 - self.after) / (self.last - self.after) / train.decay_until)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        left["wsd"] = min(1, (1 - done) / train.decay_share)
        return self.high * (self.low + (1 - self.low) * left[train.decay])


@dataclass(frozen=True)
class Schedule:
    first_steps: int | None = None
    """`train.steps` before any change."""
    changes: tuple[Change, ...] = ()

    def learning_rate(self, step: int, train: TrainSettings) -> float:
        """The learning rate of a step. Steps count from 1."""
        last = self.first_steps or train.steps
        phase = _Phase(train.warmup_steps, last, train.lr, train.final_lr_share)
        for change in (change for change in self.changes if change.after < step):
            if change.key == "resume.lr":
                phase = _Phase(change.after, phase.last, change.value, train.final_lr_share)
            elif change.key == "train.steps" and change.after <= phase.after:
                phase = phase._replace(last=change.value)
            elif change.key == "train.steps" and train.decay == "wsd":  # back to the steady rate
                phase = phase._replace(after=change.after, last=change.value)
            elif change.key == "train.steps":
                now = phase.rate(min(change.after + 1, phase.last), train)
                phase = _Phase(
                    change.after, change.value, now, phase.high * phase.low / now if now else 0
                )
        return phase.rate(step, train)

    def batch(self, step: int) -> int:
        """The step whose batch this one gets, counted as if no batch had been skipped."""
        for change in reversed(self.changes):
            if change.key == "resume.skip":
                for first, last in change.value:  # in rising order, counted before the change
                    if step >= first:
                        step += last - first + 1
        return step
