"""The commands, on real Beam, Ray and DeepSpeed."""

import ipaddress
import json
import os
import signal
import sys

import numpy as np
import pytest
import transformers
from pytest import approx
from safetensors.numpy import load_file

from data_prep.objectives.bart import Denoising
from data_prep.shards.manifest import Manifest
from tests.support import ROOT, tree_bytes
from tests.training.reference import their_loss
from training.checkpoint.checkpoints import Checkpoint
from training.data.order import Rows


def test_from_text_to_a_model(lacuna, tmp_path):
    out = "my runs/a $b [c]"
    command = ["run", "bart-tiny", *lacuna.small, f"out={out}", "cluster.workers=2"]
    command += ["train.steps=30", "train.checkpoint_every=10"]
    done = lacuna(*command, "--json")
    result, run, metrics = json.loads(done.stdout), tmp_path / out, lacuna.metrics(out)
    assert "lacuna generate" in done.stderr
    assert len(done.stderr.splitlines()) < 25
    assert [record["step"] for record in metrics] == list(range(1, 31))
    assert result["valid_loss"] == metrics[-1]["valid_loss"] < metrics[0]["loss"] - 0.3

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(result["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(result["model"])
    manifest = Manifest.load(str(run / "shards"))
    rows = Rows(str(run / "shards"), manifest, Denoising(), 0)
    loss = their_loss(model, Denoising(), manifest.vocabulary, list(map(rows.valid, range(9))))
    assert loss.item() == approx(result["valid_loss"], abs=1e-4)
    assert transformers.pipeline("fill-mask", model, tokenizer=tokenizer)("It is <mask>.")

    examples = lacuna.json("inspect", out, "-n", "5")
    assert len(examples) == 5
    assert all(4 in e["input"] and e["target"] == e["original"] for e in examples)
    assert "60 documents" in lacuna("inspect", out).stdout
    assert isinstance(lacuna.json("generate", out, "It is <mask>."), str)

    lacuna("export", out, "--step", "10", "--to", "early")
    early = load_file(tmp_path / "early/model.safetensors")["model.shared.weight"]
    assert np.array_equal(early, Checkpoint.open(str(run / "checkpoints"), 10).weight("tokens"))
    assert "10, 20, 30" in lacuna("export", out, "--step", "11", "--to", "x", status=2).stderr
    assert "not empty" in lacuna("export", out, "--to", "early", status=2).stderr

    before = tree_bytes(run)
    assert lacuna.json(*command) == result
    refusal = lacuna(*command, "train.lr=0.5", "seed=1", "train.zero=1", status=2).stderr
    assert "train.lr" in refusal and "seed" in refusal and "train.zero" not in refusal
    assert tree_bytes(run) == before


def test_interrupted_killed_and_moved_it_learns_the_same(lacuna, tmp_path):
    recipe = ["gpt2-tiny", *lacuna.small, "train.steps=250", "train.checkpoint_every=20"]
    script = (
        "import json, sys, runpy; lacuna = runpy.run_path(sys.argv[1]);"
        "settings = {k: json.loads(v) for k, v in (w.split('=', 1) for w in sys.argv[3:])};"
        "print(lacuna['run'](sys.argv[2], settings | {'out': 'whole'}).model)"
    )
    by_api = lacuna(*recipe, program=[sys.executable, "-P", "-c", script, ROOT / "lacuna.py"])
    assert by_api.stdout.strip() == str(tmp_path / "whole/model")

    process = lacuna.start("run", *recipe, "out=run")
    lacuna.wait_for(lambda: len(lacuna.metrics("run")) > 25, process)
    listening = [c for p in lacuna.processes() for c in p.net_connections() if c.status == "LISTEN"]
    addresses = {ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")) for c in listening}
    assert addresses and all(address.is_loopback for address in addresses)
    os.killpg(process.pid, signal.SIGINT)
    assert "interrupted" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    lacuna.wait_for(lambda: not lacuna.processes(), seconds=3)

    reached = len(lacuna.metrics("run"))
    process = lacuna.start("run", *recipe, "out=run")
    lacuna.wait_for(lambda: lacuna.processes()[3:], process)
    assert "another live process" in lacuna("run", *recipe, "out=run", status=2).stderr
    lacuna.wait_for(lambda: len(lacuna.metrics("run")) > reached + 25, process)
    process.kill()
    process.communicate()
    lacuna.wait_for(lambda: not lacuna.processes("TrainWorker"), seconds=15)
    lacuna.kill_all()  # Ray's idle agents take a minute to notice

    (tmp_path / "run").rename(tmp_path / "moved")
    assert "Resuming from step" in lacuna("train", "moved/recipe.yaml").stderr
    whole, moved = ([(r["step"], r["loss"]) for r in lacuna.metrics(o)] for o in ("whole", "moved"))
    assert moved == whole
    assert tree_bytes(tmp_path / "moved/model") == tree_bytes(tmp_path / "whole/model")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.input=none/*.txt", "matches no"),
        ("data.input=empty.txt", "corpus is empty"),
        ("data.input=null", "data.input is not set"),
        ("cluster.workers=5000", "cluster.workers=5000 is more than"),
        ("train.precision=fp16", "needs a GPU"),
        ("objective.noiser=absent.py:noise", "cannot load"),
        ("model.init=./absent", "does not exist"),
        ("model.hidden=300000", "GiB"),
        ("out=empty.txt", "is a file"),
        ("data.prepared=theirs", "not a run whose data is prepared"),
        ("data.exclude=absent.tsv", "data.exclude: absent.tsv does not exist"),
        ("out=memory://run", "cannot see"),
        ("resume.skip=9-3", "210-230"),
        ("out=theirs", "would overwrite"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(lacuna, tmp_path, override, message):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "theirs/model").mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    assert message in lacuna("run", "bart-tiny", *lacuna.small, override, status=2).stderr
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("words", "status"), [(["--help"], 0), (["run", "bart-tiny", "x=1"], 2)])
def test_quick_answers_load_no_large_library(lacuna, words, status):
    program = [sys.executable, "-X", "importtime", ROOT / "lacuna.py"]
    lines = lacuna(*words, status=status, program=program).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in loaded
    assert not loaded & {"torch", "ray", "apache_beam", "transformers", "deepspeed"}


def test_the_documented_noiser_in_beam_and_in_the_loader(lacuna, tmp_path):
    page = (ROOT / "docs/families.md").read_text()
    (tmp_path / "my_noise.py").write_text(page.split("```python\n")[1].split("```")[0])
    recipe = ["bart-tiny", *lacuna.small, "objective.noiser=my_noise.py:swap_neighbours"]
    lacuna("prepare", *recipe, "out=stored")
    lacuna("run", *recipe, "out=online", "objective.online=true", "train.steps=2")
    for out in ("stored", "online"):
        examples = lacuna.json("inspect", out, "-n", "20")
        assert all(sorted(e["input"]) == sorted(e["original"]) for e in examples)
        assert any(e["input"] != e["original"] for e in examples)
