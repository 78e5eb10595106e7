"""The loop on real DeepSpeed workers."""

import itertools
import math
import os
from dataclasses import asdict, dataclass, replace
from types import MappingProxyType
from unittest import mock
from weakref import WeakSet

import numpy as np
import pytest
import torch
from pytest import approx

from tests.training.loops import (
    STRICT,
    assert_follows,
    run_traced,
    run_with_broken_gradients,
    run_with_fp16,
)
from tests.training.pool import run_loop
from tests.training.reference import (
    first_weights,
    plain_loop,
    rough_weights,
    their_loss,
    their_model,
)
from training.checkpoint import checkpoints, imported
from training.checkpoint.imported import Described
from training.data.order import Rows
from training.families import FAMILIES
from training.model.architecture import Architecture
from training.model.feedforward import FeedForward

IN_HALF = [(0, "bf16"), (0, "fp16"), (1, "fp16"), (2, "bf16"), (3, "bf16"), (3, "fp16")]
"""ZeRO 1 and 2 run on the optimizer of stage 3, so each takes one of the two precisions."""


@pytest.mark.parametrize(
    ("family", "zero", "workers"),
    list(zip(FAMILIES, itertools.cycle([2, 1, 0]), itertools.cycle([3, 1]))),
)
def test_any_split_equals_a_plain_loop(plain_run, pool, family, zero, workers):
    """One run goes from two workers at ZeRO 3 to one or three at another stage."""
    run = plain_run(family, **STRICT | {"steps": 4})
    run.changed(zero=3, micro_batch_size=2, stop_at=2).train(pool(2))
    run.changed(zero=zero, micro_batch_size=2).train(pool(workers))
    assert_follows(run, plain_loop(run))


@pytest.mark.parametrize("family", ["bart", "albert"])
def test_every_stage_with_accumulation_equals_a_plain_loop(plain_run, pool, family):
    settings = STRICT | {"steps": 4}
    alone = plain_run(family, **settings).train(pool(1))
    plain = plain_loop(alone)
    assert len(set(alone.column("batch"))) == 4
    for zero in range(4):
        run = plain_run(family, zero=zero, micro_batch_size=1, **settings).train(pool(2))
        assert f"ZeRO {zero}, 4 × 1 sequences" in run.notes[0]
        assert_follows(run, plain)
        for same in ("batch", "lr", "tokens_seen"):
            assert run.column(same) == alone.column(same)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_a_worker_with_no_rows_adds_nothing(plain_run, pool, zero):
    run = plain_run("bart", zero=zero, batch_size=1, steps=3, eval_examples=1).train(pool(2))
    assert run.column("loss") == approx(plain_loop(run)[0], abs=1e-4)


@pytest.mark.parametrize(("family", "zero"), [("bart", 0), ("gpt2", 2), ("gpt2", 3), ("bart", 3)])
def test_recomputing_changes_nothing_even_with_dropout(new_run, pool, family, zero):
    kept, recomputed = (
        new_run(family, {"model.dropout": 0.1}, zero=zero, steps=2, activation_checkpointing=on)
        for on in (False, True)
    )
    recomputed = recomputed.changed(recomputed_layers=1 if zero == 3 else None)
    for run in (kept, recomputed):
        run.train(pool(2))
    for name in ("loss", "grad_norm"):
        assert recomputed.column(name) == approx(kept.column(name), abs=1e-6)


@pytest.mark.parametrize(
    ("zero", "precision", "tolerance"), [(1, "fp32", 1e-4), (2, "bf16", 2e-2), (3, "bf16", 2e-2)]
)
def test_an_offloaded_optimizer_follows_a_plain_loop(plain_run, pool, zero, precision, tolerance):
    run = plain_run("gpt2", zero=zero, precision=precision, steps=6, micro_batch_size=2, lr=5e-3)
    for offload, stop in [(True, 2), (False, 4), (True, None)]:
        run.changed(offload=offload, stop_at=stop).train(pool(2))
    losses, norms, _ = plain_loop(run)
    assert run.column("loss") == approx(losses, abs=tolerance)
    assert run.column("grad_norm") == approx(norms, rel=0.05)


@pytest.mark.parametrize(("zero", "precision"), IN_HALF)
def test_half_precision_follows_fp32_and_resumes(plain_run, pool, zero, precision):
    settings = {"zero": zero, "precision": precision, "micro_batch_size": 2, "lr": 5e-3}
    run = plain_run("gpt2", steps=4, checkpoint_every=2, **settings).train(pool(2), run_with_fp16)
    whole = run.column("loss")
    losses, norms, _ = plain_loop(run)
    assert whole == approx(losses, abs=2e-2 if precision == "bf16" else 2e-3)
    assert whole != approx(losses, abs=1e-6)
    assert run.column("grad_norm") == approx(norms, rel=0.05)
    checkpoints.remove(run.job.checkpoints, 4)
    assert run.train(pool(2), run_with_fp16).column("loss") == whole


@pytest.mark.parametrize("family", ["gpt3", "albert", "xlnet", "bart"])
def test_bf16_with_dropout_and_recomputing(new_run, pool, family):
    """A seed drops the same values in any precision, so the gradient is that of fp32."""

    def first_step(**train):
        run = new_run(family, {"model.dropout": 0.2}, steps=1, eval_examples=1, **train)
        init, arch = f"{run.recipe.out}/init", run.job.arch
        imported.store(init, "rough", Described(family, arch), rough_weights(arch))
        run.job = replace(run.job, init=init)
        return run.train(pool(2))

    exact = first_step(zero=0)
    assert exact.column("loss")[0] > math.log(600) + 0.2  # far from a uniform guess
    for zero in (0, 3):
        run = first_step(zero=zero, precision="bf16", activation_checkpointing=True)
        assert run.column("loss") == approx(exact.column("loss"), abs=0.02)
        error = np.linalg.norm(run.gradient() - exact.gradient()) / np.linalg.norm(exact.gradient())
        assert 1e-4 < error < 0.05


@pytest.mark.parametrize(("zero", "precision"), [(0, "fp32"), (2, "fp32"), *IN_HALF])
def test_a_broken_gradient_is_skipped_by_all(new_run, pool, zero, precision):
    settings = {"zero": zero, "precision": precision, "steps": 3, "checkpoint_every": 1}
    run = new_run("gpt2", {"model.layers": 1}, **settings)
    run.train(pool(2), run_with_fp16, run_with_broken_gradients, {2})
    assert run.column("skipped") == [0, 1, 1]
    assert [norm is None for norm in run.column("grad_norm")] == [False, True, False]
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


@pytest.mark.parametrize("zero", [2, 3])
def test_compiled_blocks_equal_a_plain_loop(plain_run, pool, zero):
    run = plain_run("gpt2", compile=True, zero=zero, batch_size=8, **STRICT).train(pool(2))
    assert "compiled" in run.notes[0]
    assert_follows(run, plain_loop(run))


def weights_held_after_a_forward_pass(context, device, job):
    """How many of the layers' gathered matrices are still in memory at each step's loss."""
    from training.model.stack import Transformer

    run_block, loss, seen, held = Transformer._run_block, Transformer.token_loss, WeakSet(), []

    def watched_block(self, x, layer, context):
        seen.update(w.untyped_storage() for w in layer.weights.values() if w.ndim == 2)
        return run_block(self, x, layer, context)

    def watched_loss(*arguments):
        held.append(len(seen))
        return loss(*arguments)

    with mock.patch.multiple(Transformer, _run_block=watched_block, token_loss=watched_loss):
        run_loop(context, device, job)
    return held


def test_compiled_blocks_let_zero_3_free_their_weights(new_run, pool):
    run = new_run("gpt2", compile=True, zero=3, batch_size=8, steps=1)
    assert pool(2).call(weights_held_after_a_forward_pass, run.job)[0][0] == 0


def test_compiled_blocks_that_share_weights_equal_a_plain_loop(plain_run, pool):
    run = plain_run("albert", compile=True, **STRICT | {"steps": 3}).train(pool(2), run_traced)
    assert "compiled" in run.notes[0]
    assert_follows(run, plain_loop(run))


MUON = STRICT | {"optimizer": "muon", "muon_scale": 0.5, "micro_batch_size": 2}


@pytest.mark.parametrize(
    ("family", "legs"),
    [
        ("bart", [(2, 0, False), (3, 1, False), (2, 3, True), (2, 2, False)]),
        ("albert", [(2, 2, False), (1, 2, True), (3, 3, False), (2, 1, False)]),
    ],
)
def test_muon_is_pytorchs_at_any_stage_and_over_any_change(plain_run, pool, family, legs):
    run = plain_run(family, **MUON | {"steps": 8})
    for number, (workers, zero, offload) in enumerate(legs, 1):
        run.changed(stop_at=2 * number, zero=zero, offload=offload).train(pool(workers))
    assert_follows(run, plain_loop(run))


def run_without_cache(context, device, job):
    with mock.patch("training.data.loader._CACHED_TOKENS", 0):
        return run_loop(context, device, job)


def test_a_held_out_sample_too_large_to_keep_gives_the_same_loss(new_run, pool):
    kept, reread = (new_run("bart", steps=2, eval_every=1, micro_batch_size=2) for _ in range(2))
    expected = kept.train(pool(2)).column("valid_loss")
    assert reread.train(pool(2), run_without_cache).column("valid_loss") == expected


class PenalisedFeedForward(FeedForward):
    further_losses = MappingProxyType({"size": 5000})

    def __call__(self, x, weights, context):
        output, _ = super().__call__(x, weights, context)
        return output, {"size": output.square().sum(-1)}


@dataclass(frozen=True, kw_only=True)
class Uneven(Architecture):
    """Its first layer has no attention, and adds a loss."""

    def layer(self, stack, number):
        usual = super().layer(stack, number)
        return usual if number else usual._replace(sublayers=(PenalisedFeedForward(),))


def test_layers_may_differ_and_add_a_loss(plain_run, pool):
    run = plain_run("llama", {"model.layers": 2}, steps=1, zero=3, activation_checkpointing=True)
    arch = Uneven(**asdict(run.job.arch))
    run = replace(run, job=replace(run.job, arch=arch)).train(pool(2))
    weights = first_weights(run.job.arch)
    assert "decoder.0.self_out_weight" not in weights

    absent = {
        name: 0 * weight for name, weight in first_weights(Architecture(**asdict(arch))).items()
    }
    vocabulary, sizes = run.manifest.vocabulary, []
    model = their_model(
        run.recipe.family, Architecture(**asdict(arch)), vocabulary, absent | weights
    )
    model.model.layers[0].mlp.register_forward_hook(lambda *a: sizes.append(a[2].square().sum(-1)))
    rows = Rows(run.job.shards, run.manifest, run.job.objective, run.job.seed)
    batch = list(map(rows.train, range(run.job.train.batch_size)))
    loss = their_loss(model, run.job.objective, vocabulary, batch)
    size = torch.cat(
        [s[: len(row["original"]) - 1] for s, row in zip(sizes[0], batch, strict=True)]
    )
    (loss + 5000 * size.mean()).backward()
    learnt = [p.grad for name, p in model.named_parameters() if "0.self_attn" not in name]
    assert run.column("size_loss") == approx([size.mean().item()], rel=1e-4)
    assert run.column("loss") == approx([loss.item()], abs=1e-5)
    assert run.column("grad_norm") == approx(
        [torch.nn.utils.get_total_norm(learnt).item()], rel=1e-4
    )
