"""Makes the model of an architecture, whether ours or one of `transformers`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from data_prep.errors import InputError
from training.kernels.fp8 import convert
from training.kernels.limits import FP8_GRAIN, fp8_refusal
from training.model.architecture import Architecture
from training.model.base import Model
from training.model.foreign.architecture import ForeignArchitecture
from training.model.stack import Transformer
from training.parallel.tensor import ALONE, TensorGroup
from training.parallel.tokens import UNSHARED, TokenGroup


def builder(
    arch: Architecture,
    dtype: torch.dtype,
    compiled: bool = False,
    recomputed_layers: int = 0,
    group: TensorGroup = ALONE,
    fp8: bool = False,
    experts: TokenGroup = UNSHARED,
) -> Callable[[], Model]:
    """A function that makes the model, which ZeRO may then divide as it is made.

    With `fp8`, its layers' projections train in that.
    """
    if not isinstance(arch, ForeignArchitecture):
        return partial(Transformer, arch, compiled, recomputed_layers, group, fp8, experts)
    from training.model.foreign.model import Foreign  # it loads `transformers`
    from training.model.foreign.network import build

    network = build(arch, dtype)
    layers = network.get_submodule(arch.layer_list) if arch.layer_list else None
    if fp8 and not (layers is not None and convert(layers, arch.hidden)):
        needed = f"nn.Linear with sizes that are multiples of {FP8_GRAIN}"
        raise InputError(fp8_refusal(f"the layers of {arch.class_name} have no {needed}"))
    return partial(Foreign, arch, network, compiled, recomputed_layers)


def with_weights(
    arch: Architecture, weights: dict[str, np.ndarray], dtype: torch.dtype = torch.float32
) -> Any:
    """A model for inference, which shares the arrays' memory if it can.

    A weight that they lack is zero.
    """
    model = builder(arch, dtype)().eval().requires_grad_(False)
    for name, tensor in (model.stored_weights() | model.constants()).items():
        values = torch.from_numpy(weights[name]) if name in weights else torch.zeros_like(tensor)
        tensor.data = values.to(dtype if tensor.is_floating_point() else tensor.dtype)
    return model
