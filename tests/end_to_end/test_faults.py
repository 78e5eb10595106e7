"""Runs that are killed, frozen, given notice and cut off from their storage."""

import random
import resource
import signal
from contextlib import suppress

import psutil
import pytest

from pipeline.run.folder import RunFolder
from tests.rigs.drill import Fault, Round
from training.checkpoint import checkpoints
from training.trackers.metrics import read_metrics


def test_a_short_drill_on_s3(s3, lacuna, tmp_path, corpus):
    rng = random.Random(0)
    faults = [
        *(Fault("prep", "worker"), Fault("training", "outage"), Fault("training", "worker")),
        *(Fault("saving", "everything"), Fault("export", "driver")),
    ]
    expected = Round(lacuna, corpus, str(tmp_path / "undisturbed"), rng).run([])
    trial = Round(lacuna, corpus, s3.url, rng, s3.relay)
    assert trial.run(faults) == expected
    assert set(trial.done) >= set(faults[1:4])
    assert "failure" in [event["event"] for event in read_metrics(RunFolder.at(s3.url).events)]

    assert lacuna.json("inspect", s3.url) == lacuna.json("inspect", "undisturbed")
    lacuna("export", s3.url, "--step", "238", "--to", f"{s3.url}-early")
    assert isinstance(lacuna.json("generate", f"{s3.url}-early", "It is <mask>."), str)


def test_notice_hangs_and_the_limit_on_failures(lacuna, tmp_path):
    command = ["run", "gpt2-tiny", *lacuna.small, "out=run", "train.steps=100000"]
    command += ["train.checkpoint_every=null", "train.eval_every=100000", "cluster.workers=2"]
    command += ["cluster.hang_timeout=4", "cluster.max_failures=1"]
    run = RunFolder.at(str(tmp_path / "run"))

    def stepping(starts):
        def past_the_start():
            begun = [
                event["step"] for event in read_metrics(run.events) if event["event"] == "start"
            ]
            return len(begun) == starts and len(lacuna.metrics("run")) > begun[-1] + 5

        lacuna.wait_for(past_the_start, driver)
        return lacuna.workers()

    driver = lacuna.start(*command)
    stepping(1)[0].terminate()
    frozen = stepping(2)[1]
    frozen.suspend()
    stepping(3)
    assert not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE
    for process in lacuna.processes():  # as a scheduler does
        with suppress(psutil.Error):
            process.send_signal(signal.SIGTERM)
    said = driver.communicate(timeout=60)[1]

    _, notice, second, hang, third, stop = read_metrics(run.events)
    assert "got SIGTERM; preemption 1" in notice["text"] and notice["text"] in said
    assert second["step"] == notice["step"] == third["step"] > 5  # the notice lost no step
    assert "has hung for 4 s: its process does not respond; failure 1" in hang["text"]
    assert driver.returncode == 1 and stop["text"] in said
    assert checkpoints.latest_valid(run / "checkpoints", print).step == len(lacuna.metrics("run"))

    driver = lacuna.start(*command, "cluster.workers=1", "cluster.max_failures=0")
    stepping(4)[0].kill()
    assert "worker 0 died" in driver.communicate(timeout=60)[1]
    assert driver.returncode == 1

    driver = lacuna.start(*command, "cluster.workers=1", "train.checkpoint_every=5")
    stepping(5)[0].rlimit(resource.RLIMIT_FSIZE, (99_000, 99_000))
    said = driver.communicate(timeout=60)[1]
    assert "Make room" in said and "Restarting" not in said and driver.returncode == 1


@pytest.mark.parametrize(
    ("environment", "out", "message"),
    [
        ({}, "", "does not answer"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "", "credentials"),
        ({}, "s3://no bucket/run", "cannot open"),
    ],
)
def test_storage_that_cannot_be_used(s3, lacuna, environment, out, message):
    lacuna.environment |= environment
    s3.relay.cut()
    refusal = lacuna("run", "gpt2-tiny", *lacuna.small, f"out={out or s3.url}", status=2)
    assert message in refusal.stderr
