"""The rules that FineWeb added to Gopher's and C4's (Penedo et al., 2024, section 3.6)."""

from typing import ClassVar

import regex
from pydantic import Field

from data_prep.rules.base import Rule, Share, Verdict, repeats
from data_prep.rules.english import document_tokens

_ENDING = regex.compile(r"\p{Sentence_Terminal}")


class FineWeb(Rule):
    """Drops lists and menus, which have short, unpunctuated or repeated lines."""

    for_english: ClassVar[bool] = True

    min_ended_lines: Share = 0.12
    """The least share of lines that end as a sentence does."""
    max_short_lines: Share = 0.67
    """The greatest share of short lines."""
    short_line: int = Field(30, ge=0)
    """The most characters in a short line."""
    max_repeated_chars: Share = 0.01
    """The greatest share of the characters in repeated lines. The paper prints 0.1, but the data
    set was made with 0.01."""
    max_line_breaks: float = Field(0.3, ge=0)
    """The most line breaks for each word or mark."""

    def judge(self, text: str, url: str | None) -> Verdict:
        lines = [line for line in text.split("\n") if line.strip()]
        breaks = text.count("\n")
        ended = len(_ENDING.findall("".join(line[-1] for line in lines)))
        short = sum(len(line) <= self.short_line for line in lines)
        repeated = sum(map(len, repeats(lines)))
        if ended < self.min_ended_lines * len(lines):
            return Verdict(text, "unended_lines")
        if short > self.max_short_lines * len(lines):
            return Verdict(text, "short_lines")
        if repeated > self.max_repeated_chars * (len(text) - breaks):
            return Verdict(text, "repeated_lines")
        most = self.max_line_breaks
        # The first test is fast and mostly settles it, since tokens only divide words further.
        if breaks > most * len(text.split()) and breaks > most * len(document_tokens(text)):
            return Verdict(text, "list")
        return Verdict(text)
