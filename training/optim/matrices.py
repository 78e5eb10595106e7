"""ZeRO hands an optimizer flat tensors, in which LAMB and Muon must know each matrix."""

from typing import NamedTuple

import torch
from torch import Tensor


class Matrix(NamedTuple):
    shape: tuple[int, ...]
    span: slice
    """This worker's part of it in the flat tensor, which may be empty."""
    start: int
    """Where that part starts in the flattened matrix."""
    split: bool
    """Whether no worker has all of it."""


class MatrixOptimizer(torch.optim.Optimizer):
    matrices: dict[Tensor, list[Matrix]]
    """The matrices in each flat tensor, in the same order on every worker."""
    device: torch.device
    """Where the workers exchange tensors."""
