"""Products of many experts at once, and the sorting of tokens into their groups and back."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels.linear import autocast

_ALIGNMENT = 16
"""PyTorch's grouped product needs each row to start at a multiple of so many bytes."""


def _is_aligned(x: Tensor) -> bool:
    return all(stride == 1 or not stride * x.element_size() % _ALIGNMENT for stride in x.stride())


def _aligned(x: Tensor) -> Tensor:
    """The same values, with room after each row where that is needed."""
    if x.stride(-1) != 1:
        return x if _is_aligned(x) else _aligned(x.mT.contiguous()).mT
    room = -x.shape[-1] % (_ALIGNMENT // x.element_size())
    return F.pad(x, (0, room))[..., :-room] if room else x


@torch.library.custom_op("lacuna::grouped_product", mutates_args=())
def _any_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """It takes any width, and hides its type from the compiler, which takes only bf16."""
    return torch._grouped_mm(_aligned(a), _aligned(b), ends).contiguous()


@_any_product.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    groups = [len(ends)] if b.dim() == 2 else []
    return a.new_empty(*groups, len(a), b.shape[-1])


def _product(a: Tensor, b: Tensor, ends: Tensor, is_usual: bool) -> Tensor:
    return torch._grouped_mm(a, b, ends) if is_usual else _any_product(a, b, ends)


class _Linear(torch.autograd.Function):
    """Saves the weight itself, and not a view that ZeRO 3 could not free."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        is_aligned = not any(2 * width % _ALIGNMENT for width in weight.shape[1:])
        ctx.is_usual = is_aligned and x.dtype == torch.bfloat16 and not x.is_cpu
        return _product(x, weight.mT, ends, ctx.is_usual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, ends = ctx.saved_tensors
        grad, is_usual = grad.contiguous(), ctx.is_usual
        of_weight = _product(grad.T, x, ends, is_usual)
        if _leaves_empty_groups(x):
            is_empty = ends == F.pad(ends, (1, 0))[:-1]
            of_weight = of_weight.masked_fill_(is_empty[:, None, None], 0)
        return _product(grad, weight, ends, is_usual), of_weight, None


def _leaves_empty_groups(x: Tensor) -> bool:
    """Blackwell's kernel has been reported not to write the product of a group without rows."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device)[0] > 9


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[rows, inputs] by [groups, outputs, inputs]. Each group's rows stop at its int32 end."""
    return _Linear.apply(autocast(x).contiguous(), autocast(weight), ends)


def has_fixed_sizes(x: Tensor) -> bool:
    """Whether no size may depend on a value, as on a GPU, for which the host would have to wait."""
    return torch.compiler.is_compiling() or not x.is_cpu


class Sorting(NamedTuple):
    """Each token's choices, in the order of their experts. Neither way needs an atomic addition."""

    choices: Tensor
    """Which of the flattened choices stands at each place."""
    places: Tensor
    """Where each of the [tokens, active experts] choices stands."""
    has_others: bool
    """Whether some are of other workers' experts. Their place is -1, and the rows after the last
    expert's hold any values."""

    @classmethod
    def of(cls, chosen: Tensor, experts: int, has_others: bool) -> tuple["Sorting", Tensor]:
        """With the end of each expert's places. This worker's experts are counted from 0."""
        is_own = (chosen >= 0) & (chosen < experts)
        numbers, choices = chosen.where(is_own, experts).flatten().int().sort(stable=True)
        count = partial(torch.arange, device=chosen.device)
        ends = torch.searchsorted(numbers, count(experts).int(), right=True, out_int32=True)
        places = torch.empty_like(choices).scatter(0, choices, count(len(choices))).view_as(chosen)
        if not has_others:
            return cls(choices, places, False), ends
        room = len(chosen) * experts if has_fixed_sizes(chosen) else max(1, int(ends[-1]))
        return cls(choices[:room], places.where(is_own, -1), True), ends

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, width] to [choices, width]: a copy of each token for each of its experts."""
        return _Spread.apply(x, *self)

    def collect(self, x: Tensor) -> Tensor:
        """[choices, width] to [tokens, width]: the sum of each token's."""
        return _Collect.apply(x, *self)

    def sort(self, values: Tensor) -> Tensor:
        """A value for each of the [tokens, active experts] choices, to [choices, 1]."""
        return self._replace(places=self.places.view(-1, 1)).spread(values.reshape(-1, 1))


def _spread(x: Tensor, choices: Tensor, places: Tensor) -> Tensor:
    return x.index_select(0, choices // places.shape[1])


def _collect(x: Tensor, places: Tensor, has_others: bool) -> Tensor:
    if has_fixed_sizes(x):
        rows = x[places].masked_fill_(places[..., None] < 0, 0) if has_others else x[places]
        return rows.sum(1, dtype=x.dtype)
    if has_others:
        x, places = F.pad(x, (0, 0, 1, 0)), places + 1
    return F.embedding_bag(places, x.detach(), mode="sum")  # it copies no row


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, choices: Tensor, places: Tensor, has_others: bool) -> Tensor:
        ctx.save_for_backward(places)
        ctx.has_others = has_others
        return _spread(x, choices, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _collect(grad, ctx.saved_tensors[0], ctx.has_others), None, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, choices: Tensor, places: Tensor, has_others: bool) -> Tensor:
        ctx.save_for_backward(choices, places)
        return _collect(x, places, has_others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _spread(grad, *ctx.saved_tensors), None, None, None
