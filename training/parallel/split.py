"""How workers are arranged, and how a global batch is divided among them and their passes."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Split:
    """Every worker makes equally many forward passes."""

    workers: int
    accumulation: int
    size: int

    @classmethod
    def of(cls, rows: int, workers: int, most: int) -> "Split":
        """Divide so many rows into micro-batches of at `most` so many."""
        local = -(-rows // workers)
        accumulation = -(-local // most)
        return cls(workers, accumulation, -(-local // accumulation))

    def positions(self, rows: int, rank: int) -> list[range]:
        """The positions in the global batch of each of a worker's micro-batches."""
        mine = range(rank * rows // self.workers, (rank + 1) * rows // self.workers)
        return [mine[i * self.size : (i + 1) * self.size] for i in range(self.accumulation)]


class Parallelism(NamedTuple):
    """The recipe's `cluster.NAME_parallel` keys: how many workers split each thing."""

    tensor: int = 1
    context: int = 1
    expert: int = 1

    @property
    def product(self) -> int:
        return math.prod(self)

    @property
    def row_workers(self) -> int:
        """The workers that compute on the same rows."""
        return self.tensor * self.context

    @property
    def group_size(self) -> int:
        """The count of workers must be a multiple of it. A row's workers can share experts too."""
        return self.tensor * math.lcm(self.context, self.expert)

    @property
    def settings(self) -> dict[str, int]:
        return {f"{name}_parallel": size for name, size in self._asdict().items()}

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Parallelism":
        return cls(*(settings[key] for key in cls().settings))

    def keys_beside(self, other: "Parallelism") -> list[str]:
        """The overrides that make the other into this one."""
        changed = (pair for pair in self.settings.items() if pair not in other.settings.items())
        return [f"cluster.{key}={size}" for key, size in changed]

    def divisors(self) -> Iterator["Parallelism"]:
        """All in which each size divides this one's."""
        each = ([n for n in range(1, size + 1) if not size % n] for size in self)
        return itertools.starmap(Parallelism, itertools.product(*each))


class Layout(NamedTuple):
    workers: int
    parallel: Parallelism = Parallelism()
    node_size: int = 1
    """The workers on each node."""

    @property
    def replicas(self) -> int:
        """The groups of workers that share out the batch."""
        return self.workers // self.parallel.row_workers

    @property
    def holders(self) -> int:
        """The workers that hold the same weights. ZeRO shards their state among them."""
        return self.workers // self.parallel.tensor

    @property
    def holders_in_node(self) -> int:
        return min(self.holders, max(1, self.node_size // self.parallel.tensor))

    @property
    def of_experts(self) -> "Layout":
        """That of the workers which hold the same experts."""
        tensor, spread = self.parallel.tensor, self.parallel.expert
        in_node = 1 if self.holders_in_node % spread else self.holders_in_node // spread
        return Layout(self.workers // spread, Parallelism(tensor), in_node * tensor)
