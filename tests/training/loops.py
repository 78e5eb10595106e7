"""Ways to run the loop on a pool's workers, and to check it against a plain one."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from pytest import approx

from data_prep.errors import RunError
from pipeline.resolve.defaults import load
from tests.training.pool import run_loop
from training.job.train_job import TrainJob
from training.optim.schedule import Schedule

# Large enough to matter within a few steps.
STRICT = {"weight_decay": 2, "clip": 0.6, "lr": 2e-3, "warmup_steps": 2, "steps": 6}


def assert_follows(run, plain):
    losses, norms, held_out = plain
    assert max(norms) > STRICT["clip"]
    assert run.column("loss") == approx(losses, abs=1e-4)
    assert run.column("grad_norm") == approx(norms, rel=2e-3)
    assert run.column("valid_loss") == [None] * (len(losses) - 1) + [approx(held_out, abs=1e-4)]


def run_with_fp16(context, device, job, function=run_loop, *arguments):
    from deepspeed.accelerator import get_accelerator

    with mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True):
        return function(context, device, job, *arguments)


def run_with_broken_gradients(context, device, job, broken):
    """The last worker alone gets a NaN."""
    from training.worker.trainer import Trainer

    step_of, sums_of, now = Trainer.step, Trainer.forward, [0]

    def step(self, number, *rest):
        now[0] = number
        return step_of(self, number, *rest)

    def sums(self, *arguments):
        bad = (
            now[0] in broken and context.rank == context.world_size - 1 and torch.is_grad_enabled()
        )
        return sums_of(self, *arguments) * (math.nan if bad else 1)

    with mock.patch.multiple(Trainer, step=step, forward=sums):
        try:
            return run_loop(context, device, job)
        except RunError as error:
            return [str(error)]


def run_with_bad_rows(context, device, job, bad):
    """The rows at these places of the run are the tokenizer's byte pieces, in a random order."""
    from training.data.order import Rows

    noised, place_of = Rows._noised, Rows.train_place

    def place(self, position):
        return place_of(self, position)._replace(key=(position in bad, position))

    def planted(self, stored, is_bad, position):
        if is_bad is True:
            rng = np.random.default_rng(position)
            stored = {name: rng.integers(10, 250, len(ids)) for name, ids in stored.items()}
        return noised(self, stored, is_bad, position)

    with mock.patch.multiple(Rows, _noised=planted, train_place=place):
        return run_loop(context, device, job)


def run_traced(context, device, job):
    """Compiled as far as the graphs, which is what ZeRO's hooks meet, but to no C++."""
    with torch.compiler.set_stance(force_backend="aot_eager"):
        return run_loop(context, device, job)


def run_on_nodes_of(context, device, job, size):
    return run_loop(replace(context, local_world_size=size), device, job)


def job_of(name, *keys):
    recipe = load(name, keys)
    arch = recipe.architecture()
    return TrainJob(arch, recipe.objective, recipe.train, 8, 0, "", "", Schedule())
