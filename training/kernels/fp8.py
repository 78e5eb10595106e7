"""A linear layer whose three products take FP8 operands, and give bf16.

Each token and each channel has its own scale, so no token's output depends on the rest of its
batch. Only the weight's gradient sums over tokens, which must share a scale there. All scales are
powers of two, so they change how a value is rounded only if it is under 2⁻¹⁴ of the largest.
No scale is kept from one step to the next.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training.kernels.limits import FP8_GRAIN

_TYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(_TYPE).max
_EXPONENT = 0x7F800000
_LEAST_SCALE = 2.0**-60
"""That of a row of zeros. The product of two is still a normal number."""
_NARROWEST = 1 / 8
"""A projection that is narrower than this share of the model, such as a router, stays in bf16."""


def _quantized(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """A matrix in FP8, and the scales that restore it. Values along `axis` share one.

    Compiled kernels each derive a scale anew from the largest value, and must all find the same.
    So that value is in fp32, which no kernel rounds, and the power of two comes from its bits.
    """
    needed = (x.abs().float().amax(axis, keepdim=True) / _LARGEST).clamp(min=_LEAST_SCALE)
    scales = ((needed.view(torch.int32) - 1) & _EXPONENT).view(torch.float32) * 2
    return (x * scales.reciprocal().to(x.dtype)).to(_TYPE), scales.to(x.dtype)


def _product(a: Tensor, b: Tensor, fast: bool = False) -> Tensor:
    """[rows, inputs] by [outputs, inputs], in the one layout that a GPU takes.

    The caller applies the scales, which is exact and which the compiler fuses with what follows.
    The kernel without row scales is the fastest, and every device with FP8 has it.
    """
    one = torch.ones((), dtype=torch.float32, device=a.device)
    return torch._scaled_mm(
        a.contiguous(), b.contiguous().T, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


class _Linear(torch.autograd.Function):
    """Saves its input in FP8, and the weight itself, so that ZeRO 3 can free that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        (rows, of_rows), (outputs, of_outputs) = _quantized(x, 1), _quantized(weight, 1)
        ctx.save_for_backward(rows, of_rows, weight)
        return _product(rows, outputs, fast=True) * of_rows * of_outputs.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, of_rows, weight = ctx.saved_tensors
        (grads, of_grads), (inputs, of_inputs) = _quantized(grad, 1), _quantized(weight, 0)
        of_x = _product(grads, inputs.T) * of_grads * of_inputs
        # The gradient takes on the input's scales, so that the input is rounded only once.
        outputs, of_outputs = _quantized(grad * of_rows, 0)
        return of_x, _product(outputs.T, rows.T) * of_outputs.T


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Both of the weight's sizes must be multiples of `FP8_GRAIN`."""
    flat = x.to(torch.bfloat16).reshape(-1, x.shape[-1])
    rows = len(flat)
    if filling := (-rows % FP8_GRAIN if rows else FP8_GRAIN):
        flat = F.pad(flat, (0, 0, 0, filling))
    output = _Linear.apply(flat, weight.to(torch.bfloat16))
    output = (output[:rows] if filling else output).reshape(*x.shape[:-1], len(weight))
    return output if bias is None else output + bias.to(torch.bfloat16)


class Linear(nn.Linear):
    """It trains in FP8."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) if self.training else super().forward(x)


def convert(layers: nn.Module, hidden: int) -> int:
    """Make each plain linear module that suits FP8 a `Linear`, and return how many did."""

    def suits(size: int) -> bool:
        return size >= _NARROWEST * hidden and not size % FP8_GRAIN

    plain = (module for module in layers.modules() if type(module) is nn.Linear)
    suitable = [module for module in plain if all(map(suits, module.weight.shape))]
    for module in suitable:
        module.__class__ = Linear
    return len(suitable)
