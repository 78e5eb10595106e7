"""What the loop needs of a task, and the padding that all tasks share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from data_prep.objectives.base import IGNORED, Row
from training.models.transformer import Transformer

Inputs = dict[str, Tensor]


class MicroBatch(NamedTuple):
    arrays: dict[str, np.ndarray]
    counts: list[int]
    """The targets of each term of the loss."""
    tokens: int


class Task(Protocol):
    @property
    def terms(self) -> dict[str, float]:
        """The name of each part of the loss, and the weight of its mean."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        """`rows`, of which there may be none, filled up to `size` with rows of no weight."""

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        """The last layer's output."""

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        """Each term's sum over its targets. Each will be multiplied by `inputs["scales"]`."""


def padded(sequences: Sequence[np.ndarray], size: int, width: int, fill: int) -> np.ndarray:
    array = np.full((size, width), fill, np.int64)
    for row, sequence in zip(array, sequences, strict=False):
        row[: len(sequence)] = sequence
    return array


def width_of(sequences: Sequence[np.ndarray], seq_len: int) -> int:
    """The longest, rounded up to a sixteenth of `seq_len`, so that few shapes get compiled."""
    grain = max(8, seq_len // 16)
    return min(seq_len, -(-max([1, *map(len, sequences)]) // grain) * grain)


def token_mask(sequences: Sequence[np.ndarray], size: int, width: int) -> np.ndarray:
    """False at padding. A filler row keeps one place, since attention needs a key."""
    lengths = np.ones(size, np.int64)
    lengths[: len(sequences)] = [len(sequence) for sequence in sequences]
    return np.arange(width) < lengths[:, None]


def masks(
    sequences: Sequence[np.ndarray], size: int, width: int, name: str
) -> dict[str, np.ndarray]:
    """No mask where there is no padding, since flash attention takes none."""
    mask = token_mask(sequences, size, width)
    return {} if mask.all() else {name: mask}


def tensors(arrays: dict[str, np.ndarray], device: torch.device) -> Inputs:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def picked(states: Tensor, places: Tensor) -> Tensor:
    """[batch, length, hidden] to [places, hidden]."""
    return states.flatten(0, 1).index_select(0, places)


def gather_targets(labels: np.ndarray) -> dict[str, np.ndarray]:
    places = np.flatnonzero(labels != IGNORED)
    return {"places": places, "targets": labels.ravel()[places]}
