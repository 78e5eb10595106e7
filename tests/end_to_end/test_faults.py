"""Runs that are killed, frozen, given notice and cut off from their storage."""

import ipaddress
import os
import random
import resource
import signal
from contextlib import suppress

import psutil
import pytest

from pipeline.run.folder import RunFolder
from tests.rigs import drill
from tests.rigs.drill import Fault, Round
from training.checkpoint import checkpoints
from training.trackers.metrics import read_metrics

ENDLESS = ["train.steps=100000", "train.checkpoint_every=null", "train.eval_every=100000"]


@pytest.mark.platform
def test_a_short_drill_on_s3(s3, lacuna, here, tmp_path, corpus):
    keys = [f"data.input={corpus}", "data.max_documents=60", "data.noised_copies=4"]
    keys += ["train.steps=150", "model.hidden=32"]
    here("run", *drill.RECIPE, *keys, "out=undisturbed")
    faults = [
        Fault("prep", "worker", holding=min(tmp_path.glob("undisturbed/shards/*.tar")).name),
        Fault("training", "outage"),
        Fault("training", "worker"),
        Fault("saving", "driver"),
        Fault("export", "driver", holding="config.json"),
    ]
    trial = Round(lacuna, keys, s3.url, random.Random(0), s3.relay)
    assert trial.run(faults, before_step=10) == drill.outcome(str(tmp_path / "undisturbed"))
    assert trial.done == faults
    [failure] = [e for e in read_metrics(RunFolder.at(s3.url).events) if e["event"] == "failure"]
    assert "died (killed" in failure["text"]
    assert not lacuna.workers()  # those of the killed driver have ended too

    assert here.json("inspect", s3.url) == here.json("inspect", "undisturbed")
    here("export", s3.url, "--step", "147", "--to", f"{s3.url}-early")
    here("export", "undisturbed", "--step", "147", "--to", "early")
    texts = [here.json("generate", m, "It is <mask>.") for m in (f"{s3.url}-early", "early")]
    assert texts[0] == texts[1]


def test_through_notice_a_hang_a_move_and_a_full_disk_it_learns_the_same(lacuna, here, tmp_path):
    recipe = ["gpt2-tiny", *lacuna.small, *ENDLESS, "cluster.workers=2", "cluster.cores=1"]
    here("prepare", *recipe, "out=run")
    run = RunFolder.at(str(tmp_path / "run"))

    def await_steps(starts):
        """Wait until the workers of this start have taken some steps, and return them."""

        def have_stepped():
            steps = [e["step"] for e in read_metrics(run.events) if e["event"] == "start"]
            return len(steps) == starts and len(lacuna.metrics(run.url)) > steps[-1] + 5

        lacuna.wait_for(have_stepped, driver)
        return lacuna.workers()

    driver = lacuna.start("run", "run", "cluster.hang_timeout=4", "cluster.max_failures=1")
    lacuna.wait_for(lacuna.workers, driver)
    assert "another live process" in here("run", "run", status=2).stderr
    workers = await_steps(1)
    listening = [c for p in lacuna.processes() for c in p.net_connections() if c.status == "LISTEN"]
    addresses = {ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")) for c in listening}
    assert addresses and all(address.is_loopback for address in addresses)
    workers[0].terminate()
    frozen = await_steps(2)[1]
    frozen.suspend()
    await_steps(3)
    assert not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE
    for process in lacuna.processes():  # as a scheduler does
        with suppress(psutil.Error):
            process.send_signal(signal.SIGTERM)
    said = lacuna.finish(driver, status=1).stderr

    _, notice, second, hang, third, stop = read_metrics(run.events)
    assert "got SIGTERM; preemption 1" in notice["text"] and notice["text"] in said
    assert second["step"] == notice["step"] == third["step"] > 5  # the notice lost no step
    assert "has hung for 4 s: its process does not respond; failure 1" in hang["text"]
    assert stop["text"] in said
    saved = checkpoints.latest_valid(run.checkpoints, print).step
    assert saved == len(lacuna.metrics("run"))

    run = RunFolder.at(str((tmp_path / "run").rename(tmp_path / "moved")))
    keys = ["train.checkpoint_every=5", "cluster.hang_timeout=900"]
    driver = lacuna.start("train", "moved/recipe.yaml", *keys)
    await_steps(4)[0].rlimit(resource.RLIMIT_FSIZE, (99_000, 99_000))
    said = lacuna.finish(driver, status=1).stderr
    assert f"Resuming from step {saved}" in said
    assert "Make room" in said and "Restarting" not in said

    here("run", *recipe, "out=whole", f"train.stop_at={len(lacuna.metrics('moved'))}")
    whole, moved = ([(r["step"], r["loss"]) for r in lacuna.metrics(o)] for o in ("whole", "moved"))
    assert moved == whole


def test_ctrl_c_ends_the_command_and_its_workers(lacuna, here):
    here("prepare", "gpt2-tiny", *lacuna.small, *ENDLESS, "out=run")
    driver = lacuna.start("train", "run")
    lacuna.wait_for(lacuna.workers, driver)
    os.killpg(driver.pid, signal.SIGINT)
    assert "interrupted" in lacuna.finish(driver, status=1).stderr


def test_storage_that_cannot_be_used(s3, lacuna):
    s3.relay.cut()
    command = ["prepare", "gpt2-tiny", *lacuna.small]
    started = {
        "does not answer": lacuna.start("run", *command[1:], f"out={s3.url}"),
        "cannot open": lacuna.start(*command, "out=s3://no bucket/run"),
    }
    lacuna.environment |= {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    started["credentials"] = lacuna.start(*command, f"out={s3.url}")
    for message, process in started.items():
        assert message in lacuna.finish(process, status=2).stderr


def test_a_killed_driver_leaves_no_process(lacuna, here):
    here("prepare", "gpt2-tiny", *lacuna.small, *ENDLESS, "out=run")
    driver = lacuna.start("train", "run")
    lacuna.wait_for(lambda: lacuna.metrics("run"), driver)
    driver.kill()
    lacuna.finish(driver, status=-signal.SIGKILL)  # the fixture then looks for the others
