"""The pretraining tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from data_prep.noise.base import Objective, Row, Vocabulary
from training.models.architecture import Architecture
from training.models.transformer import Transformer
from training.tasks.base import (
    IGNORED,
    Inputs,
    MicroBatch,
    Task,
    gather_targets,
    padded,
    token_mask,
    width_of,
)


@dataclass(frozen=True)
class _Pretraining:
    objective: Objective
    vocabulary: Vocabulary
    seq_len: int
    terms: ClassVar[tuple[str, ...]] = ("token",)

    def _pairs(self, rows: Sequence[Row]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        pairs = [self.objective.input_and_target(row) for row in rows]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def _padded(self, sequences: Sequence[np.ndarray], size: int, width: int) -> np.ndarray:
        return padded(sequences, size, width, self.vocabulary.pad or 0)


class NextTokens(_Pretraining):
    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._pairs(rows)
        width = width_of(inputs, self.seq_len)
        arrays = gather_targets(padded(targets, size, width, IGNORED))
        arrays["ids"] = self._padded(inputs, size, width)
        return MicroBatch(arrays, [len(arrays["targets"])], len(arrays["targets"]))

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        states = model.decode(inputs["ids"])
        return model.token_loss(states, inputs["places"], inputs["targets"])[None]


class Rewriting(_Pretraining):
    """The decoder produces the target from the encoded input, starting at the end token."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._pairs(rows)
        shifted = [np.concatenate([[self.vocabulary.eos], target[:-1]]) for target in targets]
        width, target_width = width_of(inputs, self.seq_len), width_of(targets, self.seq_len)
        arrays = gather_targets(padded(targets, size, target_width, IGNORED)) | {
            "ids": self._padded(inputs, size, width),
            "mask": token_mask(inputs, size, width),
            "decoder_ids": self._padded(shifted, size, target_width),
        }
        return MicroBatch(arrays, [len(arrays["targets"])], len(arrays["targets"]))

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        encoded = model.encode(inputs["ids"], inputs["mask"])
        states = model.decode(inputs["decoder_ids"], encoded, inputs["mask"])
        return model.token_loss(states, inputs["places"], inputs["targets"])[None]


def pretraining_task(
    arch: Architecture, objective: Objective, vocabulary: Vocabulary, seq_len: int
) -> Task:
    kind = Rewriting if arch.encoder_layers else NextTokens
    return kind(objective, vocabulary, seq_len)
