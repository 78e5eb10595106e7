"""A student beside its teacher, on the run's held-out sample."""

import time
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.shards.manifest import Manifest
from training.checkpoint import imported
from training.checkpoint.checkpoints import Checkpoint
from training.data.order import Rows
from training.inference import load
from training.job import TrainJob
from training.models.transformer import Transformer
from training.tasks.base import Inputs, Task, picked, tensors
from training.tasks.choosing import own_task
from training.tasks.finetune import Labelling

_BATCH_TOKENS = 2048


@torch.no_grad()
def compare(job: TrainJob, saved: Checkpoint) -> dict[str, Any]:
    """The two take turns on each batch, so that a busy machine slows them alike."""
    assert job.teacher
    manifest = Manifest.load(job.shards)
    models = {
        "teacher": load.on_device(job.teacher.arch, imported.weights(job.teacher.folder)),
        "student": load.on_device(replace(job.arch, projection=None), saved.weights()),
    }
    task, device = (
        own_task(job, manifest.vocabulary, True),
        models["student"].weights["tokens"].device,
    )
    rows = Rows(job.shards, manifest, job.noise, job.seed)
    held_out = min(job.train.eval_examples, manifest.splits["valid"]["rows"])
    sample = list(map(rows.valid if held_out else rows.train, range(held_out or 8)))
    seconds, losses = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0.0)
    size, tokens, targets, same = max(1, _BATCH_TOKENS // manifest.seq_len), 0, 0, 0
    for start in range(0, len(sample), size):
        batch = sample[start : start + size]
        arrays, (count,), more = task.collate(batch, len(batch))
        inputs, answers = tensors(arrays, device), []
        for name, model in models.items():
            for _ in range(1 if start else 2):  # the first time only warms up
                began = time.perf_counter()
                states = task.states(model, inputs)
                states.flatten()[0].item()
            seconds[name] += time.perf_counter() - began
            loss, answer = _judged(task, model, picked(states, inputs["places"]), inputs)
            losses[name] += float(loss)
            answers.append(answer)
        tokens, targets = tokens + more, targets + count
        same += int((answers[0] == answers[1]).all(1).sum())
    counted = held_out and targets
    sides = {
        name: {
            "parameters": model.arch.parameters,
            "tokens_per_s": round(tokens / seconds[name], 1),
            "loss": losses[name] / targets if counted else None,
        }
        for name, model in models.items()
    }
    chooses = counted and not (job.arch.head and job.arch.head.kind == "regression")
    return sides | {
        "speedup": round(seconds["teacher"] / seconds["student"], 2),
        "agreement": 100 * same / targets if chooses else None,
    }


def _judged(
    task: Task, model: Transformer, states: Tensor, inputs: Inputs
) -> tuple[Tensor, Tensor]:
    """The summed hard loss, and the [targets, 1 or labels] answers."""
    if isinstance(task, Labelling):
        assert model.arch.head
        logits = task.logits(model, states, inputs)
        answers = logits > 0 if model.arch.head.kind == "multi" else logits.argmax(1, keepdim=True)
        return task.hard(logits, inputs["labels"]), answers
    logits = model.token_logits(states)
    return F.cross_entropy(logits, inputs["targets"], reduction="sum"), logits.argmax(
        1, keepdim=True
    )
