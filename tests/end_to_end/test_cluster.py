"""A Ray head and a second node, with an S3 server as all that they share."""

from itertools import pairwise

import pytest
from pytest import approx

from data_prep.io import storage
from pipeline.run.folder import RunFolder
from tests.rigs.nodes import running_cluster
from tests.rigs.s3 import BUCKET, SECRET
from tests.rigs.shell import Shell
from training.checkpoint import checkpoints
from training.trackers.metrics import read_metrics

NOISER = """import os, time
from beside import KEPT

def noise(tokens, vocabulary, rng):
    if "TEST_NODE" in os.environ:  # or the job takes the cores, for steps that are all done twice
        time.sleep(0.04)
    return tokens[rng.random(len(tokens)) < KEPT]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, corpus):
    shell = Shell(tmp_path_factory.mktemp("cluster"), corpus)
    with running_cluster(shell, dashboard=True) as running:
        running.shell = shell
        yield running
    shell.assert_no_outside_calls()


def test_what_cannot_work_is_refused_with_its_cause(cluster):
    lacuna = cluster.shell
    run = ["run", "gpt2-tiny", *lacuna.small, f"out=s3://{BUCKET}/refused"]
    direct = [*run, f"cluster.address={cluster.address}"]
    submitted = ["submit", "--address", cluster.jobs, "--", *run]
    closed = f"{cluster.hosts[0]}:9"
    cases = [
        ("no Ray Jobs endpoint", ["submit", "--address", f"http://{closed}", "--", *run]),
        ("no Ray cluster answers", [*run, f"cluster.address={closed}"]),
        ("unknown key", [*submitted, "train.step=1"]),
        ("there are 2", [*submitted, "cluster.workers=3", "cluster.start_timeout=0"]),
        ("needs a GPU", [*direct, "cluster.device=auto", "train.precision=fp16"]),
    ]
    if cluster.apart:
        cases.append(("does not see the local path", [*submitted, f"out={cluster.unshared}/run"]))
    started = [(message, lacuna.start(*words)) for message, words in cases]
    lacuna.environment["RAY_AUTH_TOKEN"] = "wrong"
    started += [("RAY_AUTH_TOKEN", lacuna.start(*words)) for words in (submitted, direct)]
    lacuna.environment["RAY_AUTH_TOKEN"] = cluster.token
    for message, process in started:
        assert message in lacuna.finish(process, status=2).stderr
    assert storage.names(f"s3://{BUCKET}/refused") == []


def test_the_doctor_visits_every_node(cluster):
    words = [f"cluster.address={cluster.address}", f"out=s3://{BUCKET}/doctor"]
    checks = {check["check"]: check for check in cluster.shell.json("doctor", *words)}
    for host in cluster.hosts:
        assert "deepspeed 0." in checks[f"node {host}"]["detail"]
        assert checks[f"storage from {host}"]["status"] == "ok"
    assert "among 2 workers" in checks["all-reduce"]["detail"]


def test_a_time_is_measured_on_the_clusters_workers(cluster):
    keys = [word for word in cluster.shell.small if not word.startswith("train.steps=")]
    keys += [f"cluster.address={cluster.address}", "cluster.workers=2", f"out=s3://{BUCKET}/timed"]
    said = cluster.shell("run", "gpt2-tiny", *keys, "train.budget=1h", "train.stop_at=2").stderr
    assert "at the measured speed of 2 × cpu" in said


def test_a_submitted_job_outlasts_its_nodes_and_learns_as_on_one(cluster, here, monkeypatch):
    lacuna = cluster.shell
    monkeypatch.chdir(lacuna.folder)
    run = RunFolder.at(f"s3://{BUCKET}/run")
    (lacuna.folder / "my_noise.py").write_text(NOISER)
    (lacuna.folder / "beside.py").write_text("KEPT = 0.8")
    (lacuna.folder / "mine.yaml").write_text(
        "extends: bart-tiny\nobjective: {noiser: 'my_noise.py:noise', online: true}\n"
        "train: {steps: 100000, lr: 2.0e-5, checkpoint_every: 5, keep_checkpoints: 2}\n"
        "model: {dropout: 0, layers: 1}"
    )
    command = ["run", "mine.yaml", *lacuna.small]
    elastic = [f"out={run.url}", "cluster.workers=2", "cluster.min_workers=1"]
    job = lacuna("submit", "--address", cluster.jobs, "--", *command, *elastic).stdout.split()[-1]
    following = lacuna.start("logs", "--follow", job)

    def await_workers(count):
        def have_stepped():
            last = [{"event": None}, *read_metrics(run.events)][-1]
            saved = checkpoints.steps_in(run.checkpoints)[:1]
            return last["event"] == "start" and last["workers"] == count and saved > [last["step"]]

        lacuna.wait_for(have_stepped, following, pause=0.5)

    await_workers(2)
    assert [len(cluster.processes(node, "TrainingWorker")) for node in (0, 1)] == [1, 1]
    assert lacuna.json("status", job)["status"] == "RUNNING"
    cluster.kill(1)
    await_workers(1)
    cluster.start(1)
    await_workers(2)
    cluster.drain(1)
    await_workers(1)
    assert lacuna.json("stop", job)["status"] == "STOPPED"

    happened, metrics = read_metrics(run.events), lacuna.metrics(run.url)
    ends = [event["event"] for event in happened if event["event"] not in ("start", "wait")]
    assert ends == ["failure", "resize", "preemption", "stop"]
    for event, following_it in pairwise(happened):
        if event["event"] in ("resize", "preemption"):
            assert following_it["step"] == event["step"]  # no step was lost
    assert checkpoints.latest_valid(run.checkpoints, print).step == len(metrics)
    said = following.communicate(timeout=60)[0]
    assert f"with a checkpoint of step {len(metrics)}" in said

    here(*command, "out=alone", f"train.stop_at={len(metrics)}")
    for there, alone in zip(metrics, lacuna.metrics("alone"), strict=True):
        assert (there["batch"], there["loss"]) == (alone["batch"], approx(alone["loss"], abs=1e-4))

    here("report", run.url)
    stored = [storage.read(run / name) for name in ("recipe.yaml", "lacuna.log", "report.html")]
    for content in (said.encode(), *stored, *cluster.files()):
        assert SECRET.encode() not in content and cluster.token.encode() not in content
