"""A classifier as a rule keeps just the documents to which `predict` gives the score."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from pytest import approx

from data_prep.cleaning import Cleaning
from data_prep.corpus import build
from data_prep.errors import InputError
from data_prep.filters import classifier
from data_prep.settings import DataSettings
from data_prep.tasks.base import Example
from tests.support import ROOT, prepare, small_recipe, words, write_jsonl
from tests.training.commands import Commands, examples, lines
from tests.training.without_deepspeed import one_pass
from training.inference import as_graph
from training.inference.predict import classified

STILL = {"train.steps": 1, "train.batch_size": 6, "data.seq_len": 48}


def tuned(commands, family):
    file = commands.file(examples("classify", 12))
    return one_pass(commands.finetune, "classify", commands.model(family), file, STILL).result[
        "out"
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory, pool, pieces):
    """A decoder, which `export --format onnx` does not take."""
    return tuned(Commands(tmp_path_factory.mktemp("rule"), pool, pieces), "llama")


@pytest.fixture(scope="module")
def some(texts):
    return [f"{n} </s> {text[: 5 + 9 * n]}" for n, text in enumerate(texts[:40])]


@pytest.fixture(scope="module")
def predicted(model, some):
    """The probabilities of `class` and of `object`."""
    return classified(model, 48, [Example("", text) for text in some])


@pytest.fixture(scope="module")
def graph(model, tmp_path_factory):
    if model not in classifier.CONVERTED:
        as_graph.write(model, folder := str(tmp_path_factory.mktemp("graph")))
        return folder
    return classifier.CONVERTED[model]


def test_a_run_cleans_the_next_corpus(commands, tmp_path, model, some, predicted, monkeypatch):
    ranked = np.sort(predicted[:, 1])
    rule = {"name": "classifier", "model": model, "label": "object"}
    rule["threshold"] = float(ranked[24:26].mean())
    keys = {"data.input": write_jsonl(tmp_path / "a.jsonl", some), "data.filters": [rule]}
    command = "prepare", "gpt2-tiny", *words(keys | {"data.holdout": 0, "out": tmp_path / "run"})
    funnel = commands.json(*command, "--sample", 99)
    assert funnel["kept"]["documents"] == 15
    assert [e["score"] for e in funnel["borderline"]] == approx(ranked[22:28], abs=1e-4)
    assert [e["passes"] for e in funnel["borderline"]] == [False] * 3 + [True] * 3

    loaded, load = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a: loaded.append(a[0]) or load(*a))
    monkeypatch.setattr(build, "PIECE_CHARS", 900)
    assert commands.json(*command)["documents"] == 15
    assert sum("/tokens/" in path for path in loaded) == 1
    near = lines(tmp_path / "run/dropped/borderline.jsonl")
    assert [e["line"] - 1 for e in near] == predicted[:, 1].argsort()[22:28].tolist()
    assert not list(tmp_path.glob("run/tokens/.work"))


def with_config(graph, folder, **keys):
    shutil.copytree(graph, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return str(folder)


def scores(model, texts, **settings):
    clean = Cleaning(DataSettings(filters=[{"name": "classifier", "model": model} | settings]))
    found = []
    reasons = [clean(text, scored=found.append).reason for text in texts]
    return np.array([each.score for each in found]), reasons


def test_each_kind_of_head_gives_its_score(tmp_path, graph, some, predicted):
    found, reasons = scores(graph, some, label="CLASS", keep="below", threshold=0)
    assert found == approx(predicted[:, 0], abs=1e-4)
    assert set(reasons) == {"classifier:class_above_0"}
    numbers = with_config(graph, tmp_path / "a", problem_type="regression")
    first, second = (scores(numbers, some, label=label)[0] for label in ("class", "object"))
    assert 1 / (1 + np.exp(second - first)) == approx(predicted[:, 0], abs=1e-4)
    several = with_config(graph, tmp_path / "b", problem_type="multi_label_classification")
    assert scores(several, some, label="object")[0] == approx(1 / (1 + np.exp(-second)))
    numbered = with_config(graph, tmp_path / "c", id2label=None)
    assert scores(numbered, some, label=1)[0] == approx(predicted[:, 1], abs=1e-4)


def test_a_wrong_label_or_model_is_named(commands, tmp_path, graph):
    for label, message in ((None, "needs a label"), ("spam", "has no label 'spam'")):
        with pytest.raises(InputError, match=f"{message}. It has 'class', 'object'"):
            scores(graph, [], label=label)
    with pytest.raises(InputError, match="is not fine-tuned to classify"):
        scores(with_config(graph, tmp_path / "a", lacuna_task={"name": "tag"}), [])
    with pytest.raises(InputError, match="is not fine-tuned"):
        as_graph.write(str(commands.model("bert")), str(tmp_path))


def test_remote_workers_get_the_model_and_a_new_one_is_a_new_key(tmp_path, graph, some, pieces):
    def prepared(**config):
        folder = with_config(graph, tmp_path / "model", **config)
        rule = {"name": "classifier", "model": folder, "label": "class", "threshold": middle}
        keys = {"data.filters": [rule], "data.holdout": 0, "out": f"memory:/{tmp_path}"}
        return prepare(small_recipe("gpt2", keys | {"data.input": corpus}), pieces).documents

    corpus, found = write_jsonl(tmp_path / "a.jsonl", some), scores(graph, some, label="class")[0]
    middle = float(np.median(found))
    assert prepared() == 20
    assert prepared(id2label={0: "object", 1: "class"}) == (1 - found >= middle).sum() != 20


def test_a_worker_needs_no_torch(graph):
    rule = {"name": "classifier", "model": graph, "label": "class"}
    script = (
        "import sys, data_prep.job, data_prep.cleaning as c\n"
        f"c.Cleaning(c.DataSettings(filters=[{rule!r}]))('A text.')\n"
        "assert 'onnxruntime' in sys.modules and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
