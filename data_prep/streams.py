"""Helpers for items and texts that are too many or too long to be held at once."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def joined(opening: str, items: Iterable[str | Iterable[str]], closing: str) -> Iterator[str]:
    """The chunks of `opening + ", ".join(items) + closing`. An item may itself come in chunks."""
    yield opening
    for number, item in enumerate(items):
        if number:
            yield ", "
        yield from [item] if isinstance(item, str) else item
    yield closing
