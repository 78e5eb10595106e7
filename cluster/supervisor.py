"""Keeps workers at a job: replaces those that die, hang or are given notice, and follows the nodes.

Ray Train could restart and resize by itself, but neither saves first.
"""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any, Protocol

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster import context, workers
from cluster.monitor import Event, WorkerMonitor, WorkerStatus
from cluster.nodes import Nodes, await_start
from cluster.settings import ClusterSettings, WorkerError

_POLL_S = 0.75
_STARTING_S = 120
"""Added to the time-out until the first step, for loading and compiling."""


class SupervisedJob(Protocol):
    """The job, as its owner sees it."""

    @property
    def done(self) -> bool: ...

    def begin(self, workers: int) -> Callable[[context.WorkerContext], None]:
        """What each worker of a new group is to run."""

    def receive(self, event: Event) -> None: ...

    def stopping(self) -> bool:
        """Whether the workers are to save and end for good."""

    def examine(self, error: BaseException) -> None:
        """Raise a worker's error, if new workers would meet it too."""

    def tell(self, kind: str, text: str) -> None:
        """Of a `failure`, `preemption`, `resize` or `wait`."""


class Supervisor:
    def __init__(
        self,
        course: SupervisedJob,
        settings: ClusterSettings,
        environment: dict[str, str],
        lent: dict[str, str],
        scratch: str,
    ) -> None:
        self._course, self._settings = course, settings
        self._environment, self._lent, self._scratch = environment, lent, scratch
        self._each = await_start(settings)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._mailbox: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(
            WorkerMonitor
        ).remote()
        self._counts: Counter[str] = Counter()
        self._crowded = False
        last_resort = settings.hang_timeout + 2 * _STARTING_S  # for one that cannot be killed
        os.environ["RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"] = str(last_resort)

    def run(self) -> None:
        """Return when the course is done, or has stopped."""
        for attempt in itertools.count():
            try:
                kind, cause = self._attempt(attempt, nodes := self._await_room())
            except ray.exceptions.RayActorError:
                raise WorkerError("one of Ray's own processes died") from None
            # If no node has just gone, other jobs hold what the workers asked for.
            self._crowded = kind == "wait" and Nodes.now() == nodes
            if self._course.done or self._course.stopping():
                return
            self._count(kind, cause)

    def _count(self, kind: str, cause: str) -> None:
        self._counts[kind] += 1
        if kind in ("failure", "preemption"):
            most = getattr(self._settings, f"max_{kind}s")
            limit = "null" if most is None else most
            cause += f"; {kind} {self._counts[kind]}, with cluster.max_{kind}s={limit}"
            if most is not None and self._counts[kind] > most:
                self._course.tell(kind, f"Giving up: {cause}.")
                raise WorkerError(cause)
        if kind != "wait":
            self._course.tell(kind, f"Restarting the workers: {cause}.")
        elif self._counts[kind] == 1:
            self._course.tell(kind, f"Waiting: {cause}.")

    def _room(self, nodes: Nodes) -> int:
        return min(nodes.room(self._each), self._settings.workers)

    def _await_room(self) -> Nodes:
        told = False
        while (room := self._room(nodes := Nodes.now())) < self._settings.least:
            if not told:
                needed = self._settings.least
                self._course.tell("wait", f"Waiting for nodes: {room} of {needed} workers fit.")
            told = True
            self._course.stopping()
            time.sleep(1)
        return nodes

    def _attempt(self, attempt: int, nodes: Nodes) -> tuple[str, str]:
        """Run one group of workers. Returns the kind and the cause of its end."""
        count, each, course = self._room(nodes), self._each, self._course
        if "GPU" not in each and not self._settings.cores and not self._crowded:
            each = {"CPU": nodes.most_cores(count)}
        self._mailbox.open.remote(attempt)
        threads = {"OMP_NUM_THREADS": str(each["CPU"])} if "CPU" in each else {}
        work = partial(
            context.work, course.begin(count), self._mailbox, attempt, "GPU" in each, self._lent
        )
        finished = workers.start(work, count, each, threads | self._environment, self._scratch)
        notice = hang = None
        done = False
        while not done:
            done = bool(wait([finished], timeout=_POLL_S).done)
            leave = course.stopping() or bool(notice)
            news: WorkerStatus = ray.get(self._mailbox.take.remote(leave))
            for event in news.events:
                course.receive(event)
            notice = notice or self._notice(news, count)
            hang = hang or (None if done else self._hang(news))

        error = finished.exception()
        if isinstance(error, ray.exceptions.RayActorError):
            raise error  # Ray Train's controller, which has not given its resources back
        if error and not isinstance(error, WorkerError):
            course.examine(error)
        if hang:
            return "failure", hang
        if notice and (not error or notice[0] == "preemption"):
            return notice
        if isinstance(error, workers.NotPlacedError):
            return "wait", str(error)
        if isinstance(error, workers.PreemptedError):
            return "preemption", str(error)
        if isinstance(error, WorkerError):
            return "failure", str(error)
        first_line = str(error).strip().partition("\n")[0]
        return "failure", f"a worker raised {type(error).__name__}: {first_line[:300]}"

    def _notice(self, news: WorkerStatus, count: int) -> tuple[str, str] | None:
        """A reason to save at the next step, and to go on with new workers."""
        nodes = Nodes.now() if self._settings.address else None
        for beat in news.beats.values():
            if beat.terminated:
                return "preemption", f"worker {beat.rank} got SIGTERM"
            if nodes and beat.node in nodes.draining:
                return "preemption", f"the node of worker {beat.rank}, {beat.host}, is draining"
        if nodes and (room := self._room(nodes)) > count:
            return "resize", f"there is room for {room} now"
        return None

    def _hang(self, news: WorkerStatus) -> str | None:
        limit = self._settings.hang_timeout + _STARTING_S * (not news.stepped)
        if news.now - news.moved < limit:
            return None
        if not news.beats:
            raise WorkerError(f"no worker has started in {limit:g} s")
        beat, doing = news.laggard()
        workers.kill(beat)
        return f"worker {beat.rank} on {beat.host} has hung for {limit:g} s: {doing}"
