"""Files with one word on each line, gathered into sentences: CoNLL, and tables in its manner."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import mode
from typing import NamedTuple

from data_prep.readers.base import Record
from data_prep.tasks.files import BAD, Entry, LeftOut

_REMARK = re.compile(r"-DOCSTART-|# *\S+ *=|# newdoc|# newpar")
_NUMBERED_REMARK = re.compile(r"#|\d+[-.]\d+\s")
"""Where lines start with a number, `#` is no word. CoNLL-U's `1-2` joins the words below it."""
_INDEXED = re.compile(r" *\d+[ \t]+\S")
_UNIVERSAL_COLUMNS = 10


class Line(NamedTuple):
    record: Record
    cells: list[str]
    starts: bool
    """Whether a blank line or the file's start comes before it."""


def lines_of(records: Sequence[Record], universal: bool) -> tuple[list[Line], bool]:
    """The lines that hold words, and whether they start with a number that is not the word."""
    texts = [r.text for r in records if r.text.strip() and not r.problem]
    words = (t for t in texts if not (_REMARK.match(t) or _NUMBERED_REMARK.match(t)))
    indexed = universal or (len(texts) > 1 and all(map(_INDEXED.match, words)))
    lines = []
    starts = True
    for record in records:
        text = record.text.strip(" \t\n")
        is_remark = _REMARK.match(text) or (indexed and _NUMBERED_REMARK.match(text))
        if not (record.problem or text.strip()):
            starts = True
        elif record.problem or not is_remark:
            cells = text.split("\t") if "\t" in text else filter(None, text.split(" "))
            lines.append(Line(record, [cell.strip() for cell in cells], starts))
            starts = False
    return lines, indexed


def has_word_lines(records: Sequence[Record], tag: re.Pattern[str]) -> bool:
    """Whether the lines look like the columns of CoNLL, and not like a sentence each."""
    lines, indexed = lines_of(records, universal=False)
    widths = [len(line.cells) for line in lines]
    if not lines or widths.count(mode(widths)) < 0.9 * len(lines):
        return False
    has_gaps = any(line.starts for line in lines[1:])
    has_tags = all(tag.fullmatch(line.cells[-1]) for line in lines[1:] or lines)
    return mode(widths) == 1 or indexed or has_gaps or has_tags


def is_universal(lines: Sequence[Line]) -> bool:
    """Whether numbered lines have the columns of CoNLL-U."""
    return all(len(line.cells) == _UNIVERSAL_COLUMNS for line in lines)


def with_starts_from(lines: Sequence[Line], column: int) -> list[Line]:
    """Start a sentence where the column's id changes, or where its count of words starts again."""
    marks = ["".join(line.cells[column : column + 1]) for line in lines]
    is_count = all(map(str.isdecimal, marks)) and all(a != b for a, b in pairwise(marks))
    found = []
    last = ""
    for line, mark in zip(lines, marks, strict=True):
        restarts = int(mark) < int(last or 0) if is_count else mark not in ("", last)
        found.append(line._replace(starts=line.starts or restarts))
        last = mark or last
    return found


def sentences(
    url: str, lines: Sequence[Line], columns: dict[str, int]
) -> Iterator[Entry | LeftOut]:
    """Each sentence as a record that holds a list for each of the named columns."""
    edges = [number for number, line in enumerate(lines) if line.starts or not number]
    least = max(len(columns), *(column + 1 for column in columns.values()))
    for start, end in pairwise([*edges, len(lines)]):
        sentence = lines[start:end]
        width = max(least, *(len(line.cells) for line in sentence))
        for record, cells, _ in sentence:
            if record.problem or len(cells) < width:
                problem = record.problem or f"it has {len(cells)} column(s), and needs {width}"
                yield LeftOut(record.place(url), BAD, problem)
                break
        else:
            values = {name: [line.cells[n] for line in sentence] for name, n in columns.items()}
            yield Entry(sentence[0].record.place(url), values)
