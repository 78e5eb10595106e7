"""The records of a file of any format, or of one part of a large one."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.readers import archives, columns, crawl, files, formats, objects, tables, text
from data_prep.readers.base import HEAD_BYTES, NoTextError, Reading, Record, Stream

Span = tuple[int, int | None]
"""Bytes of a file of lines, or row groups of a Parquet file."""
WHOLE: Span = (0, None)

_MOST_ARCHIVES = 3
_OF_MEMBERS = ("guessed", "field", "unit")
"""What was found of a member, and is reported for its archive."""
_NOTHING = re.compile(rb"\n[ \t\r]{0,1000}\n")
_LINE_END = re.compile(rb"\n")
_SCAN = 1 << 16


def records(reading: Reading, span: Span = WHOLE) -> Iterator[Record]:
    """A bad record is yielded with its problem. A fault of the whole file is raised."""
    try:
        with files.opened(reading.url) as stream:
            if span == WHOLE:
                yield from _read(stream, reading.url, reading, 0)
            else:
                yield from _read_span(stream, reading, span)
    except (*files.DAMAGE, *archives.DAMAGE) as error:
        raise InputError(f"{reading.url} is cut off or damaged: {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {reading.url}: {error}") from None


def _read(stream: Stream, name: str, reading: Reading, depth: int) -> Iterator[Record]:
    head = files.head_of(stream := files.unpacked(stream, reading.url))
    if kind := formats.binary(name, head, reading):
        reading.found["format"] = kind
    if kind == "parquet":
        with files.seekable(stream) as file:
            yield from columns.read(file, reading, *WHOLE)
    elif kind == "wet":
        yield from crawl.read(stream, reading)
    elif kind:
        members = archives.of_tar(stream) if kind == "tar" else archives.of_zip(stream, reading.url)
        yield from _read_members(members, reading, depth)
    elif head:
        yield from _read_text(stream, head, name, reading)


def _read_text(stream: Stream, head: bytes, name: str, reading: Reading) -> Iterator[Record]:
    encoding = text.find_encoding(head, reading)
    sample, file = formats.sample_of(head, encoding), text.decoded(stream, encoding)
    kind = formats.textual(name, sample, reading)
    reading.found |= {"format": kind, "encoding": encoding}
    if kind == "table":
        return tables.read(file, sample, reading) if sample.strip() else iter(())
    if kind == "text":
        reading.found["unit"] = reading.data.text_unit
        return text.read(file, reading)
    reading.found["field"] = reading.data.text_field
    return objects.read(file, sample, kind, reading)


def _read_members(
    members: Iterator[archives.Member], reading: Reading, depth: int
) -> Iterator[Record]:
    if depth == _MOST_ARCHIVES:
        raise InputError(f"{reading.url}: archives are nested more than {depth} deep")
    data, found, read_any = reading.data, reading.found, False
    if data.format in ("tar", "zip"):
        data = data.model_copy(update={"format": "auto"})
    lacking = NoTextError(f"{reading.url} holds no file that is named as text, JSON or a table")
    for name, file in archives.without_metadata(members, reading):
        inner = replace(reading, url=f"{reading.url}, {name}", data=data, found={})
        try:
            if not (formats.is_usual(name) or name.endswith(f".{data.text_field}")):
                raise lacking
            for record in _read(files.buffered(file), name, inner, depth + 1):
                yield record._replace(member=", ".join(filter(None, [name, record.member])))
            read_any = True
        except NoTextError as error:
            lacking = error.with_traceback(None)
            reading.leave_out(name)
        if "left_out" in inner.found:
            count, first = inner.found["left_out"]
            reading.leave_out(first, count)
        if "totals" in inner.found:
            found["totals"] = found.get("totals", 0) + inner.found["totals"]
        found |= {key: inner.found[key] for key in _OF_MEMBERS if key in inner.found}
    if not read_any:
        raise lacking


def spans(reading: Reading, size: int, each: int) -> list[Span]:
    """Parts of about `each` bytes that can be read apart, if the file's format has any."""
    if size < 2 * each or files.is_web(reading.url):
        return [WHOLE]
    with files.opened(reading.url) as stream:
        if files.compression(head := files.head_of(stream)):
            return [WHOLE]
        if (kind := formats.binary(reading.url, head, reading)) == "parquet":
            edges, held = [0], 0
            for end, group in enumerate(columns.group_sizes(stream, reading.url)[:-1], 1):
                if (held := held + group) >= each:
                    edges, held = [*edges, end], 0
            return list(zip(edges, [*edges[1:], None], strict=True))
    if kind or (encoding := text.find_encoding(head, reading)).startswith(
        ("utf-16", "utf-32", "iso2")
    ):
        return [WHOLE]
    if formats.textual(reading.url, formats.sample_of(head, encoding), reading) in (
        "table",
        "json",
    ):
        return [WHOLE]
    count = -(-size // each)
    return list(pairwise(size * part // count for part in range(count + 1)))


def _read_span(stream: Stream, reading: Reading, span: Span) -> Iterator[Record]:
    if formats.binary(reading.url, head := files.head_of(stream), reading):
        reading.found["format"] = "parquet"
        yield from columns.read(stream, reading, *span)
    elif span[1] is not None and (start := _edge(reading, head, span[0], span[1])) is not None:
        end = _edge(reading, head, span[1], None)
        with files.opened(reading.url, start, end) as part:
            yield from _read_text(part, head, reading.url, reading)


def _edge(reading: Reading, head: bytes, offset: int, until: int | None) -> int | None:
    """Where the first record starts that comes after `offset`; None if that is past `until`."""
    sample = formats.sample_of(head, text.find_encoding(head, reading))
    is_text = formats.textual(reading.url, sample, reading) == "text"
    mark = _NOTHING if is_text and reading.data.text_unit == "block" else _LINE_END
    size = storage.size(reading.url)
    if not offset:
        return 0
    for start in range(offset, until or size, _SCAN):
        if found := mark.search(storage.read(reading.url, start, min(start + _SCAN + 1024, size))):
            return start + found.end() if start + found.start() < (until or size) else None
    return None


def lines_before(reading: Reading, span: Span) -> int:
    """What turns a span's line numbers into the file's."""
    if not span[0] or reading.found["format"] == "parquet":
        return 0
    start = _edge(reading, storage.read(reading.url, 0, HEAD_BYTES), span[0], None)
    with files.opened(reading.url, 0, start) as stream:
        file = text.decoded(stream, "latin-1")
        return sum(chunk.count("\n") for chunk in iter(lambda: file.read(1 << 22), ""))
