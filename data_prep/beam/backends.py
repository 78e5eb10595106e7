"""What each kind of runner needs: the embedded one, Dask, and the remote ones.

A remote job outlives this process: on Flink, Spark, Dataflow or a job server.
"""

import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import apache_beam as beam
import grpc._server
import psutil
import tenacity
from apache_beam.runners import PipelineState

from data_prep.errors import InputError, RunError, as_input_error
from data_prep.io import storage
from data_prep.objectives.base import Objective
from data_prep.settings import DataSettings

WORKERLESS_S = 45
_POLL_S = 2
_SILENT_S = 120
"""A runner that does not answer for so long is given up."""


def _grpc_on_loopback() -> AbstractContextManager[Any]:
    """Patch gRPC: Beam's servers listen on every interface, and it has no option against that."""
    listen = grpc._server._Server.add_insecure_port

    def listen_on_loopback(server: Any, address: str) -> int:
        return listen(server, address.replace("[::]", "127.0.0.1"))

    return patch.object(grpc._server._Server, "add_insecure_port", listen_on_loopback)


def _beam_worker_command(environment: dict[str, str]) -> ExitStack:
    """Patch what Beam starts a worker from, for which it has no options.

    It hands `sys.executable` to a shell as it is, and copies this process's environment.
    """
    stack = ExitStack()
    command = shlex.join([sys.executable, "-m", "data_prep.beam.worker"])
    stack.enter_context(patch.object(sys, "executable", command))
    for name in environment.keys() - os.environ.keys():
        os.environ[name] = environment[name]
        stack.callback(os.environ.pop, name)
    return stack


@contextmanager
def watched_embedded(environment: dict[str, str]) -> Iterator[Callable[[], str | None]]:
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


@contextmanager
def watched_dask(options: dict[str, Any], shared_url: str) -> Iterator[Callable[[], str | None]]:
    """Check that all workers see `shared_url`, and yield a test for what stalls the job.

    Beam's Dask runner waits for ever on a cluster without workers.
    """
    try:
        from distributed import Client
    except ImportError:
        raise InputError("Beam's Dask runner needs Dask: pip install 'dask[distributed]'") from None
    where = {key: options[key] for key in ("address", "scheduler_file") if options.get(key)}
    if not where:  # Beam then starts a cluster of its own, which replaces its workers
        yield lambda: None
        return
    place = ", ".join(where.values())
    with as_input_error(f"no Dask scheduler answers at {place}", OSError, ValueError):
        client = Client(**where, timeout=10, set_as_default=False)
    last_had_workers = time.monotonic()

    def trouble() -> str | None:
        nonlocal last_had_workers
        if client.status != "running":
            return "the Dask scheduler is gone"
        if client.scheduler_info().get("workers"):
            last_had_workers = time.monotonic()
        idle = time.monotonic() - last_had_workers > WORKERLESS_S
        return f"the Dask cluster has had no worker for {WORKERLESS_S} s" if idle else None

    with client:
        for worker, answer in client.run(storage.exists, shared_url, on_error="return").items():
            if answer is not True:
                cause = answer or "it is not there. Use storage that they share"
                raise InputError(f"the Dask worker {worker} cannot read {shared_url}: {cause}.")
        yield trouble


def check_paths(
    options: dict[str, Any], data: DataSettings, objective: Objective, out: str
) -> None:
    """Refuse files on this machine, if the workers will run in containers."""
    masters = {"flink": options.get("flink_master"), "spark": options.get("spark_master_url")}
    kind = options["runner"].lower().removesuffix("runner")
    # If Beam starts the runner on this machine, it does the work in this process.
    runs_here = kind == "prism" or str(masters.get(kind)).startswith(("[", "local"))
    usual = "LOOPBACK" if runs_here else "DOCKER"
    if (options.get("environment_type") or usual) != "DOCKER":
        return
    paths: dict[str, list[str]] = {
        "out": [out],
        "data.prepared": [data.prepared] if data.prepared else [],
        "data.input": [] if data.prepared else [data.root] if data.root else data.paths,
        "data.exclude": data.exclude,
    }
    for key, urls in paths.items():
        for url in filter(storage.is_local, urls):
            raise InputError(
                f"{key}={url} is on this machine, and this runner's workers are containers that "
                "do not see it. Use storage that they reach, such as s3:// or gs://."
            )
    if ".py:" in (getattr(objective, "noiser", None) or "") and not objective.online:
        raise InputError(
            "objective.noiser is a file on this machine, and this runner's workers are containers. "
            "Install it in their image and name it as module:name, or set objective.online=true."
        )


@contextmanager
def submitted(pipeline: beam.Pipeline, note: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Start the job, and yield a function that waits for it. Leaving by an error cancels it.

    This must be the main thread, since Beam sets a signal's handler when it starts a job server.
    """
    me = psutil.Process()
    others = set(me.children(recursive=True))
    try:
        result = _run(pipeline)
        # Only Dataflow's result has a method for it.
        name = result.job_id() if hasattr(result, "job_id") else getattr(result, "_job_id", "")
        note(f"The runner's job is {name}.")
        try:
            yield partial(_wait, result)
        except BaseException:
            _cancel(result, name, note)
            raise
    finally:
        for job_server in set(me.children(recursive=True)) - others:
            with suppress(psutil.Error):
                job_server.kill()


def _run(pipeline: beam.Pipeline) -> Any:
    handler = signal.getsignal(signal.SIGINT)
    try:
        return pipeline.run()
    except Exception as error:
        raise RunError(f"Beam could not start the job: {error!r:.500}") from error
    finally:  # Beam's own handler would stop the job server, which is needed to cancel the job
        signal.signal(signal.SIGINT, handler)


def _wait(result: Any) -> None:
    """Poll the job. Beam's own wait fails once it has lasted `--job_server_timeout`."""
    ask = tenacity.Retrying(
        wait=tenacity.wait_fixed(_POLL_S), stop=tenacity.stop_after_delay(_SILENT_S), reraise=True
    )
    while not PipelineState.is_terminal(state := ask(lambda: result.state)):
        time.sleep(_POLL_S)
    if state != PipelineState.DONE:
        cause = ""
        try:
            result.wait_until_finish()
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]  # of the runner's traceback
            cause = f": {last_line}" if isinstance(error, RuntimeError) else ""
        raise RuntimeError(f"the job is {state}{cause}")


def _cancel(result: Any, name: str, note: Callable[[str], None]) -> None:
    try:
        if not PipelineState.is_terminal(result.state):
            result.cancel()
            note(f"Cancelled the runner's job {name}.")
    except Exception as error:
        note(f"Warning: the job {name} may still run, so cancel it on the runner: {error!r:.200}")
