"""The job that the documented options describe for Dataflow. It is built and never sent."""

import re

import apache_beam as beam
import pytest
from apache_beam.portability.api import beam_runner_api_pb2

from data_prep.beam import backends, runner
from tests.support import ROOT, job_for, small_recipe

pytestmark = pytest.mark.platform


def test_the_documented_options_describe_one_batch_job_in_the_image(
    tmp_path, corpus, pieces, monkeypatch
):
    pytest.importorskip("google.cloud.dataflow", reason="it needs apache-beam[gcp]")
    # Beam would ask the bucket for its settings.
    monkeypatch.setattr("apache_beam.io.gcp.gcsio.GcsIO.is_soft_delete_enabled", lambda *_: False)
    [line] = re.findall("`(--runner=DataflowRunner.*?)`", (ROOT / "docs/shards.md").read_text())
    line = line.replace("=P ", "=my-project ").replace("=R ", "=europe-west1 ")
    words = line.replace("…", "bucket/temp").split()
    options = runner.parse_options([*words, "--dry_run=true", "--no_auth"], 1)
    settings = {"data.input": corpus, "out": tmp_path, "data.dedup": "near"}
    job = job_for(small_recipe("bert", settings), pieces)
    steps = job.begin()
    runner.build(pipeline := beam.Pipeline(options=options), job)

    assert runner.is_remote(options)
    described = backends._run(pipeline).job
    assert "BATCH" in described.proto.type_.name
    parts = described.proto_pipeline.components
    [environment] = parts.environments.values()
    assert (
        beam_runner_api_pb2.DockerPayload.FromString(environment.payload).container_image == "IMAGE"
    )
    assert [each for each in environment.dependencies if b".py" in each.type_payload] == []
    names = {transform.unique_name for transform in parts.transforms.values()}
    assert {f"{step.name.capitalize()} ({n})" for n, step in enumerate(steps, 1)} <= names
    assert described.proto_pipeline.ByteSize() < 1 << 20  # a tenth of Dataflow's limit
