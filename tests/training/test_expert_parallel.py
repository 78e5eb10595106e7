"""Experts that are spread over several real workers learn what a lone worker's learn."""

from unittest import mock

import numpy as np
import pytest
from pytest import approx

from tests.support import small_recipe
from tests.training.commands import column
from tests.training.exports import exported
from tests.training.loops import (
    STRICT,
    assert_follows,
    run_on_nodes_of,
    run_traced,
    run_with_broken_gradients,
    run_with_fp16,
)
from tests.training.pool import run_loop
from tests.training.reference import plain_loop, their_model

SHAPE = {"model.hidden": 32, "model.heads": 4, "model.experts": 4, "model.ffn": 10}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_it_equals_a_plain_loop_through_changes_of_layout(plain_run, pool, optimizer):
    """A large weight makes any fault in the balancing of a split row show."""
    keys = {"optimizer": optimizer, "muon_scale": 0.5, "micro_batch_size": 2, "balancing": 1}
    run = plain_run("qwen3_moe", SHAPE, **STRICT | keys | {"steps": 8})
    layouts = [
        (4, {"expert": 2}, {"zero": 0}),
        (4, {"expert": 2, "tensor": 2}, {"zero": 3}),
        (2, {"expert": 2}, {"zero": 1}),
        (4, {"expert": 4, "context": 2}, {"zero": 2}),
        (1, {}, {}),
        (4, {"expert": 2, "tensor": 2, "context": 2}, {"zero": 0}),
        (4, {"expert": 2}, {"zero": 3, "activation_checkpointing": True}),
        (4, {"expert": 2, "context": 4}, {"zero": 1}),
    ]
    for step, (workers, parallel, train) in enumerate(layouts, 1):
        run.changed(stop_at=step, **train).split(**parallel).train(pool(workers))
    assert_follows(run, plain_loop(run))
    expected = their_model(run.recipe.family, run.job.arch, run.manifest.vocabulary, run.weights())
    loaded = type(expected).from_pretrained(exported(run).model).state_dict()
    assert all(weight.equal(loaded[name]) for name, weight in expected.state_dict().items())


def run_with_a_gpu_s_sizes(context, device, job):
    """The rows that no expert fills hold NaN, as they may there."""
    from training.kernels import grouped

    product = grouped._product

    def leaving_the_rest(a, b, ends, is_usual):
        result = product(a, b, ends, is_usual)
        if result.dim() == 2:
            result[ends[-1] :] = np.nan
        return result

    with mock.patch.multiple(grouped, has_fixed_sizes=lambda _: True, _product=leaving_the_rest):
        return run_loop(context, device, job)


@pytest.mark.parametrize(
    ("workers", "train", "how"),
    [
        (4, {"zero": 3}, [run_with_a_gpu_s_sizes]),
        (2, {"zero": 3, "compile": True}, [run_traced]),
        (4, {"zero": 3, "gather_within_node": True, "micro_batch_size": 1}, [run_on_nodes_of, 2]),
    ],
)
def test_a_gpu_s_ways_change_nothing(plain_run, pool, workers, train, how):
    shape = SHAPE | {"model.active_experts": 3}  # more than a worker has
    run = plain_run("qwen3_moe", shape, batch_size=8, **STRICT | train | {"steps": 3})
    assert_follows(run.split(expert=2).train(pool(workers), *how), plain_loop(run))


def test_in_fp16_a_broken_gradient_is_skipped_by_all(plain_run, pool):
    run = plain_run("qwen3_moe", SHAPE, zero=0, precision="fp16", steps=3)
    run.split(expert=2).train(pool(2), run_with_fp16, run_with_broken_gradients, {2})
    assert run.column("skipped") == [0, 1, 1]


def test_lamb_sees_each_expert_whole(new_run, pool):
    alone, spread = (new_run("qwen3_moe", SHAPE, optimizer="lamb", steps=3) for _ in range(2))
    spread.changed(zero=1).split(expert=2).train(pool(4))
    alone.train(pool(1))
    for name, weight in alone.weights().items():
        assert spread.weights()[name] == approx(weight, abs=1e-4)


def test_a_run_with_idle_workers_and_benchmarks_has_a_lone_worker_s_figures(commands, text):
    """With one expert for each worker and token, a worker often gets no token at all."""
    pairs = [{"sentence_good": f"It is {10**n} names.", "sentence_bad": "It is."} for n in range(5)]
    usual = SHAPE | text | {"model.active_experts": 1, "data.mask_documents": True}
    usual |= {
        "train.steps": 3,
        "train.batch_size": 1,
        "train.benchmarks.blimp": commands.file(pairs),
    }
    split = {"cluster.workers": 4, "cluster.expert_parallel": 4, "cluster.context_parallel": 2}
    alone, spread = (
        commands.run(small_recipe("qwen3_moe", usual | keys | {"out": commands.path()}))
        for keys in ({}, split)
    )
    assert column(spread, "batch") == column(alone, "batch")
    for name in ("loss", "balance_loss", "grad_norm", "valid_loss", "blimp", "dead_experts"):
        assert column(spread, name) == approx(column(alone, name), abs=1e-4), name
        assert column(alone, name)[-1] is not None


@pytest.mark.parametrize(
    ("words", "cause", "instead"),
    [
        ("qwen3-moe-tiny cluster.workers=6", "not a multiple of cluster.expert_parallel=4", 2),
        ("qwen3-moe-tiny model.experts=6", "must divide model.experts=6", 2),
        ("qwen3-tiny", "needs a mixture of experts", 1),
    ],
)
def test_a_refusal_names_a_layout_that_works(commands, corpus, words, cause, instead):
    (recipe, *keys), out = words.split(), commands.path()
    given = ["cluster.workers=4", *keys, f"data.input={corpus}", f"out={out}"]
    message = commands("run", recipe, *given, "cluster.expert_parallel=4", status=2).stderr
    assert cause in message and f"cluster.expert_parallel={instead} would" in message
    assert not out.exists()
