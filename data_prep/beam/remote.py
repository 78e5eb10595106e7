"""What a runner needs whose job outlives this process: Flink, Spark, Dataflow or a job server."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import apache_beam as beam
import psutil
import tenacity
from apache_beam.runners import PipelineState

from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.objectives.base import Objective
from data_prep.settings import DataSettings

_POLL_S = 2
_SILENT_S = 120
"""A runner that does not answer for so long is given up."""


def check_paths(
    options: dict[str, Any], data: DataSettings, objective: Objective, out: str
) -> None:
    """Refuse files on this machine, if the workers will run in containers."""
    usual = "LOOPBACK" if _runs_here(options) else "DOCKER"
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


def _runs_here(options: dict[str, Any]) -> bool:
    """Whether Beam starts the runner on this machine, and then does the work in this process."""
    masters = {"flink": options.get("flink_master"), "spark": options.get("spark_master_url")}
    kind = options["runner"].lower().removesuffix("runner")
    return kind == "prism" or str(masters.get(kind)).startswith(("[", "local"))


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
