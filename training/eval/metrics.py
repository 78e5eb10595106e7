"""A task's scores for a model's predictions."""

from collections.abc import Sequence

from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from training.tasks.finetune import Prediction, Scores
from training.tasks.registry import TASKS


def measure(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    return TASKS[head.task].score(head, examples, found, language)
