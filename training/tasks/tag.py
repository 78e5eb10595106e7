"""`tag`: a tag for each word, scored by `seqeval`."""

from collections.abc import Sequence

import numpy as np

from data_prep.objectives.base import Row
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.labels import Labels
from data_prep.tasks.rows import Encoder
from data_prep.tasks.tag_schemes import as_iobes
from training.tasks.base import Arrays
from training.tasks.finetune import FineTuning, Outputs, Prediction, Scores, softmax
from training.tasks.labelling import Labelling


class Tagging(Labelling):
    """A row's `places` are the positions of its words' first tokens."""

    def arrays(self, rows: Sequence[Row], size: int) -> Arrays:
        return self._sequences(rows, size, [row["places"] for row in rows])

    def _decoder_ids(self, ids: np.ndarray) -> np.ndarray:
        """Not shifted: a tag is best read at its own token, and no BART class asks otherwise."""
        return ids

    def positions_in(self, row: Row) -> int:
        return len(row["places"])


def predict(example: Example, outputs: Outputs, head: Head, encoder: Encoder) -> Prediction:
    logits = np.concatenate([each for _, each in outputs])
    return {
        "prediction": [head.labels[index] for index in logits.argmax(1)],
        "probability": softmax(logits).max(1).round(6).tolist(),
        "words": example.words,
    }


def majority(head: Head, examples: Sequence[Example]) -> list[Prediction]:
    gold = np.concatenate(list(map(Labels(head, by_index=True).of, examples)))
    tag = head.labels[np.bincount(gold).argmax()]
    return [{"prediction": [tag] * len(example.words)} for example in examples]


def score(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    from seqeval import metrics

    indexes = map(Labels(head, by_index=True).of, examples)
    gold = [[head.labels[index] for index in sentence] for sentence in indexes]
    predicted = [each["prediction"] for each in found]
    accuracy = {"accuracy": 100 * metrics.accuracy_score(gold, predicted)}
    if head.is_numbered:  # nothing says which number means "no entity"
        return accuracy
    iobes = as_iobes(head.labels)
    gold = [[iobes[tag] for tag in tags] for tags in gold]
    predicted = [[iobes[tag] for tag in tags] for tags in predicted]
    return {
        "f1": 100 * float(metrics.f1_score(gold, predicted, zero_division=0)),
        "precision": 100 * float(metrics.precision_score(gold, predicted, zero_division=0)),
        "recall": 100 * float(metrics.recall_score(gold, predicted, zero_division=0)),
        **accuracy,
    }


def _example_of(text: str) -> Example:
    words = text.split()
    return Example("TEXT", " ".join(words), words=words)


def _show(found: Prediction) -> str:
    return "\n".join(map("\t".join, zip(found["words"], found["prediction"], strict=True)))


TASK = FineTuning(Tagging, predict, score, majority, example_of=_example_of, show=_show)
