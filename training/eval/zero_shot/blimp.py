"""BLiMP (Warstadt et al., 2020): a grammatical sentence should be likelier than its faulty twin."""

from data_prep.tasks.fields import Example
from training.eval.zero_shot.base import Prompt, Scores, Tally, ZeroShot, accuracy


def prompt(example: Example) -> Prompt:
    if not isinstance(example.label, str):
        raise ValueError("it should have one faulty sentence, not a list")
    return Prompt("", [example.text, example.label])


def scores(tally: Tally) -> Scores:
    return accuracy(tally.likeliest, tally.questions)


_FIELDS = {"text_field": "sentence_good", "label_field": ["sentence_bad"]}
BENCHMARK = ZeroShot("grammar", "summarize", prompt, scores, _FIELDS, has_context=False)
