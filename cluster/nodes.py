"""The cluster's nodes: how many workers they can take now, and what each of them sees."""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray._private.state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.credentials import borrow
from cluster.settings import ClusterError, ClusterSettings

_ANSWER_S = 30


@dataclass(frozen=True)
class Nodes:
    resources: list[dict[str, float]]
    """Of each node that is alive and is not being taken away."""
    draining: frozenset[str]

    @classmethod
    def now(cls) -> "Nodes":
        draining = frozenset(ray._private.state.state.get_draining_nodes())
        usable = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining)
        return cls([node["Resources"] for node in usable], draining)

    def total(self, kind: str) -> int:
        return int(sum(node.get(kind, 0) for node in self.resources))

    def room(self, each: dict[str, int]) -> int:
        """For workers that each take these resources."""
        return sum(
            int(min(node.get(kind, 0) // amount for kind, amount in each.items()))
            for node in self.resources
        )

    def most_cores(self, workers: int) -> int:
        """The most that each of so many workers can have, which spreads them over the nodes."""
        fitting = range(1, self.total("CPU") // workers + 1)
        return max((cores for cores in fitting if self.room({"CPU": cores}) >= workers), default=1)


def least_resources(settings: ClusterSettings, nodes: Nodes) -> dict[str, int]:
    """What one worker cannot do without."""
    if settings.device == "gpu" or (settings.device == "auto" and nodes.total("GPU")):
        return {"GPU": 1} | ({"CPU": settings.cores} if settings.cores else {})
    return {"CPU": settings.cores or 1}


def await_start(settings: ClusterSettings) -> dict[str, int]:
    """What each worker needs at least. Refuses a cluster that has too little of it."""
    deadline = time.monotonic() + settings.start_timeout * bool(settings.address)
    while True:
        nodes = Nodes.now()
        each = least_resources(settings, nodes)
        if nodes.room(each) >= settings.least:
            return each
        if time.monotonic() >= deadline:
            key = "min_workers" if settings.min_workers else "workers"
            needs = " and ".join(f"{n * settings.least} {kind}s" for kind, n in each.items())
            has = " and ".join(str(nodes.total(kind)) for kind in each)
            raise ClusterError(
                f"cluster.{key}={settings.least} needs {needs}, and there are {has}, with "
                f"room for {nodes.room(each)}. Lower it"
                f"{', or set cluster.device=cpu' * ('GPU' in each)}."
            )
        time.sleep(1)


def on_each(function: Callable[[], Any], lent: dict[str, str]) -> dict[str, Any]:
    """For each node, the function's result there, or its exception."""
    pending = {}
    for node in (node for node in ray.nodes() if node["Alive"]):
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        task = ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=there)(_errand())
        name = node["NodeManagerAddress"]
        name += f" ({node['NodeID'][:8]})" * (name in pending)
        pending[name] = task.remote(pickle.dumps(partial(_with, function, lent)))
    ray.wait(list(pending.values()), num_returns=len(pending), timeout=_ANSWER_S)
    answers = {}
    for name, reference in pending.items():
        try:
            answers[name] = ray.get(reference, timeout=1)
        except ray.exceptions.GetTimeoutError:
            answers[name] = TimeoutError(f"no answer in {_ANSWER_S} s")
        except ray.exceptions.RayError as error:
            answers[name] = getattr(error, "cause", error)
    return dict(sorted(answers.items()))


def _errand() -> Callable[[bytes], Any]:
    """A function that travels whole, so that a node without our packages can say so."""
    return lambda call: pickle.loads(call)()


def _with(function: Callable[[], Any], lent: dict[str, str]) -> Any:
    borrow(lent)
    return function()
