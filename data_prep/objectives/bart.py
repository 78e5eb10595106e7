"""BART's objective: rebuild a text from a copy corrupted by any of five noisers.

The end tokens between packed documents are never moved, masked or deleted. A noiser has a form
for one row and a faster one for a block, which draw from the same distributions. A block's `tokens`
are its rows end to end, and `lengths` gives each row's number of tokens.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from pydantic import Field

from data_prep.objectives import blocks
from data_prep.objectives.base import Row, Vocabulary, Window, wrapped
from data_prep.objectives.custom import Customizable


class Denoising(Customizable):
    loss: ClassVar[str] = "seq2seq_lm"
    needs: ClassVar[tuple[str, ...]] = ("bos", "eos", "pad", "mask")
    wraps: ClassVar[bool] = True

    name: str = "denoising"
    permute: float = Field(1.0, ge=0, le=1)
    """Sentence permutation: the share of a document's sentences that are shuffled."""
    rotate: float = Field(0.0, ge=0, le=1)
    """Document rotation: the chance that a document starts at a random token."""
    infill: float = Field(0.3, ge=0, le=1)
    """Text infilling: the share of tokens in spans that are each replaced by one mask."""
    span_mean: float = Field(3.0, ge=0.1, le=1000)
    """The mean of the spans' Poisson lengths."""
    mask: float = Field(0.0, ge=0, le=1)
    """Token masking: the chance that a remaining token becomes the mask."""
    delete: float = Field(0.0, ge=0, le=1)
    """Token deletion: the chance that a remaining token is removed."""

    @property
    def uses_sentences(self) -> bool:
        return self.permute > 0 and not self.noiser

    @property
    def noises_blocks(self) -> bool:
        return not self.noiser

    def row(self, window: Window, vocabulary: Vocabulary, rng: Generator) -> Row:
        eos, mask = vocabulary.eos, vocabulary.mask
        window = window.part(_without_edges(window, eos))
        if self.noiser:
            noised = self.custom_noise(window.tokens, vocabulary, rng, same_length=False)
            return _row(window, noised, vocabulary)
        assert mask is not None
        tokens = window.tokens.copy()
        ends = [*(tokens == eos).nonzero()[0].tolist(), len(tokens)]
        for start, end in zip([0, *(end + 1 for end in ends)], ends, strict=False):
            document = tokens[start:end]
            if self.permute:
                document[:] = self._permute(document, window.starts_sentence[start:end], rng)
            if self.rotate and len(document) and rng.random() < self.rotate:
                document[:] = np.roll(document, -rng.integers(len(document)))
        if self.infill:
            tokens = self._infill(tokens, eos, mask, rng)
        if self.mask:
            tokens[_by_chance(tokens, self.mask, [eos], rng)] = mask
        if self.delete:
            tokens = tokens[~_by_chance(tokens, self.delete, [eos, mask], rng)]
        return _row(window, tokens, vocabulary)

    def _permute(self, tokens: np.ndarray, starts: np.ndarray, rng: Generator) -> np.ndarray:
        """Shuffle a share of the sentences among their own positions."""
        edges = [0, *(starts[1:].nonzero()[0] + 1).tolist(), len(tokens)]
        order = list(range(len(edges) - 1))
        shuffled = rng.permutation(len(order)).tolist()
        moving = shuffled[: blocks.round_at_random(self.permute * len(order), rng)]
        for position, sentence in zip(sorted(moving), moving, strict=True):
            order[position] = sentence
        return np.concatenate([tokens[edges[i] : edges[i + 1]] for i in order])

    def _infill(self, tokens: np.ndarray, eos: int, mask: int, rng: Generator) -> np.ndarray:
        """Replace spans that cover a share of the text by one mask each.

        A span of length 0 inserts a mask, as long as the result is no longer than `tokens`.
        """
        positions = (tokens != eos).nonzero()[0]
        budget = blocks.round_at_random(self.infill * len(positions), rng)
        if not budget:
            return tokens
        lengths = _span_lengths(budget, self.span_mean, rng)  # [spans]

        # Each span goes into a gap between the tokens that stay, its own one while gaps last.
        gaps = rng.permutation(len(positions) - budget + 1)
        gaps = gaps.take(np.arange(len(lengths)), mode="wrap")
        gaps.sort()  # [spans]
        covered = np.zeros(len(tokens), bool)
        covered[positions[gaps.repeat(lengths) + np.arange(budget)]] = True

        keep = ~covered
        keep[0] = True
        keep[1:] |= ~covered[:-1]  # a span keeps its first position, for its mask
        kept = keep.nonzero()[0]
        result = np.where(covered, mask, tokens)[kept]

        empty = (gaps + lengths.cumsum())[lengths == 0][: len(tokens) - len(kept)]
        if not len(empty):
            return result
        before = kept.searchsorted(np.concatenate([positions, [len(tokens)]])[empty]).tolist()
        parts = [result[start:end] for start, end in pairwise([0, *before, len(result)])]
        inserted = np.array([mask], result.dtype)
        return np.concatenate([x for part in parts for x in (inserted, part)][1:])

    def block(self, windows: Sequence[Window], vocabulary: Vocabulary, rng: Generator) -> list[Row]:
        eos, mask = vocabulary.eos, vocabulary.mask
        assert mask is not None
        spans = [(window, _without_edges(window, eos)) for window in windows]
        texts = [window.tokens[span] for window, span in spans]
        tokens, lengths = np.concatenate(texts), np.array(list(map(len, texts)))
        originals = blocks.wrapped(tokens, lengths, vocabulary.bos, eos)
        documents = _run_starts(tokens != eos, lengths)  # an end token is one, so it stays put
        if self.permute:
            sentences = np.concatenate([window.starts_sentence[span] for window, span in spans])
            tokens = self._permute_block(tokens, documents, sentences, rng)
        if self.rotate:
            tokens = self._rotate_block(tokens, documents, rng)
        if self.infill:
            tokens, lengths = self._infill_block(tokens, lengths, eos, mask, rng)
        if self.mask:
            tokens[_by_chance(tokens, self.mask, [eos], rng)] = mask
        if self.delete:
            kept = np.flatnonzero(~_by_chance(tokens, self.delete, [eos, mask], rng))
            tokens, lengths = tokens[kept], blocks.counts_in_rows(kept, lengths)
        rows = zip(originals, blocks.wrapped(tokens, lengths, vocabulary.bos, eos), strict=True)
        return [{"original": original, "input": noised} for original, noised in rows]

    def _permute_block(
        self, tokens: np.ndarray, documents: np.ndarray, sentences: np.ndarray, rng: Generator
    ) -> np.ndarray:
        """Shuffle a share of each document's sentences. The two masks say where each starts."""
        starts = np.flatnonzero(documents | sentences)  # [sentences]
        sizes = np.diff(starts, append=len(tokens))
        counts = np.diff(np.flatnonzero(documents[starts]), append=len(starts))  # [documents]
        wanted = blocks.round_all_at_random(self.permute * counts, rng)
        moving = blocks.shuffled(counts, rng)[blocks.ranks(counts) < wanted.repeat(counts)]
        order = np.arange(len(starts))
        order[np.sort(moving)] = moving
        shifts = starts[order] - blocks.starts_of(sizes[order])
        return tokens.take(shifts.repeat(sizes[order]) + np.arange(len(tokens)))

    def _rotate_block(self, tokens: np.ndarray, firsts: np.ndarray, rng: Generator) -> np.ndarray:
        starts = np.flatnonzero(firsts)
        sizes = np.diff(starts, append=len(tokens))
        turns = rng.integers(sizes) * (rng.random(len(sizes)) < self.rotate)
        within = (blocks.ranks(sizes) + turns.repeat(sizes)) % sizes.repeat(sizes)
        return tokens[starts.repeat(sizes) + within]

    def _infill_block(
        self, tokens: np.ndarray, lengths: np.ndarray, eos: int, mask: int, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Replace spans that cover a share of each row's text. Gives the new lengths too."""
        positions = np.flatnonzero(tokens != eos)
        available = blocks.counts_in_rows(positions, lengths)  # [rows]
        budgets = blocks.round_all_at_random(self.infill * available, rng)
        spans, counts = _span_lengths_block(budgets, self.span_mean, rng)  # [spans], [rows]
        rows = blocks.owners(counts)  # [spans]

        # Each span goes into a gap between the tokens that stay, its own one while gaps last.
        gaps = available - budgets + 1  # [rows]
        around = counts - counts % gaps  # the spans that fill all of a row's gaps alike
        filled = blocks.starts_of(gaps).repeat(around) + blocks.ranks(around) % gaps.repeat(around)
        filled = np.sort(np.append(filled, blocks.pick(gaps, counts - around, rng)))  # [spans]
        staying_before = filled - rows
        covered = np.zeros(len(tokens), bool)
        covered[positions[staying_before.repeat(spans) + np.arange(budgets.sum())]] = True

        kept = np.flatnonzero(_run_starts(covered, lengths))  # a span's first stays, as its mask
        result = tokens.take(kept)
        result[np.flatnonzero(covered.take(kept))] = mask
        new_lengths = blocks.counts_in_rows(kept, lengths)

        # A span of length 0 inserts a mask, as long as its row is no longer than it was.
        empty = np.flatnonzero(spans == 0)
        room = (lengths - new_lengths)[rows[empty]]
        empty = empty[blocks.ranks(blocks.counts_in_rows(empty, counts)) < room]
        following = np.append(positions, len(tokens))[(staying_before + spans.cumsum())[empty]]
        places = kept.searchsorted(np.minimum(following, lengths.cumsum()[rows[empty]]))
        return np.insert(result, places, mask), new_lengths + blocks.counts_in_rows(empty, counts)

    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        return row["input"], row["original"]


def _without_edges(window: Window, eos: int) -> slice:
    """Leaves out an end token at either edge, where a row has its own start and end tokens."""
    tokens = window.tokens
    return slice(int(tokens.item(0) == eos), -1 if tokens.item(-1) == eos else None)


def _row(window: Window, noised: np.ndarray, vocabulary: Vocabulary) -> Row:
    return {"original": wrapped(vocabulary, window.tokens), "input": wrapped(vocabulary, noised)}


def _by_chance(tokens: np.ndarray, chance: float, spared: list[int], rng: Generator) -> np.ndarray:
    return (rng.random(len(tokens)) < chance) & ~np.isin(tokens, spared)


def _span_lengths(budget: int, mean: float, rng: Generator) -> np.ndarray:
    """Poisson lengths that add up to `budget`, the last one cut short, in random order."""
    lengths = rng.poisson(mean, int(2 * budget / mean) + 8)
    while (totals := lengths.cumsum())[-1] < budget:
        lengths = np.append(lengths, rng.poisson(mean, len(lengths)))
    last = totals.searchsorted(budget)
    lengths[last] -= totals[last] - budget
    lengths = lengths[: last + 1]
    rng.shuffle(lengths)
    return lengths


def _run_starts(joins: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Whether each token starts a run. Neighbours in a row form one if both have `joins` set."""
    starts = ~joins
    starts[1:] |= ~joins[:-1]
    starts[blocks.starts_of(lengths)[lengths > 0]] = True
    return starts


def _span_lengths_block(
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
