"""The loss of a chat model: the assistant's tokens, in conversations that do not see each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_prep.objectives.base import IGNORED, Row
from training.model.stack import Transformer
from training.tasks.base import Inputs, MicroBatch, padded
from training.tasks.pretrain import CausalLM, documents_from, targets_among

END = "end"


@dataclass(frozen=True)
class Conversations(CausalLM):
    end_weight: float = 0
    """That of a second term: the mean loss of only the tokens that end an answer."""

    @property
    def terms(self) -> dict[str, float]:
        return super().terms | ({END: self.end_weight} if self.end_weight else {})

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs = [row["original"].astype(np.int64) for row in rows]
        arrays = self._ids(inputs, size)
        is_first = np.zeros_like(arrays["ids"], bool)
        labels = []
        for number, (ids, row) in enumerate(zip(inputs, rows, strict=True)):
            is_first[number, row["starts"]] = True
            labels.append(np.where(row["is_target"], ids, IGNORED)[1:])
        arrays |= targets_among(padded(labels, size, is_first.shape[1], IGNORED))
        if is_first[:, 1:].any():
            arrays |= documents_from(is_first, arrays.get("mask"))
        counts = [len(arrays["targets"])]
        if self.end_weight:  # an answer that was cut ends with plain text
            is_last = np.diff(arrays["positions"], append=-1) != 1
            arrays["ends"] = np.flatnonzero(is_last & ~self.vocabulary.is_plain[arrays["targets"]])
            counts.append(len(arrays["ends"]))
        return MicroBatch(arrays, counts, sum(map(len, inputs)))

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        states, positions, targets = (
            self.states(model, inputs),
            inputs["positions"],
            inputs["targets"],
        )
        sums = [model.token_loss(states, positions, targets)]
        if self.end_weight:
            sums.append(
                model.token_loss(states, positions[inputs["ends"]], targets[inputs["ends"]])
            )
        return torch.stack(sums)
