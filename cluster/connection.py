"""A connection to Ray: to an embedded one that calls nobody, or to the user's cluster."""

import logging
import os
import re
import secrets
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from cluster.settings import WRONG_TOKEN, ClusterError

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the supervisor watches for that
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_EMBEDDED = {
    # Despite its name, this keeps Ray on the loopback interface on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Nobody reads these, and the workers need the cores.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def connected(address: str | None, cores: int, scratch: str) -> Iterator[dict[str, str]]:
    """Yield the environment that workers need. Ray must not have been imported yet."""
    os.environ.update(_QUIET)
    if not address:  # a token of its own keeps out this machine's other users
        os.environ.update(_EMBEDDED, RAY_AUTH_TOKEN=secrets.token_hex(32))
    elif "RAY_AUTH_TOKEN" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    # Ray puts the current folder on its workers' import path, where the user's files would
    # shadow ours.
    empty = Path(scratch, "cwd")
    empty.mkdir()
    ours = signal.getsignal(signal.SIGTERM)
    try:
        with chdir(empty), _deaf_to_sigterm():
            environment = _join(address) if address else _start(scratch, cores)
            signal.signal(signal.SIGTERM, ours)  # Ray has put in its own
        yield environment
    finally:
        _shut_down()


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Schedulers send it to every process, and those started here must last until the save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _shut_down() -> None:
    """Ray's own shutdown leaves its workers to notice, some seconds later."""
    import ray

    started = psutil.Process().children(recursive=True)
    try:
        with mock.patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
            ray.shutdown()
    finally:
        for process in started:
            with suppress(psutil.Error):
                process.kill()


def _start(home: str, cores: int) -> dict[str, str]:
    import ray

    # Without this file in its home, Ray asks the clouds' metadata addresses where it is.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Where Ray finds its dashboard's packages, it starts an agent that serves metrics and jobs.
    lean = mock.patch(
        "ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()
    )
    with mock.patch.dict(os.environ, HOME=home), lean:
        ray.init(
            address="local",
            num_cpus=cores,
            include_dashboard=False,
            object_store_memory=100 << 20,
            logging_level=logging.WARNING,
        )
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "HOME": str(Path.home()),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _join(address: str) -> dict[str, str]:
    # Ray itself would keep trying for many minutes, also with a wrong token.
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", "5")
    import ray

    try:
        if address != "auto":
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            ray._raylet.GcsClient(address).internal_kv_get(b"lacuna", timeout=10)
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        if re.search("(?i)authenticat|token", f"{type(error).__name__} {error}"):
            raise ClusterError(f"the Ray cluster at {address} {WRONG_TOKEN}") from None
        cause = str(error).strip().partition("\n")[0]
        raise ClusterError(
            f"cluster.address: no Ray cluster answers at {address} ({cause}). Name its head as "
            "host:port, or set null for an embedded one. A Jobs URL is for `lacuna submit`."
        ) from None
    return {}
