"""Dropout. On a CPU, drawing PyTorch's mask costs more than the layer that it follows."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep import seeds
from training.parallel.tensor import ALONE, TensorGroup

_LEVELS = 1 << 16
_device_draws_apart = False


def seed_dropout(seed: int, group: TensorGroup) -> None:
    """Seed the masks, so that a group's workers share those of what they all hold, and no others.

    Attention's kernels draw from the GPU's generator, so each worker seeds its own differently.
    The masks that must agree then come from the host's generator, which all seed alike.
    """
    global _device_draws_apart
    _device_draws_apart = group.size > 1
    torch.manual_seed(seed)
    if _device_draws_apart:
        torch.cuda.manual_seed(seeds.derive(seed, "part", group.rank))


@torch.library.custom_op("lacuna::shared_keep", mutates_args=())
def _shared_keep(seed: Tensor, shape: list[int], p: float, *, device: torch.device) -> Tensor:
    """A mask on the device, from a seed on the host."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(int(seed))
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(
        1 - p, generator=generator
    )


@_shared_keep.register_fake
def _(seed: Tensor, shape: list[int], p: float, *, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device=device)


@torch.library.custom_op("lacuna::keep", mutates_args=())
def _keep(seed: Tensor, shape: list[int], dropped: int) -> Tensor:
    """Ones and zeros, as bytes, from 16 random bits each."""
    count = math.prod(shape)
    bits = np.random.SFC64(int(seed)).random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy((bits >= dropped).view(np.uint8)).view(shape)


@_keep.register_fake
def _(seed: Tensor, shape: list[int], dropped: int) -> Tensor:
    return torch.empty(shape, dtype=torch.uint8)


def keep_mask(
    x: Tensor, p: float, group: TensorGroup = ALONE, axis: int = -1
) -> tuple[Tensor, float]:
    """Which of a CPU tensor's values stay, and the scale that keeps their mean.

    The seed comes from PyTorch's generator, so seeding and recomputation work as usual. A
    tensor that is split among the `group` along an `axis` gets its part of the whole one's mask.
    """
    shape = list(x.shape)
    shape[axis] *= group.size
    dropped = min(round(p * _LEVELS), _LEVELS - 1)
    keep = _keep(torch.randint(1 << 62, ()), shape, dropped)
    keep = keep.chunk(group.size, axis)[group.rank]
    return keep.to(x.dtype), _LEVELS / (_LEVELS - dropped)


def dropout(x: Tensor, p: float, group: TensorGroup = ALONE) -> Tensor:
    """Give the `group` only for a tensor that is split among it."""
    if p and not x.is_cpu and _device_draws_apart and group.size == 1:
        seed = torch.randint(1 << 62, ())
        return x * _shared_keep(seed, list(x.shape), p, device=x.device) / (1 - p)
    if not p or not x.is_cpu:
        return F.dropout(x, p) if p else x
    keep, scale = keep_mask(x, p, group)
    return x * keep.mul_(scale) if x.dtype == torch.float32 else x * keep * scale


def dropout_add(x: Tensor, residual: Tensor, p: float) -> Tensor:
    if not p or not x.is_cpu:
        return residual + dropout(x, p)
    keep, scale = keep_mask(x, p)
    return torch.addcmul(residual, x, keep, value=scale)
