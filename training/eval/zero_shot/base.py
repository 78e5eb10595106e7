"""What a zero-shot benchmark declares, and the usual ways to score one."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from data_prep.tasks.fields import Example

Scores = dict[str, Any]


class Prompt(NamedTuple):
    context: str
    options: list[str]
    """Each is scored after the context and a space."""
    answer: int = 0


class Tally(NamedTuple):
    """Sums over questions, so that the tallies of several workers add up."""

    questions: float
    likeliest: float
    """Those whose answer is the likeliest option."""
    likeliest_by_char: float
    """The same, once each option's log-probability is divided by its characters."""
    greedy: float
    """Those in whose answer every token is the model's first choice."""
    log_probability: float
    """That of the answers."""


class ZeroShot(NamedTuple):
    summary: str
    """For the command's help."""
    read_as: str
    """The task whose reader fits its files."""
    prompt: Callable[[Example], Prompt]
    """Raises `ValueError` for an example that cannot be posed."""
    scores: Callable[[Tally], Scores]
    fields: Mapping[str, Any] = {}
    """Its defaults for the keys of `data` that name fields."""
    has_labels: bool = True
    has_context: bool = True
    """Without one, whole sentences are compared, which a masked model can do too."""


def accuracy(right: float, count: float, suffix: str = "") -> Scores:
    """The percentage and its standard error."""
    share = right / count
    error = 100 * math.sqrt(share * (1 - share) / (count - 1)) if count > 1 else None
    return {f"accuracy{suffix}": 100 * share, f"stderr{suffix}": error}
