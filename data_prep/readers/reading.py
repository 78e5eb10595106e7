"""The records of a file of any format, or of one part of a large one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from data_prep.errors import InputError, as_input_error
from data_prep.io import storage
from data_prep.readers import (
    archives,
    bins,
    columns,
    files,
    html,
    ids,
    json_records,
    tables,
    text,
    warc,
)
from data_prep.readers.base import NoTextError, Reading, Record, Stream
from data_prep.readers.formats import Format, detect, extension, named

Span = tuple[int, int | None]
"""A range of a file's bytes."""
WHOLE: Span = (0, None)

_UNDECODED: dict[str, Callable[[Stream, Reading], Iterator[Record]]] = {
    "parquet": columns.read_parquet,
    "arrow": columns.read_arrow,
    "wet": warc.read,
    "html": html.read,
}
"""The readers that take bytes."""
_MAX_DEPTH = 3
_OF_MEMBERS = ("guessed", "field", "unit")
"""What was found of a member, and is reported for its archive."""
_BLANK_LINE = re.compile(rb"\n[ \t\r]{0,1000}\n")
_LINE_END = re.compile(rb"\n")
_SCAN_BYTES = 1 << 16
_UNSPLITTABLE = ("utf-16", "utf-32", "iso2")
"""Encodings that cannot be decoded from just any newline byte on."""


def records(reading: Reading, span: Span = WHOLE) -> Iterator[Record]:
    """A bad record is yielded with its problem. A fault of the whole file is raised."""
    with (
        as_input_error(f"cannot read {reading.url}", OSError, ValueError),
        files.damage_of(reading.url, *archives.DAMAGE),
        files.opened(reading.url) as stream,
    ):
        reading.is_at_start = not span[0]
        if reading.reads_ids and extension(reading.url) == ".bin":
            found = bins.read(stream, reading, *span)
        elif span == WHOLE:
            found = _read(stream, reading.url, reading)
        else:
            found = _read_span(stream, reading, span)
        yield from ids.documents(found, reading) if reading.reads_ids else found


def _read(stream: Stream, name: str, reading: Reading, depth: int = 0) -> Iterator[Record]:
    stream = files.unpacked(stream, reading.url)
    reading.position = stream.tell
    head = files.head_of(stream)
    return _parse(stream, detect(name, head, reading), reading, depth) if head else iter(())


def _parse(stream: Stream, found: Format, reading: Reading, depth: int) -> Iterator[Record]:
    kind, encoding, sample = found
    reading.found["format"] = kind
    if kind in ("tar", "zip"):
        members = archives.of_tar(stream) if kind == "tar" else archives.of_zip(stream, reading.url)
        return _read_members(members, reading, depth)
    if not encoding:
        return _UNDECODED[kind](stream, reading)
    reading.found["encoding"] = encoding
    file = text.decoded(stream, encoding)
    if kind == "text":
        reading.found["unit"] = reading.data.text_unit
        return text.read(file, reading)
    return (tables.read if kind == "table" else json_records.read)(file, sample, reading)


def _read_members(
    members: Iterator[archives.Member], reading: Reading, depth: int
) -> Iterator[Record]:
    if depth == _MAX_DEPTH:
        raise InputError(f"{reading.url}: archives are nested more than {depth} deep")
    data, found = reading.data, reading.found
    read_any = False
    if data.format == "tar":
        data = data.model_copy(update={"format": "auto"})
    lacking = NoTextError(f"{reading.url} holds no file that is named as text, JSON or a table")
    for name, chunks in archives.without_metadata(members, reading):
        inner = replace(reading, url=f"{reading.url}, {name}", data=data, found={})
        try:
            if not (named(name) or name.endswith(f".{data.text_field}")):
                raise lacking
            for record in _read(files.stream_of(chunks), name, inner, depth + 1):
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


def _read_span(stream: Stream, reading: Reading, span: Span) -> Iterator[Record]:
    """The records that start within a span."""
    head = files.head_of(stream)
    is_plain = head and not files.compression(head)
    found = detect(reading.url, head, reading) if is_plain else Format("")
    if found.kind == "parquet":
        reading.found["format"] = "parquet"
        yield from columns.read_parquet(stream, reading, *span)
    elif found.kind in ("text", "jsonl") and not found.encoding.startswith(_UNSPLITTABLE):
        start = _next_record(reading, found.kind, *span)
        if start is not None and span[1] is not None:
            end = _next_record(reading, found.kind, span[1])
            with files.opened(reading.url, start, end) as part:
                yield from _parse(part, found, reading, 0)
    elif not span[0]:  # its name has promised too much, so the first span stands for all of it
        yield from _read(stream, reading.url, reading)


def _next_record(reading: Reading, kind: str, offset: int, until: int | None = None) -> int | None:
    """Where the first record starts that comes after `offset`; None if that is past `until`."""
    if not offset:
        return 0
    mark = _BLANK_LINE if (kind, reading.data.text_unit) == ("text", "block") else _LINE_END
    size = storage.size(reading.url)
    until = until or size
    for start in range(offset, until, _SCAN_BYTES):
        chunk = storage.read(reading.url, start, min(start + _SCAN_BYTES + 1024, size))
        if match := mark.search(chunk):
            return start + match.end() if start + match.start() < until else None
    return None


def lines_before(reading: Reading, span: Span) -> int:
    """The number of the file's lines that come before a span which is being read."""
    kind = reading.found["format"]
    if not span[0] or kind == "parquet":
        return 0
    with files.opened(reading.url, 0, _next_record(reading, kind, span[0])) as stream:
        file = text.decoded(stream, "latin-1")
        return sum(chunk.count("\n") for chunk in iter(lambda: file.read(1 << 22), ""))
