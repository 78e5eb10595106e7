"""Reads JSON: an object on each line, or arrays of objects."""

import io
import json
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.readers import text
from data_prep.readers.base import (
    NoIdsError,
    Reading,
    Record,
    find_name,
    is_unicode,
    listing,
    way_out,
)

MAX_DEPTH = 500
_NESTED = f"the JSON is nested more than {MAX_DEPTH} levels deep. Mend or remove the record."
_SPACE = re.compile(r"[ \t\n\ufeff]*")

Parsed = tuple[Record, Any]
"""A record as it stands in the file, and its value unless it has a problem."""


def read(file: io.TextIOWrapper, sample: str, reading: Reading) -> Iterator[Record]:
    reading.found["field"] = reading.wanted
    by_line = reading.found["format"] == "jsonl"
    parsed = _parse_lines(file, reading) if by_line else _Scanner(file, reading).values()
    is_corpus = not (reading.names or reading.everything)
    if is_corpus and reading.data.format == "auto" and sample.lstrip().startswith("{"):
        first = list(islice(parsed, 2))
        if len(first) == 1 and _is_column_wise(first[0][1]):
            raise InputError(
                f"{reading.url} holds one object of columns, and not an object for each document. "
                "Save it as JSON Lines (in pandas: orient='records', lines=True). If it is one "
                "document with a list of paragraphs, set data.format=json."
            )
        parsed = chain(first, parsed)
    if reading.reads_ids:
        yield from _rows_of_ids(parsed, reading)
        return
    for raw, value in parsed:
        try:
            yield from [raw] if raw.problem else _records(value, raw, reading)
        except ValueError as error:
            yield raw._replace(problem=str(error))


def _rows_of_ids(parsed: Iterator[Parsed], reading: Reading) -> Iterator[Record]:
    field, is_first = reading.wanted, reading.is_at_start
    for raw, value in parsed:
        try:
            yield raw if raw.problem else Record(raw.number, "", ids=_ids_in(value, field))
        except ValueError as error:
            if is_first and isinstance(value, dict) and not isinstance(value.get(field), list):
                raise NoIdsError(f"{raw.place(reading.url)}: {error}") from None
            yield raw._replace(problem=str(error))
        is_first = False


def _ids_in(record: Any, field: str) -> np.ndarray:
    value = _value_in(record, field)
    with suppress(TypeError, OverflowError):
        if isinstance(value, list):
            return np.asarray(array("q", value))  # NumPy itself would round 1.5, and parse "1"
    raise ValueError(f"the field {field!r} holds {json.dumps(value)[:40]}, not a list of ids.")


def _is_column_wise(value: Any) -> bool:
    """Whether it is a table as pandas' `to_json` or `datasets`' `to_dict` gives it."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if not columns or not all(isinstance(column, list | dict) for column in columns):
        return False
    has_row_numbers = all(isinstance(c, list) or all(map(str.isdecimal, c)) for c in columns)
    return has_row_numbers and len(set(map(len, columns))) == 1 and len(columns[0]) > 1


def _parse_lines(file: io.TextIOWrapper, reading: Reading) -> Iterator[Parsed]:
    for line in text.lines(file, reading):
        try:
            if line.problem or (line.text and not line.text.isspace()):
                yield line, None if line.problem else json.loads(line.text)
        except (RecursionError, ValueError) as error:
            problem = _problem(error)
            if isinstance(error, json.JSONDecodeError):
                column = min(error.pos + 1, len(line.text))
                problem += f" at column {column}. Each line must hold one JSON object."
            yield line._replace(problem=problem), None


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"broken JSON ({error.msg.removesuffix(' at')})"
    return _NESTED if isinstance(error, RecursionError) else str(error)


def _records(value: Any, raw: Record, reading: Reading) -> list[Record]:
    """Raises `ValueError` for a bad record."""
    if _is_too_deep(value):
        raise ValueError(_NESTED)
    if reading.everything:
        return [Record(raw.number, each) for each in strings(value)]
    if reading.names:
        if not isinstance(value, dict):
            raise ValueError("each record must be one JSON object.")
        if "\\u" in raw.text and not all(map(is_unicode, strings(value))):
            raise ValueError("the text holds half of a surrogate pair.")
        return [Record(raw.number, "", fields=value)]
    found = text_in(value, reading.data.text_field)
    if not reading.data.repair and not is_unicode(found):
        raise ValueError("the text holds half of a surrogate pair. data.repair=true mends it.")
    return [Record(raw.number, found, url=url_in(value))]


def url_in(record: dict[str, Any]) -> str | None:
    """The address of a record's page, where C4, FineWeb and Dolma keep it."""
    inner = record.get("metadata")
    url = record.get("url") or (inner.get("url") if isinstance(inner, dict) else None)
    return url if isinstance(url, str) else None


def _inner(value: Any) -> list[Any]:
    return list(value.values()) if type(value) is dict else value if type(value) is list else []


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [v for each in level for v in _inner(each) if type(v) in (dict, list)]
        if not level:
            return False
    return True


def strings(value: Any) -> Iterator[str]:
    """Every string within a JSON value."""
    if isinstance(value, str):
        yield value
    for each in _inner(value):
        yield from strings(each)


def _value_in(record: Any, field: str) -> Any:
    """`field` may be a dotted path."""
    if not isinstance(record, dict):
        raise ValueError(f'each record must be one JSON object, like {{"{field}": "..."}}.')
    value: Any = record.get(field)
    if type(value) in (str, list):
        return value
    value = record
    for name in [field] if find_name(field, list(record)) is not None else field.split("."):
        names = list(value) if isinstance(value, dict) else []
        index = find_name(name, names)
        if index is None:
            raise ValueError(f"no field {name!r}; it has {listing(names)}. {way_out(names)}")
        value = value[names[index]]
    return value


def text_in(record: Any, field: str) -> str:
    """A record's text, which may be a list of paragraphs."""
    value = _value_in(record, field)
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    if not isinstance(value, str):
        raise ValueError(
            f"the field {field!r} holds {json.dumps(value, default=str)[:40]}, not a string. "
            "Mend the record or set data.text_field."
        )
    return value


class _Scanner:
    """Parses arrays or objects, one after another, holding little more than the current item."""

    def __init__(self, file: io.TextIOWrapper, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0
        self._line = 1

    def values(self) -> Iterator[Parsed]:
        """Within an array, a string is a document too."""
        while self._peek():
            if not self._take("["):
                yield self._item()
                continue
            while not self._take("]"):
                raw, value = self._item()
                yield raw, {self._reading.data.text_field: value} if type(value) is str else value
                if not self._take(",") and (mark := self._peek()) != "]":
                    raise self._error("a comma is missing" if mark else "the array is cut off")

    def _error(self, problem: str) -> InputError:
        """An error of the whole file: nothing tells where the next record would start."""
        return InputError(f"{self._reading.url}, line {self._line}: {problem}")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        room = self._reading.data.max_record_chars + 1 - len(rest)
        self._text, self._at = rest + self._file.read(min(max(1 << 20, len(rest)), room)), 0
        return len(self._text) > len(rest)

    def _peek(self) -> str:
        """The next character that is no space; none at the file's end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        is_next = self._peek() == mark
        self._at += is_next
        return is_next

    def _item(self) -> Parsed:
        limit = self._reading.data.max_record_chars
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                offset = error.pos - self._at
                open_ended = error.msg.startswith("Unterminated")
                if (open_ended or len(self._text) - error.pos < 16) and self._read_more():
                    continue
                if len(self._text) - self._at > limit:
                    raise self._error(text.too_large(limit)) from None
                self._move_to(self._at + offset)
                raise self._error(_problem(error)) from None
            except (RecursionError, ValueError) as error:
                raise self._error(_problem(error)) from None
        written = self._text[self._at : end]
        raw = Record(self._line, written, text.undecodable(written, self._file.encoding))
        self._move_to(end)
        return raw, value
