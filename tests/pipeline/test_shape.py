"""The keys of a model's shape: their limits, and what `model.init` and a teacher make of them."""

import pytest

from pipeline.resolve import defaults
from pipeline.resolve.architecture import with_shape
from pipeline.run.folder import RunFolder
from tests.support import small_recipe, words


@pytest.mark.parametrize("command", ["run", "plan"])
@pytest.mark.parametrize(
    ("recipe", "override", "limit"),
    [
        ("albert-tiny", "model.layers=1e8", "1024"),
        ("bart-tiny", "model.decoder_layers=1e8", "1024"),
        ("gpt2-tiny", "model.hidden=1e9", "65536"),
        ("gpt2-tiny", "model.ffn=1e9", "524288"),
        ("xlnet-tiny", "model.max_positions=1e12", "1048576"),
        ("gpt3-tiny", "model.window=1e30", "1048576"),
        ("albert-tiny", "model.embedding=1e9", "65536"),
        ("gpt2-tiny", "train.batch_size=1e9", "1000000"),
        ("gpt2-small", "train.batch_size=500000", "the limit is"),
        ("gpt2-tiny", "train.steps=1e30", "1000000000"),
        ("gpt2-tiny", "train.warmup_steps=1e30", "1000000000"),
        ("gpt2-tiny", "train.eval_examples=1e12", "1000000000"),
        ("gpt2-tiny", "train.milestones=5,1000000000000", "1000000000"),
    ],
)
def test_an_absurd_value_is_refused_with_its_limit(
    commands, corpus, command, recipe, override, limit
):
    out = commands.path()
    said = commands(command, recipe, f"data.input={corpus}", f"out={out}", override, status=2)
    assert override.partition("=")[0] in said.stderr
    assert limit in said.stderr
    assert not out.exists()


def shaped(commands, recipe, settings, notes=None):
    recipe = defaults.load(recipe, words({"out": commands.path(), "data.seq_len": 32} | settings))
    return with_shape(recipe, RunFolder.at(recipe.out), note=(notes or print))


@pytest.mark.parametrize(
    ("family", "override"),
    [
        *(("gpt2", f"model.{key}=1024") for key in ("max_positions", "layers", "hidden", "ffn")),
        ("gpt2", "model.heads=5"),
        ("gpt3", "model.window=7"),
        ("gpt3", "model.window=null"),
        ("albert", "model.embedding=12"),
        ("albert", "model.share=none"),
        ("bart", "model.decoder_layers=1"),
    ],
)
def test_another_shape_beside_init_is_refused_by_name(commands, corpus, family, override):
    out = commands.path()
    given = [f"model.init={commands.model(family)}", f"data.input={corpus}", f"out={out}"]
    said = commands("run", f"{family}-tiny", *given, "data.seq_len=32", override, status=2)
    assert f"{override} cannot hold" in said.stderr.replace('"', "")
    assert not out.exists()


@pytest.mark.parametrize("key", [{}, {"model.hidden": 30}, {"model.heads": 3}, {"model.ffn": None}])
def test_the_shape_that_init_has_may_be_repeated(commands, key):
    model = shaped(commands, "bert-base", {"model.init": commands.model("bert")} | key).model
    assert (model.layers, model.hidden, model.heads, model.max_positions) == (2, 30, 3, 64)


@pytest.mark.parametrize("with_init", [False, True])
@pytest.mark.parametrize(
    "override", ["model.layers=3", "model.decoder_layers=3", "model.max_positions=1024"]
)
def test_a_student_that_is_copied_cannot_grow(commands, corpus, override, with_init):
    model = commands.model("bart")
    given = [f"teacher={model}", f"data.input={corpus}", f"out={commands.path()}", override]
    given += [f"model.init={model}"] if with_init else []
    assert f"{override} cannot hold" in commands("run", "distill-tiny", *given, status=2).stderr


def test_a_student_that_starts_at_random_has_the_shape_that_was_asked_for(commands):
    settings = {"teacher": commands.model("gpt2"), "model.reset": True, "model.max_positions": 1024}
    assert shaped(commands, "distill-tiny", settings).imported.positions == 1024


def test_a_begun_run_warns_of_a_shape_that_it_cannot_take(commands, corpus):
    settings = {"model.init": commands.model("gpt2"), "data.input": corpus, "data.max_documents": 9}
    recipe = small_recipe("gpt2", settings | {"out": commands.path(), "train.steps": 1})
    commands.run(recipe)
    assert "cannot hold" not in commands("run", recipe.out).stderr
    said = commands("run", recipe.out, "model.max_positions=1024")
    assert "Warning: model.max_positions=1024 cannot hold" in said.stderr


def test_keys_for_training_a_tokenizer_are_said_to_be_unused(commands):
    notes = []
    given = {"tokenizer.algorithm": "bpe", "tokenizer.vocab_size": 900}
    shaped(commands, "gpt2-tiny", {"model.init": commands.model("gpt2")} | given, notes.append)
    assert {note.partition(" is not used")[0] for note in notes} == set(given)


@pytest.mark.parametrize("out", ["base", "base/first"])
def test_out_cannot_take_the_name_of_the_hub_model(commands, corpus, monkeypatch, tmp_path, out):
    monkeypatch.chdir(tmp_path)
    given = ["model.init=base", f"data.input={corpus}", f"out={out}"]
    assert "Choose another out=" in commands("run", "gpt2-tiny", *given, status=2).stderr
    assert not (tmp_path / "base").exists()
