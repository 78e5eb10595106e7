"""Before the first step, the workers store the teacher's logits for the rows that lack them."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from data_prep import seeds
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.shards.manifest import Manifest
from data_prep.shards.tars import Shard
from data_prep.streams import batched
from training.checkpoint import imported
from training.data.logits import StoredLogits, write_part
from training.data.order import Place, Rows, held_out_samples, rows_of_phase
from training.distributed.precision import DTYPES, choose_precision
from training.job.events import LogitsStored
from training.job.train_job import Phase, TrainJob, WorkerContext
from training.kernels import top_logits
from training.kernels.limits import CHUNK_LOGITS
from training.model.making import with_weights
from training.model.stack import Transformer
from training.tasks.base import at_positions, tensors
from training.tasks.for_job import task_without_teacher

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


class _Part(NamedTuple):
    phase: Phase
    shard: Shard
    block: int
    rows: list[int]


@torch.no_grad()
def store_logits(job: TrainJob, context: WorkerContext, device: torch.device) -> bool:
    """Each worker takes one part after another. Returns False if they were asked to leave."""
    teacher = job.teacher
    if not (teacher and teacher.logits):
        return True
    agreed = [[] if context.rank else _missing(job, teacher.logits)]
    dist.broadcast_object_list(agreed)
    if not (missing := agreed[0]):
        return True
    precision = choose_precision(job.train.precision, device).replace("fp8", "bf16")
    model = with_weights(teacher.arch, imported.weights(teacher.folder), DTYPES[precision])
    model.place(device)
    manifest_of = cache(Manifest.load)
    done, total = 0, sum(len(part.rows) for part in missing)
    for parts in batched(missing, context.world_size):
        for part in parts[context.rank : context.rank + 1]:
            words = _words(job, model, manifest_of(part.phase.shards), part, context)
            write_part(teacher.logits, part.shard, part.block, dict(words))
        leaves = torch.tensor(int(context.must_leave()), device=device)
        dist.all_reduce(leaves)
        if leaves:
            return False
        done += sum(len(part.rows) for part in parts)
        if not context.rank:
            context.emit(LogitsStored(done, total))
    del model
    torch.cuda.empty_cache()
    return True


def _missing(job: TrainJob, folder: str) -> list[_Part]:
    """The rows without logits that the steps which are left, and their evaluations, will read."""
    wanted: dict[tuple[str, int], tuple[Phase, Shard, int]] = {}
    masks: dict[tuple[str, int], int] = {}
    manifest_of = cache(Manifest.load)
    for phase, positions in job.positions_left():
        manifest = manifest_of(phase.shards)
        rows = rows_of_phase(job, phase, manifest)
        samples = held_out_samples(manifest, job.train.eval_examples)
        held_out = (rows.valid_place(index) for sample in samples for index in sample.rows)
        alone = [(place.shard, place.block, [place.row]) for place in held_out]
        for shard, block, numbers in (*rows.blocks(positions), *alone):
            key = shard.sha256, block
            wanted.setdefault(key, (phase, shard, block))
            masks[key] = masks.get(key, 0) | sum(1 << number for number in numbers)
    stored, missing = StoredLogits(folder), []
    for key, (phase, shard, block) in wanted.items():
        numbers = [row for row in range(shard.block_rows) if masks[key] >> row & 1]
        if lacking := stored.lacking(shard, block, numbers):
            missing.append(_Part(phase, shard, block, lacking))
    tokens = sum(len(part.rows) * manifest_of(part.phase.shards).seq_len for part in missing)
    _check_room(folder, 4 * top_logits.WORDS * tokens)
    return missing


def _check_room(folder: str, needed: int) -> None:
    if storage.is_local(folder) and needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"the teacher's logits would take up to {needed / 2**30:,.1f} GiB, and the disk of "
            f"{folder} has {free / 2**30:,.1f} free. Make room, or start a run with "
            "distill.stored_logits=false, in which each worker holds the teacher instead."
        )


def _words(
    job: TrainJob, model: Transformer, manifest: Manifest, part: _Part, context: WorkerContext
) -> Iterator[tuple[int, np.ndarray]]:
    """Each row's number, with the words of its targets."""
    assert job.teacher
    temperature, pieces = job.teacher.settings.temperature, job.arch.vocab_size
    task = task_without_teacher(
        replace(job, seq_len=part.phase.seq_len), manifest.vocabulary, False
    )
    rows = Rows(part.phase.shards, manifest, job.noise, job.seed, job.data_seed)
    kind = model.device.type
    for numbers in batched(part.rows, max(1, _BATCH_TOKENS[kind] // manifest.seq_len)):
        context.report_progress()
        read = [rows.at(Place(part.shard, part.block, number, (0, 0))) for number in numbers]
        arrays = task.collate(read, len(read)).arrays
        inputs = tensors(arrays, model.device)
        states = task.states(model, inputs)
        counts = np.bincount(arrays["positions"] // states.shape[1], minlength=len(read))
        offsets = [
            seeds.generator("logits", part.shard.sha256, part.block, number).random(count, "f")
            for number, count in zip(numbers, counts, strict=True)
        ]
        drawn = torch.from_numpy(np.concatenate(offsets)).to(model.device)
        # Tables may have spare rows beyond the tokenizer's pieces, and not the same number.
        logits = model.output(at_positions(states, inputs)).padded_to(pieces).ready()
        words = np.empty((len(drawn), top_logits.WORDS), np.int32)
        step = max(1, CHUNK_LOGITS[kind] // 8 // pieces)
        for some in (slice(first, first + step) for first in range(0, len(drawn), step)):
            own = logits.of(some)[:, :pieces]
            words[some] = top_logits.packed(own, temperature, drawn[some]).cpu().numpy()
        if np.isnan(words[:, -1].view(np.float32)).any():
            raise InputError("the teacher's logits are not finite. Try train.precision=fp32.")
        yield from zip(numbers, np.split(words, counts.cumsum()[:-1]), strict=True)
