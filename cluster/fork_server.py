"""Forks an embedded Ray's workers from one process, which has done their imports ahead of time.

Ray would start each worker only once it is needed, and each would then import for seconds. It runs
this file in their place, which passes their command line to the server through a named pipe.
"""

import fcntl
import gc
import json
import os
import pkgutil
import re
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn

_PIPE = "LACUNA_FORK_SERVER"
"""This variable holds the pipe's path."""
_FOR_RAYS_LOG_MONITOR = re.compile(rb":(job_id|actor_name|task_\w+):")
_EXIT_S = 5


class ForkServer:
    """It ends with this process, and its workers end with it."""

    def __init__(self, preload: str, environment: dict[str, str], folder: str) -> None:
        """It first calls `preload`, named as `module:function`. The folder must be private."""
        import subprocess

        from cluster import connection

        os.mkfifo(path := os.path.join(folder, "requests"), 0o600)
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._writer = os.open(path, os.O_WRONLY)  # the server reads for as long as this is open
        os.set_blocking(reader, True)
        root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        imports = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
        own = {"PYTHONPATH": imports, "OMP_NUM_THREADS": "1"}  # threads do not survive a fork
        serve = f"from cluster.fork_server import serve; serve({preload!r})"
        with connection.signals_blocked(signal.SIGINT, signal.SIGTERM):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", serve],
                stdin=reader,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment | connection.EMBEDDED | own,
                cwd=folder,
            )
        os.close(reader)
        os.environ[_PIPE] = path
        self._relay = threading.Thread(target=self._copy_output, daemon=True)

    def show_output(self) -> None:
        """From now on, pass what it and its workers print to this process's stderr."""
        self._relay.start()

    def _copy_output(self) -> None:
        for line in self._process.stdout or ():
            if not _FOR_RAYS_LOG_MONITOR.match(line):
                with suppress(OSError):
                    os.write(2, line)

    def close(self) -> None:
        import psutil

        from cluster import connection

        os.environ.pop(_PIPE, None)
        if self._process.poll() is None:
            server = psutil.Process(self._process.pid)
            workers = server.children()
            connection.kill(server.children(recursive=True))
            psutil.wait_procs(workers, _EXIT_S)  # while it is there to reap them
            self._process.kill()
        os.close(self._writer)
        self._process.wait()
        if self._relay.is_alive():
            self._relay.join(_EXIT_S)  # the output ends once the last worker has


def serve(preload: str) -> None:
    gc.disable()  # it would search the new modules again and again
    with suppress(Exception):  # a worker meets the same error, and can report it
        pkgutil.resolve_name(preload)()
    import ray._private.workers.default_worker  # noqa: F401

    import cluster.workers  # noqa: F401

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps the workers
    for line in sys.stdin:
        if not os.fork():
            _work(**json.loads(line))


def _work(arguments: list[str], environment: dict[str, str], folder: str) -> NoReturn:
    """Do what Ray's `default_worker.py` does, but keep printing to the server's output."""
    import ray._private.utils
    from ray._private.workers.default_worker import initialize_default_worker

    try:
        ray._private.utils.set_kill_on_parent_death_linux()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        ray._raylet.setproctitle("ray::IDLE")  # it finds its place only in an unchanged environment
        os.environ.update(environment)
        os.chdir(folder)
        output = os.dup(1)
        mode, worker = initialize_default_worker(arguments)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if mode == ray.WORKER_MODE:
            worker.main_loop()
        threading.Event().wait()  # one that spills objects works on other threads
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _request(script: str, *words: str) -> None:
    """Ask the server for a worker. If there is no server, become the worker."""
    arguments = [word for word in words if not word.startswith("--language=")]
    request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd()}
    try:
        with open(os.open(os.environ[_PIPE], os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
            os.set_blocking(pipe.fileno(), True)
            fcntl.flock(pipe, fcntl.LOCK_EX)
            print(json.dumps(request), file=pipe)
    except (KeyError, OSError):
        os.execv(sys.executable, [sys.executable, script, *arguments])


if __name__ == "__main__":
    _request(*(word for word in sys.argv[1:] if word not in ("-s", "-S")))
