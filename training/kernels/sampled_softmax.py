"""A softmax over a part of the vocabulary, which estimates the whole one (Jean et al., 2015).

The part holds every target of the step's global batch, so it is the same on any split. Of the other
pieces it holds every `stride`th, and each of those stands for as many.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels.vocabulary import Logits
from training.parallel.tensor import TensorGroup

_GRAIN = 128
"""The part is padded to a multiple of this, since each new size needs new kernels."""


class Sample(NamedTuple):
    """The pieces that one step's softmax takes."""

    rows: Tensor
    """Those in this worker's part of the output table."""
    log_weights: Tensor
    """For each of the `rows`, the log of the number of pieces that it stands for."""
    width: int
    """The logits of each worker, with their padding."""
    columns: Tensor
    """For each piece that is taken, its place among all workers' logits."""

    def of(self, logits: Logits) -> Logits:
        bias = self.log_weights
        if logits.bias is not None:
            bias = bias.to(logits.bias.dtype) + logits.bias.index_select(0, self.rows)
        weight = logits.weight.index_select(0, self.rows)
        return logits._replace(weight=weight, bias=bias.to(weight.dtype)).padded_to(self.width)


def sample_at(step: int, stride: int, is_target: Tensor, group: TensorGroup) -> Sample:
    """The pieces take turns, so that each is in at least one of any `stride` steps in a row."""
    pieces = torch.arange(len(is_target), device=is_target.device)
    is_taken = is_target | (pieces % stride == step % stride)
    part = math.ceil(len(pieces) / group.size)
    by_worker = F.pad(is_taken, (0, part * group.size - len(pieces))).view(group.size, part)
    width = _GRAIN * math.ceil(int(by_worker.sum(1).max()) / _GRAIN)
    firsts = width * torch.arange(group.size, device=is_target.device)
    columns = firsts[:, None] + by_worker.cumsum(1) - 1
    rows = by_worker[group.rank].nonzero()[:, 0]
    log_weights = torch.where(is_target[rows + group.rank * part], 0, math.log(stride))
    return Sample(rows, log_weights, width, columns.flatten())
