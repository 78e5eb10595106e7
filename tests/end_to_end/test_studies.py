"""A sweep on Ray's workers, which stay from one trial to the next."""

import json

import pytest

from data_prep import host
from tests.training.commands import column


def test_trials_take_turns_on_the_same_workers_and_one_may_diverge(lacuna, here):
    keys = ["qwen3-tiny", *lacuna.small, "train.steps=8", "train.softmax_stride=1", "out=mine"]
    here("prepare", *keys)
    grid = ["--over", "train.lr=0.002,0.005,0.01,0.02,1e30"]
    process, workers = lacuna.start("sweep", *keys, *grid, "--json"), set()
    lacuna.wait_for(lambda: workers.update(lacuna.workers()) or process.poll() is not None)
    rows = json.loads(lacuna.finish(process).stdout)

    assert len(workers) <= host.cores()
    assert [bool(row["error"]) for row in rows] == [False] * 4 + [True]
    assert "gradient was not finite" in rows[-1]["error"]
    [last] = (row for row in rows if row["keys"] == {"train.lr": 0.02})
    alone = here.json("run", *keys, "train.lr=0.02")
    assert column({"out": last["runs"][0]}, "loss") == pytest.approx(column(alone, "loss"), 1e-5)
    assert last["valid_loss"] == pytest.approx(alone["valid_loss"], 1e-5)


def test_the_workers_that_time_a_budget_go_on_to_train(lacuna, here):
    keys = [word for word in lacuna.small if not word.startswith("train.steps=")]
    here("prepare", "gpt2-tiny", *keys, "train.budget=20s", "out=run")
    process, workers = lacuna.start("train", "run", "train.stop_at=2"), set()
    lacuna.wait_for(lambda: workers.update(lacuna.workers()) or process.poll() is not None)
    assert "at the measured speed" in lacuna.finish(process).stderr
    assert len(workers) == 1 and len(lacuna.metrics("run")) == 2
