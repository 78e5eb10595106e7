"""The workers' ranks and process groups."""

import math
from datetime import timedelta

import torch
import torch.distributed as dist

from data_prep.errors import InputError
from training.parallel.tensor import ALONE, TensorGroup


class Mesh:
    """Consecutive workers split one model. Workers with the same part of it share out the batch."""

    def __init__(
        self, tensor_parallel: int, node_size: int, gathers_in_node: bool, timeout: timedelta
    ) -> None:
        """Every `node_size` consecutive workers are on one node."""
        if node_size % tensor_parallel:
            raise InputError(
                f"cluster.tensor_parallel={tensor_parallel} needs that many workers on one node, "
                f"and they were placed in groups of {node_size}."
            )
        self.node_size = node_size
        ranks = torch.arange(dist.get_world_size(), device="cpu")
        by_model = ranks.view(-1, tensor_parallel)
        self.data_rank, tensor_rank = divmod(dist.get_rank(), tensor_parallel)
        self.data_size = len(by_model)
        self.data = dist.group.WORLD
        self.tensor = ALONE
        if tensor_parallel > 1:
            self.data = _own_group(by_model.T, timeout)
            name = _own_group(by_model, timeout).group_name
            self.tensor = TensorGroup(tensor_rank, tensor_parallel, name)
        in_node = node_size // tensor_parallel
        self.node: dist.ProcessGroup | None = None
        """The workers of `data` on this node, if ZeRO 3 is to gather among them."""
        if gathers_in_node and in_node < self.data_size:
            self.node = _own_group(by_model.T.reshape(-1, in_node), timeout)


def common_node_size(local_world_size: int, device: torch.device) -> int:
    """The largest number that divides the count of workers on every node."""
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    counts[dist.get_rank()] = local_world_size
    dist.all_reduce(counts)
    return math.gcd(local_world_size, *counts.tolist())


def _own_group(rows: torch.Tensor, timeout: timedelta) -> dist.ProcessGroup:
    """Make a group of each row's ranks, and return this worker's."""
    return dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0]
