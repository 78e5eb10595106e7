"""BERT's and ALBERT's objectives: a masked pair of segments, and a question about the pair."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np
from numpy.random import Generator
from pydantic import Field

from data_prep.errors import InputError
from data_prep.objectives.base import Cut, Outlines, Row, Window, sentences
from data_prep.objectives.masked import Masking


class _Pairs(Masking):
    pairs: ClassVar[bool] = True

    pair_weight: float = Field(1, ge=0)
    """The weight of the pair's loss, beside 1 for the tokens'."""
    short: float = Field(0.1, ge=0, le=1)
    """The share of examples that are given a random, shorter length."""

    def window(self, seq_len: int) -> tuple[int, int]:
        return seq_len - 3, seq_len - 3

    def widths(self, seq_len: int) -> dict[str, int]:
        return super().widths(seq_len) | {"label": 1}

    def check(self, documents: int, sentences: int) -> None:
        if sentences <= documents:
            raise InputError(
                f"objective {self.name} pairs a document's sentences, and every document here has "
                "only one. Set data.text_unit for longer documents, or use a RoBERTa recipe."
            )

    def cuts(self, documents: Outlines, max_length: int, rng: Generator) -> Iterator[Cut]:
        first = held = 0
        document = -1
        limit = max_length
        for start, length, number in sentences(documents, max_length):
            if number == document and held + length <= limit:
                held += length
                continue
            if held > 1:  # a lone token makes no pair
                yield Cut(first, held, document)
            first, held, document = start, length, number
            limit = (
                int(rng.integers(2, max_length + 1)) if rng.random() < self.short else max_length
            )
        if held > 1:
            yield Cut(first, held, document)

    def arranged(self, window: Window, rng: Generator) -> tuple[list[Window], Row]:
        middle = _middle(window, rng)
        parts = [window.part(slice(middle)), window.part(slice(middle, None))]
        is_false = rng.random() < 0.5
        if is_false:
            parts = self.falsified(parts[0], parts[1], window, rng)
        return parts, {"label": np.array([int(is_false)])}

    @abstractmethod
    def falsified(self, a: Window, b: Window, whole: Window, rng: Generator) -> list[Window]:
        """The pair for label 1."""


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

    def falsified(self, a: Window, b: Window, whole: Window, rng: Generator) -> list[Window]:
        """Replace `b` by the end of another window, which is no longer and ends a sentence too."""
        assert whole.other is not None
        earliest = max(0, len(whole.other.tokens) - len(b.tokens))
        starts = whole.other.starts_sentence[earliest:].nonzero()[0]
        if len(starts) and b.starts_sentence[0]:
            earliest += int(starts[0])
        return [a, whole.other.part(slice(earliest, None))]


class SentenceOrder(_Pairs):
    name: str = "sentence_order"
    unit: Literal["token", "word"] = "word"
    """What is chosen as a whole."""
    ngram: int = Field(3, ge=1, le=100)
    """Choose runs of up to this many units, n with a chance in proportion to 1/n."""

    def falsified(self, a: Window, b: Window, whole: Window, rng: Generator) -> list[Window]:
        return [b, a]


def _middle(window: Window, rng: Generator) -> int:
    """A random position between two sentences; failing that, two words or tokens."""
    for starts in (window.starts_sentence, window.starts_word):
        positions = starts[1:].nonzero()[0]
        if len(positions):
            return int(positions[rng.integers(len(positions))]) + 1
    return int(rng.integers(1, len(window.tokens)))
