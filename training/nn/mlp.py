"""The feed-forward sublayer."""

import torch.nn.functional as F
from torch import Tensor

from training.architecture import Architecture
from training.kernels.dropout import dropout
from training.nn.projection import Weights, project


def activate(x: Tensor, arch: Architecture) -> Tensor:
    return F.gelu(x, approximate="tanh" if arch.activation == "gelu_new" else "none")


def mlp(x: Tensor, weights: Weights, arch: Architecture, p: float) -> Tensor:
    inner = activate(project(x, weights, "ffn_in"), arch)  # [batch, length, ffn]
    if arch.ffn_dropout:
        inner = dropout(inner, p)
    return project(inner, weights, "ffn_out")
