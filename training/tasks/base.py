"""What the loop needs of a task, and the padding that all tasks share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from data_prep.objectives.base import Row
from training.model.stack import Transformer

Arrays = dict[str, np.ndarray]
Inputs = dict[str, Tensor]

WIDTHS = 16
"""A batch is padded to one of so many widths, since each new shape needs new kernels."""
COMPILED_WIDTHS = 4
LOGITS = "logits"
"""Under this name, the loader adds a teacher's stored logits to a row."""


class MicroBatch(NamedTuple):
    arrays: Arrays
    counts: list[int]
    """The number of targets of each term of the loss."""
    tokens: int


class Task(Protocol):
    @property
    def terms(self) -> dict[str, float]:
        """The name of each part of the loss, and the weight of its mean."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        """Pad `rows`, of which there may be none, to `size` rows. Filler rows have no targets."""

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        """Each term's sum over its targets. Each will be multiplied by `inputs["scales"]`."""


@dataclass(frozen=True)
class WithFurtherLosses:
    """A task with the losses that its model adds, each as a mean over the task's targets."""

    task: Task
    weights: dict[str, float]
    over_tokens: bool = False
    """Whether they are means over all tokens instead."""

    @property
    def terms(self) -> dict[str, float]:
        return self.task.terms | self.weights

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        arrays, counts, tokens = self.task.collate(rows, size)
        arrays["real"] = real_tokens(arrays, rows)
        targets = len(arrays["targets"]) if "targets" in arrays else counts[0]
        count = int(arrays["real"].sum()) if self.over_tokens else targets
        return MicroBatch(arrays, counts + [count] * len(self.weights), tokens)

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        model.labelled = inputs
        sums = self.task.losses(model, inputs)
        return torch.stack([*sums, *(model.further_losses[name].float() for name in self.weights)])


def padded(sequences: Sequence[np.ndarray], size: int, width: int, fill: int) -> np.ndarray:
    array = np.full((size, width), fill, np.int64)
    for row, sequence in zip(array, sequences, strict=False):
        row[: len(sequence)] = sequence
    return array


def width_of(sequences: Sequence[np.ndarray], seq_len: int, widths: int = WIDTHS) -> int:
    """The longest length, rounded up to one of so many `widths`."""
    grain = max(8, seq_len // widths)
    longest = max([1, *map(len, sequences)])
    return min(seq_len, math.ceil(longest / grain) * grain)


def token_mask(sequences: Sequence[np.ndarray], size: int, width: int) -> np.ndarray:
    """False at padding. A filler row keeps one position, since attention needs a key."""
    lengths = np.ones(size, np.int64)
    lengths[: len(sequences)] = [len(sequence) for sequence in sequences]
    return np.arange(width) < lengths[:, None]


def real_tokens(arrays: Arrays, rows: Sequence[Row]) -> np.ndarray:
    """Which of this worker's inputs of the last stack are neither padding nor in a filler row."""
    prefix = "decoder_" if "decoder_positions" in arrays else ""
    real = arrays.get(f"{prefix}mask", np.ones_like(arrays[f"{prefix}ids"], bool)).copy()
    sequences = sum(len(row.get("lengths", [0])) for row in rows)  # a choice has one an option
    real[sequences:] = False
    return real[:, arrays["stretch"]] if "stretch" in arrays else real


def ids_and_mask(
    sequences: Sequence[np.ndarray], size: int, width: int, pad: int | None, prefix: str = ""
) -> Arrays:
    """The padded `ids`, and a `mask` only if there is padding, since flash attention takes none."""
    arrays = {f"{prefix}ids": padded(sequences, size, width, pad or 0)}
    mask = token_mask(sequences, size, width)
    if not mask.all():
        arrays[f"{prefix}mask"] = mask
    return arrays


def tensors(arrays: Arrays, device: torch.device) -> Inputs:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


def at_positions(states: Tensor, inputs: Inputs) -> Tensor:
    """The [positions, hidden] states that predict, out of [batch, length, hidden] ones."""
    return states.flatten(0, 1).index_select(0, inputs["positions"])
