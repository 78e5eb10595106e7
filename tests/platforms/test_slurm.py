"""The shipped batch script, under a real Slurm."""

import pytest

from pipeline.run import events
from pipeline.run.folder import RunFolder
from tests.rigs import slurm as rig

pytestmark = [
    pytest.mark.platform,
    pytest.mark.skipif("not rig.is_available()", reason="needs root, Slurm and munge"),
]

# Slurm looks at time limits twice a minute, so the run must be able to last that long.
NOISER = """import os, time

def noise(tokens, vocabulary, rng):
    if os.path.exists({flag!r}):
        time.sleep(0.2)
    return tokens[rng.random(len(tokens)) < 0.8]
"""


@pytest.fixture
def slurm(lacuna):
    with rig.running_slurm(lacuna) as running:
        yield running


@pytest.fixture
def recipe(lacuna, here, tmp_path):
    """The keys of a run that is prepared in `run`, and is slow while the file `slow` exists."""
    (tmp_path / "slowly.py").write_text(NOISER.format(flag=str(tmp_path / "slow")))
    keys = ["bart-tiny", *lacuna.small, "model.layers=1", "train.steps=250"]
    keys += [f"objective.noiser={tmp_path}/slowly.py:noise", "objective.online=true"]
    keys += ["train.checkpoint_every=null", "train.eval_every=250"]
    here("prepare", *keys, "out=run")
    (tmp_path / "slow").touch()
    return keys


def await_state(lacuna, slurm, job, *states):
    lacuna.wait_for(lambda: slurm.job(job)["JobState"] in states, pause=1)


def await_steps(lacuna, slurm, job, starts):
    def have_stepped():
        assert slurm.job(job)["JobState"] in ("PENDING", "RUNNING")
        steps = [e.step for e in events.read(RunFolder.at("run")) if e.event == "start"]
        return len(steps) == starts and len(lacuna.metrics("run")) > steps[-1] + 2

    lacuna.wait_for(have_stepped, pause=1)


def test_a_job_saves_on_notice_comes_back_and_learns_the_same(lacuna, here, slurm, recipe):
    job = slurm.submit("train", "run")
    await_steps(lacuna, slurm, job, 1)
    slurm("scancel", "--signal=TERM", job)  # to every process of its steps, as preemption begins
    await_steps(lacuna, slurm, job, 2)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # and so notice is due
    await_state(lacuna, slurm, job, "PENDING", "FAILED", "COMPLETED")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    (lacuna.folder / "slow").unlink()
    await_state(lacuna, slurm, job, "FAILED", "COMPLETED")

    ended = slurm.job(job)
    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("COMPLETED", "0:0", "1")
    assert "FAILED" not in slurm.recorded_states()
    first, notice, second, stop, third = events.read(RunFolder.at("run"))
    assert (first.workers, notice.event, stop.event) == (2, "preemption", "stop")
    assert 0 < notice.step == second.step < stop.step == third.step < 250  # no step was lost
    assert "Stopped by SIGTERM" in slurm.output() and "The model is in" in slurm.output()
    lacuna.wait_for(lambda: not lacuna.processes("ray"), seconds=20)

    here("run", *recipe, "cluster.workers=2", "out=unbroken")
    losses = [[record["loss"] for record in lacuna.metrics(out)] for out in ("run", "unbroken")]
    assert len(losses[0]) == 250 and losses[0] == losses[1]


def test_a_cancelled_job_and_a_wrong_one_do_not_come_back(lacuna, slurm, recipe):
    job = slurm.submit("train", "run")
    await_steps(lacuna, slurm, job, 1)
    slurm("scancel", job)
    wrong = slurm.submit("train", "run", "train.step=1")
    await_state(lacuna, slurm, wrong, "FAILED", "COMPLETED")
    assert slurm.job(wrong)["ExitCode"] == "2:0" and "unknown key" in slurm.output()
    assert [slurm.job(each)["JobState"] for each in (job, wrong)] == ["CANCELLED", "FAILED"]
