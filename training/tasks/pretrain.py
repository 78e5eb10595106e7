"""The pretraining tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.objectives.base import IGNORED, Row, Vocabulary
from training.architecture import Architecture
from training.models.transformer import Transformer
from training.tasks.base import (
    Inputs,
    MicroBatch,
    Task,
    gather_targets,
    masks,
    padded,
    token_mask,
    width_of,
)


@dataclass(frozen=True)
class _Pretraining:
    objective: Any
    vocabulary: Vocabulary
    seq_len: int

    @property
    def terms(self) -> dict[str, float]:
        return {"token": 1, "pair": 1} if self.objective.pairs else {"token": 1}

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        """[batch, length, hidden], of which `places` are to predict `targets`."""
        raise NotImplementedError

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        states = self.states(model, inputs)
        sums = [model.token_loss(states, inputs["places"], inputs["targets"])]
        if self.objective.pairs:
            logits = model.pair_logits(states).float()
            sums.append(F.cross_entropy(logits, inputs["labels"], reduction="sum"))
        return torch.stack(sums)

    def _pairs(self, rows: Sequence[Row]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        pairs = [self.objective.input_and_target(row) for row in rows]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def _padded(self, sequences: Sequence[np.ndarray], size: int, width: int) -> np.ndarray:
        return padded(sequences, size, width, self.vocabulary.pad or 0)

    def _batch(self, arrays: dict[str, np.ndarray], rows: Sequence[Row]) -> MicroBatch:
        counts = [len(arrays["targets"]), len(rows)][: len(self.terms)]
        return MicroBatch(arrays, counts, sum(len(row["original"]) for row in rows))


class CausalLM(_Pretraining):
    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._pairs(rows)
        width = width_of(inputs, self.seq_len)
        arrays = gather_targets(padded(targets, size, width, IGNORED))
        arrays |= {"ids": self._padded(inputs, size, width)} | masks(inputs, size, width, "mask")
        return MicroBatch(arrays, [len(arrays["targets"])], sum(map(len, inputs)))

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        return model.decode(inputs["ids"], mask=inputs.get("mask"))


class Seq2SeqLM(_Pretraining):
    """The decoder produces the target from the encoded input."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._pairs(rows)
        starts = [self.objective.decoder_start(row, self.vocabulary) for row in rows]
        shifted = [np.append(s[0], target[:-1]) for s, target in zip(starts, targets, strict=True)]
        places = [s[1] + np.arange(len(target)) for s, target in zip(starts, targets, strict=True)]
        width, target_width = width_of(inputs, self.seq_len), width_of(targets, self.seq_len)
        arrays = gather_targets(padded(targets, size, target_width, IGNORED)) | {
            "ids": self._padded(inputs, size, width),
            **masks(inputs, size, width, "mask"),
            "decoder_ids": self._padded(shifted, size, target_width),
            **masks(targets, size, target_width, "decoder_mask"),
            "decoder_positions": padded(places, size, target_width, 0),
        }
        return self._batch(arrays, rows)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        mask, positions = inputs.get("mask"), inputs["decoder_positions"]
        encoded = model.encode(inputs["ids"], mask)
        own = inputs.get("decoder_mask")
        return model.decode(inputs["decoder_ids"], encoded, mask, positions, own)


class MaskedLM(_Pretraining):
    """The encoder predicts in place. The last layer works only where something is predicted."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._pairs(rows)
        width = width_of(inputs, self.seq_len)
        wanted = [np.append(0, np.flatnonzero(target[1:] != IGNORED) + 1) for target in targets]
        labels = [target[places] for target, places in zip(targets, wanted, strict=True)]
        slots = width_of(wanted, self.seq_len)
        arrays = gather_targets(padded(labels, size, slots, IGNORED)) | {
            "ids": self._padded(inputs, size, width),
            **masks(inputs, size, width, "mask"),
            "wanted": padded(wanted, size, slots, 0),
        }
        if self.objective.pairs:
            ends = (
                self._padded([row["original"] for row in rows], size, width) == self.vocabulary.eos
            )
            arrays["segments"] = (ends.cumsum(1) - ends > 0).astype(np.int64)
            arrays["labels"] = padded([row["label"] for row in rows], size, 1, IGNORED)[:, 0]
        return self._batch(arrays, rows)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        return model.encode(inputs["ids"], *map(inputs.get, ("mask", "segments", "wanted")))


class UnmaskingEverywhere(MaskedLM):
    """With states at the `others` too: the tokens that are no targets."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._pairs(rows)
        width = width_of(inputs, self.seq_len)
        labels = padded(targets, size, width, IGNORED)
        others = (token_mask(inputs, size, width) & (labels == IGNORED))[: len(rows)]
        arrays = gather_targets(labels) | masks(inputs, size, width, "mask")
        arrays |= {"ids": self._padded(inputs, size, width), "others": np.flatnonzero(others)}
        return self._batch(arrays, rows)


class Permuting(_Pretraining):
    """XLNet reads a row's segments in turn, each with a memory of those before it."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        count, length = self.objective.segments, self.objective.segment_length(self.seq_len)
        originals = [row["original"] for row in rows]
        ids = self._padded(originals, size, count * length)
        rank = np.where(token_mask(originals, size, count * length), 0, self.seq_len + 1)
        for turns, row in zip(rank, rows, strict=False):
            turns[row["order"]] = 1 + np.arange(len(row["order"]))
        ids, rank = ids.reshape(size, count, length), rank.reshape(size, count, length)

        is_target = (rank > 0) & (rank <= self.seq_len)
        slots = min(length, -(-max(1, is_target.sum(2).max()) // 4) * 4)
        wanted = np.argsort(~is_target, 2, kind="stable")[..., :slots].copy()  # the targets first
        labels = np.take_along_axis(np.where(is_target, ids, IGNORED), wanted, 2)
        ends = ids == self.vocabulary.eos  # each document is a segment of XLNet's encoding
        arrays = {"ids": ids, "rank": rank, "segments": ends.cumsum(2) - ends, "wanted": wanted}
        return self._batch(arrays | gather_targets(labels), rows)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        keep = self.objective.memory or inputs["ids"].shape[2]
        memory, states = None, []
        parts = (inputs[name].unbind(1) for name in ("ids", "rank", "segments", "wanted"))
        for ids, rank, segments, wanted in zip(*parts, strict=True):
            found, memory = model.permute(ids, rank, segments, wanted, memory, keep)
            states.append(found)
        return torch.cat(states, 1)


def pretraining_task(
    arch: Architecture,
    objective: Any,
    vocabulary: Vocabulary,
    seq_len: int,
    everywhere: bool = False,
) -> Task:
    if not arch.decoder_layers:
        unmasking = UnmaskingEverywhere if everywhere else MaskedLM
        return (Permuting if arch.relative else unmasking)(objective, vocabulary, seq_len)
    return (Seq2SeqLM if arch.encoder_layers else CausalLM)(objective, vocabulary, seq_len)
