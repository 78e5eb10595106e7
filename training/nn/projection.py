"""Linear layers, found by name among a module's weights."""

from torch import Tensor

from training.kernels.linear import linear
from training.parallel.tensor import TensorGroup

Weights = dict[str, Tensor]


def project(x: Tensor, weights: Weights, name: str) -> Tensor:
    return linear(x, weights[f"{name}_weight"], weights.get(f"{name}_bias"))


def project_parts(x: Tensor, weights: Weights, name: str, group: TensorGroup) -> Tensor:
    """A linear layer whose inputs are split among the group. Each worker gets the whole result."""
    if group.size == 1:
        return project(x, weights, name)
    total = group.sum(linear(x, weights[f"{name}_weight"]))
    bias = weights.get(f"{name}_bias")
    return total if bias is None else total + bias.to(total.dtype)
