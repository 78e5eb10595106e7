"""A Ray head and a second node, with an S3 server as all that they share."""

from pytest import approx

from pipeline import events
from pipeline.run_folder import RunFolder
from tests.rigs.nodes import running_cluster
from tests.rigs.s3 import BUCKET


def test_a_draining_node_loses_no_step(lacuna):
    out = f"s3://{BUCKET}/run"
    command = ["run", "gpt2-tiny", *lacuna.small, "model.dropout=0", "train.steps=900"]
    command += ["train.checkpoint_every=null", "train.lr=1e-4"]
    lacuna(*command, "out=alone")
    with running_cluster(lacuna) as cluster:
        command += [f"out={out}", f"cluster.address={cluster.address}"]
        assert "there are 2" in lacuna(*command, "cluster.workers=3", status=2).stderr
        driver = lacuna.start(*command, "cluster.workers=2", "cluster.min_workers=1")
        lacuna.wait_for(lambda: lacuna.metrics(out), driver)
        cluster.drain(1)
        said = driver.communicate(timeout=300)[1]
        assert driver.returncode == 0, said
        first, notice, second = events.read(RunFolder.at(out))
        assert (first["workers"], notice["event"], second["workers"]) == (2, "preemption", 1)
        assert second["step"] == notice["step"] > 0
        for there, here in zip(lacuna.metrics(out), lacuna.metrics("alone"), strict=True):
            assert (there["batch"], there["loss"]) == (
                here["batch"],
                approx(here["loss"], abs=1e-4),
            )
