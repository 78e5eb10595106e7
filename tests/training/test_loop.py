"""The loop on real DeepSpeed workers."""

import math
import os
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

from data_prep.errors import RunError
from tests.training.pool import run_loop
from tests.training.reference import plain_loop
from training.families import FAMILIES

every_family = pytest.mark.parametrize("family", FAMILIES)
every_stage = pytest.mark.parametrize("zero", [0, 1, 2, 3])
# Large enough to matter within 20 steps.
STRICT = {"weight_decay": 0.5, "clip": 0.7, "lr": 1e-3}


@every_family
def test_any_split_equals_a_plain_loop(new_run, pool, family):
    alone = new_run(family, zero=0, **STRICT).train(pool(1))
    losses, norms, held_out = plain_loop(alone)
    assert max(norms) > STRICT["clip"]
    split = [new_run(family, zero=z, micro_batch_size=1, **STRICT).train(pool(2)) for z in range(4)]
    assert "4 × 1 sequences" in split[0].notes[0]
    for run in (alone, *split):
        assert run.column("loss") == approx(losses, abs=1e-4)
        assert run.column("grad_norm") == approx(norms, rel=2e-3)
        assert run.column("valid_loss") == [None] * 19 + [approx(held_out, abs=1e-4)]
        for same in ("batch", "lr", "tokens_seen"):
            assert run.column(same) == alone.column(same)
    assert len(set(alone.column("batch"))) == 20


@every_family
def test_first_loss_is_that_of_a_uniform_guess(new_run, pool, family):
    run = new_run(family, {"model.hidden": 96}, zero=3, steps=1, lr=0).train(pool(2))
    term = run.column("token_loss")[0] or run.column("loss")[0]
    assert term == approx(math.log(600) + 0.0002 * 96, abs=0.3)
    assert run.weights()["tokens"].std() == approx(0.02, rel=0.02)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_a_worker_with_no_rows_adds_nothing(new_run, pool, zero):
    run = new_run("bart", zero=zero, batch_size=1, steps=5).train(pool(2))
    assert run.column("loss") == approx(plain_loop(run)[0], abs=1e-4)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_recomputing_changes_nothing_even_with_dropout(new_run, pool, zero):
    kept, recomputed = (
        new_run("bart", {"model.dropout": 0.1}, zero=zero, steps=4, activation_checkpointing=on)
        for on in (False, True)
    )
    expected = kept.train(pool(2)).column("loss")
    assert recomputed.train(pool(2)).column("loss") == approx(expected, abs=1e-6)


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_an_offloaded_optimizer_follows_a_plain_loop(new_run, pool, zero, precision, tolerance):
    run = new_run("bart", zero=zero, precision=precision, steps=9, micro_batch_size=2)
    for offload, stop in [(True, 3), (False, 6), (True, None)]:
        run.changed(offload=offload, stop_at=stop).train(pool(2))
    losses, norms, _ = plain_loop(run)
    assert run.column("loss") == approx(losses, abs=tolerance)
    assert run.column("grad_norm") == approx(norms, rel=0.05)


def run_with_fp16(context, device, job, function=run_loop, *arguments):
    from deepspeed.accelerator import get_accelerator

    with mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True):
        return function(context, device, job, *arguments)


@every_stage
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3)])
def test_half_precision_follows_fp32_and_resumes(new_run, pool, zero, precision, tolerance):
    settings = {"zero": zero, "precision": precision, "steps": 6, "micro_batch_size": 2}
    whole = new_run("bart", **settings).train(pool(2), run_with_fp16)
    losses, norms, _ = plain_loop(whole)
    assert whole.column("loss") == approx(losses, abs=tolerance)
    assert whole.column("loss") != approx(losses, abs=1e-6)
    assert whole.column("grad_norm") == approx(norms, rel=0.05)
    stopped = new_run("bart", **settings)
    stopped.changed(stop_at=3).train(pool(2), run_with_fp16)
    assert stopped.train(pool(2), run_with_fp16).column("loss") == whole.column("loss")


@every_family
@pytest.mark.parametrize("zero", [0, 3])
def test_bf16_with_dropout_and_recomputing(new_run, pool, family, zero):
    settings = {"zero": zero, "precision": "bf16", "steps": 2, "activation_checkpointing": True}
    run = new_run(family, {"model.dropout": 0.001}, **settings).train(pool(2))
    assert run.column("loss") == approx(plain_loop(run)[0], abs=0.05)


def run_with_broken_gradients(context, device, job, broken):
    """The last worker alone gets a NaN."""
    from training.trainer import Trainer

    step_of, sums_of, now = Trainer.step, Trainer._sums, [0]

    def step(self, number, share):
        now[0] = number
        return step_of(self, number, share)

    def sums(self, inputs):
        bad = (
            now[0] in broken and context.rank == context.world_size - 1 and torch.is_grad_enabled()
        )
        return sums_of(self, inputs) * (math.nan if bad else 1)

    with mock.patch.multiple(Trainer, step=step, _sums=sums):
        try:
            return run_loop(context, device, job)
        except RunError as error:
            return [str(error)]


@every_stage
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_broken_gradient_is_skipped_by_all(new_run, pool, zero, precision):
    run = new_run("gpt2", zero=zero, precision=precision, steps=4, checkpoint_every=1)
    run.train(pool(2), run_with_fp16, run_with_broken_gradients, {2})
    assert run.column("skipped") == [0, 1, 1, 1]
    assert [norm is None for norm in run.column("grad_norm")] == [False, True, False, False]
    first, second, third = (run.weights(step) for step in (1, 2, 3))
    for name in first:
        assert np.array_equal(first[name], second[name])
        assert np.isfinite(third[name]).all()
    assert not np.array_equal(second["tokens"], third["tokens"])


def test_a_run_of_broken_gradients_stops_the_job(new_run, pool):
    run = new_run("gpt2", precision="bf16").train(pool(2), run_with_broken_gradients, range(3, 99))
    assert "not finite in 5 steps in a row, up to step 7" in run.notes[0]


def dropout_seeds(context, device, job):
    with mock.patch("torch.manual_seed") as seed:
        run_loop(context, device, job)
    return [call.args[0] for call in seed.call_args_list]


def test_no_two_workers_or_steps_share_a_dropout_seed(new_run, pool):
    first, second = pool(2).call(dropout_seeds, new_run("gpt2", steps=3).job)
    assert len({*first, *second}) == 6


def run_without_compiler(context, device, job):
    with mock.patch.dict(os.environ, CXX="no-such-compiler"):
        return run_loop(context, device, job)


def test_without_a_compiler_it_says_so_once(new_run, pool):
    run = new_run("gpt2", compile=True, steps=2)
    notes = [note for worker in run.train(pool(2), run_without_compiler).results for note in worker]
    assert sum("C++ compiler" in note for note in notes) == 1
    assert run.column("step") == [1, 2]


@pytest.mark.parametrize(("family", "zero"), [("gpt2", 2), ("gpt2", 3), ("albert", 2)])
def test_compiled_blocks_equal_a_plain_loop(new_run, pool, family, zero):
    run = new_run(family, compile=True, zero=zero, steps=4).train(pool(2))
    assert "compiled" in run.notes[0]
    assert run.column("loss") == approx(plain_loop(run)[0], abs=1e-4)


@pytest.mark.parametrize("family", ["bart", "albert"])
def test_muon_is_pytorchs_at_any_stage_and_over_any_change(new_run, pool, family):
    settings = STRICT | {"optimizer": "muon", "muon_scale": 0.5, "steps": 12, "lr": 3e-3}
    moved = new_run(family, **settings)
    losses = plain_loop(moved)[0]
    for zero in range(4):
        run = new_run(family, zero=zero, micro_batch_size=2, **settings).train(pool(2))
        assert run.column("loss") == approx(losses, abs=1e-4)
    for step, workers, zero, offload in [
        (3, 3, 1, False),
        (6, 2, 3, True),
        (9, 1, 2, True),
        (12, 3, 3, False),
    ]:
        moved.changed(stop_at=step, zero=zero, offload=offload).train(pool(workers))
    assert moved.column("loss") == approx(losses, abs=1e-4)
