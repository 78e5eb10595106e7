"""Where workers that hold different tokens meet: those that share a row, or a layer's experts."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from training.parallel.tensor import all_reduce

_Array = TypeVar("_Array", Tensor, np.ndarray)
_GRADIENT = {"exchange": "exchange", "gather": "scatter", "scatter": "gather"}


class TokenGroup(NamedTuple):
    """Its workers have equally many tokens, so no size depends on a value on the device."""

    rank: int = 0
    size: int = 1
    name: str = ""
    """That of their process group."""

    def own(self, x: _Array) -> _Array:
        """This worker's stretch of the last axis."""
        length = x.shape[-1] // self.size
        return x[..., self.rank * length : (self.rank + 1) * length] if self.size > 1 else x

    def exchange(self, x: Tensor) -> Tensor:
        """Send each worker its part of the first axis, and put what it sends in that place."""
        return self._moved(x, "exchange")

    def gather(self, x: Tensor) -> Tensor:
        """Every worker's `x`, one after another along the first axis."""
        return self._moved(x, "gather")

    def scatter(self, x: Tensor) -> Tensor:
        """This worker's part of the first axis of the sum of every worker's `x`."""
        return self._moved(x, "scatter")

    def total(self, counts: Tensor) -> Tensor:
        """The sum over the workers, without a gradient."""
        return all_reduce(counts, self.name) if self.size > 1 else counts

    def _moved(self, x: Tensor, how: str) -> Tensor:
        return _Move.apply(x, how, self.size, self.name) if self.size > 1 else x


UNSHARED = TokenGroup()


def _move(x: Tensor, how: str, size: int, group: str) -> Tensor:
    operations, x = torch.ops._c10d_functional, x.contiguous()
    if how == "gather":
        sent = operations.all_gather_into_tensor(x, size, group)
    elif how == "scatter":
        sent = operations.reduce_scatter_tensor(x, "sum", size, group)
    else:
        parts = [len(x) // size] * size
        sent = operations.all_to_all_single(x, parts, parts, group)
    return operations.wait_tensor(sent)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: str, size: int, group: str) -> Tensor:
        ctx.back = _GRADIENT[how], size, group
        return _move(x, how, size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _move(grad, *ctx.back), None, None, None
