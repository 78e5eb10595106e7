"""MASS's objective: the decoder predicts one masked run of a sentence."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
from numpy.random import Generator
from pydantic import Field

from data_prep.objectives.base import (
    Cut,
    CutAtSentences,
    Outlines,
    Row,
    Vocabulary,
    Window,
    packed_sentences,
    sentences,
)
from data_prep.objectives.masked import with_masks


class MaskedSpan(CutAtSentences):
    loss: ClassVar[str] = "seq2seq_lm"
    needs: ClassVar[tuple[str, ...]] = ("bos", "eos", "pad", "mask")

    name: str = "masked_span"
    span: float = Field(0.5, gt=0, le=1)
    """The run's share of its sentence."""
    k: int | None = Field(None, ge=1)
    """The run's length in tokens, in place of `span`; at most the whole sentence."""
    packed: bool = False
    """Fill each row with whole sentences, and mask one run of the row."""
    mixed_masks: bool = False
    """Of the run, make 80% the mask and 10% a random token, and leave 10%."""
    languages: list[Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]] = Field([])
    """A language code for each entry of `data.input`. Its tag then starts both stacks' input."""

    @property
    def predicted(self) -> float:
        return self.span

    @property
    def language_tags(self) -> list[str]:
        return [f"<lang:{language}>" for language in self.languages]

    def language(self, source: int, default: str) -> str:
        return self.languages[source] if self.languages else default

    def window(self, seq_len: int) -> tuple[int, int]:
        return seq_len - 2, seq_len - 2

    def widths(self, seq_len: int) -> dict[str, int]:
        return {"original": seq_len, "input": seq_len} | ({"run": 2} if self.mixed_masks else {})

    def cuts(self, documents: Outlines, max_length: int, rng: Generator) -> Iterator[Cut]:
        if self.packed:
            return packed_sentences(documents, max_length)
        return map(Cut._make, sentences(documents, max_length))

    def row(self, window: Window, vocabulary: Vocabulary, rng: Generator) -> Row:
        length = len(window.tokens)
        k = min(self.k or max(1, int(self.span * length + 0.5)), length)
        start = 1 + rng.integers(length - k + 1)
        first = vocabulary.tags[window.source] if self.languages else vocabulary.bos
        original = np.concatenate([[first], window.tokens, [vocabulary.eos]])
        if self.mixed_masks:
            noised = with_masks(original, np.arange(start, start + k), vocabulary, rng)
            return {"original": original, "input": noised, "run": np.array([start, start + k])}
        noised = original.copy()
        noised[start : start + k] = vocabulary.mask
        return {"original": original, "input": noised}

    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        return row["input"], row["original"][_run(row)]

    def decoder_start(self, row: Row, vocabulary: Vocabulary) -> tuple[int, int]:
        """The decoder's first token, and its position: the one before the run."""
        token = int(row["original"][0]) if self.languages else vocabulary.eos
        return token, int(_run(row)[0]) - 1


def _run(row: Row) -> np.ndarray:
    """The positions that the decoder predicts."""
    if "run" in row:
        return np.arange(*row["run"])
    return np.flatnonzero(row["input"] != row["original"])
