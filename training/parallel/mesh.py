"""The workers' ranks and process groups."""

import math
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from data_prep.errors import InputError
from training.parallel.split import Layout
from training.parallel.tensor import TensorGroup
from training.parallel.tokens import TokenGroup


class MeshAxis(NamedTuple):
    """The workers whose places differ from this one's along one axis alone."""

    rank: int
    size: int
    group: Any


class Mesh:
    """The workers as a grid of [data, tensor]. Along `data`, each has other tokens.

    Neighbours on that axis make up the `context` groups, each of which is one replica.
    """

    def __init__(self, layout: Layout, gathers_in_node: bool, timeout: timedelta) -> None:
        """Every `layout.node_size` consecutive workers are on one node."""
        parallel, self._timeout = layout.parallel, timeout
        if layout.node_size % parallel.tensor:
            raise InputError(
                f"cluster.tensor_parallel={parallel.tensor} needs that many workers on one node, "
                f"and they were placed in groups of {layout.node_size}."
            )
        ranks = torch.arange(layout.workers, device="cpu").view(-1, parallel.tensor)
        self.data = self._axis(ranks.T)
        self.tensor = TensorGroup(*self._named(ranks))
        self.context = TokenGroup(*self._named(ranks.T.reshape(-1, parallel.context)))
        self.replica = self.data.rank // parallel.context
        """The number of its share of each batch."""
        self.node: dist.ProcessGroup | None = None
        """The workers of `data` on this node, if ZeRO 3 is to gather among them."""
        if gathers_in_node and layout.holders_in_node < layout.holders:
            self.node = self._axis(ranks.T.reshape(-1, layout.holders_in_node)).group

    def _axis(self, rows: torch.Tensor) -> MeshAxis:
        """Make a group of each row's ranks, and return this worker's."""
        group = self._group(rows) if len(rows) > 1 else dist.group.WORLD
        return MeshAxis(dist.get_rank(group), rows.shape[1], group)

    def _named(self, rows: torch.Tensor) -> tuple[int, int, str]:
        """The same for use within a layer. Its own group does not queue behind ZeRO's gathers."""
        if rows.shape[1] == 1:
            return 0, 1, ""
        group = self._group(rows)
        return group.rank(), group.size(), group.group_name

    def _group(self, rows: torch.Tensor) -> Any:
        return dist.new_subgroups_by_enumeration(rows.tolist(), self._timeout)[0]


def common_node_size(local_world_size: int, device: torch.device) -> int:
    """The largest number that divides the count of workers on every node."""
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    counts[dist.get_rank()] = local_world_size
    dist.all_reduce(counts)
    return math.gcd(local_world_size, *counts.tolist())
