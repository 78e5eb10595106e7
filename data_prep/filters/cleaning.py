"""What is done to one document by itself: repair, and the reasons to drop it."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.filters import words
from data_prep.readers.base import Reading, is_blank
from data_prep.readers.reading import records
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings

_PLAIN = re.compile(r"[ -~\t\n]*")
_SAME_CHARACTER = re.compile(r"(\S)\1{19,}")
_REPEATED_WORDS = 5
_LONG, _SHORT = 13, 8
"""A document overlaps an evaluation text if they share 13 words in a row, or all of 8 or more."""


@cache
def _repairs() -> Any:
    import ftfy

    # Only what is broken: curly quotes, wide letters and HTML entities may well be meant.
    return ftfy.TextFixerConfig(
        uncurl_quotes=False, fix_character_width=False, unescape_html=False, explain=False
    )


def repaired(text: str) -> str:
    import ftfy

    return text if _PLAIN.fullmatch(text) else ftfy.fix_text(text, _repairs())


def reason_to_drop(text: str, data: DataSettings) -> str | None:
    if is_blank(text):
        return "empty"
    if len(text) < data.min_chars:
        return "too_short"
    if data.max_chars and len(text) > data.max_chars:
        return "too_long"
    if data.max_repetition is not None and repetition(text) > data.max_repetition:
        return "repetitive"
    return None


def repetition(text: str) -> float:
    """The greatest share that repeats what came before: as lines, runs of words or characters."""
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    runs = words.shingles(words.word_hashes(text), _REPEATED_WORDS)
    return max(
        1 - sum(map(len, set(lines))) / sum(map(len, lines)),
        1 - len(np.unique(runs)) / len(runs) if len(runs) else 0,
        sum(len(match[0]) for match in _SAME_CHARACTER.finditer(text)) / len(text),
    )


def evaluation_hashes(files: Iterable[Source], data: DataSettings) -> np.ndarray:
    """Of every string in the files, whatever their columns are named; sorted."""
    reading = DataSettings.model_validate({"max_record_chars": data.max_record_chars})
    found = [np.zeros(0, np.uint64)]
    for file in files:
        before = len(found)
        for record in records(Reading(file.url, reading, everything=True)):
            if record.problem:
                raise InputError(f"data.exclude: {record.place(file.url)}: {record.problem}")
            text = repaired(record.text) if data.repair else record.text
            found.append(words.shingles(words.word_hashes(text), _LONG))
        if not any(map(len, found[before:])):
            raise InputError(f"data.exclude: there is no text in {file.url}")
    return np.unique(np.concatenate(found))


def overlaps(hashes: np.ndarray, evaluation: np.ndarray) -> bool:
    """`hashes` are a document's words. A shorter evaluation text counts if it is all of them."""
    for length, runs in enumerate(words.runs(hashes, _LONG), 1):
        if length >= _SHORT or length == len(hashes):
            runs = np.sort(runs)
            if (evaluation[evaluation.searchsorted(runs) % len(evaluation)] == runs).any():
                return True
    return False
