"""Where the workers that split one model meet, in the forward and in the backward pass."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class TensorGroup(NamedTuple):
    """The workers that split one model. The default is a worker that holds it whole."""

    rank: int = 0
    size: int = 1
    name: str = ""
    """That of their process group. A compiled block can hold a name, but no group."""

    def sum(self, x: Tensor) -> Tensor:
        """Add up the workers' partial results. Each gets the whole gradient."""
        return _Sum.apply(x, self.name) if self.size > 1 else x

    def fan_out(self, x: Tensor) -> Tensor:
        """Mark an input that each worker takes into its own part, so its gradients are added up."""
        return _FanOut.apply(x, self.name) if self.size > 1 else x

    def concatenate(self, x: Tensor) -> Tensor:
        """Every worker's `x` side by side along the last axis. Each gets its own gradient."""
        if self.size == 1:
            return x
        width = x.shape[-1]
        return self.sum(F.pad(x, (self.rank * width, (self.size - 1 - self.rank) * width)))

    def stack(self, x: Tensor) -> Tensor:
        """Every worker's `x` along a new first axis, without a gradient."""
        stacked = x.new_zeros(self.size, *x.shape)
        stacked[self.rank] = x
        return all_reduce(stacked, self.name)


ALONE = TensorGroup()


def all_reduce(x: Tensor, group: str) -> Tensor:
    operations = torch.ops._c10d_functional
    return operations.wait_tensor(operations.all_reduce(x.contiguous(), "sum", group))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        return all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad, ctx.group), None
