"""A task's scores for a model's predictions."""

from collections.abc import Sequence

from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from training.tasks.finetune import Prediction, Scores
from training.tasks.registry import TASKS

_WITH_BASELINE = ("accuracy", "f1", "exact_match", "mse")


def measure(
    head: Head, examples: Sequence[Example], found: list[Prediction], language: str
) -> Scores:
    return TASKS[head.task].score(head, examples, found, language)


def baseline(head: Head, examples: Sequence[Example], language: str) -> Scores:
    """The scores of always giving the examples' commonest answer, or their mean number."""
    majority = TASKS[head.task].majority
    scores = measure(head, examples, majority(head, examples), language) if majority else {}
    return {name: scores[name] for name in _WITH_BASELINE if name in scores}


def gives_one_answer(examples: Sequence[Example], found: list[Prediction]) -> bool:
    """Whether all predictions are the same, though the examples' labels are not."""
    if examples[0].words:
        answers = {tag for each in found for tag in each["prediction"]}
        labels = {tag for example in examples for tag in example.label}
    else:
        answers = {repr(each["prediction"]) for each in found}
        labels = {repr(example.label) for example in examples}
    return len(answers) == 1 and len(labels) > 1
