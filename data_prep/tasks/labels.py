"""A task's labels: which there are, and each example's as numbers."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from data_prep.errors import InputError
from data_prep.readers.base import listing
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head
from data_prep.tasks.settings import TaskSettings


def head_for(task: TaskSettings, examples: Sequence[Example]) -> Head:
    name, labels = str(task.name), [example.label for example in examples]
    if name not in ("classify", "tag"):
        unanswerable = not all(labels) if task.unanswerable is None else task.unanswerable
        return Head(task=name, unanswerable=name == "qa" and unanswerable)
    kind: str = "single" if name == "tag" else task.kind
    if kind == "auto" and not task.labels:
        _check_doubts(examples)
    if kind == "auto":
        kind = "single" if task.labels and isinstance(labels[0], str) else _kind(labels)
    if isinstance(labels[0], dict):
        return Head(task=name, labels=tuple(labels[0]), kind=kind)
    if kind == "regression":
        return Head(task=name, labels=("score",), kind=kind)
    found = {each for label in labels for each in _names(label)}
    names = task.labels or sorted(found, key=lambda each: (_number(each) or 0, each))
    if len(names) < 1 + (kind == "single"):
        raise InputError(f"data.train has only the label {listing(names)}. It needs two or more.")
    return Head(task=name, labels=tuple(names), kind=kind)


def _check_doubts(examples: Sequence[Example]) -> None:
    """A slip in one cell would make a class of its own, or turn all numbers into classes."""
    firsts = {e.label: e.place for e in reversed(examples) if isinstance(e.label, str)}
    numbers = sum(isinstance(e.label, str) and _number(e.label) is not None for e in examples)
    seen: dict[str, str] = {}
    for name, place in firsts.items():
        bare = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := seen.setdefault(bare, name)) != name:
            doubt = f"may be a misspelling of {other[:40]!r}, or that of this"
        elif "," in name and _number(name) is not None:
            doubt = "may be a fraction or two labels"
        elif _number(name) is None and 2 * numbers > len(examples) and len(firsts) > 2:
            doubt = "is no number, as most are"
        else:
            continue
        raise InputError(
            f"{place}: the label {name[:40]!r} {doubt}. Mend it, or set task.kind to single, "
            "multi or regression."
        )


def counted(head: Head, examples: Sequence[Example]) -> str:
    """What the labels were taken for, to show to the user."""
    if head.kind == "regression":
        return f"The model learns a number for {listing([*head.labels])}."
    labels = Labels(head, by_index=True)
    found = [labels.of(example) for example in examples]
    if head.kind == "single":
        counts = np.bincount(np.concatenate(found), minlength=head.outputs)
    else:
        counts = np.sum(found, 0)
    shown = [f"{name[:30]!r} ({n:,.0f})" for name, n in zip(head.labels, counts, strict=True)]
    return f"{head.outputs} labels: {', '.join(shown[:12])}{', …' * (len(shown) > 12)}."


def _names(label: str | list[str] | dict[str, str]) -> list[str]:
    return (
        list(label.values())
        if isinstance(label, dict)
        else [label]
        if isinstance(label, str)
        else label
    )


def _kind(labels: list[str | list[str] | dict[str, str]]) -> str:
    numbers = [_number(name) for label in labels for name in _names(label)]
    if any(isinstance(label, list) for label in labels):
        return "multi"
    if isinstance(labels[0], dict):
        return "regression" if None not in numbers and {*numbers} - {0, 1} else "multi"
    fractions = None not in numbers and any(number and number % 1 for number in numbers)
    return "regression" if fractions else "single"


def _number(name: str) -> float | None:
    try:
        return (
            value
            if math.isfinite(value := float(name.replace(",", "."))) and abs(value) < 1e38
            else None
        )
    except ValueError:
        return None


class Labels:
    def __init__(self, head: Head, by_index: bool) -> None:
        """With `by_index`, a number stands for the label of that index, as in GLUE's files."""
        self._head = head
        numbered = by_index and not any(name.lstrip("-").isdecimal() for name in head.labels)
        spellings = [
            map(str, range(len(head.labels))) if numbered else [],
            map(str.lower, head.labels),
        ]
        self._index = {name: n for names in spellings for n, name in enumerate(names)}
        self._exact = {name: n for n, name in enumerate(head.labels)}

    def of(self, example: Example) -> np.ndarray:
        """Indexes, or a float for each output."""
        head, label = self._head, example.label
        if head.kind == "single":
            if head.task == "classify" and not isinstance(label, str):
                raise InputError(f"{example.place}: it has several labels, and the model takes one")
            return np.array([self._find(name, example) for name in _names(label)], np.int64)
        if isinstance(label, dict):
            label = [label.get(name, "") for name in head.labels]
        elif head.kind == "multi":
            chosen = [self._find(name, example) for name in _names(label)]
            return np.isin(np.arange(head.outputs), chosen).astype(np.float32)
        numbers = [_number({"true": "1", "false": "0"}.get(name, name)) for name in _names(label)]
        if None in numbers or len(numbers) != head.outputs:
            raise InputError(
                f"{example.place}: {listing(_names(label))} should be {head.outputs} number(s)"
            )
        return np.array(numbers, np.float32)

    def _find(self, name: str, example: Example) -> int:
        if (index := self._exact.get(name, self._index.get(name.lower()))) is None:
            raise InputError(
                f"{example.place}: unknown label {name[:40]!r}. The labels are "
                f"{listing([*self._head.labels])}. Mend the record, or train with task.labels."
            )
        return index

    def fits(self, examples: Sequence[Example]) -> bool:
        try:
            return all(self.of(example) is not None for example in examples)
        except InputError:
            return False
