"""The repetition rules of Gopher's MassiveWeb (Rae et al., 2021, table A1)."""

import re
from typing import ClassVar

import numpy as np
from pydantic import Field

from data_prep.filters import words
from data_prep.rules.base import Rule, Share, Verdict, repeats
from data_prep.rules.english import document_tokens

_FIRST_TOP, _FIRST_REPEATED = 2, 5


class GopherRepetition(Rule):
    """Drops text that repeats its paragraphs, its lines or its runs of words."""

    for_english: ClassVar[bool] = True

    max_repeats: Share = 0.3
    """The greatest share of the paragraphs, and of the lines, that repeat an earlier one."""
    max_repeated_chars: Share = 0.2
    """The greatest share of the characters that is in those."""
    max_top_ngrams: list[Share] = Field([0.2, 0.18, 0.16], max_length=3)
    """The greatest share of the characters in the commonest run of 2, of 3 and of 4 words."""
    max_repeated_ngrams: list[Share] = Field([0.15, 0.14, 0.13, 0.12, 0.11, 0.1], max_length=6)
    """The greatest share of the characters in repeated runs of 5 words, and so on up to 10."""

    def judge(self, text: str, url: str | None) -> Verdict:
        return Verdict(text, self._repeated_parts(text) or self._repeated_words(text))

    def _repeated_parts(self, text: str) -> str | None:
        kinds = {"paragraphs": re.split(r"\n\n+", text.strip()), "lines": re.split(r"\n+", text)}
        for kind, parts in kinds.items():
            again = repeats(parts)
            is_many = len(again) > self.max_repeats * len(parts)
            if is_many or sum(map(len, again)) > self.max_repeated_chars * len(text):
                return kind
        return None

    def _repeated_words(self, text: str) -> str | None:
        tokens = document_tokens(text)
        hashes = np.fromiter(map(hash, tokens), np.int64, len(tokens)).view(np.uint64)
        ends = np.cumsum([0, *map(len, tokens)])
        top = dict(enumerate(self.max_top_ngrams, _FIRST_TOP))
        repeated = dict(enumerate(self.max_repeated_ngrams, _FIRST_REPEATED))
        for length, ngrams in enumerate(words.ngrams(hashes, max([0, *top, *repeated])), 1):
            if length not in top and length not in repeated:
                continue
            _, kinds, counts = np.unique(ngrams, return_inverse=True, return_counts=True)
            chars = ends[length:] - ends[:-length]
            if length in top:
                first = counts[kinds].argmax()
                if (chars[first] + length - 1) * counts.max() > top[length] * len(text):
                    return "commonest_phrase"
            elif counts.max() == 1:  # so no longer run repeats either
                break
            elif _repeated_chars(kinds, counts, chars, length) > repeated[length] * len(text):
                return "phrases"
        return None


def _repeated_chars(kinds: np.ndarray, counts: np.ndarray, chars: np.ndarray, length: int) -> int:
    """The characters in runs that have come before. No word is counted twice."""
    seen = set()
    total = free = 0
    starts = np.flatnonzero(counts[kinds] > 1)
    for start, kind in zip(starts.tolist(), kinds[starts].tolist(), strict=True):
        if start < free:
            continue
        if kind in seen:
            total += int(chars[start])
            free = start + length
        seen.add(kind)
    return total
