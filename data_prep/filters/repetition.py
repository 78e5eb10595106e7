"""Drops documents that repeat themselves."""

import re

import numpy as np
from pydantic import Field

from data_prep.filters import words
from data_prep.filters.base import Filter

_SAME_CHARACTER = re.compile(r"(\S)\1{19,}")
_REPEATED_WORDS = 5


class Repetition(Filter):
    max_repetition: float | None = Field(None, ge=0, le=1)
    """Drop documents of which more than this share repeats itself; 0.3 suits web text."""

    def reason(self, text: str) -> str | None:
        if self.max_repetition is not None and _repeated_share(text) > self.max_repetition:
            return "repetitive"
        return None


def _repeated_share(text: str) -> float:
    """The greatest share that repeats what came before: as lines, word 5-grams or characters."""
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    ngrams = words.shingles(words.word_hashes(text), _REPEATED_WORDS)
    return max(
        1 - sum(map(len, set(lines))) / sum(map(len, lines)),
        1 - len(np.unique(ngrams)) / len(ngrams) if len(ngrams) else 0,
        sum(len(match[0]) for match in _SAME_CHARACTER.finditer(text)) / len(text),
    )
