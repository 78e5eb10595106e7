"""Whose storage keys a node uses. The only metadata service is a mock on the loopback interface."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import botocore.session
import fsspec.config
import pytest

from cluster import credentials
from cluster.credentials import borrow
from pipeline.launch.ray_workers import storage_environment

LENT = {"AWS_ACCESS_KEY_ID": "lent", "AWS_SECRET_ACCESS_KEY": "s", "AWS_SESSION_TOKEN": "t"}
ROLE = {"AccessKeyId": "role", "SecretAccessKey": "s", "Token": "t"}
ROLE |= {"Expiration": "2999-01-01T00:00:00Z"}


class Metadata(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200 if self.server.has_role else 404)
        self.end_headers()
        self.wfile.write(json.dumps(ROLE).encode() if self.path.endswith("/name") else b"name")

    do_PUT = do_GET


@pytest.fixture
def node(tmp_path):
    """Makes this process a node with no keys, and yields its metadata service."""
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.has_role = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        environment = {
            "HOME": str(tmp_path),
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.dict(credentials.passed_over),
            mock.patch.dict(fsspec.config.conf),
        ):
            yield server
        server.shutdown()


def key_in_use():
    return botocore.session.Session().get_credentials().access_key


@pytest.mark.parametrize(
    ("has_role", "endpoint", "key"),
    [
        (False, None, "lent"),
        (True, None, "role"),
        (True, "https://s3.eu-west-1.amazonaws.com", "role"),
        (True, "http://127.0.0.1:9000", "lent"),  # that server knows no role
    ],
)
def test_a_node_s_role_wins_over_a_lent_key(node, has_role, endpoint, key):
    node.has_role = has_role
    borrow(LENT | {"AWS_REGION": "here"} | ({"AWS_ENDPOINT_URL": endpoint} if endpoint else {}))
    assert (key_in_use(), os.environ["AWS_REGION"]) == (key, "here")
    assert storage_environment().items() >= LENT.items()  # for workers that have no role


def test_so_does_its_profile(node, tmp_path):
    (tmp_path / ".aws").mkdir()
    profile = "[default]\naws_access_key_id = own\naws_secret_access_key = s\n"
    (tmp_path / ".aws/credentials").write_text(profile)
    borrow(LENT)
    assert key_in_use() == "own"


def test_no_part_of_a_lent_identity_joins_the_node_s_own(node):
    own = {"AWS_ACCESS_KEY_ID": "own", "AWS_SECRET_ACCESS_KEY": "s", "AZURE_STORAGE_SAS_TOKEN": "t"}
    os.environ.update(own)
    borrow(LENT | {"AZURE_STORAGE_CONNECTION_STRING": "lent"})
    assert storage_environment() == own


def test_lent_fsspec_settings_hold_though_it_is_imported_already(node):
    borrow({"FSSPEC_SFTP_USERNAME": "lent"})
    assert fsspec.config.conf["sftp"] == {"username": "lent"}
