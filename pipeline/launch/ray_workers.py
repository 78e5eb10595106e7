"""Runs a job on Ray workers, with the environment that its workers need."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from cluster import credentials
from cluster.connection import connected
from cluster.errors import ClusterError, WorkerError
from cluster.settings import ClusterSettings
from data_prep import host
from data_prep.errors import InputError, RunError
from data_prep.io import retries, scratch, storage
from pipeline.launch import capacity, preload
from training.job.events import Note

if TYPE_CHECKING:
    from cluster.calls import Environment
    from cluster.supervisor import SupervisedJob
    from cluster.workers import RayWorkerGroups

Connection = dict[str, str]
"""The variables that its workers need."""
_shared: list[Callable[[], Connection]] = []
_GOES_ON = ". The same command goes on from the last checkpoint."
_LEAST_SPREAD_FLOPS = 1e12
_STORAGE = (
    *("AWS_", "AZURE_STORAGE_", "GCSFS_", "STORAGE_EMULATOR_HOST", "FSSPEC_"),
    retries.PATIENCE,
)
# These mean something on this machine only.
_LOCAL_ONLY = (
    *("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_CA_BUNDLE", "AWS_CONTAINER_", "AWS_ROLE_"),
    *("AWS_EC2_METADATA_", "FSSPEC_CONFIG_DIR"),
)


def storage_environment() -> dict[str, str]:
    """The environment variables that locate remote storage and hold its credentials."""
    return credentials.passed_over | {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_STORAGE)
        and not (name.startswith(_LOCAL_ONLY) or name.endswith("_FILE"))
    }


@contextmanager
def sharing_one_connection(settings: ClusterSettings) -> Iterator[None]:
    """Within this block, a connection stays open: an embedded Ray starts only once a process."""

    def connect() -> Connection:
        cores = max(host.cores(), settings.workers * (settings.cores or 1))
        folder = stack.enter_context(scratch.folder())
        if settings.address:
            preload.stop()
        else:
            stack.enter_context(preload.serving())
        return stack.enter_context(connected(settings.address, cores, folder))

    with ExitStack() as stack:
        if not _shared:
            _shared.append(cache(connect))
            stack.callback(_shared.pop)
        yield


@contextmanager
def joined(settings: ClusterSettings) -> Iterator[Connection]:
    """Connect to Ray, unless an enclosing block has, and report its failures as our own."""
    try:
        with sharing_one_connection(settings):
            yield _shared[0]()
    except ClusterError as error:
        raise InputError(str(error)) from None
    except WorkerError as error:
        raise RunError(str(error)) from None


def supervise(
    job: "SupervisedJob", settings: ClusterSettings, out: str, advice: str = _GOES_ON
) -> None:
    """Run a job until it is done or has stopped, replacing its workers as needed."""
    settings = capacity.placement(settings)
    with joined(settings) as connection, keeping_workers() as lane:
        from cluster.supervisor import Supervisor

        settings = settings.model_copy(update={"cores": settings.cores or lane.cores})
        credentials = {} if storage.is_local(out) else storage_environment()
        try:
            with lane.lent(_environment(connection, settings), credentials) as workers:
                Supervisor(job, settings, workers).run()
        except WorkerError as error:
            raise RunError(f"{error}{advice}") from None


def _environment(connection: Connection, settings: ClusterSettings) -> "Environment":
    from cluster.calls import Environment

    return Environment(connection | capacity.worker_environment(settings), not settings.address)


class Lane:
    """A thread's own workers, which stay from one of its jobs to the next.

    The threads of all lanes take turns, but for the time in which their workers train: what else a
    run does, such as loading a `transformers` model, is not safe on several threads at once.
    """

    _turn = threading.Lock()

    def __init__(self, cores: int | None = None) -> None:
        self.cores = cores
        """Each worker's, if it must leave some to other lanes."""
        self._groups: RayWorkerGroups | None = None
        self._made_with: object = None

    @contextmanager
    def taken(self) -> Iterator["Lane"]:
        """Within this block, the thread's runs train on this lane."""
        token = _lane.set(self)
        try:
            with self._turn:
                yield self
        finally:
            _lane.reset(token)
            self.dismiss()

    @contextmanager
    def lent(
        self, environment: "Environment", credentials: dict[str, str]
    ) -> Iterator["RayWorkerGroups"]:
        from cluster.workers import RayWorkerGroups

        if not self._groups or self._made_with != (environment, credentials):
            self.dismiss()
            self._groups = RayWorkerGroups(environment, credentials)
            self._made_with = environment, credentials
        self._turn.release()
        try:
            yield self._groups
        except BaseException:
            self.dismiss()  # they may be in the middle of the job
            raise
        finally:
            self._turn.acquire()

    def dismiss(self) -> None:
        groups, self._groups = self._groups, None
        if groups:
            groups.dismiss()


_lane: ContextVar[Lane] = ContextVar("lane")


@contextmanager
def keeping_workers() -> Iterator[Lane]:
    """Within this block, the workers of one job take the next. The connection must outlast it."""
    lane = _lane.get(None)
    with ExitStack() as stack:
        yield lane or stack.enter_context(Lane().taken())


@contextmanager
def lanes(settings: ClusterSettings, most: int) -> Iterator[list[Lane]]:
    """Connect, and yield as many lanes of these workers as there is room for, up to the `most`."""
    settings = capacity.placement(settings)
    with joined(settings):
        from cluster.nodes import Nodes, least_resources

        nodes, together = Nodes.now(), settings.tensor_parallel
        per_worker, free = (
            least_resources(settings, nodes),
            nodes.unused() if settings.address else nodes,
        )
        count = max(1, min(most, free.room(per_worker, together) // settings.workers))
        shares_cores = count > 1 and "GPU" not in per_worker
        cores = free.most_cores(count * settings.workers, together) if shares_cores else None
        yield [Lane(cores) for _ in range(count)]


@contextmanager
def spreading(
    settings: ClusterSettings, flops: float = math.inf
) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` that uses the workers, if there are several and the `flops` repay starting them."""
    if settings.workers == 1 or flops < _LEAST_SPREAD_FLOPS:
        yield map
        return
    settings = capacity.placement(settings)
    capacity.check_counts(settings)
    if lane := _lane.get(None):
        lane.dismiss()  # its workers hold what these will need
        settings = settings.model_copy(update={"cores": settings.cores or lane.cores})
    with joined(settings) as connection:
        from cluster.calls import Pool

        with closing(Pool(settings, _environment(connection, settings))) as pool:
            yield pool.map


def run_once(function: Callable[[Any], None], settings: ClusterSettings, out: str) -> list[Any]:
    """Run a short job on the workers, without retries, and return its events."""
    job = _ShortJob(function)
    supervise(job, settings.model_copy(update={"min_workers": None, "max_failures": 0}), out, "")
    return job.events


@dataclass
class _ShortJob:
    """A `SupervisedJob` that collects events, and is done at the one that `is_last`."""

    function: Callable[[Any], None]
    events: list[Any] = field(default_factory=list)
    done: bool = False

    def begin(self, workers: int) -> Callable[[Any], None]:
        self.events.clear()
        return self.function

    def receive(self, event: Any) -> None:
        self.done |= getattr(event, "is_last", False)
        if not isinstance(event, Note):
            self.events.append(event)

    def stopping(self) -> bool:
        return False

    def examine(self, error: BaseException) -> None:
        if isinstance(error, InputError | RunError):
            raise error

    def tell(self, kind: str, text: str) -> None:
        if kind == "wait":
            raise RunError(f"the cluster has no room for the workers now. {text}")
