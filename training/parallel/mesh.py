"""The workers' ranks and process groups."""

import itertools
import math
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, Protocol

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


class Weight(Protocol):
    @property
    def experts(self) -> int:
        """How many experts it holds; 0 if it serves every token."""


class Holders(NamedTuple):
    """The workers that hold a weight between them, as a grid of [data, tensor]."""

    data: MeshAxis
    """Those with the same values. They sum their gradients, and ZeRO shards them."""
    tensor: TensorGroup
    everyone: MeshAxis
    node: dist.ProcessGroup | None
    """The workers of `data` on this node, if ZeRO 3 is to gather among them."""


class Mesh:
    """The workers as a grid of [data, tensor]. Along `data`, each has other tokens.

    Neighbours on that axis make up the `context` groups, each of which is one replica. They also
    make up the groups among which the `experts` are spread.
    """

    def __init__(self, layout: Layout, gathers_in_node: bool, timeout: timedelta) -> None:
        """Every `layout.node_size` consecutive workers are on one node."""
        (tensor, context, expert), self._timeout = layout.parallel, timeout
        if layout.node_size % tensor:
            raise InputError(
                f"cluster.tensor_parallel={tensor} needs that many workers on one node, and they "
                f"were placed in groups of {layout.node_size}."
            )
        self._numbers = itertools.count()
        ranks = torch.arange(layout.workers, device="cpu").view(-1, tensor)
        self.tensor = TensorGroup(*self._named(ranks))
        self.context = TokenGroup(*self._named(ranks.T.reshape(-1, context)))
        self.experts = TokenGroup(*self._named(ranks.T.reshape(-1, expert)))
        self.of_dense = self.of_experts = self._holders(ranks[None], layout, gathers_in_node)
        if expert > 1:
            grids = ranks.view(-1, expert, tensor).transpose(0, 1)
            self.of_experts = self._holders(grids, layout.of_experts, gathers_in_node)
        self.data = self.of_dense.data
        self.replica = self.data.rank // context
        """The number of its share of each batch."""

    def holders(self, weight: Weight) -> Holders:
        return self.of_experts if weight.experts else self.of_dense

    def _holders(self, grids: torch.Tensor, layout: Layout, gathers_in_node: bool) -> Holders:
        """This worker's, among several [data, tensor] grids of ranks."""
        lines, node = grids.mT.flatten(0, 1), None
        if gathers_in_node and layout.holders_in_node < layout.holders:
            node = self._axis(lines.reshape(-1, layout.holders_in_node)).group
        data = self._axis(lines)
        everyone = self._axis(grids.flatten(1)) if self.tensor.size > 1 else data
        return Holders(data, self.tensor, everyone, node)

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
        ranks = tuple(map(tuple, rows.tolist()))
        return _subgroup(dist.group.WORLD, next(self._numbers), ranks, self._timeout)


@cache
def _subgroup(world: Any, number: int, rows: tuple[tuple[int, ...]], timeout: timedelta) -> Any:
    """This worker's row as a group, which no other `number` shares.

    The world's later jobs take it over, since a group keeps its threads and buffers for good.
    """
    return dist.new_subgroups_by_enumeration(list(map(list, rows)), timeout)[0]


def common_node_size(local_world_size: int, device: torch.device) -> int:
    """The largest number that divides the count of workers on every node."""
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    counts[dist.get_rank()] = local_world_size
    dist.all_reduce(counts)
    return math.gcd(local_world_size, *counts.tolist())
