"""Where sentences start."""

import re

import sentencex

# The splitter slows down with the square of its input, so it never gets more than this at once.
_MAX_CHARS = 1 << 16
_LINE_END = re.compile(r"\n\s*")
# A short word before a number is an abbreviation in any language: "fls. 12", "Art. 5".
_REFERENCE = re.compile(r"\b[^\W\d]{1,4}\. +(?=\d)")


def sentence_starts(text: str, language: str) -> list[int]:
    """The offset of each sentence's first visible character.

    A line's end is a sentence's end too, unless the next line goes on in lower case, as wrapped
    prose does: titles, list items and scripts without full stops have no other mark.
    """
    cuts = [
        match.end()
        for match in _LINE_END.finditer(text)
        if match[0].count("\n") > 1 or not text[match.end() : match.end() + 1].islower()
    ]
    starts = []
    for begin, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        for offset in range(begin, end, _MAX_CHARS):
            passage = text[offset : min(end, offset + _MAX_CHARS)].replace("\n", " ")
            position, inside = 0, {match.end() for match in _REFERENCE.finditer(passage)}
            for sentence in map(str.strip, sentencex.segment(language, passage)):
                found = passage.find(sentence, position)
                if sentence and found >= 0:
                    if (position or offset == begin) and found not in inside:
                        starts.append(offset + found)
                    position = found + len(sentence)
    return starts
