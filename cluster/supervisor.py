"""Keeps workers on a job: replaces those that die, hang or get notice, and follows the nodes."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from cluster.errors import WorkerError, in_one_line
from cluster.monitor import Event, WorkerStatus
from cluster.nodes import Autoscaler, Nodes, await_start, request_nodes
from cluster.settings import ClusterSettings

if TYPE_CHECKING:
    from cluster.workers import RayWorkerGroups

STARTUP_S = 120
"""Added to `hang_timeout` until the first step, for loading and compiling."""
_FROZEN_AT_STOP_S = 30
"""How long a stopping job waits for a worker that sends no heartbeats, and so cannot save."""


class SupervisedJob(Protocol):
    """What the supervisor needs from the job that it runs."""

    @property
    def done(self) -> bool: ...

    def begin(self, workers: int) -> Callable[[Any], None]:
        """The function that each worker of a new group calls with its `WorkerContext`."""

    def receive(self, event: Event) -> None:
        """Handle an event that a worker emitted."""

    def stopping(self) -> bool:
        """Whether the workers must save and end for good."""

    def examine(self, error: BaseException) -> None:
        """Raise a worker's error, if new workers would meet it too."""

    def tell(self, kind: str, text: str) -> None:
        """Report a `failure`, `preemption`, `resize`, `wait` or `autoscale`."""


class _StoppedError(Exception):
    """The job was asked to stop while it had no workers."""


class Supervisor:
    def __init__(
        self, job: SupervisedJob, settings: ClusterSettings, groups: "RayWorkerGroups"
    ) -> None:
        self._job, self._settings, self._groups = job, settings, groups
        self._restarts: Counter[str] = Counter()
        self._is_crowded = False

    def run(self) -> None:
        """Return when the job is done or has stopped."""
        note = partial(self._job.tell, "autoscale")
        with Autoscaler() as self._autoscaler, suppress(_StoppedError):
            self._resources = await_start(self._settings, self._autoscaler, note, self._sleep)
            while True:
                nodes = self._await_room()
                restart = self._run_group(nodes)
                if self._job.done or self._job.stopping():
                    return
                # If no node has just gone, other jobs hold what the workers asked for.
                self._is_crowded = restart.kind == "wait" and Nodes.now() == nodes
                self._report(restart.kind, str(restart))

    def _sleep(self, seconds: float) -> None:
        """Every wait for nodes goes through here, so that a request to stop ends it."""
        time.sleep(seconds)
        if self._job.stopping():
            raise _StoppedError

    def _report(self, kind: str, cause: str) -> None:
        """Count a restart and tell the job of it. Raises if it is one too many."""
        self._restarts[kind] += 1
        count = self._restarts[kind]
        if kind in ("failure", "preemption"):
            limit = getattr(self._settings, f"max_{kind}s")
            shown = "null" if limit is None else limit
            cause += f"; {kind} {count}, with cluster.max_{kind}s={shown}"
            if limit is not None and count > limit:
                self._job.tell(kind, f"Giving up: {cause}.")
                raise WorkerError(cause)
        if kind != "wait":
            self._job.tell(kind, f"Restarting the workers: {cause}.")
        elif count == 1:
            self._job.tell(kind, f"Waiting: {cause}.")

    def _room(self, nodes: Nodes) -> int:
        room = nodes.room(self._resources, self._settings.tensor_parallel)
        return min(room - room % self._settings.group_size, self._settings.workers)

    def _watch_nodes(self) -> Nodes:
        """The nodes that there are now. The autoscaler is asked to keep them, and for the rest."""
        nodes = Nodes.now()
        if self._settings.address:
            request_nodes(self._autoscaler, self._settings, nodes, self._resources)
        return nodes

    def _await_room(self) -> Nodes:
        nodes, needed = self._watch_nodes(), self._settings.fewest_workers
        room = self._room(nodes)
        if room < needed:
            self._job.tell("wait", f"Waiting for nodes: {room} of {needed} workers fit.")
        while self._room(nodes) < needed:
            self._sleep(1)
            nodes = self._watch_nodes()
        return nodes

    def _start_group(self, nodes: Nodes, count: int) -> None:
        resources, together = self._resources, self._settings.tensor_parallel
        if "GPU" not in resources and not self._settings.cores and not self._is_crowded:
            resources = {"CPU": nodes.most_cores(count, together)}
        # Ray would fill each node, whatever that leaves of a group.
        chosen = nodes.place(resources, count, together) if together > 1 else []
        self._groups.start(self._job.begin(count), count, resources, chosen)

    def _run_group(self, nodes: Nodes) -> WorkerError:
        """Run one group of workers to its end, and return why it ended."""
        job, groups = self._job, self._groups
        count = self._room(nodes)
        self._start_group(nodes, count)
        notice = hang = None
        has_ended = False
        while not has_ended:
            has_ended = groups.has_ended()
            is_stopping = job.stopping()
            status = groups.poll(must_leave=is_stopping or bool(notice))
            for event in status.events:
                job.receive(event)
            notice = notice or self._notice(status, count)
            if not has_ended:
                hang = hang or self._kill_if_hung(status, is_stopping)

        error = groups.error()
        if error and not isinstance(error, WorkerError):
            job.examine(error)
        if hang:
            return hang
        if notice and (not error or notice.kind == "preemption"):
            return notice
        if isinstance(error, WorkerError):
            return error
        if error:
            return WorkerError(f"a worker raised {in_one_line(error)}")
        return WorkerError("the workers ended before the job was done")

    def _notice(self, status: WorkerStatus, count: int) -> WorkerError | None:
        """A reason to save at the next step, and to go on with new workers."""
        nodes = self._watch_nodes() if self._settings.address else None
        for worker in status.heartbeats.values():
            if worker.got_sigterm:
                return WorkerError(f"worker {worker.rank} got SIGTERM", "preemption")
            if nodes and worker.node in nodes.draining:
                cause = f"the node of worker {worker.rank}, {worker.host}, is draining"
                return WorkerError(cause, "preemption")
        if nodes and self._room(nodes) > count:
            return WorkerError(f"there is room for {self._room(nodes)} now", "resize")
        return None

    def _kill_if_hung(self, status: WorkerStatus, is_stopping: bool) -> WorkerError | None:
        """If the group has made no progress for too long, kill the worker that holds it up."""
        limit = self._settings.hang_timeout
        if not status.has_stepped:
            limit += STARTUP_S
        if is_stopping and any(map(status.is_frozen, status.heartbeats.values())):
            limit = min(limit, _FROZEN_AT_STOP_S)
        if status.stalled_s < limit:
            return None
        if not status.heartbeats:
            raise WorkerError(f"no worker has started in {limit:g} s")
        worker = status.straggler()
        self._groups.kill(worker)
        doing = f"it is {worker.location}"
        if status.is_frozen(worker):
            doing = "its process does not respond"
        cause = f"worker {worker.rank} on {worker.host} has hung for {limit:g} s: {doing}"
        return WorkerError(cause)
