"""Calls a function on each node, or on many batches that are spread over Ray actors."""

import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.credentials import borrow
from cluster.errors import ClusterError, WorkerError
from cluster.nodes import Nodes, least_resources
from cluster.settings import ClusterSettings

_ANSWER_S = 30
_AHEAD = 2
"""The batches that each worker is given at a time."""


class Environment(NamedTuple):
    """The variables that workers get."""

    variables: dict[str, str]
    is_forked: bool
    """Whether the workers come from a fork server, and so have started before they get these."""

    def beside(self, defaults: dict[str, str]) -> "Environment":
        return self._replace(variables=defaults | self.variables)

    @property
    def options(self) -> dict[str, Any]:
        """Those of a Ray actor."""
        return {} if self.is_forked else {"runtime_env": {"env_vars": self.variables}}

    def apply(self) -> None:
        """Set them in a worker. A PyTorch that is loaded has read them already, and is told."""
        os.environ.update(self.variables)
        threads = self.variables.get("OMP_NUM_THREADS", "").partition(",")[0]
        if "torch" in sys.modules and threads.isdigit() and int(threads):
            sys.modules["torch"].set_num_threads(int(threads))


def remote_on(node: str, target: Any, **options: Any) -> Any:
    """A function or class as a Ray task or actor that runs on one node and reserves no core."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there, **options)(target)


def on_each(function: Callable[[], Any], credentials: dict[str, str]) -> dict[str, Any]:
    """Call a function on every node. Returns each node's result or exception, by its address."""
    call = pickle.dumps(partial(_call_with, function, credentials))
    pending = {}
    for node in (node for node in ray.nodes() if node["Alive"]):
        name = node["NodeManagerAddress"]
        if name in pending:
            name += f" ({node['NodeID'][:8]})"
        # A lambda is sent by value, so a node without our packages can report what it lacks.
        task = remote_on(node["NodeID"], lambda call: pickle.loads(call)(), max_calls=1)
        pending[name] = task.remote(call)
    seconds = _ANSWER_S + len(pending)  # they may all load Python from one shared disk
    ray.wait(list(pending.values()), num_returns=len(pending), timeout=seconds)
    answers = {}
    for name, reference in pending.items():
        try:
            answers[name] = ray.get(reference, timeout=0.1)
        except ray.exceptions.GetTimeoutError:
            answers[name] = TimeoutError(f"no answer in {seconds} s")
        except ray.exceptions.RayError as error:
            answers[name] = getattr(error, "cause", error)
    return dict(sorted(answers.items()))


def _call_with(function: Callable[[], Any], credentials: dict[str, str]) -> Any:
    borrow(credentials)
    return function()


class _Worker:
    def __init__(self, environment: Environment) -> None:
        environment.apply()
        self._function: Any = None

    def call(self, stored: list[Any], batch: Any) -> Any:
        """The function's reference comes in a list, or Ray would load it anew for each call."""
        if self._function is None:
            [self._function] = ray.get(stored)
        return self._function(batch)


class Pool:
    """Workers on the Ray cluster that this process is connected to. Ray restarts one that dies."""

    def __init__(self, settings: ClusterSettings, environment: Environment) -> None:
        nodes = Nodes.now()
        resources = least_resources(settings, nodes)
        self._count = min(settings.workers, nodes.room(resources))
        if self._count < settings.fewest_workers:
            raise ClusterError(
                f"the cluster has room for {self._count} of cluster.workers={settings.workers}"
            )
        cores = resources.get("CPU", 0)
        if cores and not settings.cores:
            cores = nodes.most_cores(self._count)
        self._actor = ray.remote(
            num_cpus=cores,
            num_gpus=resources.get("GPU", 0),
            max_restarts=settings.max_failures,
            max_task_retries=settings.max_failures,
            **environment.options,
        )(_Worker)
        self._environment = environment
        self._function: Callable[[Any], Any] | None = None
        self._workers: list[Any] = []

    def map(self, function: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
        """The results in order. The workers keep the function for as long as it stays the same."""
        if function is not self._function:
            self.close()
            self._function, self._stored = function, ray.put(function)
            self._workers = [self._actor.remote(self._environment) for _ in range(self._count)]
        pending: deque[Any] = deque()
        for batch, worker in zip(batches, cycle(self._workers)):
            pending.append(worker.call.remote([self._stored], batch))
            if len(pending) >= _AHEAD * self._count:
                yield _result(pending.popleft())
        while pending:
            yield _result(pending.popleft())

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
        raise WorkerError("a worker died (killed, out of memory, or its node is gone)") from None
