"""Files with one word on each line, gathered into sentences: CoNLL, and tables in its manner."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from data_prep.readers.base import Record
from data_prep.tasks.files import BAD, Entry, LeftOut

_REMARK = r"-DOCSTART-|# *\S+ *=|# newdoc|# newpar"
_NUMBERED_REMARK = r"#|\d+[-.]\d+\s"
"""Where lines start with a number, `#` is no word. CoNLL-U's `1-2` joins the words below it."""
_UNIVERSAL_COLUMNS = 10


class Line(NamedTuple):
    record: Record
    cells: list[str]
    starts: bool
    """Whether a blank line or the file's start comes before it."""


def lines_of(records: Sequence[Record], universal: bool) -> tuple[list[Line], bool]:
    """The lines that hold words, and whether they start with a number that is not the word."""
    lines, starts = [], True
    for record in records:
        text = record.text.strip(" \t\n")
        if not (record.problem or text.strip()):
            starts = True
        elif record.problem or not re.match(_REMARK, text):
            cells = text.split("\t") if "\t" in text else re.split(" +", text)
            lines.append(Line(record, [cell.strip() for cell in cells], starts))
            starts = False
    words, starts = [], False
    for line in lines:
        starts = starts or line.starts
        if line.record.problem or not re.match(_NUMBERED_REMARK, line.record.text):
            words.append(line._replace(starts=starts))
            starts = False
    sound = [line.cells for line in words if not line.record.problem]
    indexed = len(sound) > 1 and all(len(cells) > 1 and cells[0].isdecimal() for cells in sound)
    return (words, True) if indexed or universal else (lines, False)


def is_universal(lines: Sequence[Line]) -> bool:
    """Whether numbered lines have the columns of CoNLL-U."""
    return all(len(line.cells) == _UNIVERSAL_COLUMNS for line in lines)


def with_starts_from(lines: Sequence[Line], column: int) -> list[Line]:
    """Start a sentence where the column's id changes, or where its count of words starts again."""
    marks = ["".join(line.cells[column : column + 1]) for line in lines]
    is_count = all(map(str.isdecimal, marks)) and all(a != b for a, b in pairwise(marks))
    found, last = [], ""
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
