"""Labels as the numbers that a model learns, and a file's labels matched to a model's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from data_prep.errors import InputError
from data_prep.readers.base import listing
from data_prep.tasks.fields import Example
from data_prep.tasks.head import Head


def names_in(label: str | list[str] | dict[str, str]) -> list[str]:
    if isinstance(label, dict):
        return list(label.values())
    return [label] if isinstance(label, str) else label


def number_of(name: str) -> float | None:
    """The name as a number that fits a float32, if it is one."""
    try:
        value = float(name.replace(",", "."))
    except ValueError:
        return None
    return value if abs(value) < 1e38 else None


def numbers_to(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def sorted_names(examples: Sequence[Example]) -> list[str]:
    found = {name for example in examples for name in names_in(example.label)}
    return sorted(found, key=lambda name: (number_of(name) or 0, name))


def by_number(names: Sequence[str]) -> dict[str, str]:
    """The name that each number from 0 stands for; none if the names are numbers themselves."""
    if any(name.lstrip("-").isdecimal() for name in names):
        return {}
    return dict(zip(numbers_to(len(names)), names, strict=True))


def rename(examples: Sequence[Example], mapping: Mapping[str, str]) -> None:
    """Replace the names in the examples' labels."""
    for example in examples if mapping else ():
        if isinstance(example.label, str):
            example.label = mapping.get(example.label, example.label)
        elif isinstance(example.label, list):
            example.label = [mapping.get(name, name) for name in example.label]


def named(head: Head, names: Sequence[str]) -> Head:
    """The head with these names for its labels, if those are only numbers that index them."""
    own = by_number(names)
    numbers = [label.removeprefix("LABEL_") for label in head.labels]
    if not all(number in own for number in numbers):
        return head
    return replace(head, labels=tuple(own[number] for number in numbers))


def matched(names: Sequence[str], head: Head) -> dict[str, str]:
    """The model's label for each of a file's names, where they can only be matched by order."""
    own = {label.lower(): label for label in head.labels}
    if all(name.lower() in own for name in names):
        return {}
    if head.is_numbered:
        numbered = {label.removeprefix("LABEL_"): label for label in head.labels}
        return {name: numbered[str(n)] for n, name in enumerate(names) if str(n) in numbered}
    pairs = dict(zip(names, head.labels, strict=False))
    agrees = all(own.get(name.lower(), label) == label for name, label in pairs.items())
    return pairs if agrees and len(names) == len(head.labels) else {}


class Labels:
    """Turns an example's label into the target of a head."""

    def __init__(self, head: Head, by_index: bool) -> None:
        """With `by_index`, a number stands for the label of that index, as in GLUE's files."""
        self._head = head
        self._exact = {name: index for index, name in enumerate(head.labels)}
        self._loose = {name.lower(): index for name, index in self._exact.items()}
        if by_index:
            self._loose |= {number: int(number) for number in by_number(head.labels)}

    def of(self, example: Example) -> np.ndarray:
        """Indexes, or a float for each output."""
        head = self._head
        names = names_in(example.label)
        if head.kind == "single":
            if not (example.words or isinstance(example.label, str)):
                raise InputError(f"{example.place}: it has several labels, and the model takes one")
            return np.array([self._find(name, example) for name in names], np.int64)
        if not isinstance(example.label, dict):
            if head.kind == "multi":
                chosen = [self._find(name, example) for name in names]
                return np.isin(np.arange(head.outputs), chosen).astype(np.float32)
        elif list(example.label) != numbers_to(len(names)):  # its values are not by position
            names = [example.label.get(name, "") for name in head.labels]
        numbers = [number_of({"true": "1", "false": "0"}.get(name, name)) for name in names]
        if None in numbers or len(numbers) != head.outputs:
            raise InputError(
                f"{example.place}: {listing(names)} should be {head.outputs} number(s)"
            )
        return np.array(numbers, np.float32)

    def _find(self, name: str, example: Example) -> int:
        index = self._exact.get(name, self._loose.get(name.lower()))
        if index is None:
            raise InputError(
                f"{example.place}: unknown label {name[:40]!r}. The labels are "
                f"{listing([*self._head.labels])}. Mend the record, or set task.labels."
            )
        return index

    def check(self, examples: Sequence[Example]) -> None:
        """Raise for the first example whose label the head does not have."""
        for example in examples if self._head.labels else ():
            self.of(example)

    def fits(self, examples: Sequence[Example]) -> bool:
        try:
            self.check(examples)
        except InputError:
            return False
        return True
