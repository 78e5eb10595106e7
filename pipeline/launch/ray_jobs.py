"""Commands as jobs on a Ray cluster."""

import math
import os
import re
import shlex
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from cluster import jobs
from cluster.errors import ClusterError
from data_prep.errors import InputError, RunError
from data_prep.io import scratch
from data_prep.io.secrets import hidden
from pipeline.display import Display
from pipeline.launch import job_bundle, portable, preflight, ray_workers

_CHECKS_S, _SAVING_S = 50, 900
# The head's `python` need not be the one that Ray runs in.
_START = """for python in python python3 {own}; do
  "$python" -c 'import importlib.metadata as m; m.version("deepspeed")' 2>/dev/null &&
    exec "$python" lacuna.py --submitted
done
echo "lacuna: no Python on the head has the packages that Lacuna needs. Install it on every node."
exit 2"""


@contextmanager
def _client(address: str) -> Iterator[Any]:
    try:
        with jobs.client(address) as client:
            yield client
    except ClusterError as error:
        raise InputError(str(error)) from None


def _note_of(job: str) -> Path:
    """Where a job's address is remembered."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "lacuna/jobs", re.sub(r"\W", "-", job))


def _address(given: str | None, job: str | None = None) -> str:
    if not given and job and _note_of(job).is_file():
        given = _note_of(job).read_text()
    given = given or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not given:
        raise InputError("name the cluster's Jobs endpoint, as in --address http://head:8265")
    return given if "://" in given else f"http://{given}"


def submit(words: list[str], address: str | None, modules: list[str], display: Display) -> str:
    command, address = portable.make(words, modules), _address(address)
    job = f"lacuna-{uuid.uuid4().hex[:12]}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(scratch.folder()))
        marks = {url: stack.enter_context(preflight.marked(url)) for url in command.written}
        contents = {
            "words": command.words,
            "recipe": command.recipe,
            "environment": ray_workers.storage_environment(),
            "marks": {url: mark for url, mark in marks.items() if mark},
        }
        environment = job_bundle.pack(folder, contents, command.modules)
        environment["RAY_JOB_STOP_WAIT_TIME_S"] = str(_SAVING_S)
        client = stack.enter_context(_client(address))
        client.submit_job(
            entrypoint=_START.format(own=shlex.quote(sys.executable)),
            submission_id=job,
            runtime_env={"working_dir": str(folder), "env_vars": environment},
            metadata={"command": hidden(shlex.join(["lacuna", *words]))},
        )
        with suppress(OSError):
            _note_of(job).parent.mkdir(parents=True, exist_ok=True)
            _note_of(job).write_text(address)
        display.note(f"Sent {job} to {address}.")
        # The marks must stay until the job has looked for them.
        _await_checks(client, job, math.inf if contents["marks"] else _CHECKS_S, display)
    display.note(
        f"Follow it with `lacuna logs --follow {job}`, or end it with `lacuna stop {job}`."
    )
    return job


def _await_checks(client: Any, job: str, seconds: float, display: Display) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        info = client.get_job_info(job)
        said = client.get_job_logs(job) if info.status != "PENDING" else ""
        if info.status == "FAILED":
            _, found, message = said.rpartition("lacuna: ")
            message = message.strip() if found else said.strip()[-500:] or info.message
            wrong_input = info.driver_exit_code == 2
            raise (InputError if wrong_input else RunError)(f"on the cluster: {message}")
        if info.status.is_terminal() or preflight.ACCEPTED in said:
            return
        time.sleep(0.5)
    display.note("It has not begun its work yet.")


def status(job: str, address: str | None) -> dict[str, Any]:
    with _client(_address(address, job)) as client:
        info, lines = client.get_job_info(job), client.get_job_logs(job).splitlines()
    return {
        "job": job,
        "status": str(info.status),
        "exit_status": info.driver_exit_code,
        "command": (info.metadata or {}).get("command"),
        "last_line": "".join(lines[-1:]),
    }


def logs(job: str, address: str | None, follow: bool) -> Iterator[str]:
    shown = 0
    with _client(_address(address, job)) as client:
        while True:
            state = client.get_job_status(job)
            ended = not follow or state.is_terminal()
            said = client.get_job_logs(job)
            end = len(said) if ended else said.rfind("\n") + 1
            yield from said[shown:end].splitlines()
            shown = max(shown, end)
            if ended:
                break
            time.sleep(1)
    if follow and state == "FAILED":
        raise RunError(f"{job} has failed")


def stop(job: str, address: str | None) -> None:
    with _client(_address(address, job)) as client:
        client.stop_job(job)
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.5)
