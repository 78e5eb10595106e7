"""The loss of a chat model: the assistant's tokens, in conversations that do not see each other."""

from collections.abc import Sequence

import numpy as np

from data_prep.objectives.base import IGNORED, Row
from training.tasks.base import MicroBatch, padded
from training.tasks.pretrain import CausalLM, documents_from, targets_among


class Conversations(CausalLM):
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
        return MicroBatch(arrays, [len(arrays["targets"])], sum(map(len, inputs)))
