"""The cluster's nodes: how many workers they can take, and how to run a function on each."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray._private.state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.credentials import borrow
from cluster.settings import ClusterSettings

Resources = dict[str, int]
"""What one worker takes, as in `{"GPU": 1, "CPU": 4}`."""
_ANSWER_S = 30


@dataclass(frozen=True)
class Nodes:
    resources: dict[str, dict[str, float]]
    """The resources of each node that is alive and not draining, by its id."""
    draining: frozenset[str]

    @classmethod
    def now(cls) -> "Nodes":
        draining = frozenset(ray._private.state.state.get_draining_nodes())
        usable = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining)
        return cls({node["NodeID"]: node["Resources"] for node in usable}, draining)

    def total(self, kind: str) -> int:
        return int(sum(node.get(kind, 0) for node in self.resources.values()))

    def room(self, per_worker: Resources, together: int = 1) -> int:
        """How many workers fit, if each takes these resources and `together` share a node."""
        return sum(_room_on(node, per_worker, together) for node in self.resources.values())

    def most_cores(self, workers: int, together: int = 1) -> int:
        """The most cores that each worker can have. Asking for them spreads the workers out."""
        counts = range(1, self.total("CPU") // workers + 1)
        return max((n for n in counts if self.room({"CPU": n}, together) >= workers), default=1)

    def place(
        self, per_worker: Resources, workers: int, together: int, free: dict[str, dict[str, float]]
    ) -> list[str]:
        """A node for each worker, so that every node gets a multiple of `together`.

        Room that is `free` comes first, and the nodes with the most of it.
        """
        unused = {
            name: _room_on(free.get(name, {}), per_worker, together) for name in self.resources
        }
        first, later = [], []
        for name in sorted(unused, key=lambda name: -unused[name]):
            first += [name] * unused[name]
            later += [name] * (_room_on(self.resources[name], per_worker, together) - unused[name])
        return (first + later)[:workers]


def _room_on(node: dict[str, float], per_worker: Resources, together: int) -> int:
    workers = int(min(node.get(kind, 0) // amount for kind, amount in per_worker.items()))
    return workers - workers % together


def least_resources(settings: ClusterSettings, nodes: Nodes) -> Resources:
    """The least that one worker needs."""
    if settings.device == "gpu" or (settings.device == "auto" and nodes.total("GPU")):
        return {"GPU": 1} | ({"CPU": settings.cores} if settings.cores else {})
    return {"CPU": settings.cores or 1}


def remote_on(node: str, target: Any, **options: Any) -> Any:
    """A function or class as a Ray task or actor that runs on one node and reserves no core."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there, **options)(target)


def on_each(function: Callable[[], Any], credentials: dict[str, str]) -> dict[str, Any]:
    """Call a function on every node. Returns each node's result or exception, by its address."""
    call = pickle.dumps(partial(_call_with, function, credentials))
    pending = {}
    for node in ray.nodes():
        if not node["Alive"]:
            continue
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
