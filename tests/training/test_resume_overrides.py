import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from data_prep.errors import InputError
from pipeline.display import Display
from pipeline.resolve import defaults
from pipeline.resolve.run import resolve
from pipeline.resolve.settings import Training
from pipeline.run import resume_overrides
from pipeline.run.folder import RunFolder
from pipeline.stages import export
from tests.support import tree_bytes
from training.checkpoint import checkpoints
from training.optim.schedule import Change, Schedule
from training.settings import TrainSettings


def overridden(run, *overrides):
    """The run after what a command does before it trains."""
    folder = RunFolder.at(run.recipe.out)
    resolved = resolve(defaults.load(folder.url, overrides), Display())
    resume_overrides.apply(resolved.override, resolved.training.train, folder, print)
    folder.record(resolved.provenance)
    asked = folder.recipe()
    return replace(run, recipe=asked, job=Training.of(asked).job(folder, run.manifest))


@pytest.fixture
def run(trained_run):
    settings = {"steps": 12, "checkpoint_every": 4, "decay": "linear", "warmup_steps": 2}
    run = trained_run("gpt2", workers=1, lr=0.01, final_lr_share=0, **settings)
    folder = RunFolder.at(run.recipe.out)
    export.export_step(folder, 12, folder.model, print)
    return run


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([], [5, 10, 10, 8, 6, 4]),
        ([(1, "train.steps", 10)], [5, 10, 10, 9, 8, 7, 6, 5, 4, 3]),
        ([(4, "train.steps", 8)], [5, 10, 10, 8, 6, 5, 4, 3]),
        ([(6, "train.steps", 8)], [5, 10, 10, 8, 6, 4, 4, 3]),
        ([(4, "resume.lr", 20)], [5, 10, 10, 8, 20, 12]),
        ([(6, "train.steps", 10), (6, "resume.lr", 5)], [5, 10, 10, 8, 6, 4, 5, 4, 3, 2]),
    ],
)
def test_rates_worked_out_on_paper(changes, expected):
    train = TrainSettings(
        steps=len(expected), lr=10, warmup_steps=2, decay="linear", final_lr_share=0.2
    )
    schedule = Schedule(6, tuple(Change(*change) for change in changes))
    assert [schedule.learning_rate(n + 1, train) for n in range(train.steps)] == approx(expected)


def test_skips_count_steps_as_the_metrics_showed_them():
    first, second = Change(0, "resume.skip", [[2, 3], [6, 6]]), Change(2, "resume.skip", [[3, 4]])
    assert list(map(Schedule(9, (first,)).batch, range(1, 7))) == [1, 4, 5, 7, 8, 9]
    assert list(map(Schedule(9, (first, second)).batch, range(1, 5))) == [1, 4, 8, 9]


def test_a_finished_run_goes_on_without_a_jump(run, pool):
    before = run.column("lr")
    run = overridden(run, "train.steps=16").train(pool(1))
    assert run.column("lr") == approx([*before, 1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert Path(run.recipe.out, "superseded/1/model/config.json").exists()
    assert not Path(run.recipe.out, "model").exists()


def test_going_back_to_skip_a_spike_happens_once(run, pool):
    batches, last = run.column("batch"), run.weights()
    words = ["resume.step=4", "resume.skip=6-8", "resume.lr=0.004"]
    overridden(run, *words, "train.stop_at=8").train(pool(1))
    run = overridden(run, *words, "train.stop_at=null")
    assert checkpoints.steps_in(run.job.checkpoints) == [4, 8]
    run.train(pool(1))
    assert run.column("batch")[:9] == batches[:5] + batches[8:]
    assert run.column("lr")[3:6] == approx([0.009, 0.004, 0.0035])
    [entry] = json.loads(Path(run.recipe.out, "steering.json").read_text())["history"]
    assert (entry["after"], entry["set"]) == (4, {"resume.lr": 0.004, "resume.skip": [[6, 8]]})
    aside = checkpoints.Checkpoint.open(f"{run.recipe.out}/superseded/1/checkpoints", 12)
    assert np.array_equal(aside.weight("tokens"), last["tokens"])

    run = overridden(run, "resume.step=4").train(pool(1))
    assert run.column("batch") == batches
    assert np.array_equal(run.weights()["tokens"], last["tokens"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=11", "train.steps"),
        ("train.lr=0.1", "resume.lr"),
        ("train.batch_size=8", "train.batch_size"),
        ("resume.step=5", "4, 8, 12"),
        ("resume.skip=6-8", "resume.step"),
        ("resume.skip=13", "past"),
        ("resume.lr=0.1", "finished"),
    ],
)
def test_a_refused_change_touches_nothing(run, override, message):
    before = tree_bytes(run.recipe.out)
    with pytest.raises(InputError, match=message):
        overridden(run, override)
    assert tree_bytes(run.recipe.out) == before
