"""The two ways in which a shard's windows become rows, and what their noise is keyed by."""

from collections.abc import Iterator
from itertools import repeat

from data_prep import seeds
from data_prep.objectives.base import Objective, Row, Vocabulary, Window

_BLOCK_WINDOWS = 128

Numbered = list[tuple[int, Window]]
"""Windows, each with its number in the split."""


def row_by_row(
    objective: Objective, numbered: Numbered, vocabulary: Vocabulary, *key: int | str
) -> Iterator[Row]:
    """A row's noise is keyed by the number of its window."""
    rngs = seeds.generators([number for number, _ in numbered], *key)
    if not objective.noisy:  # making a generator takes longer than making such a row
        rngs = repeat(next(rngs))
    for (_, window), rng in zip(numbered, rngs, strict=False):
        yield objective.row(window, vocabulary, rng)


def in_blocks(
    objective: Objective, numbered: Numbered, vocabulary: Vocabulary, *key: int | str
) -> Iterator[Row]:
    """A block's noise is keyed by the number of its first window."""
    for start in range(0, len(numbered), _BLOCK_WINDOWS):
        numbers, windows = zip(*numbered[start : start + _BLOCK_WINDOWS], strict=True)
        yield from objective.block(list(windows), vocabulary, seeds.generator(*key, numbers[0]))
