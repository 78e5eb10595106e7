"""ZeRO hands an optimizer flat tensors, in which LAMB and Muon must know each weight."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.model.spec import Weight
from training.parallel.mesh import Mesh
from training.settings import TrainSettings


class Located(NamedTuple):
    """Where a worker's part of one weight lies in a flat tensor."""

    name: str
    weight: Weight
    """With only this worker's experts."""
    span: slice
    """It is equally long on every worker, so it may end in padding."""
    start: int
    """Where that part starts in the worker's flattened, tensor-parallel slice of the weight."""

    @property
    def length(self) -> int:
        return self.span.stop - self.span.start

    def matrices(self, tensor_parallel: int) -> list[slice]:
        """The span, divided among the projections that the weight holds. Some may get nothing."""
        size = math.prod(self.weight.local_shape(tensor_parallel)) // self.weight.stacked
        edges = [size * index - self.start for index in range(self.weight.stacked + 1)]
        edges = [self.span.start + min(max(edge, 0), self.length) for edge in edges]
        return list(map(slice, edges, edges[1:]))


class MatrixOptimizer(torch.optim.Optimizer):
    """The engine sets these attributes once it has divided the weights among the workers."""

    located: dict[Tensor, list[Located]]
    """The weights in each flat tensor, in the same order on every worker."""
    mesh: Mesh
    is_sharded: bool
    """Whether ZeRO divides each weight among the data-parallel workers."""
    device: torch.device
    """Where the workers exchange tensors."""

    def __init__(self, groups: list[dict[str, Any]], train: TrainSettings) -> None:
        super().__init__(groups, {"lr": train.lr})
        self._train = train

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(weights, group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        raise NotImplementedError


def padded_to(values: Tensor, size: int) -> Tensor:
    """Fill the last axis up with zeros."""
    more = size - values.shape[-1]
    return F.pad(values, (0, more)) if more else values
