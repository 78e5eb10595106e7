"""The cleaning of C4 (Raffel et al., 2020, section 2.2), but for its list of bad words."""

import re
from itertools import islice, pairwise
from typing import ClassVar

from pydantic import Field

from data_prep.rules import english
from data_prep.rules.base import Rule, Verdict

_CITATION = re.compile(r"\[(\d*|edit|citation needed)\]")
_POLICY = re.compile(r"terms of use|(privacy|cookie) policy|uses? cookies|use of cookies")
_FULL_STOPS = (".", "!", "?")


class C4(Rule):
    """Removes citation marks and lines that are no prose, and drops code and placeholder text."""

    for_english: ClassVar[bool] = True

    ended_lines: bool = True
    """Keep only lines that end as a sentence does."""
    min_line_words: int = Field(3, ge=0)
    """Remove lines with fewer words."""
    max_word_length: int = Field(1000, ge=1)
    """Remove lines with a longer word."""
    min_sentences: int = Field(5, ge=0)
    """Drop documents in which fewer sentences are left."""

    def judge(self, text: str, url: str | None) -> Verdict:
        kept = []
        for line in map(self._prose, text.splitlines()):
            if line is None:
                continue
            lower = line.lower()
            if "lorem ipsum" in lower:
                return Verdict(text, "lorem_ipsum")
            if "javascript" in lower:
                continue
            if "{" in line:
                return Verdict(text, "curly_bracket")
            if not _POLICY.search(lower):
                kept.append(line)
        if sum(map(_sentences, islice(kept, self.min_sentences))) < self.min_sentences:
            return Verdict(text, "few_sentences")
        return Verdict("\n".join(kept).strip())

    def _prose(self, line: str) -> str | None:
        """The line without its citation marks, or None if it is to be removed."""
        words = line.split()
        if len(words) < self.min_line_words or any(len(w) > self.max_word_length for w in words):
            return None
        line = _CITATION.sub("", line.strip())
        is_ended = line.endswith((*_FULL_STOPS, '"', "'", "”")) and not line.endswith("...")
        return line if is_ended or not self.ended_lines else None


def _sentences(line: str) -> int:
    tokens = [token for token in english.tokens(line) if token in _FULL_STOPS or token[0].isalnum()]
    return 1 + sum(a in _FULL_STOPS and b not in _FULL_STOPS for a, b in pairwise(tokens))
