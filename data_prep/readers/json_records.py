"""Reads JSON: an object on each line, or arrays of objects."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from data_prep.errors import InputError
from data_prep.readers import text
from data_prep.readers.base import Reading, Record, find_name, is_unicode, listing

MAX_DEPTH = 500
_NESTED = f"the JSON is nested more than {MAX_DEPTH} levels deep. Mend or remove the record."
_SPACE = re.compile(r"[ \t\n\ufeff]*")


Parsed = tuple[Record, Any]
"""A record as it stands in the file, and its value unless it has a problem."""


def read(file: io.TextIOWrapper, sample: str, kind: str, reading: Reading) -> Iterator[Record]:
    """The records of a file whose `kind` is jsonl or json."""
    parsed = _parse_lines(file, reading) if kind == "jsonl" else _parse_values(file, reading)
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
    for raw, value in parsed:
        if raw.problem:
            yield raw
        else:
            yield from _records(value, raw, reading)


def _is_column_wise(value: Any) -> bool:
    """Whether it is a table as pandas' `to_json` or `datasets`' `to_dict` gives it."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if not columns or not all(isinstance(column, list | dict) for column in columns):
        return False
    has_row_numbers = all(isinstance(c, list) or all(map(str.isdecimal, c)) for c in columns)
    return has_row_numbers and len(set(map(len, columns))) == 1 and len(columns[0]) > 1


def _parse_lines(file: io.TextIOWrapper, reading: Reading) -> Iterator[Parsed]:
    for line in text.lines(file, reading, reading.data.max_record_chars, cut=False):
        if line.problem:
            yield line, None
        elif line.text and not line.text.isspace():
            yield _parse_line(line)


def _parse_line(line: Record) -> Parsed:
    try:
        return line, json.loads(line.text)
    except json.JSONDecodeError as error:
        column = min(error.pos + 1, len(line.text))
        problem = f"{_broken(error)} at column {column}. Each line must hold one JSON object."
    except RecursionError:
        problem = _NESTED
    except ValueError as error:
        problem = str(error)
    return line._replace(problem=problem), None


def _broken(error: json.JSONDecodeError) -> str:
    return f"broken JSON ({error.msg.removesuffix(' at')})"


def _records(value: Any, raw: Record, reading: Reading) -> Iterator[Record]:
    try:
        if _is_too_deep(value):
            raise ValueError(_NESTED)
        if reading.names:
            if not isinstance(value, dict):
                raise ValueError("each record must be one JSON object.")
            if "\\u" in raw.text and not all(map(is_unicode, strings(value))):
                raise ValueError("the text holds half of a surrogate pair.")
            yield Record(raw.number, "", fields=value)
            return
        found = strings(value) if reading.everything else [text_in(value, reading.data.text_field)]
        mended = reading.data.repair or reading.everything
        if not mended and "\\u" in raw.text and not is_unicode(found[0]):
            raise ValueError("the text holds half of a surrogate pair. data.repair=true mends it.")
    except ValueError as error:
        yield raw._replace(problem=str(error))
    else:
        url = url_in(value) if isinstance(value, dict) else None
        yield from (Record(raw.number, each, url=url) for each in found)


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


def strings(value: Any) -> list[str]:
    """Every string within a JSON value."""
    found = []
    waiting = [value]
    while waiting:
        each = waiting.pop()
        if isinstance(each, str):
            found.append(each)
        waiting += _inner(each)
    return found


def text_in(record: Any, field: str) -> str:
    """A record's text. `field` may be a dotted path, and may hold a list of paragraphs."""
    if not isinstance(record, dict):
        raise ValueError(f'each record must be one JSON object, like {{"{field}": "..."}}.')
    value: Any = record.get(field)
    if type(value) is str:
        return value
    value = record
    for name in [field] if find_name(field, list(record)) is not None else field.split("."):
        names = list(value) if isinstance(value, dict) else []
        index = find_name(name, names)
        if index is None:
            raise ValueError(f"no field {name!r}; it has {listing(names)}. Set data.text_field.")
        value = value[names[index]]
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    if not isinstance(value, str):
        raise ValueError(
            f"the field {field!r} holds {json.dumps(value, default=str)[:40]}, not a string. "
            "Mend the record or set data.text_field."
        )
    return value


def _parse_values(file: io.TextIOWrapper, reading: Reading) -> Iterator[Parsed]:
    """Arrays or objects, one after another, in any layout. One item is held at a time."""
    scanner = _Scanner(file, reading)
    while mark := scanner.peek():
        if mark != "[":
            yield scanner.item(bare=False)
            continue
        scanner.at += 1
        while scanner.peek() != "]":
            yield scanner.item(bare=True)
            mark = scanner.peek()
            if mark not in (",", "]"):
                raise scanner.error("a comma is missing" if mark else "the array is cut off")
            if mark == ",":
                scanner.at += 1
        scanner.at += 1


class _Scanner:
    """Parses a file's JSON values one by one, holding little more than the current one."""

    def __init__(self, file: io.TextIOWrapper, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self._decoder = json.JSONDecoder()
        self._text = ""
        self.at = self._counted = 0
        self._line = 1

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def error(self, problem: str) -> InputError:
        """An error of the whole file: nothing tells where the next record would start."""
        return InputError(f"{self._reading.url}, line {self.line()}: {problem}")

    def _more(self) -> bool:
        self.line()
        rest = self._text[self.at :]
        room = self._reading.data.max_record_chars + 1 - len(rest)
        self._text = rest + self._file.read(min(max(1 << 20, len(rest)), room))
        self.at = self._counted = 0
        return len(self._text) > len(rest)

    def peek(self) -> str:
        while True:
            self.at = _SPACE.match(self._text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self._text) or not self._more():
                return self._text[self.at : self.at + 1]

    def item(self, bare: bool) -> Parsed:
        """The next value. With `bare`, as within an array, a string is a document too."""
        limit = self._reading.data.max_record_chars
        value: Any
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.at)
                break
            except json.JSONDecodeError as error:
                offset = error.pos - self.at
                open_ended = error.msg.startswith("Unterminated")
                if (open_ended or len(self._text) - error.pos < 16) and self._more():
                    continue
                if len(self._text) - self.at > limit:
                    raise self.error(text.too_large(limit)) from None
                self.at += offset
                raise self.error(_broken(error)) from None
            except (RecursionError, ValueError) as error:
                raise self.error(str(error) if type(error) is ValueError else _NESTED) from None
        written = self._text[self.at : end]
        raw = Record(self.line(), written, text.undecodable(written, self._file.encoding))
        self.at = end
        if bare and isinstance(value, str):
            value = {self._reading.data.text_field: value}
        return raw, value
