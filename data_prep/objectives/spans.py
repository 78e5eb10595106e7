"""T5's objective: a sentinel stands for each dropped span, and the decoder writes those spans."""

import bisect
from typing import ClassVar

import numpy as np
from numpy.random import Generator
from pydantic import Field

from data_prep.objectives.base import Objective, Row, Vocabulary, Window

START = "<pad>"
"""The decoder's first token."""
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]


class SpanCorruption(Objective):
    loss: ClassVar[str] = "seq2seq_lm"
    needs: ClassVar[tuple[str, ...]] = ("eos", "pad")
    closes: ClassVar[bool] = True

    name: str = "span_corruption"
    mask: float = Field(0.15, gt=0, le=0.5)
    """The share of tokens to drop."""
    span_mean: float = Field(3, ge=1, le=1000)
    """The spans' mean length. They grow where a row would need more than the 100 sentinels."""

    @property
    def predicted(self) -> float:
        return min(1, (self.mask + self.mask / self.span_mean) / self._input_share)

    @property
    def _input_share(self) -> float:
        return 1 - self.mask + self.mask / self.span_mean

    @property
    def sentinels(self) -> list[str]:
        return SENTINELS

    @property
    def tags(self) -> list[str]:
        return [START, *SENTINELS]

    def _counts(self, length: int) -> tuple[int, int]:
        """The tokens to drop from a window, and the spans that they make."""
        dropped = max(1, min(round(self.mask * length), length // 2))
        return dropped, min(max(1, round(dropped / self.span_mean)), len(SENTINELS))

    def window(self, seq_len: int) -> tuple[int, int]:
        """The longest text whose input and target both fit: 568 tokens for 512, as in the paper."""

        def needed(length: int) -> int:
            dropped, spans = self._counts(length)
            return max(length - dropped, dropped) + spans + 1

        length = bisect.bisect(range(2 * seq_len), seq_len, key=needed) - 1
        return length, length

    def widths(self, seq_len: int) -> dict[str, int]:
        return {"original": self.window(seq_len)[0], "input": seq_len, "target": seq_len}

    def row(self, window: Window, vocabulary: Vocabulary, rng: Generator) -> Row:
        """Kept and dropped spans alternate, and each way to divide their tokens is as likely."""
        original = window.tokens
        dropped, spans = self._counts(len(original))
        lengths = [_parts(total, spans, rng) for total in (len(original) - dropped, dropped)]
        is_dropped = np.repeat(np.tile([False, True], spans), np.stack(lengths, 1).ravel())
        sentinels = vocabulary.tags[1 : spans + 1]
        given = np.insert(original[~is_dropped], lengths[0].cumsum(), sentinels)
        target = np.insert(original[is_dropped], lengths[1].cumsum() - lengths[1], sentinels)
        return {
            "original": original,
            "input": np.append(given, vocabulary.eos),
            "target": np.append(target, vocabulary.eos),
        }

    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        return row["input"], row["target"]

    def decoder_start(self, row: Row, vocabulary: Vocabulary) -> tuple[int, int]:
        return vocabulary.decoder_start, 0


def _parts(total: int, count: int, rng: Generator) -> np.ndarray:
    """So many lengths that add up to `total`. None is 0, unless that is."""
    cuts = np.sort(rng.permutation(max(0, total - 1))[: count - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
