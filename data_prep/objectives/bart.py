"""BART's objective: rebuild a text from a copy corrupted by any of five noisers.

The end tokens between packed documents are never moved, masked or deleted.
"""

from itertools import pairwise
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from pydantic import Field

from data_prep.objectives import bart_blocks, blocks
from data_prep.objectives.base import Row, Vocabulary, Window, round_at_random, wrapped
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

    def window(self, seq_len: int) -> tuple[int, int]:
        return seq_len - 2, seq_len - 2

    def widths(self, seq_len: int) -> dict[str, int]:
        return {"original": seq_len, "input": seq_len}

    def row(self, window: Window, vocabulary: Vocabulary, rng: Generator) -> Row:
        window = window.without_edges(vocabulary.eos)
        if self.noiser:
            noised = self.custom_noise(window.tokens, vocabulary, rng, same_length=False)
        else:
            noised = self._noise(window, vocabulary, rng)
        return {
            "original": wrapped(vocabulary, window.tokens),
            "input": wrapped(vocabulary, noised),
        }

    def _noise(self, window: Window, vocabulary: Vocabulary, rng: Generator) -> np.ndarray:
        eos, mask = vocabulary.eos, vocabulary.mask
        assert mask is not None
        tokens = window.tokens.copy()
        ends = [*(tokens == eos).nonzero()[0].tolist(), len(tokens)]
        for start, end in zip([0, *(end + 1 for end in ends)], ends, strict=False):
            document = tokens[start:end]
            if self.permute:
                starts = window.starts_sentence[start:end]
                document[:] = permute(document, starts, self.permute, rng)
            if self.rotate and len(document) and rng.random() < self.rotate:
                document[:] = np.roll(document, -rng.integers(len(document)))
        if self.infill:
            tokens = infill(tokens, tokens != eos, self.infill, self.span_mean, mask, rng)
        if self.mask:
            tokens[_by_chance(tokens, self.mask, [eos], rng)] = mask
        if self.delete:
            tokens = tokens[~_by_chance(tokens, self.delete, [eos, mask], rng)]
        return tokens

    def block(self, windows: list[Window], vocabulary: Vocabulary, rng: Generator) -> list[Row]:
        windows = [window.without_edges(vocabulary.eos) for window in windows]
        inputs = self._noise_block(windows, vocabulary, rng)
        return [
            {"original": wrapped(vocabulary, window.tokens), "input": wrapped(vocabulary, noised)}
            for window, noised in zip(windows, inputs, strict=True)
        ]

    def _noise_block(
        self, windows: list[Window], vocabulary: Vocabulary, rng: Generator
    ) -> list[np.ndarray]:
        eos, mask = vocabulary.eos, vocabulary.mask
        assert mask is not None
        tokens = np.concatenate([window.tokens for window in windows])
        lengths = np.array([len(window.tokens) for window in windows])
        documents = bart_blocks.document_starts(tokens == eos, lengths)
        if self.permute:
            sentences = np.concatenate([window.starts_sentence for window in windows])
            tokens = bart_blocks.permute(tokens, documents, sentences, self.permute, rng)
        if self.rotate:
            tokens = bart_blocks.rotate(tokens, documents, self.rotate, rng)
        if self.infill:
            tokens, lengths = bart_blocks.infill(
                tokens, lengths, tokens != eos, self.infill, self.span_mean, mask, rng
            )
        if self.mask:
            tokens[_by_chance(tokens, self.mask, [eos], rng)] = mask
        if self.delete:
            kept = np.flatnonzero(~_by_chance(tokens, self.delete, [eos, mask], rng))
            tokens, lengths = tokens[kept], blocks.counts_in_rows(kept, lengths)
        return blocks.split(tokens, lengths)

    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        return row["input"], row["original"]

    def decoder_start(self, row: Row, vocabulary: Vocabulary) -> tuple[int, int]:
        """The decoder's first token, and its position."""
        return vocabulary.eos, 0


def _by_chance(tokens: np.ndarray, chance: float, spared: list[int], rng: Generator) -> np.ndarray:
    return (rng.random(len(tokens)) < chance) & ~np.isin(tokens, spared)


def permute(tokens: np.ndarray, starts: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    """Shuffle `share` of the sentences among their own positions."""
    edges = [0, *(starts[1:].nonzero()[0] + 1).tolist(), len(tokens)]
    order = list(range(len(edges) - 1))
    moving = rng.permutation(len(order)).tolist()[: round_at_random(share * len(order), rng)]
    for position, sentence in zip(sorted(moving), moving, strict=True):
        order[position] = sentence
    return np.concatenate([tokens[edges[i] : edges[i + 1]] for i in order])


def infill(
    tokens: np.ndarray, plain: np.ndarray, share: float, mean: float, mask: int, rng: Generator
) -> np.ndarray:
    """Replace spans that cover `share` of the `plain` tokens by one mask each.

    A span of length 0 inserts a mask, as long as the result is no longer than `tokens`.
    """
    positions = plain.nonzero()[0]
    budget = round_at_random(share * len(positions), rng)
    if not budget:
        return tokens
    lengths = _span_lengths(budget, mean, rng)  # [spans]

    # Each span goes into a gap between the tokens that stay, its own one while gaps last.
    gaps = rng.permutation(len(positions) - budget + 1).take(np.arange(len(lengths)), mode="wrap")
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
