"""Linear layers, found by name among a module's weights."""

from torch import Tensor

from training.kernels.linear import linear

Weights = dict[str, Tensor]


def project(x: Tensor, weights: Weights, name: str) -> Tensor:
    return linear(x, weights[f"{name}_weight"], weights.get(f"{name}_bias"))
