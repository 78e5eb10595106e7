"""LayerNorm and RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels import machine


class _Saved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        from torch._inductor import inductor_prims

        # It costs nothing, and is not among the operators that the compiler will run twice.
        return inductor_prims.force_stride_order(x, x.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def saved_for_norm(total: Tensor) -> Tensor:
    """Have a GPU's compiled backward pass keep this sum, where it would read its terms again."""
    return _Saved.apply(total) if machine.compiles_for_gpu(total) and total.requires_grad else total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


class _RmsNorm(torch.autograd.Function):
    """On a CPU, PyTorch builds it from many small operations, and so its gradient too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = lengths.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        """LayerNorm's fused gradient at a mean of zero, less the part that centring adds."""
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        centring = (grad @ weight)[..., None].mul_(scale)
        return of_x.add_(centring, alpha=1 / len(weight)), of_weight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale the last axis to a root mean square of 1, and multiply it by the weight."""
    if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _RmsNorm.apply(x.contiguous(), weight.float(), eps)
    # Autocast would give fp32, which flash attention does not take for its queries and keys.
    return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps).to(x.dtype)
