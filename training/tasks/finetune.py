"""The fine-tuning tasks, on the rows of `data_prep/tasks/rows.py`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from data_prep.objectives.base import IGNORED, Row, Vocabulary
from training.architecture import Architecture
from training.models.transformer import Transformer
from training.tasks.base import (
    Inputs,
    MicroBatch,
    Task,
    masks,
    padded,
    picked,
    token_mask,
    width_of,
)
from training.tasks.pretrain import pretraining_task

Arrays = dict[str, np.ndarray]
_ABSENT = -1e4
"""The logit of an option or a place that a row does not have."""


@dataclass(frozen=True)
class Labelling:
    """A head gives logits for the states at some `places` of each sequence."""

    arch: Architecture
    vocabulary: Vocabulary
    seq_len: int
    terms: ClassVar[dict[str, float]] = {"task": 1}

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        arrays = self._arrays(rows, size)
        tokens = sum(len(row["original"]) for row in rows)
        return MicroBatch(arrays, [len(arrays["labels"])], tokens)

    def _arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        raise NotImplementedError

    def _sequences(
        self, rows: Sequence[Row], size: int, places: list[np.ndarray] | None = None
    ) -> Arrays:
        """Without `places`, each sequence has one that stands for all of it."""
        arch, sequences = self.arch, [row["original"] for row in rows]
        width = width_of(sequences, self.seq_len)
        ids = padded(sequences, size, width, self.vocabulary.pad or 0)
        arrays = {"ids": ids} | masks(sequences, size, width, "mask")
        if arch.segment_types > 1 or arch.relative:
            arrays["segments"] = padded([row["segments"] for row in rows], size, width, 0)
        if arch.encoder_layers and arch.decoder_layers:
            # As BART's classes shift them. None tags, and a tag is best read at its own token.
            shifted = np.insert(ids[:, :-1], 0, self.vocabulary.eos, 1)
            arrays["decoder_ids"] = ids if isinstance(self, Tagging) else shifted
        if places is None and not (arch.decoder_layers or arch.relative):
            return arrays | {"wanted": np.zeros((size, 1), int), "places": np.arange(len(rows))}
        places = [np.array([len(s) - 1]) for s in sequences] if places is None else places
        return arrays | {"places": _joined([n * width + each for n, each in enumerate(places)])}

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        ids, mask = inputs["ids"], inputs.get("mask")
        if not model.arch.encoder_layers:
            return model.decode(ids, mask=mask)
        encoded = model.encode(ids, mask, inputs.get("segments"), inputs.get("wanted"))
        if not model.arch.decoder_layers:
            return encoded
        return model.decode(inputs["decoder_ids"], encoded, mask, mask=mask)

    def logits(self, model: Transformer, states: Tensor, inputs: Inputs) -> Tensor:
        """[places, hidden] to [labels, classes]."""
        logits = model.task_logits(states)
        if (grid := inputs.get("grid")) is None:
            return logits
        # The places of a row compete with each other, once for each output.
        absent = logits.new_full((logits.shape[1], grid.numel()), _ABSENT)
        return absent.index_copy(1, inputs["cells"], logits.T).view(-1, grid.shape[1])

    def hard(self, logits: Tensor, labels: Tensor) -> Tensor:
        assert self.arch.head
        if self.arch.head.kind == "single":
            return F.cross_entropy(logits, labels, reduction="sum")
        multi = self.arch.head.kind == "multi"
        loss = F.binary_cross_entropy_with_logits if multi else F.mse_loss
        return loss(logits, labels, reduction="sum") / logits.shape[1]

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        states = picked(self.states(model, inputs), inputs["places"])
        return self.hard(self.logits(model, states, inputs), inputs["labels"])[None]


class Classifying(Labelling):
    def _arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        assert self.arch.head
        labels = _joined([row["target"] for row in rows])
        if self.arch.head.kind != "single":
            labels = labels.astype(np.uint32).view(np.float32).reshape(-1, self.arch.outputs)
        return self._sequences(rows, size) | {"labels": labels}


class Tagging(Labelling):
    def _arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        arrays = self._sequences(rows, size, [row["places"] for row in rows])
        return arrays | {"labels": _joined([row["target"] for row in rows])}


class Answering(Labelling):
    def _arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        sequences = [row["original"] for row in rows]
        arrays = self._sequences(rows, size, [np.arange(len(each)) for each in sequences])
        starts_then_ends = _joined([row["target"] for row in rows]).reshape(-1, 2).T.flatten()
        grid = token_mask(sequences, len(rows), arrays["ids"].shape[1])
        return arrays | {"labels": starts_then_ends, "grid": grid, "cells": np.flatnonzero(grid)}


class Choosing(Labelling):
    """Each option is a sequence of its own."""

    def _arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        options = [
            {name: row[name][end - length : end] for name in ("original", "segments")}
            for row in rows
            for end, length in zip(row["lengths"].cumsum(), row["lengths"], strict=True)
        ]
        lengths = [row["lengths"] for row in rows]
        grid = token_mask(lengths, len(rows), max([1, *map(len, lengths)]))
        labels = _joined([row["target"] for row in rows])
        return self._sequences(options, max(1, len(options))) | {
            "labels": labels,
            "grid": grid,
            "cells": np.flatnonzero(grid),
        }


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *parts])


@dataclass(frozen=True)
class _TextToText:
    """Takes an objective's place in the pretraining tasks."""

    one_sequence: bool
    pairs: ClassVar[bool] = False

    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        source, target = row["original"], row["target"]
        if not self.one_sequence:
            return source, target
        return np.append(source, target[:-1]), np.append([IGNORED] * (len(source) - 1), target)

    def decoder_start(self, row: Row, vocabulary: Vocabulary) -> tuple[int, int]:
        return vocabulary.decoder_start, 0


def finetuning_task(arch: Architecture, vocabulary: Vocabulary, seq_len: int) -> Task:
    assert arch.head
    if not arch.outputs:
        in_any_table = replace(vocabulary, pad=0)  # a source encoder's is smaller
        return pretraining_task(arch, _TextToText(not arch.encoder_layers), in_any_table, seq_len)
    kinds = {"classify": Classifying, "tag": Tagging, "qa": Answering, "choice": Choosing}
    return kinds[arch.head.task](arch, vocabulary, seq_len)
