"""`choice`: pick one of a question's options."""

import string
from collections.abc import Sequence
from statistics import fmean, mode

import numpy as np

from data_prep.objectives.base import Row
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.rows import Encoder
from training.tasks.base import Arrays, token_mask
from training.tasks.finetune import FineTuning, Outputs, Prediction, Scores, softmax
from training.tasks.labelling import Labelling


class MultipleChoice(Labelling):
    """Each option is a sequence of its own, with one logit. A row's options compete."""

    def arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        options = [
            {name: row[name][end - length : end] for name in ("original", "segments")}
            for row in rows
            for end, length in zip(row["lengths"].cumsum(), row["lengths"], strict=True)
        ]
        lengths = [row["lengths"] for row in rows]
        grid = token_mask(lengths, len(rows), max([1, *map(len, lengths)]))
        arrays = super().arrays(options, max(1, len(options)))
        return arrays | {"grid": grid, "cells": np.flatnonzero(grid)}

    def positions_in(self, row: Row) -> int:
        return len(row["lengths"])

    def target_of(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(0)


def predict(example: Example, outputs: Outputs, head: Head, encoder: Encoder) -> Prediction:
    [(_, logits)] = outputs
    index = int(logits.argmax())
    keys = example.keys or string.ascii_uppercase
    key = keys[index] if index < len(keys) else str(index)
    probability = round(float(softmax(logits[:, 0])[index]), 6)
    found = {"prediction": key, "probability": probability}
    return found | {"index": index, "option": example.options[index]}


def majority(head: Head, examples: Sequence[Example]) -> list[Prediction]:
    return [{"index": mode(example.label for example in examples)}] * len(examples)


def score(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    pairs = zip(examples, found, strict=True)
    return {"accuracy": 100 * fmean(example.label == each["index"] for example, each in pairs)}


TASK = FineTuning(MultipleChoice, predict, score, majority, example_of=None)
