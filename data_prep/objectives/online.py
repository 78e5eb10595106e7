"""A clean window as a stored row, for objectives that make their noise in the loader."""

import numpy as np

from data_prep.objectives.base import Objective, Row, Window


def widths(objective: Objective, seq_len: int) -> dict[str, int]:
    fields = ["original", "marks"]
    if objective.wants_other:
        fields += ["other", "other_marks"]
    return dict.fromkeys(fields, objective.window(seq_len)[0]) | {"source": 1}


def to_row(window: Window) -> Row:
    row = {"original": window.tokens, "marks": _marks(window), "source": np.array([window.source])}
    if window.other:
        row |= {"other": window.other.tokens, "other_marks": _marks(window.other)}
    return row


def to_window(row: Row) -> Window:
    other = _window(row["other"], row["other_marks"]) if "other" in row else None
    window = _window(row["original"], row["marks"])
    return window._replace(source=int(row["source"][0]), other=other)


def _marks(window: Window) -> np.ndarray:
    return window.starts_sentence + 2 * window.starts_word


def _window(tokens: np.ndarray, marks: np.ndarray) -> Window:
    return Window(tokens, marks & 1 > 0, marks & 2 > 0)
