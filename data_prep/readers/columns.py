"""Reads Parquet and Arrow files."""

import io
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from data_prep.errors import InputError
from data_prep.readers import files, text
from data_prep.readers.base import (
    NoIdsError,
    NoTextError,
    Reading,
    Record,
    Stream,
    find_name,
    listing,
    way_out,
)
from data_prep.readers.json_records import strings, text_in, url_in

_BATCH_ROWS = 64
_BATCH_ROWS_OF_IDS = 256


def read_parquet(
    stream: Stream, reading: Reading, start: int = 0, end: int | None = None
) -> Iterator[Record]:
    """Given a range of its bytes, only the row groups that have that share of the data."""
    import pyarrow.parquet

    with files.seekable(stream) as file:
        with files.damage_of(reading.url, pyarrow.ArrowException, OSError):
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = _columns(table.schema_arrow.names, reading)
        groups = list(map(table.metadata.row_group, range(table.num_row_groups)))
        *before, total = accumulate((group.total_byte_size for group in groups), initial=0)
        size = file.seek(0, io.SEEK_END)
        offsets = [each * size // (total + 1) for each in before]
        own = range(bisect_left(offsets, start), bisect_left(offsets, end or size))
        for group in groups[own.start : own.stop]:
            packed = sum(group.column(i).total_compressed_size for i in range(group.num_columns))
            files.check_ratio(reading.url, packed, group.total_byte_size)
        number = sum(group.num_rows for group in groups[: own.start])
        batches = table.iter_batches(_batch_rows(reading), own, names, use_threads=False)
        yield from _records(batches, number, reading)


def read_arrow(stream: Stream, reading: Reading) -> Iterator[Record]:
    """Arrow's stream format, which `datasets` saves, or its file format, which Feather is."""
    import pyarrow.ipc

    is_file = files.head_of(stream).startswith(b"ARROW1")
    with files.seekable(stream) as file:
        with files.damage_of(reading.url, pyarrow.ArrowException, OSError):
            table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file)
        names, rows = _columns(table.schema.names, reading), _batch_rows(reading)

        def batches() -> Iterator[Any]:
            for whole in (
                map(table.get_batch, range(table.num_record_batches)) if is_file else table
            ):
                own = whole.select(names)
                own.validate(full=True)  # Arrow follows a damaged offset without a check
                yield from (own.slice(start, rows) for start in range(0, len(own), rows))

        yield from _records(batches(), 0, reading)


def _batch_rows(reading: Reading) -> int:
    return _BATCH_ROWS_OF_IDS if reading.reads_ids else _BATCH_ROWS


def _records(batches: Iterable[Any], number: int, reading: Reading) -> Iterator[Record]:
    """`number` rows come before the first batch."""
    import pyarrow

    try:
        for batch in batches:
            rows = _ids(batch.column(0), reading) if reading.reads_ids else batch.to_pylist()
            for index, row in enumerate(rows):
                number += 1
                if reading.reads_ids:
                    yield Record(number, "", unit="row", ids=row)
                elif reading.names:
                    yield Record(number, "", unit="row", fields=row, stored=(batch, index))
                elif reading.everything:
                    yield from (Record(number, each, unit="row") for each in strings(row))
                else:
                    yield _document(number, row, reading)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{reading.url} is cut off or damaged after row {number}: {error}"
        ) from None


def _ids(column: Any, reading: Reading) -> list[Any]:
    """Each row's ids as an array."""
    import pyarrow

    kind, name = getattr(column.type, "value_type", pyarrow.null()), repr(reading.wanted)
    if not (hasattr(column, "value_lengths") and pyarrow.types.is_integer(kind)):
        raise NoIdsError(f"{reading.url}: the column {name} holds {column.type}, not lists of ids")
    values = column.flatten()
    if values.null_count:
        raise InputError(f"{reading.url}: a list in the column {name} has a null among its ids")
    ids, lengths = values.to_numpy(), column.value_lengths().fill_null(0).to_pylist()
    return [ids[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _columns(names: list[str], reading: Reading) -> list[str]:
    """Those to read. For a corpus, the text comes first."""
    if reading.names and len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise InputError(f"{reading.url}: more than one column is named {twice!r}. Rename them.")
    if reading.everything or reading.names:
        return names
    field = reading.wanted
    found = (find_name(name, names) for name in (field, field.partition(".")[0]))
    column = next((index for index in found if index is not None), None)
    if column is None:
        raise (NoIdsError if reading.reads_ids else NoTextError)(
            f"{reading.url}: no column is named {field!r}; it has {listing(names)}. "
            + way_out(names)
        )
    reading.found["field"] = field
    wants_url = reading.data.filters and "url" in names and names[column] != "url"
    return [names[column], "url"] if wants_url else [names[column]]


def _document(number: int, row: dict[str, Any], reading: Reading) -> Record:
    name, value = next(iter(row.items()))
    field, limit = reading.data.text_field, reading.data.max_record_chars
    try:
        value = value.decode() if isinstance(value, bytes) else value
        found = text_in({name: "" if value is None else value}, field)
        if len(found) > limit:
            raise ValueError(text.too_large(limit))
    except ValueError as error:
        return Record(number, str(value)[:limit], str(error), "row")
    return Record(number, found, unit="row", url=url_in(row))
