"""The pretraining losses. An objective names its own in `Objective.loss`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.objectives.base import IGNORED, Row, Vocabulary
from training.kernels.flash import Documents
from training.model.stack import Transformer
from training.parallel.tokens import UNSHARED, TokenGroup
from training.tasks import base
from training.tasks.base import Arrays, Inputs, MicroBatch, padded, token_mask, width_of


def targets_among(labels: np.ndarray) -> Arrays:
    """The `targets` among padded labels, and their `positions` in the flattened batch."""
    positions = np.flatnonzero(labels != IGNORED)
    return {"positions": positions, "targets": labels.ravel()[positions]}


def documents_from(is_first: np.ndarray, mask: np.ndarray | None) -> Arrays:
    """Where the documents lie, given the [batch, length] tokens that begin one within a row."""
    is_first[:, 0] = True
    if mask is not None:  # all of a row's padding is one document
        is_first[:, 1:] = np.where(mask[:, 1:], is_first[:, 1:], mask[:, :-1])
    starts = np.flatnonzero(is_first)
    numbers = is_first.cumsum().reshape(is_first.shape) - 1
    borders = np.append(starts, is_first.size).astype(np.int32)
    return {
        "documents": numbers,
        "document_starts": borders,
        "longest_document": np.zeros(np.diff(borders).max(), bool),
        "document_positions": np.arange(is_first.size).reshape(is_first.shape) - starts[numbers],
    }


def _documents_in(inputs: Inputs) -> Documents | None:
    if "documents" not in inputs:
        return None
    return Documents(inputs["documents"], inputs["document_starts"], inputs["longest_document"])


@dataclass(frozen=True)
class TokenLoss(base.Task):
    """Cross-entropy over the vocabulary, and over a pair's label if the objective has pairs."""

    objective: Any
    vocabulary: Vocabulary
    seq_len: int
    widths: int = base.WIDTHS
    mask_documents: bool = False
    row: TokenGroup = UNSHARED
    """Each of these workers has the rows' whole input, and the targets in its own stretch."""

    @property
    def terms(self) -> dict[str, float]:
        return {"token": 1} | ({"pair": self.objective.pair_weight} if self.objective.pairs else {})

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        """The last layer's output, in which `inputs["positions"]` are those that predict."""
        raise NotImplementedError

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        states = self.states(model, inputs)
        sums = [model.token_loss(states, inputs["positions"], inputs["targets"])]
        if self.objective.pairs:
            logits = model.pair_logits(states).float()
            sums.append(F.cross_entropy(logits, inputs["labels"], reduction="sum"))
        return torch.stack(sums)

    def _inputs_and_targets(self, rows: Sequence[Row]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        pairs = [self.objective.input_and_target(row) for row in rows]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def _ids(self, sequences: Sequence[np.ndarray], size: int, prefix: str = "") -> Arrays:
        width = width_of(sequences, self.seq_len, self.widths)
        width += -width % self.row.size
        arrays = base.ids_and_mask(sequences, size, width, self.vocabulary.pad, prefix)
        return arrays | ({"stretch": self.row.own(np.arange(width))} if self.row.size > 1 else {})

    def _batch(self, arrays: Arrays, rows: Sequence[Row]) -> MicroBatch:
        counts = [len(arrays["targets"]), len(rows)][: len(self.terms)]
        return MicroBatch(arrays, counts, sum(len(row["original"]) for row in rows))


class CausalLM(TokenLoss):
    """The decoder predicts each next token."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._inputs_and_targets(rows)
        arrays = self._ids(inputs, size)
        labels = padded(targets, size, arrays["ids"].shape[1], IGNORED)
        for start in self.objective.opening(self.vocabulary):  # it is given, and not predicted
            labels[labels == start] = IGNORED
        arrays |= targets_among(self.row.own(labels))
        if self.mask_documents:  # without a start token, `bos` is the last document's end token
            arrays |= documents_from(arrays["ids"] == self.vocabulary.bos, arrays.get("mask"))
        return MicroBatch(arrays, [len(arrays["targets"])], sum(map(len, inputs)))

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        positions, mask = inputs.get("document_positions"), inputs.get("mask")
        limits: dict[str, Any] = {"documents": _documents_in(inputs), "row": self.row}
        return model.decode(inputs["ids"], positions=positions, mask=mask, **limits)


class Seq2SeqLM(TokenLoss):
    """The decoder produces the target from the encoded input."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._inputs_and_targets(rows)
        shifted, positions = [], []
        for row, target in zip(rows, targets, strict=True):
            token, position = self.objective.decoder_start(row, self.vocabulary)
            shifted.append(np.append(token, target)[: len(target)])
            positions.append(position + np.arange(len(target)))
        arrays = self._ids(inputs, size) | self._ids(shifted, size, "decoder_")
        width = arrays["decoder_ids"].shape[1]
        arrays["decoder_positions"] = padded(positions, size, width, 0)
        return self._batch(arrays | targets_among(padded(targets, size, width, IGNORED)), rows)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        mask = inputs.get("mask")
        encoded = model.encode(inputs["ids"], mask)
        decoder = inputs["decoder_positions"], inputs.get("decoder_mask")
        return model.decode(inputs["decoder_ids"], encoded, mask, *decoder)


class MaskedLM(TokenLoss):
    """The encoder predicts in place. Its last layer computes only the `wanted` positions."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._inputs_and_targets(rows)
        arrays = self._inputs(inputs, size)
        width = arrays["ids"].shape[1]
        targets = list(self.row.own(padded(targets, len(rows), width, IGNORED)))
        # The first position is always wanted, since a pair's label is read there.
        wanted = [np.append(0, np.flatnonzero(target[1:] != IGNORED) + 1) for target in targets]
        labels = [target[positions] for target, positions in zip(targets, wanted, strict=True)]
        slots = width_of(wanted, self.seq_len, self.widths)
        arrays |= targets_among(padded(labels, size, slots, IGNORED))
        arrays["wanted"] = padded(wanted, size, slots, 0)
        if self.objective.pairs:
            originals = [row["original"] for row in rows]
            ends = padded(originals, size, width, self.vocabulary.pad or 0) == self.vocabulary.eos
            arrays["segments"] = (ends.cumsum(1) - ends > 0).astype(np.int64)
            arrays["labels"] = padded([row["label"] for row in rows], size, 1, IGNORED)[:, 0]
        return self._batch(arrays, rows)

    def _inputs(self, sequences: Sequence[np.ndarray], size: int) -> Arrays:
        arrays = self._ids(sequences, size)
        if not self.mask_documents:
            return arrays
        follows_end = np.roll(arrays["ids"] == self.vocabulary.eos, 1, 1)
        return arrays | documents_from(follows_end, arrays.get("mask"))

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        mask, segments, wanted = map(inputs.get, ("mask", "segments", "wanted"))
        return model.encode(inputs["ids"], mask, segments, wanted, _documents_in(inputs), self.row)


class MaskedLMAtAllPositions(MaskedLM):
    """For distillation: it also computes the `others`, the tokens that are not targets."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        inputs, targets = self._inputs_and_targets(rows)
        arrays = self._inputs(inputs, size)
        width = arrays["ids"].shape[1]
        labels = self.row.own(padded(targets, size, width, IGNORED))
        others = self.row.own(token_mask(inputs, size, width)) & (labels == IGNORED)
        arrays["others"] = np.flatnonzero(others[: len(rows)])
        return self._batch(arrays | targets_among(labels), rows)


class PermutationLM(TokenLoss):
    """XLNet reads a row's segments in turn, each with a memory of those before it."""

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        count = self.objective.segments
        length = self.objective.segment_length(self.seq_len)
        originals = [row["original"] for row in rows]
        ids = padded(originals, size, count * length, self.vocabulary.pad or 0)
        # The context has rank 0, the targets follow in their order, and padding comes last.
        rank = np.where(token_mask(originals, size, count * length), 0, self.seq_len + 1)
        for turns, row in zip(rank, rows, strict=False):
            turns[row["order"]] = 1 + np.arange(len(row["order"]))
        ids = ids.reshape(size, count, length)
        rank = rank.reshape(size, count, length)

        is_target = (rank > 0) & (rank <= self.seq_len)
        slots = min(length, 4 * math.ceil(max(1, is_target.sum(2).max()) / 4))
        wanted = np.argsort(~is_target, 2, kind="stable")[..., :slots].copy()  # the targets first
        labels = np.take_along_axis(np.where(is_target, ids, IGNORED), wanted, 2)
        ends = ids == self.vocabulary.eos  # each document is a segment of XLNet's encoding
        arrays = {"ids": ids, "rank": rank, "segments": ends.cumsum(2) - ends, "wanted": wanted}
        return self._batch(arrays | targets_among(labels), rows)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        keep = self.objective.memory or inputs["ids"].shape[2]
        memory = None
        states = []
        parts = (inputs[name].unbind(1) for name in ("ids", "rank", "segments", "wanted"))
        for ids, rank, segments, wanted in zip(*parts, strict=True):
            found, memory = model.permute(ids, rank, segments, wanted, memory, keep)
            states.append(found)
        return torch.cat(states, 1)


LOSSES: dict[str, type[TokenLoss]] = {
    "causal_lm": CausalLM,
    "seq2seq_lm": Seq2SeqLM,
    "masked_lm": MaskedLM,
    "permutation_lm": PermutationLM,
}
