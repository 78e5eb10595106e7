"""Layer normalisation."""

import torch.nn.functional as F
from torch import Tensor

from training.architecture import Architecture
from training.nn.projection import Weights


def normalize(x: Tensor, weights: Weights, name: str, arch: Architecture) -> Tensor:
    weight, bias = weights[f"{name}_weight"], weights[f"{name}_bias"]
    return F.layer_norm(x, x.shape[-1:], weight, bias, arch.eps)
