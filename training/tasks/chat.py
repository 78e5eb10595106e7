"""The loss of a chat model: the assistant's tokens, in conversations that do not see each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from data_prep.objectives.base import IGNORED, Row
from training.kernels.vocabulary import Logits
from training.model.stack import Transformer
from training.tasks.base import Arrays, Inputs, MicroBatch, padded
from training.tasks.pretrain import CausalLM, documents_from, targets_among

REPEATS = "repeats"
_WINDOW = 64
"""A token is a repeat if it is among so many of its answer's last."""
_STRIDE = 4
"""Repeats are looked for in one of so many columns, since each needs its logits again."""


@dataclass(frozen=True)
class Conversations(CausalLM):
    unlikelihood: float = 0
    """The weight of a second term, which makes wrong repeats unlikely (Welleck et al., 2020)."""

    @property
    def terms(self) -> dict[str, float]:
        return super().terms | ({REPEATS: self.unlikelihood} if self.unlikelihood else {})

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
        if self.unlikelihood:
            arrays |= _repeats(arrays["positions"], arrays["targets"], is_first.shape[1])
            counts.append(len(arrays["watched"]))
        return MicroBatch(arrays, counts, sum(map(len, inputs)))

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        states = self.states(model, inputs)
        sums = [model.token_loss(states, inputs["positions"], inputs["targets"])]
        if self.unlikelihood:
            logits = model.output(states.flatten(0, 1)[inputs["watched"]])
            sums.append(torch.zeros_like(sums[0]))
            for rows in logits.chunks() if len(inputs["watched"]) else ():
                part = logits._replace(hidden=logits.hidden[rows]), inputs["repeats"][rows]
                sums[1] = sums[1] + checkpoint(_unlikelihood, *part, use_reentrant=False)
        return torch.stack(sums)


def _repeats(positions: np.ndarray, targets: np.ndarray, width: int) -> Arrays:
    """The `watched` positions, each with the ids that would be wrong `repeats` there, or -1."""
    watched = np.flatnonzero(positions % width % _STRIDE == 0)[:, None]
    distances = np.arange(1, _WINDOW + 1)
    earlier = np.maximum(watched - distances, 0)
    is_of_answer = (distances <= watched) & (positions[earlier] == positions[watched] - distances)
    ids = np.where(is_of_answer & (targets[earlier] != targets[watched]), targets[earlier], -1)
    ids.sort()
    ids[np.diff(ids, prepend=-1) == 0] = -1  # each counts once
    return {"watched": positions[watched[:, 0]], "repeats": ids}


def _unlikelihood(logits: Logits, repeats: Tensor) -> Tensor:
    """The sum of -log(1 - p) over the probabilities of the repeats."""
    log_p = logits.whole().float().log_softmax(1).gather(1, repeats.clamp(min=0))
    return -torch.log1p(-log_p.exp().clamp(max=0.9999) * (repeats >= 0)).sum()
