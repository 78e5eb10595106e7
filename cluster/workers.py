"""Groups of workers, from their start to their end: Ray actors in a placement group."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError, UnserializableException
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.calls import Environment, remote_on
from cluster.errors import WorkerError, will_repeat
from cluster.monitor import Heartbeat, Seat, TrainingWorker, WorkerMonitor, WorkerStatus
from cluster.nodes import Resources

_POLL_S = 0.5
_STARTING_POLL_S = 0.1
_PLACE_S, _PLACE_EACH_S = 20, 0.1
"""How long Ray may take to reserve a group's resources."""
_DIE_S = 60
"""How long the end of a killed worker is waited for."""
_RAY_DIED = "one of Ray's own processes died"


class RayWorkerGroups:
    """Runs one group of workers at a time, on the Ray cluster that this process is connected to.

    A group that has done its job takes the next, until it is dismissed.
    """

    def __init__(self, environment: Environment, credentials: dict[str, str]) -> None:
        self._environment, self._credentials = environment, credentials
        self._monitor = remote_on(ray.get_runtime_context().get_node_id(), WorkerMonitor).remote()
        self._attempt, self._status = 0, WorkerStatus()
        self._placement: Any = None
        self._workers: list[Any] = []
        self._pending: list[Any] = []
        """The calls that have yet to return."""
        self._kept_for: object = None
        """The count and the resources of a group that may take another job."""

    def start(
        self, function: Callable[[Any], None], count: int, resources: Resources, nodes: list[str]
    ) -> None:
        """`nodes` has each worker's node, unless any will do. A node's ranks are consecutive."""
        if self._kept_for != (count, resources):
            self.dismiss()
        self._kept_for = count, resources
        self._attempt += 1
        self._status = WorkerStatus()
        self._error: BaseException | None = None
        self._killed_at: float | None = None
        begun = self._monitor.start_attempt.remote(self._attempt)
        self._waits = self._run(ray.cloudpickle.dumps(function), begun, count, resources, nodes)

    def _run(
        self, function: bytes, begun: Any, count: int, resources: Resources, nodes: list[str]
    ) -> Iterator[None]:
        """Do a job. This yields after each moment of waiting, and raises what ends it early."""
        if not self._workers:
            yield from self._reserve(count, resources, nodes)
            yield from self._create(count, resources)
        while not ray.wait([begun], timeout=_STARTING_POLL_S)[0]:
            yield
        given = ray.put(function), self._monitor, self._attempt
        pairs = zip(self._workers, self._seats, strict=True)
        ranked = sorted(pairs, key=lambda pair: pair[1].rank)
        yield from self._wait([worker.run.remote(seat, *given) for worker, seat in ranked])

    def _reserve(self, count: int, resources: Resources, nodes: list[str]) -> Iterator[None]:
        self._placement = ray.util.placement_group(
            [dict(resources) for _ in range(count)],
            bundle_label_selector=[{"ray.io/node-id": node} for node in nodes] or None,
        )
        ready, deadline = self._placement.ready(), time.monotonic() + _PLACE_S
        while not ray.wait([ready], timeout=_POLL_S)[0]:
            if time.monotonic() > deadline + count * _PLACE_EACH_S:
                raise WorkerError("the cluster's nodes are busy", "wait")
            yield

    def _create(self, count: int, resources: Resources) -> Iterator[None]:
        """Start an actor in each bundle, and rank them by their nodes and GPUs."""
        threads = {"OMP_NUM_THREADS": str(resources["CPU"])} if "CPU" in resources else {}
        environment = self._environment.beside(threads)
        actor = ray.remote(
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            **environment.options,
        )(TrainingWorker)
        for bundle in range(count):
            there = PlacementGroupSchedulingStrategy(self._placement, bundle)
            placed = actor.options(scheduling_strategy=there)
            self._workers.append(placed.remote(environment, self._credentials))
        calls = [worker.locate.remote() for worker in self._workers]
        for _ in self._wait(calls):
            if ray.util.placement_group_table(self._placement)["state"] != "CREATED":
                raise WorkerError("a node has gone before its workers started", "wait")
            yield
        self._seats = seats(ray.get(calls))

    def _wait(self, calls: list[Any]) -> Iterator[None]:
        """Wait for one call to each worker, or until one of them fails."""
        self._pending = calls
        while True:
            timeout = _POLL_S if self._status.has_stepped else _STARTING_POLL_S
            count = len(self._pending)
            ended, self._pending = ray.wait(self._pending, num_returns=count, timeout=timeout)
            if failures := {calls.index(c): error for c in ended if (error := _failure_of(c))}:
                raise _cause(failures)
            if not self._pending:
                return
            if self._killed_at and time.monotonic() > self._killed_at + _DIE_S:
                raise WorkerError("a worker cannot be killed")
            yield

    def has_ended(self) -> bool:
        """Wait a moment for the group to end its job, and return whether it has."""
        try:
            next(self._waits)
        except StopIteration:
            return True
        except Exception as error:
            self._error = error
            self.dismiss()  # the others would wait for their peer, and hold their files open
            return True
        return False

    def error(self) -> BaseException | None:
        """What ended the job: a worker's own exception, a `WorkerError`, or nothing."""
        return self._error

    def poll(self, must_leave: bool) -> WorkerStatus:
        try:
            self._status = ray.get(self._monitor.poll.remote(must_leave))
        except RayActorError:
            raise WorkerError(_RAY_DIED) from None
        if must_leave or any(worker.got_sigterm for worker in self._status.heartbeats.values()):
            self._kept_for = None
        return self._status

    def kill(self, worker: Heartbeat) -> None:
        """Kill a worker by a signal from its own node, since a frozen one takes no message."""
        self._killed_at = time.monotonic()
        remote_on(worker.node, _kill).remote(worker.pid)

    def dismiss(self) -> None:
        """End the workers, and give back their resources."""
        for worker in self._workers:
            ray.kill(worker)
        if self._pending:
            for worker in filter(self._status.is_frozen, self._status.heartbeats.values()):
                self.kill(worker)
            ray.wait(self._pending, num_returns=len(self._pending), timeout=_DIE_S)
        if self._placement:
            ray.util.remove_placement_group(self._placement)
        self._workers, self._pending = [], []
        self._placement = self._kept_for = None


def seats(places: Sequence[tuple[str, str]]) -> list[Seat]:
    """Each worker's seat, given its node and its GPU. A node's ranks follow its GPUs."""
    ranked = sorted(range(len(places)), key=places.__getitem__)
    rank_of = {index: rank for rank, index in enumerate(ranked)}
    on_node: dict[str, list[str]] = {}
    for node, gpu in sorted(places):
        on_node.setdefault(node, []).append(gpu)
    return [
        Seat(rank_of[index], len(places), len(on_node[node]), gpu, on_node[node])
        for index, (node, gpu) in enumerate(places)
    ]


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _failure_of(call: Any) -> Exception | None:
    try:
        ray.get(call)
    except RayError as error:
        return error
    return None


def _cause(failures: dict[int, Exception]) -> BaseException:
    """What lies behind Ray's exceptions, by rank: a worker's own one, or a `WorkerError`."""
    raised = []
    for rank, failure in failures.items():
        if getattr(failure, "preempted", False):
            return WorkerError(f"the node of worker {rank} was taken away", "preemption")
    for rank, failure in failures.items():
        if isinstance(failure, RayTaskError):
            failure.cause.add_note(str(failure))  # with the worker's traceback
            raised.append(failure.cause)
        elif isinstance(failure, UnserializableException):
            raised.append(failure)
        elif getattr(failure, "actor_init_failed", False):
            return WorkerError(f"a worker did not start: {str(failure).strip().splitlines()[-1]}")
        else:
            return WorkerError(f"worker {rank} died (killed, out of memory, or its node is gone)")
    return next(filter(will_repeat, raised), raised[0])  # the others have only lost their peer
