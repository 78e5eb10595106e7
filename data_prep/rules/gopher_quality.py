"""The quality rules of Gopher's MassiveWeb (Rae et al., 2021, appendix A.1.1)."""

from typing import ClassVar

from pydantic import Field

from data_prep.rules.base import Rule, Share, Verdict
from data_prep.rules.english import document_tokens

_STOP_WORDS = frozenset(("the", "be", "to", "of", "and", "that", "have", "with"))
_ELLIPSES = ("...", "…")


class GopherQuality(Rule):
    """Drops text that is too short or too long, or that does not look like prose."""

    for_english: ClassVar[bool] = True

    min_words: int = Field(50, ge=0)
    """The fewest words."""
    max_words: int = Field(100_000, ge=1)
    """The most words."""
    min_word_length: float = Field(3, ge=0)
    """The least mean length of the words."""
    max_word_length: float = Field(10, gt=0)
    """Their greatest mean length."""
    max_symbols: float = Field(0.1, ge=0)
    """The most hash signs for each word or mark, and the most ellipses."""
    max_bullet_lines: Share = 0.9
    """The greatest share of lines that start with a bullet."""
    max_ellipsis_lines: Share = 0.3
    """The greatest share of lines that end with an ellipsis."""
    min_alphabetic: Share = 0.8
    """The least share of the words and marks that have a letter."""
    min_stop_words: int = Field(2, ge=0, le=len(_STOP_WORDS))
    """The fewest of: the, be, to, of, and, that, have, with."""

    def judge(self, text: str, url: str | None) -> Verdict:
        return Verdict(text, self._reason(text))

    def _reason(self, text: str) -> str | None:
        tokens, lines = document_tokens(text), text.splitlines()
        mixed = [token for token in tokens if not token.isalpha()]
        without_letters = [token for token in mixed if not any(map(str.isalpha, token))]
        marks = [token for token in without_letters if not any(map(str.isalnum, token))]
        words = len(tokens) - len(marks)
        letters = sum(map(len, tokens)) - sum(map(len, marks))
        symbols = max(text.count("#"), sum(map(text.count, _ELLIPSES)))
        bullets = sum(line.lstrip().startswith(("•", "-")) for line in lines)
        unfinished = sum(line.rstrip().endswith(_ELLIPSES) for line in lines)
        faults = {
            "few_words": words < self.min_words,
            "many_words": words > self.max_words,
            "short_words": letters < self.min_word_length * words,
            "long_words": letters > self.max_word_length * words,
            "symbols": symbols > self.max_symbols * len(tokens),
            "bullets": bullets > self.max_bullet_lines * len(lines),
            "ellipses": unfinished > self.max_ellipsis_lines * len(lines),
            "few_letters": len(tokens) - len(without_letters) < self.min_alphabetic * len(tokens),
            "few_stop_words": len(_STOP_WORDS.intersection(tokens)) < self.min_stop_words,
        }
        return next((reason for reason, holds in faults.items() if holds), None)
