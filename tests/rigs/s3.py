"""A real S3 server: SeaweedFS where `weed` is installed, else moto's."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import s3fs

from tests.rigs.relay import Relay, free_ports

BUCKET = "lacuna"
KEY, SECRET = "test-key", "a-secret-of-the-tests"


@dataclass
class Server:
    relay: Relay
    environment: dict
    """Reaches it through the relay."""
    direct: str
    is_seaweed: bool


def _seaweed(weed, folder, host, port):
    keys = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [keys | {"actions": ["Admin"]}]}))
    names = ["s3.port.grpc"]
    names += [
        f"{part}.port{end}" for part in ("master", "volume", "filer") for end in ("", ".grpc")
    ]
    return [
        *(weed, "server", "-s3", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}"),
        *(f"-s3.port={port}", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"),
        *("-master.telemetry=false", "-master.raftHashicorp", "-master.electionTimeout=500ms"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.minFreeSpace=0"),
        *(f"-{name}={free}" for name, free in zip(names, free_ports(len(names)), strict=True)),
    ]


@contextmanager
def running_s3(folder, host="127.0.0.1", prefix=(), enter=lambda: None):
    """Within this, `s3://` means that server, in this process and those that it starts."""
    weed, [port] = shutil.which("weed"), free_ports(1)
    moto = [sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)]
    command = _seaweed(weed, folder, host, port) if weed else moto
    relay = Relay((host, port), enter)
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # so that it is our retries which are tested
    }
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen([*prefix, *command], stdout=log, stderr=log, cwd=folder) as process,
        mock.patch.dict(os.environ, environment),
    ):
        try:
            s3fs.S3FileSystem.clear_instance_cache()
            _make_bucket(process, folder)
            yield Server(relay, environment, f"http://{host}:{port}", bool(weed))
        finally:
            relay.close()
            process.kill()
            s3fs.S3FileSystem.clear_instance_cache()


def _make_bucket(process, folder):
    client, deadline = s3fs.S3FileSystem(skip_instance_cache=True), time.monotonic() + 90
    while True:
        try:
            client.makedirs(BUCKET, exist_ok=True)
            return client.pipe_file(f"{BUCKET}/ready", b"yes")
        except Exception:
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.2)
