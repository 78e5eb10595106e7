"""How our weights are named and laid out in a `transformers` class."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np


class Link(NamedTuple):
    """One of our weights is theirs, stacked along the first axis."""

    ours: str
    theirs: tuple[str, ...]
    transposed: bool = False


def module(ours: str, *theirs: str, transposed: bool = False) -> Iterator[Link]:
    """A linear layer's or a norm's weight and bias."""
    yield Link(f"{ours}_weight", tuple(f"{name}.weight" for name in theirs), transposed)
    yield Link(f"{ours}_bias", tuple(f"{name}.bias" for name in theirs))


def to_theirs(link: Link, weight: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    parts = np.split(weight(link.ours), len(link.theirs))
    return {
        name: np.ascontiguousarray(part.T if link.transposed else part)
        for name, part in zip(link.theirs, parts, strict=True)
    }
