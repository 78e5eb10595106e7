"""How Lacuna's weights are named and laid out in a `transformers` class."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

ReadWeight = Callable[[str], np.ndarray]


class WeightMapping(NamedTuple):
    """One of our weights, and the weights of theirs that it stacks along its first axis."""

    ours: str
    theirs: tuple[str, ...]
    transposed: bool = False
    shape: tuple[int, ...] | None = None
    """The shape of each of theirs, where it has other axes than ours."""
    scale: float = 1
    """The first of theirs is its part of ours times this."""
    by_expert: bool = False
    """Whether ours has a first axis of experts, each of which stacks its own share of theirs."""

    def stacked_shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        """That of ours, with all of theirs along the first axis."""
        return (ours[0] * ours[1], *ours[2:]) if self.by_expert else ours


Mappings = Iterator[WeightMapping]
Names = dict[str, str | tuple[str, ...]]
"""For each of our modules or weights: theirs, or the several of theirs that it stacks."""


def module(ours: str, *theirs: str, transposed: bool = False) -> Mappings:
    """The weight and the bias of a linear layer or a norm."""
    yield WeightMapping(f"{ours}_weight", tuple(f"{name}.weight" for name in theirs), transposed)
    yield WeightMapping(f"{ours}_bias", tuple(f"{name}.bias" for name in theirs))


def renamed(names: Names, ours: str = "", theirs: str = "") -> Mappings:
    """A table's mappings, with these prefixes. Each name may be a weight's or a module's."""
    for name, parts in names.items():
        whole = [theirs + part for part in ([parts] if isinstance(parts, str) else parts)]
        yield WeightMapping(ours + name, tuple(whole))
        yield from module(ours + name, *whole)


def to_theirs(mapping: WeightMapping, weight: ReadWeight) -> dict[str, np.ndarray]:
    whole = weight(mapping.ours)
    parts = np.split(whole.reshape(mapping.stacked_shape(whole.shape)), len(mapping.theirs))
    if mapping.scale != 1:
        parts[0] = parts[0] * mapping.scale
    parts = [np.ascontiguousarray(part.T if mapping.transposed else part) for part in parts]
    named = zip(mapping.theirs, parts, strict=True)
    return {name: part.reshape(mapping.shape or part.shape) for name, part in named}


def to_ours(mapping: WeightMapping, weight: ReadWeight, shape: tuple[int, ...]) -> np.ndarray:
    rows, *rest = mapping.stacked_shape(shape)
    each = (rows // len(mapping.theirs), *rest)
    parts = [
        weight(name).reshape(each[::-1]).T if mapping.transposed else weight(name).reshape(each)
        for name in mapping.theirs
    ]
    parts[0] = parts[0] / mapping.scale
    return np.ascontiguousarray(np.concatenate(parts)).reshape(shape)
