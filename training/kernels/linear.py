"""Linear layers on the machine's fastest matrix multiplication."""

import time
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels import machine
from training.kernels.fp8 import linear as fp8_linear

USE_ONEDNN = machine.onednn_is_faster()


@torch.library.custom_op("lacuna::onednn_product", mutates_args=())
def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    if bias is not None:  # oneDNN ignores its stride
        bias = bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@_onednn_product.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(len(x), len(weight))


def uses_onednn(x: Tensor) -> bool:
    return USE_ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, inputs] by [outputs, inputs] to [rows, outputs], without a gradient."""
    return (_onednn_product if uses_onednn(x) else F.linear)(x, weight, bias)


def autocast(tensor: Tensor) -> Tensor:
    """What autocast would do to a matrix multiplication's operand."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


class _Linear(torch.autograd.Function):
    """Saves the weight itself, where `F.linear` saves a view that ZeRO-3 could not free."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, multiplies: bool, length: int
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias, ctx.length = bias is not None, length
        return product(x, weight, bias) if multiplies else x.new_empty(len(x), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_bias = _column_sums(grad, ctx.length) if ctx.has_bias else None
        return product(grad, weight.T), product(grad.T, x.T), of_bias, None, None


def _column_sums(grad: Tensor, length: int) -> Tensor:
    """Taken for each sequence first, they are compiled into the kernel that writes the gradient."""
    if not (machine.compiles_for_gpu(grad) and length):
        return grad.sum(0)
    return grad.unflatten(0, (-1, length)).sum(1, dtype=torch.float32).sum(0).to(grad.dtype)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    multiplies: bool = True,
    fp8: bool = False,
) -> Tensor:
    """Unless it `multiplies`, it only saves its operands for the backward pass."""
    if fp8:
        return fp8_linear(x, weight, bias)
    bias = None if bias is None else autocast(bias)
    rows, length = autocast(x).reshape(-1, x.shape[-1]), x.shape[1] if x.dim() == 3 else 0
    flat = _Linear.apply(rows, autocast(weight), bias, multiplies, length)
    return flat.view(*x.shape[:-1], len(weight))


@cache
def peak_flops(device: torch.device, precision: str) -> float:
    """The device's speed in a large matrix product. It is only reported, and decides nothing."""
    half = precision != "fp32" and (device.type == "cuda" or machine.has_bf16(device))
    size = 8192 if device.type == "cuda" else 1024
    times = []
    square = torch.rand(size, size, device=device).to(torch.bfloat16 if half else torch.float32)
    square = square.half() if half and not machine.has_bf16(device) else square
    for _ in range(5):
        began = time.perf_counter()
        product(square, square)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
