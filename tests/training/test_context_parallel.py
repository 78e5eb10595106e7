"""Rows that are split over several real workers teach what they teach a lone worker."""

import pytest
from pytest import approx

from tests.support import small_recipe
from tests.training.commands import column, examples
from tests.training.loops import STRICT, assert_follows, run_traced
from tests.training.reference import plain_loop

FOUR = {"model.hidden": 32, "model.heads": 4}
PAIRS = [{"sentence_good": f"It is {n} names.", "sentence_bad": f"It {n} is."} for n in range(5)]
TWO = {"cluster.workers": 2, "cluster.context_parallel": 2}


def assert_same(ours, alone, names=("loss", "grad_norm", "valid_loss", "tokens_seen")):
    assert ours("batch") == alone("batch")
    for name in names:
        assert ours(name) == approx(alone(name), abs=1e-4), name


@pytest.mark.parametrize(
    ("family", "zero", "shape"),
    [("gpt3", 0, {}), ("qwen3", 1, {"model.kv_heads": 2}), ("modernbert", 3, {})],
)
def test_it_equals_a_plain_loop_through_changes_of_layout(plain_run, pool, family, zero, shape):
    run = plain_run(family, FOUR | shape, **STRICT | {"micro_batch_size": 2})
    run.changed(stop_at=2, zero=zero).split(context=2).train(pool(4))
    run.changed(stop_at=3, zero=3 - zero).split(2, context=2).train(pool(4))
    run.changed(stop_at=4).train(pool(1))
    run.changed(zero=zero, activation_checkpointing=True).split(context=4).train(pool(4))
    assert_follows(run, plain_loop(run))


@pytest.mark.parametrize("family", ["mistral", "gpt2", "modernbert"])
def test_short_documents_and_the_recipe_s_aids_are_a_lone_worker_s(new_run, pool, tmp_path, family):
    """With Muon, the distance penalty and the sampled softmax, and rows that end in padding."""
    short = tmp_path / "short.jsonl"
    short.write_text("".join(f'{{"text": "The class {n} is an object."}}\n' for n in range(40)))
    settings = FOUR | {"data.mask_documents": True, "data.input": short, "train.compile": False}
    alone, split = (new_run(family, settings, steps=3, locality_share=1) for _ in range(2))
    split.split(context=2).train(pool(2))
    assert_same(split.column, alone.train(pool(1)).column)


def test_split_rows_compile(plain_run, pool):
    run = plain_run("llama", FOUR, compile=True, zero=3, batch_size=8, **STRICT | {"steps": 3})
    assert "compiled" in run.split(context=2).train(pool(2), run_traced).notes[0]
    assert_follows(run, plain_loop(run))


def test_a_run_goes_on_with_longer_rows_on_split_workers(commands, corpus):
    usual = FOUR | {"data.input": corpus, "data.max_documents": 40, "train.steps": 4}
    usual |= {"train.benchmarks": {"blimp": commands.file(PAIRS)}}
    longer = {"train.phases": [{"from_step": 3, "seq_len": 64, "rope_base": 50_000}]}
    alone = commands.run(small_recipe("llama", usual | longer | {"out": commands.path()}))
    usual["out"] = commands.path()
    commands.run(small_recipe("llama", usual | {"train.stop_at": 2}))
    split = commands.run(small_recipe("llama", usual | longer | TWO))
    assert_same(lambda name: column(split, name), lambda name: column(alone, name))
    assert split["benchmarks"] == approx(alone["benchmarks"])


@pytest.mark.parametrize("family", ["qwen3_moe", "roberta"])
def test_a_teacher_s_rows_are_split_too(commands, text, family):
    teacher, keys = commands.model(family, **FOUR), text | {"distill.hidden": 1, "train.steps": 2}
    alone, split = commands.distill(teacher, keys), commands.distill(teacher, keys | TWO)
    terms = "loss", "soft_loss", "cosine_loss", "hidden_loss", "valid_loss"
    assert_same(lambda name: column(split, name), lambda name: column(alone, name), terms)


@pytest.mark.parametrize(
    ("words", "cause", "instead"),
    [
        ("gpt2-tiny cluster.workers=6", "not a multiple of cluster.context_parallel=4", 2),
        ("gpt2-tiny model.heads=2", "must divide model.heads=2", 2),
        ("gpt2-tiny data.seq_len=30", "must divide seq_len=30", 2),
        ("llama-tiny train.phases=[{from_step:9,seq_len:99}]", "must divide seq_len=99", 1),
        ("t5-tiny", "the family t5", 1),
        ("bert-tiny", "the family bert", 1),
        ("xlnet-tiny", "the family xlnet", 1),
    ],
)
def test_a_refusal_names_a_layout_that_works(commands, corpus, words, cause, instead):
    recipe, *keys = (word.replace(":", ": ") for word in words.split())
    out = commands.path()
    given = ["cluster.workers=4", *keys, f"data.input={corpus}", f"out={out}"]
    message = commands("run", recipe, *given, "cluster.context_parallel=4", status=2).stderr
    assert cause in message and f"cluster.context_parallel={instead} would" in message
    assert not out.exists()


def test_a_task_is_refused(commands):
    given = [f"model.init={commands.model('gpt2', **FOUR)}", f"out={commands.path()}"]
    given += [f"data.train={commands.file(examples('classify', 20))}"]
    given += [f"{key}={value}" for key, value in TWO.items()]
    assert "a task's examples" in commands("finetune", "classify", *given, status=2).stderr
