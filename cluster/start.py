"""Waits for the nodes that a job needs to start, or says why the cluster is too small."""

import itertools
import time
from collections.abc import Callable

from cluster.autoscaler import Autoscaler
from cluster.errors import ClusterError
from cluster.nodes import Nodes, Resources, least_resources
from cluster.settings import ClusterSettings

LAUNCH_S = 1800
"""How long after `start_timeout` the autoscaler's nodes may take to come."""
_JOIN_S = 30
"""How long the autoscaler may pause between two launches."""


def bundles(settings: ClusterSettings, per_worker: Resources, workers: int) -> list[Resources]:
    """What to ask of the autoscaler: one bundle for the workers that must share a node."""
    together = settings.tensor_parallel
    bundle = {kind: amount * together for kind, amount in per_worker.items()}
    return [bundle] * (workers // together)


def await_start(
    settings: ClusterSettings,
    autoscaler: Autoscaler,
    note: Callable[[str], None],
    current_nodes: Callable[[], Nodes] = Nodes.now,
    sleep: Callable[[float], None] = time.sleep,
) -> Resources:
    """Wait for room for the fewest workers, and return what each of them needs."""
    workers, deadline = settings.fewest_workers, settings.start_timeout
    has_launched = False
    for waited_s in itertools.count():
        nodes = current_nodes()
        per_worker = least_resources(settings, nodes)
        if nodes.room(per_worker, settings.tensor_parallel) >= workers:
            return per_worker
        if not settings.address:
            break
        autoscaler.request(bundles(settings, per_worker, workers))
        if autoscaler.is_launching():
            if not has_launched:
                note(f"The autoscaler is starting nodes for {workers} worker(s).")
            has_launched = True
            deadline = max(deadline, min(waited_s + _JOIN_S, settings.start_timeout + LAUNCH_S))
        if waited_s >= deadline:
            break
        sleep(1)
    message = _shortage(settings, nodes, per_worker)
    if has_launched:
        message += f" The autoscaler has not brought enough in {waited_s} s; see `ray status`."
    raise ClusterError(message)


def _shortage(settings: ClusterSettings, nodes: Nodes, per_worker: Resources) -> str:
    def needs(workers: int) -> str:
        return " and ".join(f"{amount * workers} {kind}s" for kind, amount in per_worker.items())

    together, workers = settings.tensor_parallel, settings.fewest_workers
    if nodes.room(per_worker) >= workers:
        return (
            f"cluster.tensor_parallel={together} needs {needs(together)} on one node for each "
            f"{together} workers, so these nodes have room for {nodes.room(per_worker, together)} "
            f"of {workers}. Lower it, or use larger nodes."
        )
    key = "min_workers" if settings.min_workers else "workers"
    present = " and ".join(str(nodes.total(kind)) for kind in per_worker)
    room = str(nodes.room(per_worker, together))
    if together > 1:
        room += f" at cluster.tensor_parallel={together}"
    advice = "Lower it, or set cluster.device=cpu" if "GPU" in per_worker else "Lower it"
    return (
        f"cluster.{key}={workers} needs {needs(workers)}, and there are {present}, with "
        f"room for {room}. {advice}."
    )
