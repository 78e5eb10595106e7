"""Where sentences start."""

import re
from itertools import pairwise

import numpy as np
import sentencex

from data_prep.corpus.clean_tokens import SENTENCE

# The splitter slows down with the square of its input, so it never gets more than this at once.
_MAX_CHARS = 1 << 16
_LINE_END = re.compile(r"\n\s*")
# A short word before a number is an abbreviation in any language: "fls. 12", "Art. 5".
_REFERENCE = re.compile(r"\b[^\W\d]{1,4}\. +\Z")


def mark_sentences(
    tokens: np.ndarray,
    lengths: np.ndarray,
    ends: np.ndarray,
    texts: list[str],
    languages: list[str],
) -> None:
    """Set the sentence bit in the texts' joined `tokens`, which end at the characters `ends`."""
    starts: list[int] = []
    offset = 0
    for text, language in zip(texts, languages, strict=True):
        starts += sentence_starts(text, language, offset)
        offset += len(text)
    inner = ends.searchsorted(np.array(starts, ends.dtype), side="right")
    first = np.append(lengths.cumsum() - lengths, inner)
    tokens[first[first < len(tokens)]] |= SENTENCE


def sentence_starts(text: str, language: str, origin: int = 0) -> list[int]:
    """The offset of each sentence's first visible character, counted from `origin`.

    A line's end is a sentence's end too, unless the next line goes on in lower case, as wrapped
    prose does: titles, list items and scripts without full stops have no other mark.
    """
    cuts = [0]
    for match in _LINE_END.finditer(text):
        end = match.end()
        if not text[end : end + 1].islower() or match[0].count("\n") > 1:
            cuts.append(end)
    starts = []
    flat = text.replace("\n", " ")
    for begin, end in pairwise([*cuts, len(text)]):
        offset = begin
        while offset < end:
            passage = flat[offset : end if end - offset < _MAX_CHARS else offset + _MAX_CHARS]
            position, goes_on = 0, offset > begin
            for sentence in _sentences(passage, language):
                position += len(sentence)
                if visible := sentence.lstrip():
                    found = position - len(visible)
                    if not (goes_on or (visible[0].isdecimal() and _is_reference(passage, found))):
                        starts.append(origin + offset + found)
                    goes_on = False
            offset += _MAX_CHARS
    return starts


def _sentences(passage: str, language: str) -> list[str]:
    """Together, they are as long as the passage."""
    try:
        return sentencex.segment(language, passage)
    except BaseException as error:  # a Rust panic, on "I" with a no-break space and a full stop
        if type(error).__name__ != "PanicException":
            raise
        return sentencex.segment(language, re.sub(r"\s", " ", passage))


def _is_reference(text: str, number: int) -> bool:
    """Whether the number at this offset follows an abbreviation."""
    return bool(_REFERENCE.search(text, len(text[:number].rstrip()) - 5, number))
