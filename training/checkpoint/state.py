"""Fills an engine from a checkpoint, or with a run's first weights."""

from dataclasses import dataclass

import torch

from training.checkpoint.checkpoints import Checkpoint
from training.distributed.engine import Engine
from training.job import TrainJob, WorkerContext
from training.models.initial import initial_values


@dataclass
class Progress:
    step: int = 0
    tokens_seen: int = 0
    skipped: int = 0


def restore(engine: Engine, job: TrainJob, context: WorkerContext) -> Progress:
    saved = Checkpoint.open(job.checkpoints, job.resume) if job.resume else None
    first = Checkpoint.open(job.init, 0) if job.init and not saved else None
    for name, region, tensors in engine.pieces():
        context.report_progress()
        start, count = region.start, region.size
        if saved:
            for kind, tensor in tensors.items():
                tensor.copy_(torch.from_numpy(saved.read(f"{name}/{kind}", start, count)))
        else:
            values = initial_values(job, name, region)
            if first and name in first.shapes:
                known = first.weight(name).ravel()[start : start + count]
                values[: len(known)] = known  # tokens that were added to the vocabulary come last
            tensors["weight"].copy_(torch.from_numpy(values))
    engine.publish()
    if not saved:
        return Progress()
    engine.counters = saved.counters
    return Progress(saved.step, saved.tokens_seen, saved.skipped)
