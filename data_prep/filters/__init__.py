"""Decides which documents are dropped.

To add a filter, write a `Filter` in a file of its own and add a line to `FILTERS`.
"""

from data_prep.filters.base import Filter
from data_prep.filters.empty import Empty
from data_prep.filters.length import Length
from data_prep.filters.overlap import EvaluationOverlap
from data_prep.filters.repetition import Repetition

FILTERS: dict[str, type[Filter]] = {
    "empty": Empty,
    "length": Length,
    "repetition": Repetition,
    "overlap": EvaluationOverlap,
}
"""In the order in which they see a document. The first reason to drop it counts."""
