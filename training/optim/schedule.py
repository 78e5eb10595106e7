"""Each step's learning rate and batch: a function of the step and of how the run was steered."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from training.settings import TrainSettings


@dataclass(frozen=True)
class Change:
    """A user's steering, which holds for the steps `after` a checkpoint."""

    after: int
    key: str
    """`train.steps`, `resume.lr` or `resume.skip`."""
    value: Any


class _Leg(NamedTuple):
    """A stretch over which the rate falls from `high` towards the share `low` of that."""

    after: int
    last: int
    high: float
    low: float

    def rate(self, step: int, train: TrainSettings) -> float:
        if step <= self.after:
            return self.high * step / self.after  # the warm-up
        done = (step - 1 - self.after) / (self.last - self.after)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        left["wsd"] = min(1, (1 - done) / train.decay_share)
        return self.high * (self.low + (1 - self.low) * left[train.decay])


@dataclass(frozen=True)
class Schedule:
    first_steps: int | None = None
    """`train.steps` before any change."""
    changes: tuple[Change, ...] = ()

    def learning_rate(self, step: int, train: TrainSettings) -> float:
        """For steps counted from 1."""
        last = self.first_steps or train.steps
        leg = _Leg(train.warmup_steps, last, train.lr, train.final_lr_share)
        for change in (change for change in self.changes if change.after < step):
            if change.key == "resume.lr":
                leg = _Leg(change.after, leg.last, change.value, train.final_lr_share)
            elif change.key == "train.steps" and change.after <= leg.after:
                leg = leg._replace(last=change.value)
            elif change.key == "train.steps" and train.decay == "wsd":  # back to the steady rate
                leg = leg._replace(after=change.after, last=change.value)
            elif change.key == "train.steps":
                now = leg.rate(min(change.after + 1, leg.last), train)
                leg = _Leg(change.after, change.value, now, leg.high * leg.low / now if now else 0)
        return leg.rate(step, train)

    def batch(self, step: int) -> int:
        """The step of an unsteered run whose batch this one gets."""
        for change in reversed(self.changes):
            if change.key == "resume.skip":
                for first, last in change.value:  # in rising order, counted before the change
                    step += (last - first + 1) * (step >= first)
        return step
