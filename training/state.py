"""Filling an engine, from nothing or from a checkpoint, and saving it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from data_prep import storage
from training import checkpoint
from training.checkpoint import Checkpoint
from training.engine import Engine
from training.job import Job
from training.models.initial import initial_weight


@dataclass
class Progress:
    step: int = 0
    tokens_seen: int = 0
    skipped: int = 0


def restore(engine: Engine, job: Job) -> Progress:
    saved = Checkpoint.open(job.checkpoints, job.resume) if job.resume else None
    first = Checkpoint.open(job.init, 0) if job.init and not saved else None
    shapes = job.arch.shapes()
    for name, start, tensors in engine.pieces():
        count = len(tensors["weight"])
        if saved:
            for kind, tensor in tensors.items():
                tensor.copy_(torch.from_numpy(saved.read(f"{name}/{kind}", start, count)))
        else:
            whole = initial_weight(job.arch, name, shapes[name], job.seed).ravel()
            if first and name in first.shapes:
                known = first.weight(name).ravel()
                whole[: len(known)] = known  # tokens that were added to the vocabulary come last
            tensors["weight"].copy_(torch.from_numpy(whole[start : start + count]))
    engine.publish()
    if not saved:
        return Progress()
    engine.counters = saved.counters
    return Progress(saved.step, saved.tokens_seen, saved.skipped)


def save(engine: Engine, job: Job, progress: Progress, shards: str) -> None:
    rank, workers = dist.get_rank(), dist.get_world_size()
    folder = checkpoint.folder_of(job.checkpoints, progress.step)
    if not rank:  # what an earlier attempt left
        storage.remove(storage.join(folder, checkpoint.INDEX))
        storage.remove(folder)
    dist.barrier()

    pieces = {}
    for name, start, tensors in engine.pieces():
        count = len(tensors["weight"])
        # At ZeRO 0 all workers hold the same, so each writes a part.
        low, high = (0, count) if engine.stage else (count * r // workers for r in (rank, rank + 1))
        for kind, tensor in tensors.items():
            if low < high:
                pieces[f"{name}/{kind}"] = (start + low, tensor[low:high].cpu().numpy())
    written: list[dict[str, checkpoint.Stored]] = [{}] * workers
    dist.all_gather_object(written, checkpoint.write_pieces(folder, rank, pieces))
    if rank:
        return
    Checkpoint(
        folder=folder,
        step=progress.step,
        tokens_seen=progress.tokens_seen,
        skipped=progress.skipped,
        counters=engine.counters,
        shards=shards,
        shapes={name: list(shape) for name, shape in job.arch.shapes().items()},
        pieces=checkpoint.merge(written),
    ).commit()
    if job.train.keep_checkpoints:
        checkpoint.prune(job.checkpoints, progress.step, job.train.keep_checkpoints)
