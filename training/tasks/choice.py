"""`choice`: pick one of a question's options."""

import string
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from data_prep.objectives.base import Row
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.rows import Encoder
from training.tasks.base import Arrays, token_mask
from training.tasks.finetune import FineTuning, Outputs, Prediction, Scores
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


def predict(example: Example, outputs: Outputs, head: Head, encoder: Encoder) -> Prediction:
    [(_, logits)] = outputs
    index = int(logits.argmax())
    keys = example.keys or string.ascii_uppercase
    key = keys[index] if index < len(keys) else str(index)
    return {"prediction": key, "index": index, "option": example.options[index]}


def score(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    pairs = zip(examples, found, strict=True)
    return {"accuracy": 100 * fmean(example.label == each["index"] for example, each in pairs)}


TASK = FineTuning(MultipleChoice, predict, score, example_of=None)
