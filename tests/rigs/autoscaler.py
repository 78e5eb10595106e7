"""A Ray head without cores, whose real autoscaler starts nodes as processes of this machine.

Ray's own `AutoscalingCluster` does the same, but first ends every Ray on the machine.
"""

import json
import secrets
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.rigs.relay import free_ports
from tests.support import ROOT

_HEAD = "f" * 51 + "00000"
"""The id that Ray's local node provider expects of the head."""


def _configuration(address, cores):
    worker = {"CPU": cores, "object_store_memory": 100_000_000}
    commands = ("initialization", "setup", "head_setup", "worker_setup")
    commands += ("head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "lacuna",
        "max_workers": 2,
        "idle_timeout_minutes": 0.15,
        "upscaling_speed": 1.0,
        "provider": {
            "type": "external",
            "module": "tests.rigs.node_provider.SlowLocalProvider",
            "gcs_address": address,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }


@contextmanager
def autoscaling_cluster(shell, version, cores):
    """Yield its address. It grows to two nodes of so many cores, and soon drops idle ones."""
    [port] = free_ports(1)
    address = f"127.0.0.1:{port}"
    (shell.folder / "home/ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    shell.environment |= {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray on the loopback interface
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": f"{shell.environment['PYTHONPATH']}:{ROOT}",
        "PYTHONSAFEPATH": "1",
        "TEST_HOSTS": "0.0.0.0",
    }
    of_head = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": str(version - 1),
        "RAY_CLOUD_INSTANCE_ID": _HEAD,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD,
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_failure_threshold": "3",
    }
    # pytest's folder is too long for a socket's path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, "autoscaling.json")
        file.write_text(json.dumps(_configuration(address, cores)))
        options = [f"--port={port}", f"--temp-dir={folder}", f"--autoscaling-config={file}"]
        options += ["--num-cpus=0", "--object-store-memory=100000000", "--include-dashboard=false"]
        variables = (f"{name}={value}" for name, value in of_head.items())
        ray = ["env", *variables, sys.executable, "-m", "ray.scripts.scripts"]
        try:
            shell("start", "--head", *options, program=ray)
            yield address
        finally:
            shell.kill_all()
            for log in Path(folder).glob("session_latest/logs/monitor.*"):
                print(log.read_text()[-5000:])  # pytest shows it if the test fails
