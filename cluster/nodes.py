"""The cluster's nodes: how many workers they can take, and how to run a function on each."""

import itertools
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
from cluster.errors import ClusterError
from cluster.settings import ClusterSettings

Resources = dict[str, int]
"""What one worker takes, as in `{"GPU": 1, "CPU": 4}`."""
_ANSWER_S = 30


@dataclass(frozen=True)
class Nodes:
    resources: list[dict[str, float]]
    """The resources of each node that is alive and not draining."""
    draining: frozenset[str]

    @classmethod
    def now(cls) -> "Nodes":
        draining = frozenset(ray._private.state.state.get_draining_nodes())
        usable = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining)
        return cls([node["Resources"] for node in usable], draining)

    def total(self, kind: str) -> int:
        return int(sum(node.get(kind, 0) for node in self.resources))

    def room(self, per_worker: Resources) -> int:
        """How many workers fit, if each takes these resources."""
        return sum(
            int(min(node.get(kind, 0) // amount for kind, amount in per_worker.items()))
            for node in self.resources
        )

    def most_cores(self, workers: int) -> int:
        """The most cores that each worker can have. Asking for them spreads the workers out."""
        fitting = range(1, self.total("CPU") // workers + 1)
        return max((cores for cores in fitting if self.room({"CPU": cores}) >= workers), default=1)


def least_resources(settings: ClusterSettings, nodes: Nodes) -> Resources:
    """The least that one worker needs."""
    if settings.device == "gpu" or (settings.device == "auto" and nodes.total("GPU")):
        return {"GPU": 1} | ({"CPU": settings.cores} if settings.cores else {})
    return {"CPU": settings.cores or 1}


def await_start(
    settings: ClusterSettings,
    current_nodes: Callable[[], Nodes] = Nodes.now,
    sleep: Callable[[float], None] = time.sleep,
) -> Resources:
    """Wait up to `start_timeout` for room for the workers, and return what each of them needs."""
    workers = settings.fewest_workers
    for waited_s in itertools.count():
        nodes = current_nodes()
        per_worker = least_resources(settings, nodes)
        if nodes.room(per_worker) >= workers:
            return per_worker
        if not settings.address or waited_s >= settings.start_timeout:
            break
        sleep(1)
    key = "min_workers" if settings.min_workers else "workers"
    needed = " and ".join(f"{amount * workers} {kind}s" for kind, amount in per_worker.items())
    present = " and ".join(str(nodes.total(kind)) for kind in per_worker)
    advice = "Lower it, or set cluster.device=cpu" if "GPU" in per_worker else "Lower it"
    raise ClusterError(
        f"cluster.{key}={workers} needs {needed}, and there are {present}, with "
        f"room for {nodes.room(per_worker)}. {advice}."
    )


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


def _call_with(function: Callable[[], Any], credentials: dict[str, str]) -> Any:
    borrow(credentials)
    return function()
