"""A whole run in which plain PyTorch takes one pass over the first batch, and changes no weight."""

from types import SimpleNamespace
from unittest import mock

import torch

from data_prep.shards.manifest import Manifest
from pipeline.resolve import jobs
from pipeline.stages import run as stages
from tests.training.reference import first_weights, our_model
from training.checkpoint import checkpoints, imported
from training.data.order import Rows
from training.tasks.base import tensors
from training.tasks.for_job import task_of


def one_pass(command, *arguments):
    """Call `commands.finetune` or `commands.distill` with `train.steps=1`.

    Gives the command's `result`, the batch's `rows`, each term of the loss in `losses`, and the
    `grad_norm` of their weighted sum.
    """
    found = SimpleNamespace()

    def train_steps(resolved, _):
        folder = resolved.folder
        manifest = Manifest.load(folder.shards)
        recipe = resolved.recipe.changed("distill", stored_logits=False)  # no worker stores any
        job = jobs.train_job(recipe, folder, manifest)
        weights = first_weights(job.arch, job.seed)
        for name, weight in imported.weights(folder.init).items():
            weights[name][: len(weight)] = weight  # a task may add tokens
        model = our_model(job.arch, weights)
        task = task_of(job, manifest.vocabulary, torch.device("cpu"), torch.float32)
        rows = Rows(job.shards, manifest, job.noise, job.seed)
        found.rows = list(map(rows.train, range(job.train.batch_size)))
        batch = task.collate(found.rows, len(found.rows) + 1)  # a filler row must add nothing
        counts = torch.tensor(batch.counts)
        scales = torch.tensor(list(task.terms.values())) / counts
        sums = task.losses(model, tensors(batch.arrays, "cpu") | {"scales": scales})
        (sums * scales).sum().backward()
        found.losses = (sums / counts).tolist()
        found.grad_norm = norm_of(p.grad for p in model.parameters())
        checkpoints.write_weights(folder.checkpoints, 1, weights, manifest.digest)
        return 1

    with mock.patch.object(stages, "train_steps", train_steps):
        found.result = command(*arguments)
    return found


def norm_of(grads):
    dense = [grad.to_dense() for grad in grads if grad is not None]
    return torch.nn.utils.get_total_norm(dense).item()
