"""Array operations and random draws for a block of rows that lie end to end."""

from itertools import pairwise

import numpy as np
from numpy.random import Generator


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def ranks(lengths: np.ndarray) -> np.ndarray:
    """Each item's position within its row."""
    return np.arange(lengths.sum()) - starts_of(lengths).repeat(lengths)


def owners(lengths: np.ndarray) -> np.ndarray:
    """Each item's row."""
    return np.arange(len(lengths)).repeat(lengths)


def counts_in_rows(positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of these ascending positions lie in each row."""
    return np.diff(positions.searchsorted(lengths.cumsum()), prepend=0)


def split(values: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return [values[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])]


def wrapped(values: np.ndarray, lengths: np.ndarray, first: int, last: int) -> list[np.ndarray]:
    """The rows, each between two more values."""
    head, tail = np.array([[first], [last]], values.dtype)
    parts = [part for row in split(values, lengths) for part in (head, row, tail)]
    return split(np.concatenate(parts), lengths + 2)


def shuffled(lengths: np.ndarray, rng: Generator) -> np.ndarray:
    """A random order of the items in which each stays in its row."""
    return (owners(lengths) + rng.random(lengths.sum())).argsort(kind="stable")


def round_at_random(value: float, rng: Generator) -> int:
    """Round up or down by chance, so that a share holds on average for short texts too."""
    return int(value + rng.random())


def round_all_at_random(values: np.ndarray, rng: Generator) -> np.ndarray:
    return (values + rng.random(len(values))).astype(np.int64)


def pick(lengths: np.ndarray, counts: np.ndarray, rng: Generator) -> np.ndarray:
    """The ascending positions of `counts` items that are drawn from each row."""
    width = lengths.max() + 1
    keys = rng.integers(1 << 32, size=(len(lengths), width), dtype=np.uint32) >> 1
    for row, length in enumerate(lengths.tolist()):
        keys[row, length:] = 1 << 31
    rows, ascending = np.arange(len(keys)), np.sort(keys)
    limits = ascending[rows, counts]
    is_picked = keys < limits[:, None]
    ties = np.flatnonzero(ascending[rows, counts - 1] == limits)
    for row in ties.tolist():  # of equal keys, the first are picked
        is_picked[row, keys[row].argsort(kind="stable")[: counts[row]]] = True
    return np.flatnonzero(is_picked) - (rows * width - starts_of(lengths)).repeat(counts)
