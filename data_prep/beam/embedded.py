"""What Beam's embedded runner needs to be safe on a user's machine."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import grpc._server
import psutil


@contextmanager
def watched() -> Iterator[Callable[[], str | None]]:
    """Confine the embedded runner, and yield a test for a dead worker, on which it would hang."""
    listen = grpc._server._Server.add_insecure_port

    def listen_on_loopback(server: Any, address: str) -> int:
        return listen(server, address.replace("[::]", "127.0.0.1"))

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

    with (
        mock.patch.object(grpc._server._Server, "add_insecure_port", listen_on_loopback),
        # Beam hands this path to a shell as it is.
        mock.patch.object(sys, "executable", shlex.quote(sys.executable)),
    ):
        try:
            yield lost_worker
        finally:
            lost_worker()
            for worker in workers:
                with suppress(psutil.Error):
                    worker.kill()
