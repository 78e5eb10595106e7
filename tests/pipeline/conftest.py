import shutil

import pytest

from tests.support import ROOT, words

TINY = {
    "data.input": "corpus.txt",
    "data.text_unit": "line",
    "data.seq_len": 16,
    "data.noised_copies": 1,
    "tokenizer.vocab_size": 320,
    "model.layers": 1,
    "model.hidden": 8,
    "model.heads": 2,
    "model.max_positions": 16,
    "train.steps": 4,
    "train.batch_size": 2,
    "train.precision": "fp32",
    "train.eval_examples": 2,
    "cluster.device": "cpu",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, with a corpus, a labelled file and a finished run named `finished`."""
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "tests/formats/v2/finished", folder / "finished")
    for name in ("corpus.txt", "labelled.jsonl"):
        shutil.copy(ROOT / "tests/formats/v2" / name, folder)
    monkeypatch.chdir(folder)
    return folder


def pretrain(*overrides, out="run", command="run"):
    """The words of a command that trains a very small model in the `project`."""
    return [command, "gpt2-tiny", *words(TINY), f"out={out}", *overrides]


def finetune(*overrides, out="run"):
    given = ["model.init=finished", "data.train=labelled.jsonl", "train.steps=2", f"out={out}"]
    return [
        "finetune",
        "classify",
        *given,
        "cluster.device=cpu",
        "train.precision=fp32",
        *overrides,
    ]
