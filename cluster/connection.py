"""Connects to Ray: an embedded one that contacts no other host, a cluster, or its Jobs API."""

import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from cluster import fork_server
from cluster.errors import ClusterError

_TIMEOUTS_S = (10, 30)
"""How long the Jobs API's client waits for a connection, and for an answer."""
_WRONG_TOKEN = (
    "the Ray cluster at {} wants a token, and got none or a wrong one. "
    "Set RAY_AUTH_TOKEN to its own."
)
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
EMBEDDED = _ALWAYS | {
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
    "RAY_process_group_cleanup_enabled": "0",  # forked workers share the driver's group
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
}
_AGENTS_PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT")


def children() -> set[psutil.Process]:
    """Not all are this process's own: a shell that ends in `exec` passes on its background jobs."""
    return set(psutil.Process().children())


def with_descendants(processes: set[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process, *process.children(recursive=True)]
    return found


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def connected(address: str | None, cores: int, scratch: str) -> Iterator[dict[str, str]]:
    """Connect, and yield the environment that workers need. Ray must not be imported yet."""
    if address and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield {}  # an enclosing block has connected, and will disconnect
        return
    os.environ.update(_ALWAYS)
    if not address:  # a token of its own keeps out this machine's other users
        os.environ.update(EMBEDDED, RAY_AUTH_TOKEN=secrets.token_hex(32))
    elif "RAY_AUTH_TOKEN" in os.environ:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    # Ray puts the current folder on its workers' import path, where the user's files would
    # shadow ours.
    empty = Path(scratch, "cwd")
    empty.mkdir()
    handler, earlier = signal.getsignal(signal.SIGTERM), children()
    with ExitStack() as stack:
        try:
            with chdir(empty), signals_blocked(signal.SIGTERM):
                environment = _join(address) if address else _start_embedded(scratch, cores)
                signal.signal(signal.SIGTERM, handler)  # Ray has installed its own
        finally:  # later children are not Ray's, and a tracker's has yet to store its steps
            stack.callback(_shut_down, children() - earlier)
        yield environment


@contextmanager
def signals_blocked(*numbers: int) -> Iterator[None]:
    """Start processes with these blocked: they are sent to all, before the job has saved."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _without_idle_servers() -> Iterator[None]:
    """Patch Ray to start no Python process but workers, and those through the fork server.

    Its API server, autoscaler, log monitor and agents take seconds, open ports and serve nobody.
    """
    from unittest import mock

    import ray._raylet
    from ray._private import services
    from ray._private.node import Node

    start_raylet = Node.start_raylet

    def start_without_agents(node: Any, *arguments: Any, **options: Any) -> None:
        node._ray_params.setup_worker_path = fork_server.__file__
        for name in _AGENTS_PORTS:  # the raylet waits until each is known, or known to be unused
            port = getattr(ray._raylet, f"{name}_PORT_NAME")
            ray._raylet.persist_port(node.get_session_dir_path(), node.node_id, port, -1)
        # It insists on a process for each agent. This one waits until the raylet has gone.
        with mock.patch.object(
            services,
            "_build_python_executable_command_memory_profileable",
            return_value=["sh", "-c", "read line"],
        ):
            start_raylet(node, *arguments, **options)

    unused = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    with (
        mock.patch.multiple(Node, start_raylet=start_without_agents, **unused),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield


@contextmanager
def _without_cloud_lookup(home: str) -> Iterator[None]:
    """Give Ray a home with the file that keeps it from asking the clouds' metadata addresses."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    real_home = str(Path.home())
    os.environ["HOME"] = home
    try:
        yield
    finally:
        os.environ["HOME"] = real_home


def _shut_down(of_ray: set[psutil.Process]) -> None:
    """Disconnect, and kill what Ray started here, which would otherwise linger for seconds."""
    from unittest import mock

    import ray

    started = with_descendants(of_ray)
    try:
        # Ray would wait in vain for processes that block SIGTERM.
        with mock.patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
            ray.shutdown()
    finally:
        kill(started)


def _start_embedded(home: str, cores: int) -> dict[str, str]:
    import ray

    with _without_cloud_lookup(home), _without_idle_servers():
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
            raise ClusterError(_WRONG_TOKEN.format(address)) from None
        cause = str(error).strip().partition("\n")[0]
        raise ClusterError(
            f"cluster.address: no Ray cluster answers at {address} ({cause}). Name its head as "
            "host:port, or set null for an embedded one. A Jobs URL is for `lacuna submit`."
        ) from None
    return {}


@contextmanager
def jobs_client(address: str) -> Iterator[Any]:
    """Yield a `JobSubmissionClient` with time-outs, and turn its failures into `ClusterError`s."""
    if "RAY_AUTH_TOKEN" in os.environ or os.path.exists(os.path.expanduser("~/.ray/auth_token")):
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # they would overrule `address`
        os.environ.pop(name, None)
    import ray.exceptions
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, **options, timeout=_TIMEOUTS_S)

    logging.disable(logging.INFO)
    try:
        yield Client(address)
    except ray.exceptions.AuthenticationError:
        raise ClusterError(_WRONG_TOKEN.format(address)) from None
    except (OSError, ValueError, KeyError) as error:
        raise ClusterError(
            f"no Ray Jobs endpoint answers at {address} ({error!s:.150}). "
            "It is the dashboard's address, usually on port 8265."
        ) from None
    except RuntimeError as error:
        raise ClusterError(f"{address} answers: {error!s:.300}") from None
