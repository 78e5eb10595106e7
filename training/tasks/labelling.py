"""The tasks in which a head gives logits for some positions. As it is, it picks a text's label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.objectives.base import Row, Vocabulary
from data_prep.tasks.base import Example, Head
from data_prep.tasks.rows import Encoder, Part
from training.model.architecture import Architecture
from training.model.stack import Transformer
from training.tasks import base
from training.tasks.base import Arrays, Inputs, MicroBatch

Outputs = list[tuple[Part, Any]]
"""Each row of one example, with the head's [positions, outputs] or the text that it wrote."""
Prediction = dict[str, Any]
"""The `prediction` itself, and what else `--predictions` writes beside it."""

_ABSENT = -1e4
"""The logit of an option or a position that a row does not have."""


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate arrays, of which there may be none."""
    return np.concatenate([np.zeros(0, np.int64), *parts])


def as_bits(floats: np.ndarray) -> np.ndarray:
    """Shards hold whole numbers, so a float is stored as its bits."""
    return floats.astype(np.float32).ravel().view(np.uint32)


def as_floats(bits: np.ndarray) -> np.ndarray:
    return bits.astype(np.uint32).view(np.float32)


def token_mean(states: Tensor, mask: Tensor | None) -> Tensor:
    """[batch, length, hidden] to [batch, 1, hidden], without the padding."""
    if mask is None:
        return states.mean(1, keepdim=True)
    return (states * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]


def pooled(states: Tensor, mask: Tensor | None, mode: str) -> Tensor:
    """[batch, length, hidden] to [batch, 1, hidden], without the padding."""
    if mode == "cls":
        return states[:, :1]
    if mode == "mean":
        return token_mean(states, mask)
    if mask is None:
        mask = torch.ones_like(states[..., 0], dtype=torch.bool)
    if mode == "mean_sqrt_len_tokens":
        return (token_mean(states, mask) * mask.sum(1)[:, None, None] ** 0.5).to(states.dtype)
    if mode == "weightedmean":  # a token weighs as much as its position, counted from 1
        return token_mean(states, mask * mask.cumsum(1))
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1, keepdim=True)
    lasts = mask.sum(1) - 1
    return states.gather(1, lasts[:, None, None].expand(-1, 1, states.shape[2]))


@dataclass(frozen=True)
class Labelling:
    arch: Architecture
    vocabulary: Vocabulary
    seq_len: int
    widths: int = base.WIDTHS
    terms: ClassVar[dict[str, float]] = {"task": 1}
    read_for: ClassVar[str] = ""
    """The field of a row for each of whose entries the head reads a position, if not just one."""

    @property
    def head(self) -> Head:
        assert self.arch.head
        return self.arch.head

    def collate(self, rows: Sequence[Row], size: int) -> MicroBatch:
        labels = self.labels(joined([row["target"] for row in rows]))
        tokens = sum(len(row["original"]) for row in rows)
        return MicroBatch(self.arrays(rows, size) | {"labels": labels}, [len(labels)], tokens)

    def labels(self, targets: np.ndarray) -> np.ndarray:
        """The rows' stored targets, in the order and the type that `hard_loss` takes."""
        return targets

    def arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        """The model's inputs. By default, one position stands for each whole sequence."""
        if self.arch.pools_last_token:
            lasts = [np.array([len(row["original"]) - 1]) for row in rows]
            return self._sequences(rows, size, lasts)
        firsts = {"wanted": np.zeros((size, 1), int), "positions": np.arange(len(rows))}
        return self._sequences(rows, size, []) | firsts

    def _sequences(self, rows: Sequence[Row], size: int, positions: list[np.ndarray]) -> Arrays:
        """The inputs with which the head reads these `positions` of each row."""
        sequences = [row["original"] for row in rows]
        width = base.width_of(sequences, self.seq_len, self.widths)
        arrays = base.ids_and_mask(sequences, size, width, self.vocabulary.pad)
        arrays["positions"] = joined([n * width + each for n, each in enumerate(positions)])
        if self.arch.takes_segments:
            arrays["segments"] = base.padded([row["segments"] for row in rows], size, width, 0)
        if self.arch.encoder_layers and self.arch.decoder_layers:
            arrays["decoder_ids"] = self._decoder_ids(arrays["ids"])
        return arrays

    def _decoder_ids(self, ids: np.ndarray) -> np.ndarray:
        """The input shifted right, as in the `transformers` classes of BART and T5."""
        return np.insert(ids[:, :-1], 0, self.vocabulary.decoder_start, 1)

    def states(self, model: Transformer, inputs: Inputs) -> Tensor:
        ids = inputs["ids"]
        mask = inputs.get("mask")
        if not model.arch.encoder_layers:
            return model.decode(ids, mask=mask)
        if model.arch.mean_pooling and "wanted" in inputs:
            return token_mean(model.encode(ids, mask), mask)
        encoded = model.encode(ids, mask, inputs.get("segments"), inputs.get("wanted"))
        if not model.arch.decoder_layers:
            return encoded
        return model.decode(inputs["decoder_ids"], encoded, mask, mask=mask)

    def logits(self, model: Transformer, states: Tensor, inputs: Inputs) -> Tensor:
        """[positions, hidden] states to [labels, classes] logits."""
        return self.arranged(self.outputs(model, states), inputs)

    def outputs(self, model: Transformer, states: Tensor) -> Tensor:
        """[positions, hidden] states to the head's [positions, outputs]."""
        return model.task_logits(states)

    def arranged(self, outputs: Tensor, inputs: Inputs) -> Tensor:
        """The head's outputs as [labels, classes] logits.

        With a `grid`, a row's positions are the classes, once for each output of the head.
        `cells` are the grid's true entries.
        """
        if "grid" not in inputs:
            return outputs
        grid = inputs["grid"]
        absent = outputs.new_full((outputs.shape[1], grid.numel()), _ABSENT)
        return absent.index_copy(1, inputs["cells"], outputs.T).view(-1, grid.shape[1])

    def by_row(self, outputs: np.ndarray, rows: Sequence[Row]) -> list[np.ndarray]:
        """Split a batch's outputs into each row's [positions, outputs]."""
        counts = [len(row[self.read_for]) if self.read_for else 1 for row in rows]
        return np.split(outputs, np.cumsum(counts)[:-1])

    def target_of(self, outputs: np.ndarray) -> np.ndarray:
        """The stored target of a row that a model with these outputs has labelled."""
        return outputs.argmax(1)

    def losses(self, model: Transformer, inputs: Inputs) -> Tensor:
        states = base.at_positions(self.states(model, inputs), inputs)
        return self.hard_loss(self.logits(model, states, inputs), inputs["labels"])[None]

    def hard_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="sum")

    def soft_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """The sum over [labels, classes] logits of T²·KL(teacher ‖ student)."""
        log_p = (student / temperature).log_softmax(1)
        log_q = (teacher / temperature).log_softmax(1)
        return F.kl_div(log_p, log_q, reduction="sum", log_target=True) * temperature**2

    def decisions(self, logits: Tensor) -> Tensor:
        """What the model decides for each label, as [labels, decisions]."""
        return logits.argmax(1, keepdim=True)

    def predict(self, example: Example, outputs: Outputs, encoder: Encoder) -> Prediction:
        """It must not read the example's label."""
        [logits] = self.arranged(torch.tensor(outputs[0][1]), {})
        named, best = self._named(logits.softmax(0)), self.head.labels[logits.argmax()]
        return {"prediction": best, "probability": named[best], "probabilities": named}

    def _named(self, probabilities: Tensor) -> dict[str, float]:
        pairs = zip(self.head.labels, probabilities.tolist(), strict=True)
        return {name: round(probability, 6) for name, probability in pairs}
