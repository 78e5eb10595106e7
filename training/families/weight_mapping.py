"""How our weights are named and laid out in a `transformers` class."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np


class WeightMapping(NamedTuple):
    """One of our weights is theirs, stacked along the first axis."""

    ours: str
    theirs: tuple[str, ...]
    transposed: bool = False
    shape: tuple[int, ...] | None = None
    """Theirs, where it has other axes than ours."""
    scale: float = 1
    """The first of theirs is ours times this."""


def module(ours: str, *theirs: str, transposed: bool = False) -> Iterator[WeightMapping]:
    """A linear layer's or a norm's weight and bias."""
    yield WeightMapping(f"{ours}_weight", tuple(f"{name}.weight" for name in theirs), transposed)
    yield WeightMapping(f"{ours}_bias", tuple(f"{name}.bias" for name in theirs))


def to_theirs(link: WeightMapping, weight: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    parts = np.split(weight(link.ours), len(link.theirs))
    if link.scale != 1:
        parts[0] = parts[0] * link.scale
    parts = [np.ascontiguousarray(part.T if link.transposed else part) for part in parts]
    return {n: p.reshape(link.shape or p.shape) for n, p in zip(link.theirs, parts, strict=True)}


def to_ours(
    link: WeightMapping, weight: Callable[[str], np.ndarray], shape: tuple[int, ...]
) -> np.ndarray:
    each = (shape[0] // len(link.theirs), *shape[1:])
    parts = [
        weight(name).reshape(each[::-1]).T if link.transposed else weight(name).reshape(each)
        for name in link.theirs
    ]
    parts[0] = parts[0] / link.scale
    return np.ascontiguousarray(np.concatenate(parts))
