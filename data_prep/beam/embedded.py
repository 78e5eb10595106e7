"""What Beam's embedded runner needs to be safe on a user's machine."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc._server
import psutil


@contextmanager
def _grpc_on_loopback() -> Iterator[None]:
    """Patch gRPC: Beam's servers listen on every interface, and it has no option against that."""
    server_class = grpc._server._Server
    listen = server_class.add_insecure_port

    def listen_on_loopback(server: Any, address: str) -> int:
        return listen(server, address.replace("[::]", "127.0.0.1"))

    server_class.add_insecure_port = listen_on_loopback
    try:
        yield
    finally:
        server_class.add_insecure_port = listen


@contextmanager
def _beam_worker_command(environment: dict[str, str]) -> Iterator[None]:
    """Patch what Beam starts a worker from, for which it has no options.

    It hands `sys.executable` to a shell as it is, and copies this process's environment.
    """
    executable = sys.executable
    added = {name: value for name, value in environment.items() if name not in os.environ}
    sys.executable = shlex.quote(executable)
    os.environ.update(added)
    try:
        yield
    finally:
        sys.executable = executable
        for name in added:
            del os.environ[name]


@contextmanager
def watched(environment: dict[str, str]) -> Iterator[Callable[[], str | None]]:
    """Confine the embedded runner, and yield a test for a dead worker, on which it would hang."""
    me = psutil.Process()
    others = set(me.children(recursive=True))
    workers: set[psutil.Process] = set()

    def lost_worker() -> str | None:
        for child in set(me.children(recursive=True)) - others - workers:
            with suppress(psutil.Error):
                if child.cmdline()[-1:] == ["apache_beam.runners.worker.sdk_worker_main"]:
                    workers.add(child)
        alive = all(worker.is_running() for worker in workers)
        return None if alive else "a Beam worker died, perhaps for lack of memory"

    with _grpc_on_loopback(), _beam_worker_command(environment):
        try:
            yield lost_worker
        finally:
            lost_worker()
            for worker in workers:
                with suppress(psutil.Error):
                    worker.kill()
