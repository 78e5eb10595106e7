"""One model split over several real workers learns what a lone worker learns."""

import itertools

import numpy as np
import pytest
from pytest import approx

from tests.training.commands import column, examples
from tests.training.loops import (
    STRICT,
    assert_follows,
    run_on_nodes_of,
    run_traced,
    run_with_broken_gradients,
    run_with_fp16,
)
from tests.training.reference import plain_loop
from training.distributed.group import timeout_after
from training.families import FAMILIES
from training.job.train_job import TrainJob
from training.parallel.mesh import Mesh
from training.parallel.split import Layout, Parallelism

EVEN = {"model.hidden": 24, "model.heads": 6}
SPLIT = [family for family in FAMILIES if family != "xlnet"]
CHANGES = [((4, 2), (1, 1)), ((3, 3), (2, 2)), ((1, 1), (3, 3))]
"""The workers and the parts of the model, before and after a stop."""
SHORT = STRICT | {"steps": 4}


@pytest.mark.parametrize(
    ("family", "zero", "change"),
    list(zip(SPLIT, itertools.cycle([3, 0, 1, 2]), itertools.cycle(CHANGES))),
)
def test_it_equals_a_plain_loop_through_changes_of_layout(plain_run, pool, family, zero, change):
    grouped = {"model.heads": 12, "model.kv_heads": 6} if family in ("llama", "qwen2") else {}
    run = plain_run(family, EVEN | grouped, **SHORT | {"micro_batch_size": 3})
    for (workers, parts), stop, stage in zip(change, (2, None), (zero, 3 - zero), strict=True):
        run.changed(stop_at=stop, zero=stage).split(parts).train(pool(workers))
    assert_follows(run, plain_loop(run))


@pytest.mark.parametrize(
    ("optimizer", "family"),
    [("muon", "bart"), ("muon", "qwen3"), ("muon", "qwen3_moe"), ("lamb", "albert")],
)
def test_matrix_optimizers_see_whole_matrices(plain_run, pool, optimizer, family):
    run = plain_run(family, EVEN, **SHORT | {"optimizer": optimizer, "muon_scale": 0.5})
    run.changed(stop_at=2, zero=3).split(2).train(pool(4))
    run.changed(stop_at=3, zero=0).split(2).train(pool(4))
    run.changed(zero=1).split(3).train(pool(3))
    assert_follows(run, plain_loop(run))


def test_it_draws_and_drops_what_a_lone_worker_does(new_run, pool):
    settings = EVEN | {"model.dropout": 0.2, "train.optimizer": "adamw"}
    alone, split = (new_run("bart", settings, steps=3) for _ in range(2))
    alone.train(pool(1))
    split.changed(activation_checkpointing=True).split(2).train(pool(2))
    assert split.column("batch") == alone.column("batch")
    assert split.column("loss") == approx(alone.column("loss"), abs=1e-5)
    for name, weight in alone.weights().items():
        assert split.weights()[name] == approx(weight, abs=1e-4)


@pytest.mark.parametrize(("zero", "precision"), [(0, "fp16"), (0, "bf16"), (3, "bf16")])
def test_in_half_precision_a_broken_gradient_is_skipped_by_all(plain_run, pool, zero, precision):
    run = plain_run("gpt2", EVEN, zero=zero, precision=precision, steps=3, checkpoint_every=1)
    run.split(2).train(pool(4), run_with_fp16, run_with_broken_gradients, {2})
    assert run.column("skipped") == [0, 1, 1]
    assert run.column("loss")[0] == approx(plain_loop(run)[0][0], abs=0.02)
    assert np.array_equal(run.weights(1)["tokens"], run.weights(2)["tokens"])


def test_split_blocks_compile(plain_run, pool):
    run = plain_run("gpt2", EVEN, compile=True, zero=3, batch_size=8, **STRICT | {"steps": 3})
    assert "compiled" in run.split(2).train(pool(2), run_traced).notes[0]
    assert_follows(run, plain_loop(run))


def groups_of_a_new_mesh(context, device):
    layout = Layout(4, Parallelism(context=2, expert=2), 4)
    mesh = Mesh(layout, False, timeout_after(TrainJob.hang_timeout))
    return mesh.context, mesh.experts


def test_a_later_job_takes_over_the_groups_and_no_two_axes_share_one(pool):
    first, second = (pool(4).call(groups_of_a_new_mesh)[0] for _ in range(2))
    assert first == second and len(set(first)) == 2


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_gathering_within_a_node_changes_nothing(plain_run, pool, tensor_parallel):
    run = plain_run("bart", EVEN, zero=3, gather_within_node=True, micro_batch_size=1, **SHORT)
    run.split(tensor_parallel).train(pool(4), run_on_nodes_of, 2)
    assert_follows(run, plain_loop(run))


def test_a_teacher_and_tasks_with_an_uneven_vocabulary(commands, corpus):
    """MASS's tag makes the vocabulary odd, so the second worker's table has a row of padding."""
    bert = commands.model("bert", rough=False, **EVEN)
    mass = commands.model("mass", rough=False, **EVEN, **{"objective.languages": ["en"]})
    text = {"data.input": corpus, "data.max_documents": 30, "data.seq_len": 32}
    questions, texts = (commands.file(examples(task, 12)) for task in ("qa", "summarize"))
    for command in (
        lambda keys: commands.distill(bert, text | keys),
        lambda keys: commands.distill(mass, text | keys),
        lambda keys: commands.finetune("qa", bert, questions, keys),
        lambda keys: commands.finetune("summarize", mass, texts, keys | {"task.target_len": 4}),
    ):
        steps = {"train.steps": 3, "train.batch_size": 6}
        alone = command(steps)
        split = command(steps | {"cluster.workers": 2, "cluster.tensor_parallel": 2})
        for name in ("loss", "grad_norm"):
            assert column(split, name) == approx(column(alone, name), abs=1e-4, rel=1e-4)
        assert split["valid_loss"] == approx(alone["valid_loss"], abs=1e-4, rel=1e-4)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("xlnet-tiny", "does not work for XLNet"),
        ("gpt2-xl", "must divide model.heads=25"),
    ],
)
def test_what_cannot_be_split_is_refused(commands, corpus, recipe, message):
    out = commands.path()
    keys = ["cluster.workers=2", "cluster.tensor_parallel=2", f"data.input={corpus}", f"out={out}"]
    assert message in commands("run", recipe, *keys, status=2).stderr
    assert not out.exists()
