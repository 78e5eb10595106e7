"""Runs that earlier releases stopped at step 4, and their metrics when they went on to the end.

The folders in `tests/formats` are never made again: they stand for what users have stored.
"""

import shutil

import pytest
import transformers
from pytest import approx

from data_prep.manifest import Manifest
from pipeline import exporting, inspecting, recipe, starting
from pipeline.learning import job_of
from pipeline.run_folder import RunFolder
from tests.support import ROOT, prepare
from tests.training.conftest import Run
from training.metrics import read_metrics

FORMATS = ROOT / "tests/formats"
RUNS = sorted(str(path.parent.relative_to(FORMATS)) for path in FORMATS.glob("*/*/recipe.yaml"))


@pytest.mark.parametrize("name", RUNS)
def test_its_corpus_still_gives_its_shards(name, tmp_path):
    words = [f"out={tmp_path}", f"data.input={FORMATS / 'v1/corpus.txt'}", "model.init=null"]
    loaded = recipe.load(str(FORMATS / name), words)
    again = prepare(loaded, (FORMATS / name / "tokenizer/tokenizer.model").read_bytes())
    assert again.digest == Manifest.load(str(FORMATS / name / "shards")).digest


@pytest.mark.parametrize("name", RUNS)
def test_it_goes_on_as_it_would_have(name, tmp_path, pool):
    folder = RunFolder.at(str(shutil.copytree(FORMATS / name, tmp_path / "run")))
    loaded = recipe.load(folder.url, ["train.stop_at=null"])
    loaded = folder.reconcile(starting.with_shape(loaded, folder))
    manifest = Manifest.load(folder / "shards")
    manifest.verify(folder / "shards")
    assert len(inspecting.examples(folder, 3)) == 3

    run = Run(loaded, manifest, job_of(loaded, folder, manifest)).train(pool(3))
    expected = read_metrics(str(FORMATS / f"{name}-to-the-end.jsonl"))
    assert run.column("batch") == [record["batch"] for record in expected]
    for key in ("loss", "lr", "tokens_seen", "valid_loss"):
        assert run.column(key) == approx([record.get(key) for record in expected], abs=1e-4)

    exporting.export_step(folder, 4, model := str(tmp_path / "model"), print)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(model)(
        **tokenizer("Ba", return_tensors="pt")
    )
