"""Masked language models: RoBERTa's objective, and BERT's and ALBERT's on pairs of segments."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field

from data_prep.errors import InputError
from data_prep.objectives import blocks
from data_prep.objectives.base import CutAtSentences, Row, Vocabulary, Window, wrapped
from data_prep.objectives.custom import Customizable

Segment = tuple[Window, slice]
"""A part of a window, which is cheaper to name than to make."""


class Masking(CutAtSentences, Customizable):
    """Predict chosen tokens in place, after most of them are replaced by the mask."""

    loss: ClassVar[str] = "masked_lm"
    needs: ClassVar[tuple[str, ...]] = ("bos", "eos", "pad", "mask")

    mask: float = Field(0.15, gt=0, le=1)
    """The share of tokens to predict: 80% become the mask, 10% a random token, and 10% stay."""
    train_mask: float | None = Field(None, gt=0, le=1)
    """Another share for the training rows alone. More targets teach a small model faster."""
    unit: Literal["token", "word"] = "token"
    """What is chosen as a whole."""
    ngram: int = Field(1, ge=1, le=100)
    """Choose runs of up to this many units, n with a chance in proportion to 1/n."""

    @property
    def predicted(self) -> float:
        return self.train_mask or self.mask

    @property
    def noises_blocks(self) -> bool:
        return not self.noiser and self.unit == "token" and self.ngram == 1

    def for_scoring(self) -> Self:
        return self.model_copy(update={"train_mask": None})

    def widths(self, seq_len: int) -> dict[str, int]:
        return {"original": seq_len, "input": seq_len, "chosen": seq_len}

    def arranged(self, window: Window, rng: Generator) -> tuple[list[Segment], Row]:
        """The segments of a window's row, and the row's fields that say how they were chosen."""
        return [(window, slice(None))], {}

    def row(self, window: Window, vocabulary: Vocabulary, rng: Generator) -> Row:
        segments, fields = self.arranged(window, rng)
        original = wrapped(vocabulary, *(part.tokens[span] for part, span in segments))
        plain = vocabulary.is_plain[original]
        if self.noiser:
            noised = self.custom_noise(original, vocabulary, rng, same_length=True)
            noised = np.where(plain, noised, original)
            chosen = np.flatnonzero(noised != original)
        else:
            starts = None
            if self.unit == "word":
                marks = (x for part, span in segments for x in (part.starts_word[span], [True]))
                starts = np.concatenate([[True], *marks])
            chosen = choose(plain, starts, self.predicted, self.ngram, rng)
            noised = with_masks(original, chosen, vocabulary, rng)
        return {"original": original, "input": noised, "chosen": chosen} | fields

    def block(self, windows: Sequence[Window], vocabulary: Vocabulary, rng: Generator) -> list[Row]:
        arranged = [self.arranged(window, rng) for window in windows]
        first, end = np.array([[vocabulary.bos], [vocabulary.eos]], windows[0].tokens.dtype)
        parts, sizes = [], []
        for segments, _ in arranged:
            parts.append(first)
            size = 1
            for window, span in segments:
                parts += (text := window.tokens[span]), end
                size += len(text) + 1
            sizes.append(size)
        tokens, lengths = np.concatenate(parts), np.array(sizes)
        originals = blocks.split(tokens, lengths)
        positions = np.flatnonzero(vocabulary.is_plain.take(tokens))
        available = blocks.counts_in_rows(positions, lengths)
        budgets = blocks.round_all_at_random(self.predicted * available, rng)
        chosen = positions[blocks.pick(available, budgets, rng)]
        inputs = blocks.split(with_masks(tokens, chosen, vocabulary, rng), lengths)
        targets = blocks.split(chosen - blocks.starts_of(lengths).repeat(budgets), budgets)
        return [
            {"original": originals[n], "input": inputs[n], "chosen": targets[n]} | fields
            for n, (_, fields) in enumerate(arranged)
        ]

    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        return row["input"], self.target_at(row, "chosen")


class FullSentences(Masking):
    """Whole sentences packed to length, across the ends of documents."""

    name: str = "masked"
    online: bool = True
    """Store one clean copy and make new noise in the loader, for every pass."""


class _Pairs(Masking):
    """Two segments, and the question whether the second follows the first in its document."""

    pairs: ClassVar[bool] = True

    pair_weight: float = Field(1, ge=0)
    """The weight of the pair's loss, beside 1 for the tokens'."""
    short: float = Field(0.1, ge=0, le=1)
    """The share of examples that are given a random, shorter length."""

    def widths(self, seq_len: int) -> dict[str, int]:
        return super().widths(seq_len) | {"label": 1}

    def check(self, documents: int, sentences: int) -> None:
        if sentences <= documents:
            raise InputError(
                f"objective {self.name} pairs a document's sentences, and every document here has "
                "only one. Set data.text_unit for longer documents, or use a RoBERTa recipe."
            )

    def fill(self, max_length: int, rng: Generator) -> int:
        return int(rng.integers(2, max_length + 1)) if rng.random() < self.short else max_length

    def arranged(self, window: Window, rng: Generator) -> tuple[list[Segment], Row]:
        middle = _middle(window, rng)
        if rng.random() < 0.5:
            return self.falsified(window, middle), {"label": np.array([1])}
        return [(window, slice(middle)), (window, slice(middle, None))], {"label": np.array([0])}

    def falsified(self, window: Window, middle: int) -> list[Segment]:
        """The pair for label 1."""
        return [(window, slice(middle, None)), (window, slice(middle))]


class NextSentence(_Pairs):
    wants_other: ClassVar[bool] = True

    name: str = "next_sentence"

    def check(self, documents: int, sentences: int) -> None:
        if documents < 2:
            raise InputError(
                "next-sentence prediction needs more than one document to train on. Set "
                "data.text_unit to block, or objective.name=sentence_order."
            )
        super().check(documents, sentences)

    def falsified(self, window: Window, middle: int) -> list[Segment]:
        """The second segment becomes another window's end, no longer and ending a sentence too."""
        other = window.other
        assert other is not None
        earliest = max(0, len(other.tokens) - len(window.tokens) + middle)
        if window.starts_sentence[middle]:
            earliest += int(other.starts_sentence[earliest:].argmax())  # the next start, if any
        return [(window, slice(middle)), (other, slice(earliest, None))]


class SentenceOrder(_Pairs):
    name: str = "sentence_order"
    unit: Literal["token", "word"] = "word"
    """What is chosen as a whole."""
    ngram: int = Field(3, ge=1, le=100)
    """Choose runs of up to this many units, n with a chance in proportion to 1/n."""


def _middle(window: Window, rng: Generator) -> int:
    """A random position between two sentences; failing that, two words or tokens."""
    for starts in (window.starts_sentence, window.starts_word):
        positions = starts[1:].nonzero()[0]
        if len(positions):
            return positions.item(rng.integers(len(positions))) + 1
    return int(rng.integers(1, len(window.tokens)))


def with_masks(
    original: np.ndarray, chosen: np.ndarray, vocabulary: Vocabulary, rng: Generator
) -> np.ndarray:
    """A copy in which 80% of the chosen tokens are the mask, 10% are random, and 10% stay."""
    draws = rng.random(len(chosen))
    noised = original.copy()
    noised[chosen[draws < 0.8]] = vocabulary.mask
    swapped = chosen[draws >= 0.9]
    noised[swapped] = vocabulary.plain[rng.integers(len(vocabulary.plain), size=len(swapped))]
    return noised


def choose(
    plain: np.ndarray, starts: np.ndarray | None, share: float, ngram: int, rng: Generator
) -> np.ndarray:
    """The positions of `share` of the `plain` tokens, in runs of up to `ngram` whole units.

    Without `starts`, each token is a unit.
    """
    positions = plain.nonzero()[0]
    budget = blocks.round_at_random(share * len(positions), rng)
    if ngram == 1 and (starts is None or starts.all()):
        rng.shuffle(positions)
        positions[:budget].sort()
        return positions[:budget]
    starts = np.ones_like(plain) if starts is None else starts | ~plain
    starts[1:] |= ~plain[:-1]
    edges = [*np.flatnonzero(starts).tolist(), len(plain)]
    odds = np.cumsum(1 / np.arange(1, ngram + 1))
    lengths = odds.searchsorted(rng.random(len(edges) - 1) * odds[-1]) + 1
    free = plain.tolist()
    units = rng.permutation(len(lengths)).tolist()
    for unit, length in zip(units, lengths.tolist(), strict=True):
        if not budget:
            break
        start, end = edges[unit], edges[min(unit + length, len(lengths))]
        if end - start <= budget and all(free[start:end]):
            free[start:end] = [False] * (end - start)
            budget -= end - start
    # What no whole run fitted is made up on average, by single units.
    for start, end in ((edges[unit], edges[unit + 1]) for unit in units if free[edges[unit]]):
        if budget <= 0 or rng.random() * (end - start) >= budget:
            break
        free[start:end] = [False] * (end - start)
        budget -= end - start
    return np.flatnonzero(plain & ~np.array(free))
