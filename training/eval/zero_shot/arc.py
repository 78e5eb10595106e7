"""ARC (Clark et al., 2018): school science questions. The prompt does not list the options."""

from data_prep.tasks.fields import Example
from training.eval.zero_shot.base import Prompt, Scores, Tally, ZeroShot, accuracy


def prompt(example: Example) -> Prompt:
    passage = f"{example.text}\n" if example.text else ""
    return Prompt(f"{passage}Question: {example.second}\nAnswer:", example.options, example.label)


def scores(tally: Tally) -> Scores:
    by_char = accuracy(tally.likeliest_by_char, tally.questions, "_norm")
    return accuracy(tally.likeliest, tally.questions) | by_char


BENCHMARK = ZeroShot("science questions", "choice", prompt, scores)
