"""Rotary positions (Su et al., 2021).

A head's first half is paired with its second, as in `transformers`. Each pair is turned by an angle
in proportion to the token's position, so a score depends only on the distance from query to key.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from training.kernels import machine


class Rotation(NamedTuple):
    cos: Tensor
    """[batch or 1, 1, length, head width]"""
    sin: Tensor
    """[batch or 1, 1, length, half of that]"""


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn [batch, heads, length, head width] queries or keys."""
    if machine.compiles_for_gpu(x):
        return _rotate_at_once(x, rotation)
    return _Rotate.apply(x, rotation.cos.to(x.dtype), rotation.sin.to(x.dtype))


def _rotate_at_once(x: Tensor, rotation: Rotation) -> Tensor:
    """The form that compiles to one kernel, which leaves each token's heads side by side."""
    cos, sin = (part.transpose(1, 2)[..., None, :] for part in rotation)
    halves = x.transpose(1, 2).unflatten(-1, (2, -1)).float()
    signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
    turned = halves * cos[..., : sin.shape[-1]] + halves.flip(-2) * (sin * signs)
    return turned.to(x.dtype).flatten(-2).transpose(1, 2)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = sin.shape[-1]
    turned = x * cos
    turned[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    turned[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return turned


class _Rotate(torch.autograd.Function):
    """Its gradient is the opposite rotation, which takes far fewer passes than autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, -1), None, None
