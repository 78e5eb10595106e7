"""BART's noisers for a block of rows at once. They draw from the same distributions as `bart.py`.

`tokens` are the rows end to end, and `lengths` gives each row's number of tokens.
"""

import numpy as np
from numpy.random import Generator

from data_prep.objectives import blocks


def document_starts(is_end: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Whether each token starts a document. An end token counts as one, so that it stays put."""
    starts = is_end.copy()
    starts[1:] |= is_end[:-1]
    starts[blocks.starts_of(lengths)[lengths > 0]] = True
    return starts


def permute(
    tokens: np.ndarray, documents: np.ndarray, sentences: np.ndarray, share: float, rng: Generator
) -> np.ndarray:
    """Shuffle `share` of each document's sentences. The two masks say where each starts."""
    starts = np.flatnonzero(documents | sentences)  # [sentences]
    sizes = np.diff(starts, append=len(tokens))
    counts = np.diff(np.flatnonzero(documents[starts]), append=len(starts))  # [documents]
    wanted = blocks.round_all_at_random(share * counts, rng)
    moving = blocks.shuffled(counts, rng)[blocks.ranks(counts) < wanted.repeat(counts)]
    order = np.arange(len(starts))
    order[np.sort(moving)] = moving
    shifts = starts[order] - blocks.starts_of(sizes[order])
    return tokens[shifts.repeat(sizes[order]) + np.arange(len(tokens))]


def rotate(tokens: np.ndarray, documents: np.ndarray, chance: float, rng: Generator) -> np.ndarray:
    starts = np.flatnonzero(documents)
    sizes = np.diff(starts, append=len(tokens))
    turns = rng.integers(sizes) * (rng.random(len(sizes)) < chance)
    within = (blocks.ranks(sizes) + turns.repeat(sizes)) % sizes.repeat(sizes)
    return tokens[starts.repeat(sizes) + within]


def infill(
    tokens: np.ndarray,
    lengths: np.ndarray,
    plain: np.ndarray,
    share: float,
    mean: float,
    mask: int,
    rng: Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Replace spans that cover `share` of each row's `plain` tokens. Gives the new lengths too."""
    positions = np.flatnonzero(plain)
    available = blocks.counts_in_rows(positions, lengths)  # [rows]
    budgets = blocks.round_all_at_random(share * available, rng)
    spans, counts = _span_lengths(budgets, mean, rng)  # [spans], [rows]
    rows = blocks.owners(counts)  # [spans]

    # Each span goes into a gap between the tokens that stay, its own one while gaps last.
    gaps = available - budgets + 1  # [rows]
    filled = blocks.pick(gaps, counts % gaps, rng) + (counts // gaps).repeat(gaps)  # [gaps]
    staying_before = np.arange(len(filled)).repeat(filled) - rows  # [spans]
    covered = np.zeros(len(tokens), bool)
    covered[positions[staying_before.repeat(spans) + np.arange(budgets.sum())]] = True

    keep = ~covered
    keep[1:] |= ~covered[:-1]  # a span keeps its first position, for its mask
    keep[blocks.starts_of(lengths)[lengths > 0]] = True
    kept = np.flatnonzero(keep)
    result = np.where(covered, mask, tokens)[kept]
    new_lengths = blocks.counts_in_rows(kept, lengths)

    # A span of length 0 inserts a mask, as long as its row is no longer than it was.
    empty = np.flatnonzero(spans == 0)
    room = (lengths - new_lengths)[rows[empty]]
    empty = empty[blocks.ranks(blocks.counts_in_rows(empty, counts)) < room]
    following = np.append(positions, len(tokens))[(staying_before + spans.cumsum())[empty]]
    places = kept.searchsorted(np.minimum(following, lengths.cumsum()[rows[empty]]))
    return np.insert(result, places, mask), new_lengths + blocks.counts_in_rows(empty, counts)


def _span_lengths(
    budgets: np.ndarray, mean: float, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Poisson lengths that add up to each row's budget, in random order, and each row's count."""
    shape = len(budgets), int(0.6 * budgets.max() / mean) + 4
    drawn = rng.poisson(mean, shape)
    while (drawn.sum(1) < budgets).any():
        drawn = np.hstack([drawn, rng.poisson(mean, shape)])
    left = budgets[:, None] - (drawn.cumsum(1) - drawn)  # of the budget, before each span
    is_used = left > 0
    counts = is_used.sum(1)
    return np.minimum(drawn, left)[is_used][blocks.shuffled(counts, rng)], counts
