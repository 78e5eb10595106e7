"""A job of a few steps that are only timed."""

from dataclasses import replace
from typing import Any

from training.job.events import StepTimed
from training.job.train_job import TrainJob

WARM_UP = 2


def trial_job(job: TrainJob, batch_size: int, steps: int) -> TrainJob:
    """The job for a few timed steps. It starts from random weights, since any take as long."""
    changes = {"batch_size": batch_size, "steps": WARM_UP + steps, "stop_at": None}
    return replace(job, train=job.train.model_copy(update=changes), init=None, run_flops=job.flops)


def timed_steps(events: list[Any]) -> list[StepTimed]:
    """The steps that follow the warm-up."""
    return [event for event in events if isinstance(event, StepTimed) and event.step > WARM_UP]
