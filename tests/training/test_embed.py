"""Vectors, beside those of sentence-transformers."""

import json

import numpy as np
import pytest
from pytest import approx
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.training.commands import column, examples
from tests.training.without_deepspeed import one_pass

TEXTS = [record["text"] for record in examples("classify", 20)] + ["the name " * 40, " is ", ""]


@pytest.fixture
def embedder(commands):
    def make(pooling="mean", normalizes=True, family="bert", more=()):
        body = modules.Transformer(str(commands.model(family)), max_seq_length=24)
        parts = [body, modules.Pooling(30, pooling), *more, *[modules.Normalize()] * normalizes]
        SentenceTransformer(modules=parts).save(str(folder := commands.path()), None, False)
        return str(folder)

    return make


def vectors(commands, model):
    to = commands.path().with_suffix(".npy")
    commands("embed", model, commands.file([{"text": text} for text in TEXTS]), "--to", to)
    return np.load(to)


@pytest.mark.parametrize(
    ("family", "pooling", "normalizes"),
    [
        ("bert", "mean", True),
        ("modernbert", "cls", False),
        ("roberta", "max", True),
        ("qwen3", "lasttoken", True),
    ],
)
def test_the_vectors_are_the_librarys(commands, embedder, family, pooling, normalizes):
    model = embedder(pooling, normalizes, family)
    count = len(TEXTS) - (family == "qwen3")  # for which an empty text has no token
    expected = SentenceTransformer(model).encode(TEXTS[:count])
    assert vectors(commands, model)[:count] == approx(expected, abs=1e-4)


def test_any_other_model_is_pooled_by_the_mean(commands):
    model = commands.model("roberta")
    assert vectors(commands, model) == approx(
        SentenceTransformer(str(model)).encode(TEXTS), abs=1e-4
    )


def test_a_continued_model_keeps_its_pooling_norm_and_length(commands, embedder, corpus):
    model = embedder("cls")
    keys = f"model.init={model}", f"data.input={corpus}", "data.max_documents=9", "train.steps=1"
    given = *keys, "data.seq_len=32", "cluster.device=cpu", f"out={commands.path()}"
    kept = SentenceTransformer(one_pass(commands.json, "run", "bert-tiny", *given).result["model"])
    assert kept.encode(TEXTS) == approx(SentenceTransformer(model).encode(TEXTS), abs=1e-4)
    assert kept.max_seq_length == 24


@pytest.mark.parametrize("shape", [{}, {"model.hidden": 20}])
def test_a_student_learns_its_teachers_vectors(commands, embedder, shape):
    teacher = embedder()
    keys = {"data.unlabelled": commands.file(examples("classify", 300, seed=1)), "train.lr": 1e-2}
    result = commands.distill(teacher, keys | shape | {"train.steps": 60, "data.seq_len": 24})
    losses = column(result, "hard_loss")
    assert np.mean(losses[-5:]) < losses[0] / 2
    student = SentenceTransformer(result["model"])
    ours = student.encode(TEXTS)
    assert vectors(commands, result["out"]) == approx(ours, abs=1e-4)
    assert np.linalg.norm(ours, axis=1) == approx(1, abs=1e-5) and student.max_seq_length == 24
    if not shape:
        assert (ours * SentenceTransformer(teacher).encode(TEXTS)).sum(1)[:20].mean() > 0.9


def test_a_module_that_lacuna_lacks_is_named(commands, embedder, tmp_path):
    model, file = embedder(more=[modules.Dense(30, 4)]), tmp_path / "texts.json"
    file.write_text(json.dumps([{"text": "the"}]))
    assert "Dense" in commands("embed", model, file, "--to", tmp_path / "a.npy", status=2).stderr
