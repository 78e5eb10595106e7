"""The vocabulary projection and its cross-entropy in one pass, a chunk of rows at a time.

A chunk's logits become their own gradient and are multiplied back at once, so that no more than
one chunk's are ever held and none is computed twice.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels.linear import autocast, product, uses_onednn
from training.memory import CHUNK_LOGITS


def cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, compiled: bool = False
) -> Tensor:
    """The sum, in fp32, over [rows, hidden] states and their [rows] targets."""
    hidden, weight = autocast(hidden), autocast(weight)
    bias = None if bias is None else autocast(bias)
    with torch.autocast(hidden.device.type, enabled=False):
        if torch.is_grad_enabled():
            return _CrossEntropy.apply(hidden, weight, bias, targets, compiled)
        loss = hidden.new_zeros((), dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            logits = product(hidden[rows], weight, bias).float()
            loss += F.cross_entropy(logits, targets[rows], reduction="sum")
        return loss


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = len(hidden)
    count = min(rows, -(-rows * len(weight) // CHUNK_LOGITS[hidden.device.type]))
    return [slice(i * rows // count, (i + 1) * rows // count) for i in range(count)]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, fuse: bool
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden, dtype=torch.float32)
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        grad_weight = None
        for rows in _chunks(hidden, weight):
            part, grad = _chunk(hidden[rows], weight, bias, targets[rows], fuse)
            loss += part
            grad_hidden[rows] = product(grad, weight.T)
            grad_weight = _add_product(grad_weight, grad, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del grad
        if grad_weight is None:
            grad_weight = torch.zeros_like(weight)
        ctx.grads, ctx.dtype = (grad_hidden, grad_weight, grad_bias), hidden.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(g if g is None else g.mul_(scale).to(ctx.dtype) for g in grads), None, None


def _chunk(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, fuse: bool
) -> tuple[Tensor, Tensor]:
    """The summed loss, and its [rows, vocabulary] gradient in the logits' type."""
    in_place = hidden.is_cpu and hidden.dtype == torch.float32
    if in_place and (result := _softmax_in_place(product(hidden, weight, bias), targets)):
        return result
    return (_compiled_softmax() if fuse else _softmax)(product(hidden, weight, bias), targets)


def _add_product(total: Tensor | None, grad: Tensor, hidden: Tensor) -> Tensor:
    """Add gradᵀ · hidden to a [vocabulary, hidden] sum in fp32."""
    if uses_onednn(grad):
        part = product(hidden.T, grad.T).T  # this way round, the small operand is the one copied
    elif total is not None and grad.dtype == torch.float32:
        return total.addmm_(grad.T, hidden)
    else:
        part = grad.T @ hidden
    return part.float().contiguous() if total is None else total.add_(part)


def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    loss = -log_p.gather(1, targets[:, None]).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return loss, log_p.exp_().sub_(is_target.to(torch.uint8)).to(logits.dtype)


@cache
def _compiled_softmax() -> Any:
    return torch.compile(_softmax, dynamic=True)


def _softmax_in_place(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """`_softmax` in one pass over fp32 logits; None if a target's probability underflows."""
    grad = torch.softmax(logits, -1, out=logits)
    rows = torch.arange(len(grad))
    chosen = grad[rows, targets]
    if chosen.min() < 1e-30:
        return None
    grad[rows, targets] = chosen - 1
    return -chosen.log().sum(), grad
