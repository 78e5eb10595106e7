"""TensorBoard, Weights & Biases and MLflow. The last two take their own environment variables."""

import io
import os
import posixpath
import queue
import re
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import yaml

from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths
from training.trackers.base import Ending, FileTracker, Record, Tracker, numbers_in

VERSION = 1
FILE = ownership.File(lambda url: ownership.is_json_with(url, "version", "runs"))
"""It holds the run's id in each service, so that a resumed run goes on with the same."""
PATIENCE_S = 60
"""How long the end of a run waits for a tracker, and how long one rests after a failure."""
_MOST_WAITING = 100_000
_PROJECT = "lacuna"
_SEND_EVERY_S = 5
_WANDB_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}
_IDS = threading.Lock()


class TensorBoard(FileTracker):
    """Writes event files. PyTorch's own writer would load torch into the driver."""

    def start(self, step: int) -> None:
        # This event makes TensorBoard forget what earlier files say from its step on.
        restart = _event(step=step + 1, session_log={"status": "START"})
        url, content = self._next_part(0), _event(file_version="brain.Event:2") + restart
        storage.write(url, content)
        self._open(url, content)

    def _next_part(self, size: int) -> str:
        """TensorBoard reads a folder's files as one, in the order of their names."""
        return storage.join(self._run.tensorboard, f"events.out.tfevents.{time.time_ns()}")

    def log(self, record: Record) -> None:
        numbers = numbers_in(record)
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        self._append(_event(step=record["step"], summary={"value": values}))


def _event(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    content = io.BytesIO()
    RecordWriter(content).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return content.getvalue()


def _run_id(run: RunPaths, service: str, create: Callable[[], str]) -> str:
    def stored() -> dict[str, str]:
        if not storage.exists(run.trackers):
            return {}
        FILE.check(run.trackers)
        return storage.read_json(run.trackers, newest=VERSION)["runs"]

    known = stored().get(service)
    if known:
        return known
    new = create()
    with _IDS:
        FILE.write_json(run.trackers, {"version": VERSION, "runs": stored() | {service: new}})
    return new


def _recipe(run: RunPaths) -> dict[str, Any]:
    """The stored recipe, which holds no secrets, by its dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in yaml.safe_load(storage.read(run.recipe_file)).items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{k}": v for k, v in value.items()} if is_section else {name: value}
    return flat


class WeightsAndBiases(Tracker):
    """It needs no flush, since its own process stores and sends."""

    _tracked: Any = None

    def start(self, step: int) -> None:
        import wandb

        if self._tracked:
            return
        run = self._run
        self._tracked = wandb.init(
            id=_run_id(run, "wandb", lambda: uuid.uuid4().hex[:16]),
            resume="allow",
            reinit="create_new",  # a study has several runs at once
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", posixpath.basename(run.url)),
            dir=os.environ.get("WANDB_DIR", run.url if storage.is_local(run.url) else os.getcwd()),
            config=_recipe(run),
            # Its metadata would hold the command line, with any secret in a URL.
            settings=wandb.Settings(
                console="off", silent=True, login_timeout=1, x_disable_meta=True
            ),
        )
        # Its own count of steps only rises, and would drop those that a resumed run takes again.
        self._tracked.define_metric("*", step_metric="step")

    def log(self, record: Record) -> None:
        self._tracked.log(numbers_in(record) | {"step": record["step"]})

    def close(self, ending: Ending) -> None:
        if self._tracked:
            self._tracked.finish(exit_code=_WANDB_EXIT_CODES[ending])


class Mlflow(Tracker):
    def __init__(self, run: RunPaths) -> None:
        super().__init__(run)
        self._id = ""
        self._waiting: list[Any] = []
        self._sent_at = time.monotonic()

    def start(self, step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = mlflow.MlflowClient()
        self._id = _run_id(self._run, "mlflow", self._create)
        self._client.update_run(self._id, "RUNNING")

    def _create(self) -> str:
        from mlflow.entities import Param

        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        created = client.create_run(experiment, run_name=posixpath.basename(self._run.url))
        recipe = [Param(key, str(value)[:500]) for key, value in _recipe(self._run).items()]
        client.log_batch(created.info.run_id, params=recipe)
        return created.info.run_id

    def log(self, record: Record) -> None:
        from mlflow.entities import Metric

        now, step = int(1000 * time.time()), record["step"]
        for name, value in numbers_in(record).items():
            # A source's name may hold characters for which MLflow would refuse the whole batch.
            self._waiting.append(Metric(re.sub(r"[^\w. /-]", "_", name), float(value), now, step))
        if time.monotonic() - self._sent_at > _SEND_EVERY_S:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._client.log_batch(self._id, metrics=waiting)
        self._sent_at = time.monotonic()

    def close(self, ending: Ending) -> None:
        if self._id:
            try:
                self.flush()
            finally:
                self._client.set_terminated(self._id, ending.upper())


class Guarded(Tracker):
    """Calls a tracker on a thread of its own, so that one that fails or hangs stops no training.

    One that has failed is started again later.
    """

    def __init__(self, name: str, tracker: Tracker, note: Callable[[str], None]) -> None:
        self._name, self._tracker, self._note = name, tracker, note
        self._calls: queue.Queue[Callable[[], None] | Ending] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._failed_at: float | None = None
        self._has_warned = False

    def start(self, step: int) -> None:
        if not self._thread.is_alive():
            self._thread.start()
        self._calls.put(partial(self._tracker.start, step))

    def log(self, record: Record) -> None:
        if self._calls.qsize() < _MOST_WAITING:
            self._calls.put(partial(self._log, record))

    def flush(self) -> None:
        self._calls.put(self._tracker.flush)

    def close(self, ending: Ending) -> None:
        if self._thread.is_alive():
            self._calls.put(ending)
            self._thread.join(PATIENCE_S)
        if self._thread.is_alive():
            self._warn(f"no answer in {PATIENCE_S} s")

    def _log(self, record: Record) -> None:
        if self._failed_at is not None:
            self._tracker.start(record["step"] - 1)
            self._failed_at = None
        self._tracker.log(record)

    def _serve(self) -> None:
        while not isinstance(call := self._calls.get(), str):
            if self._failed_at is None or time.monotonic() - self._failed_at >= PATIENCE_S:
                self._attempt(call)
        self._attempt(partial(self._tracker.close, call))

    def _attempt(self, call: Callable[[], None]) -> None:
        try:
            call()
        except (Exception, SystemExit) as error:  # a service's client has no one type for these
            self._failed_at = time.monotonic()
            self._warn(str(error).strip().partition("\n")[0][:300] or type(error).__name__)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._note(
                f"Warning: the tracker {self._name} failed, and may lack steps ({cause}). "
                "Training is not affected, and metrics.jsonl has all of them."
            )
