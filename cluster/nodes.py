"""How many workers the cluster's nodes can take now."""

from dataclasses import dataclass

import ray
import ray._private.state

from cluster.settings import ClusterSettings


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
