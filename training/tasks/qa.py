"""`qa`: the span of a passage that answers a question, scored by SQuAD's and MLQA's rules."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import regex

from data_prep.objectives.base import Row
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.rows import Encoder
from training.tasks.base import Arrays, token_mask
from training.tasks.finetune import FineTuning, Outputs, Prediction, Scores, softmax
from training.tasks.labelling import Labelling
from training.tasks.words import UNSPACED, WORD

_ARTICLES = {
    "en": r"\b(a|an|the)\b",
    "es": r"\b(un|una|unos|unas|el|la|los|las)\b",
    "de": r"\b(ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des)\b",
    "vi": r"\b(của|là|cái|chiếc|những)\b",
    "ar": "ال",
}
"""What MLQA leaves out of the answers of each language."""
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SpanExtraction(Labelling):
    """A row's positions compete for the answer's start, and again for its end."""

    def labels(self, targets: np.ndarray) -> np.ndarray:
        """All rows' starts, then all rows' ends."""
        return targets.reshape(-1, 2).T.flatten()

    def arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        sequences = [row["original"] for row in rows]
        arrays = self._sequences(rows, size, [np.arange(len(each)) for each in sequences])
        grid = token_mask(sequences, len(rows), arrays["ids"].shape[1])
        return arrays | {"grid": grid, "cells": np.flatnonzero(grid)}

    def positions_in(self, row: Row) -> int:
        return len(row["original"])

    def target_of(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(0)


def predict(example: Example, outputs: Outputs, head: Head, encoder: Encoder) -> Prediction:
    """The best span of all windows, unless the model may abstain and every window prefers to."""
    best = -np.inf
    start = end = 0
    probability = 0.0
    for part, logits in outputs:
        count = len(part.offsets)
        if not count:
            continue
        starts, ends = logits[part.start : part.start + count].T
        distance = np.arange(count) - np.arange(count)[:, None]  # [start, end]
        allowed = (distance >= 0) & (distance < encoder.task.answer_len)
        sums = np.where(allowed, starts[:, None] + ends, -np.inf)
        first, last = divmod(int(sums.argmax()), count)
        if sums[first, last] > best:
            best = sums[first, last]
            start, end = part.offsets[first][0], part.offsets[last][1]
            probability = round(float(softmax(starts)[first] * softmax(ends)[last]), 6)
    no_answer = min(logits[encoder.null_place(part.row)].sum() for part, logits in outputs)
    answer = "" if head.unanswerable and no_answer > best else example.text[start:end].strip()
    if not answer:
        return {"prediction": "", "probability": None, "start": None}
    place = example.text.find(answer, start)
    return {"prediction": answer, "probability": probability, "start": place}


def majority(head: Head, examples: Sequence[Example]) -> list[Prediction]:
    """No answer at all is the commonest one, wherever it is allowed."""
    return [{"prediction": ""}] * len(examples)


def score(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    """Each prediction counts against the nearest of its question's answers."""
    exact, overlaps = [], []
    for example, each in zip(examples, found, strict=True):
        # English is only the default: a passage in another script is not English.
        rules = None if language == "en" and not _is_mostly_latin(example.text) else language
        golds = [_normalised(text, rules) for text, _ in example.label]
        golds = [gold for gold in golds if gold] or [[]]
        words = _normalised(each["prediction"], rules)
        exact.append(words in golds)
        overlaps.append(max(_f1(gold, words) for gold in golds))
    return {"exact_match": 100 * fmean(exact), "f1": 100 * fmean(overlaps)}


def _is_mostly_latin(text: str) -> bool:
    initials = "".join(word[0] for word in WORD.findall(text) if word[0].isalpha())
    return 2 * len(regex.findall(r"\p{Latin}", initials)) >= len(initials)


def _normalised(answer: str, language: str | None) -> list[str]:
    """An answer's words, by SQuAD's rules if it is English and by MLQA's otherwise."""
    text = answer.lower().translate(_NO_PUNCTUATION)
    if language != "en":
        text = regex.sub(r"\p{P}", "", text)
        text = UNSPACED.sub(r" \g<0> ", text)
    if language in _ARTICLES:
        text = re.sub(_ARTICLES[language], " ", text)
    return text.split()


def _f1(gold: list[str], predicted: list[str]) -> float:
    shared = (Counter(gold) & Counter(predicted)).total()
    return 2 * shared / (len(gold) + len(predicted)) if gold or predicted else 1


TASK = FineTuning(SpanExtraction, predict, score, majority, scoring_len=384, example_of=None)
