"""LAMBADA (Paperno et al., 2016): predict a passage's last word."""

import math

from data_prep.tasks.fields import Example
from training.eval.zero_shot.base import Prompt, Scores, Tally, ZeroShot, accuracy

_LARGEST_EXPONENT = 700


def prompt(example: Example) -> Prompt:
    context, _, word = example.text.rstrip().rpartition(" ")
    if not context.strip():
        raise ValueError("it needs a space before its last word")
    return Prompt(context, [word])


def scores(tally: Tally) -> Scores:
    """The perplexity is for each word, not each token."""
    loss = min(-tally.log_probability / tally.questions, _LARGEST_EXPONENT)
    return accuracy(tally.greedy, tally.questions) | {"perplexity": math.exp(loss)}


BENCHMARK = ZeroShot("last words", "summarize", prompt, scores, has_labels=False)
