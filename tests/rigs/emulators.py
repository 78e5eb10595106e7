"""The emulators of Google Cloud Storage and Azure Blob Storage, behind a proxy that can fail."""

import base64
import http.client
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from unittest import mock

import fsspec
import pytest

from tests.rigs.relay import free_ports

BUCKET, ACCOUNT = "lacuna", "tests"


class Proxy(ThreadingHTTPServer):
    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests = []
        """The method and path of each."""
        self.refusals = []
        """The statuses with which the next requests are answered."""
        self.copy_states = []
        """What Azure's next answers about a copy say in place of `success`."""

    def handle_error(self, request, address):
        pass  # a client was killed


class _Handler(BaseHTTPRequestHandler):
    def _pass_on(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path))
        if proxy.refusals:
            return self._answer(proxy.refusals.pop(0), {"Content-Length": "0"}, b"")
        connection = http.client.HTTPConnection("127.0.0.1", proxy.target)
        connection.request(self.command, self.path, body, dict(self.headers))
        answer = connection.getresponse()
        headers = {name.lower(): value for name, value in answer.getheaders()}
        if self.command == "HEAD" and "x-ms-copy-status" in headers and proxy.copy_states:
            headers["x-ms-copy-status"] = proxy.copy_states.pop(0)
        headers.pop("transfer-encoding", None)
        self._answer(answer.status, headers, answer.read())
        connection.close()

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in (headers | {"connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _pass_on


def _gcs(port, url):
    if not (find_spec("gcsfs") and find_spec("gcp_storage_emulator")):
        pytest.skip("needs gcsfs and gcp-storage-emulator")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--default-bucket={BUCKET}"]
    return command, {
        "STORAGE_EMULATOR_HOST": url,
        # With these, gcsfs asks no other host: for a token, a bucket's kind, or where it runs.
        "FSSPEC_GS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "1",
    }


def _azure(port, url):
    if not (find_spec("adlfs") and shutil.which("azurite-blob")):
        pytest.skip("needs adlfs, and azurite-blob on the PATH")
    key = base64.b64encode(secrets.token_bytes(32)).decode()
    command = ["env", f"AZURITE_ACCOUNTS={ACCOUNT}:{key}", "azurite-blob", "--blobPort", str(port)]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    connection = f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={url}/{ACCOUNT}"
    return command, {"AZURE_STORAGE_CONNECTION_STRING": connection}


@contextmanager
def running_emulator(scheme, folder):
    """Yield its `Proxy`. Within this, `gs://` or `az://` means it, also in new processes."""
    [port] = free_ports(1)
    with Proxy(port) as proxy, open(folder / "log", "w") as log:
        command, environment = {"gs": _gcs, "az": _azure}[scheme](port, proxy.url)
        with (
            subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
            mock.patch.dict(os.environ, environment),
            mock.patch.dict(fsspec.config.conf),
        ):
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            try:
                fsspec.config.set_conf_env(fsspec.config.conf, environment)
                _await_port(port, process, folder)
                fsspec.get_filesystem_class(scheme).clear_instance_cache()
                if scheme == "az":
                    fsspec.filesystem("az").mkdir(BUCKET)
                yield proxy
            finally:
                proxy.shutdown()
                process.kill()


def _await_port(port, process, folder):
    deadline = time.monotonic() + 60
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            is_starting = process.poll() is None and time.monotonic() < deadline
            assert is_starting, (folder / "log").read_text()
            time.sleep(0.1)
