"""What distillation measures on a run's rows: the student beside its teacher, and what to prune."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.shards.manifest import Manifest
from training.checkpoint import imported
from training.checkpoint.checkpoints import Checkpoint
from training.data.order import Rows, held_out_samples
from training.inference.load import placement
from training.job.train_job import TrainJob
from training.model.making import with_weights
from training.model.stack import Transformer
from training.tasks.base import Arrays, Inputs, Task, at_positions, tensors
from training.tasks.finetune import Embedding
from training.tasks.for_job import task_without_teacher
from training.tasks.labelling import Labelling

_BATCH_TOKENS = 512


@torch.no_grad()
def compare(job: TrainJob, saved: Checkpoint) -> dict[str, Any]:
    """The two take turns on each batch, so that a busy machine slows them alike."""
    assert job.teacher
    manifest = Manifest.load(job.shards)
    device = placement().device
    teacher = with_weights(job.teacher.arch, imported.weights(job.teacher.folder))
    models = {
        "teacher": teacher.place(device),
        "student": with_weights(job.arch, saved.weights()).place(device),
    }
    task = task_without_teacher(job, manifest.vocabulary, all_positions=True)
    rows = Rows(job.shards, manifest, job.noise, job.seed, job.data_seed)
    held_out = [
        n for each in held_out_samples(manifest, job.train.eval_examples) for n in each.rows
    ]
    # Without held-out rows, a few training rows still give the speed.
    sample = list(map(rows.valid if held_out else rows.train, held_out or range(8)))
    size = max(1, _BATCH_TOKENS // manifest.seq_len)

    seconds = dict.fromkeys(models, 0.0)
    losses = dict.fromkeys(models, 0.0)
    tokens = targets = agreed = 0
    for start in range(0, len(sample), size):
        part = sample[start : start + size]
        batch = task.collate(part, len(part))
        inputs = tensors(batch.arrays, device)
        decisions = {}
        for name, model in models.items():
            for _ in range(1 if start else 2):  # the first pass only warms up
                began = time.perf_counter()
                states = task.states(model, inputs)
                states.flatten()[0].item()  # waits for a GPU
            seconds[name] += time.perf_counter() - began
            loss, decisions[name] = _loss_and_decisions(task, model, states, inputs)
            losses[name] += float(loss)
        tokens += batch.tokens
        targets += batch.counts[0]
        agreed += int((decisions["teacher"] == decisions["student"]).all(1).sum())

    is_scored = held_out and targets
    is_regression = job.arch.embeds or (job.arch.head and job.arch.head.kind == "regression")
    sides = {
        name: {
            "parameters": replace(model.arch, projection=None).parameters,
            "tokens_per_s": round(tokens / seconds[name], 1),
            "loss": losses[name] / targets if is_scored else None,
        }
        for name, model in models.items()
    }
    return sides | {
        "speedup": round(seconds["teacher"] / seconds["student"], 2),
        "agreement": 100 * agreed / targets if is_scored and not is_regression else None,
    }


def _loss_and_decisions(
    task: Task, model: Transformer, states: Tensor, inputs: Inputs
) -> tuple[Tensor, Tensor]:
    """The summed hard loss, and what the model decides for each target."""
    states = at_positions(states, inputs)
    if isinstance(task, Labelling):
        logits = task.logits(model, states, inputs)
        return task.hard_loss(logits, inputs["labels"]), task.decisions(logits)
    logits = model.token_logits(states)
    loss = F.cross_entropy(logits, inputs["targets"], reduction="sum")
    return loss, logits.argmax(1, keepdim=True)


_FEWEST_BATCHES, _MOST_BATCHES = 4, 32
_SHARE_OF_RUN = 1 / 16


@torch.no_grad()
def first_loss(job: TrainJob, weights: dict[str, np.ndarray]) -> float:
    """The hard loss of a student with these weights, summed over the run's first rows."""
    manifest = Manifest.load(job.shards)
    model = with_weights(job.arch, weights).place(placement().device)
    task = task_without_teacher(job, manifest.vocabulary, False)
    batches = _first_batches(job, manifest, task, 2)
    return sum(float(task.losses(model, tensors(each, model.device)).sum()) for each in batches)


def _first_batches(job: TrainJob, manifest: Manifest, task: Task, count: int) -> Iterator[Arrays]:
    rows = Rows(job.shards, manifest, job.noise, job.seed, job.data_seed)
    size = max(1, _BATCH_TOKENS // manifest.seq_len)
    for first in range(0, min(count * size, rows.per_pass), size):
        yield task.collate(list(map(rows.train, range(first, first + size))), size).arrays


def importance(job: TrainJob) -> dict[str, np.ndarray]:
    """For each weight that ends a sublayer, the loss's squared change if that were removed.

    The change is taken to first order, on the run's first rows (Molchanov et al., 2019).
    """
    assert job.teacher
    manifest = Manifest.load(job.shards)
    teacher = with_weights(job.teacher.arch, imported.weights(job.teacher.folder))
    teacher.place(placement().device)
    weights = {n: w for n, w in teacher.named_parameters() if teacher.arch.weights[n].ends_sublayer}
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for weight in weights.values():
        weight.requires_grad_()
    arch = replace(teacher.arch, head=job.arch.head)  # the rows' targets are the student's
    task = task_without_teacher(replace(job, arch=arch), manifest.vocabulary, False)
    size = max(1, _BATCH_TOKENS // manifest.seq_len)
    directions = torch.Generator().manual_seed(job.seed)
    afforded = round(_SHARE_OF_RUN * job.train.steps * job.train.batch_size / size)
    batches = min(max(afforded, _FEWEST_BATCHES), _MOST_BATCHES)
    for arrays in _first_batches(job, manifest, task, batches):
        inputs = tensors(arrays, teacher.device)
        if isinstance(task, Embedding):  # its own vectors have no loss, so any change counts
            vectors = at_positions(task.states(teacher, inputs), inputs).cpu()
            loss = (vectors * torch.randn(vectors.shape, generator=directions)).sum()
        else:
            loss = task.losses(teacher, inputs).sum()
        gradients = torch.autograd.grad(loss, list(weights.values()))
        for name, gradient in zip(weights, gradients, strict=True):
            totals[name] += (gradient * weights[name].detach()).square()
    return {name: total.cpu().numpy() for name, total in totals.items()}
