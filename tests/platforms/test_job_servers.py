"""`lacuna prepare` through a job server, as for Flink and Spark, with workers of their own."""

import os
import re
import signal
import socket
import sys

import grpc
import pytest
from apache_beam.portability.api import beam_job_api_pb2, beam_job_api_pb2_grpc

from tests.rigs.relay import free_ports
from tests.support import ROOT, tree_bytes

pytestmark = pytest.mark.platform
JOB_SERVER = "apache_beam.runners.portability.local_job_service_main"


def start(lacuna, module, option):
    [port] = free_ports(1)
    lacuna.start(module, f"{option}={port}", program=[sys.executable, "-P", "-m"])
    with socket.socket() as probe:
        lacuna.wait_for(lambda: not probe.connect_ex(("127.0.0.1", port)))
    return f"127.0.0.1:{port}"


@pytest.fixture
def workers(lacuna):
    """Beam's options for a pool of workers in another process."""
    lacuna.environment["PYTHONPATH"] += f":{ROOT}"
    lacuna.environment["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    lacuna.environment["PYTHONSAFEPATH"] = "1"  # it starts each worker as `python -c`
    pool = start(lacuna, "apache_beam.runners.worker.worker_pool_main", "--service_port")
    yield ["--environment_type=EXTERNAL", f"--environment_config={pool}"]
    lacuna.kill_all()


def command(lacuna, tmp_path, rule):
    (tmp_path / "mine.py").write_text(f"import time\ndef rule(text, url):\n    {rule}\n")
    keys = ["data.dedup=near", "data.filters=mine.py:rule", "tokenizer.path=t.model"]
    return ["prepare", "bert-tiny", *lacuna.small, *keys]


def test_the_portable_and_the_flink_client_give_the_same_shards(lacuna, tmp_path, pieces, workers):
    (tmp_path / "t.model").write_bytes(pieces)
    prepare = command(lacuna, tmp_path, "return len(text) % 3 > 0")
    lacuna(*prepare, "out=here")
    server = start(lacuna, JOB_SERVER, "--port")
    lacuna(
        *prepare,
        "out=portable",
        "--",
        "--runner=PortableRunner",
        f"--job_endpoint={server}",
        "--job_server_timeout=5",  # which the job outlasts
        *workers,
    )

    # The Flink client starts `java -jar JAR … --job-port PORT`, and gets Beam's own server.
    (tmp_path / "empty.jar").touch()
    (java := tmp_path / "java").write_text(
        '#!/bin/sh\nwhile [ "$1" != --job-port ]; do shift; done\n'
        f'exec {sys.executable} -P -m {JOB_SERVER} --port "$2"\n'
    )
    java.chmod(0o755)
    flink = ["--runner=FlinkRunner", "--flink_master=127.0.0.1:8081", "--parallelism=2"]
    flink += [f"--job_server_java_launcher={java}", f"--flink_job_server_jar={tmp_path}/empty.jar"]
    lacuna(*prepare, "out=flink", "--", *flink, *workers)
    assert len(lacuna.processes(JOB_SERVER)) == 1  # the client's own has ended with it
    here, *others = (tree_bytes(tmp_path / run / "shards") for run in ("here", "portable", "flink"))
    assert here
    assert others == [here, here]


def test_ctrl_c_cancels_the_job(lacuna, tmp_path, pieces, workers):
    (tmp_path / "t.model").write_bytes(pieces)
    server = start(lacuna, JOB_SERVER, "--port")
    prepare = command(lacuna, tmp_path, "time.sleep(len(text) > 99 and 60); return True")
    runner = ["--runner=PortableRunner", f"--job_endpoint={server}", *workers]
    driver = lacuna.start(*prepare, "out=run", "--", *runner)
    lacuna.wait_for(lambda: list(tmp_path.glob("run/tokens/.work/*/done/plan-read")), driver)
    driver.send_signal(signal.SIGINT)
    [name] = re.findall(r"Cancelled the runner's job (\S+)\.", lacuna.finish(driver, 1).stderr)
    with grpc.insecure_channel(server) as channel:
        service = beam_job_api_pb2_grpc.JobServiceStub(channel)
        state = service.GetState(beam_job_api_pb2.GetJobStateRequest(job_id=name)).state
    assert state == beam_job_api_pb2.JobState.CANCELLED
