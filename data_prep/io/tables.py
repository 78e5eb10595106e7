"""Writes records as JSON Lines, CSV or Parquet, a chunk at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from data_prep.errors import InputError
from data_prep.io import scratch

Records = list[dict[str, Any]]
Writer = Callable[[Iterable[Records], str, Callable[[str], None]], None]
"""Takes the chunks, a local path, and a function that shows a message."""

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]*([eE][+-]?\d+)?$)")
"""The start of a cell that a spreadsheet would compute. A signed number is none."""


def writer_for(url: str) -> Writer:
    extension = url.rpartition(".")[2].lower()
    if extension not in _WRITERS:
        raise InputError(f"--to {url} must end in one of .{', .'.join(_WRITERS)}")
    return _WRITERS[extension]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _json_lines(chunks: Iterable[Records], path: str, note: Callable[[str], None]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_as_json(record) + "\n" for chunk in chunks for record in chunk)


def _csv(chunks: Iterable[Records], path: str, note: Callable[[str], None]) -> None:
    """The header needs all records' fields, so the records wait in a file until those are known."""
    names: dict[str, None] = {}
    guarded = 0

    def noting_names() -> Iterator[Records]:
        for chunk in chunks:
            names.update(dict.fromkeys(name for record in chunk for name in record))
            yield chunk

    def cell(value: Any) -> Any:
        nonlocal guarded
        if isinstance(value, str) and _FORMULA.match(value):
            guarded += 1
            return f"'{value}"
        return _as_json(value) if isinstance(value, list | dict) else value

    with scratch.folder() as folder:
        _json_lines(noting_names(), f"{folder}/records", note)
        with (
            open(f"{folder}/records", "rb") as waiting,
            open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(map(cell, names))
            table.writerows(
                [cell(record.get(name)) for name in names] for record in map(json.loads, waiting)
            )
    if guarded:
        note(
            f"{guarded:,} cells start like a formula, and got an apostrophe so that a spreadsheet "
            "shows them as text. JSON Lines and Parquet keep them as they are."
        )


def _parquet(chunks: Iterable[Records], path: str, note: Callable[[str], None]) -> None:
    """A later chunk may widen a column's type, so the chunks wait in files until all are known."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([])
    with scratch.folder() as folder:
        files: list[str] = []
        try:
            for chunk in filter(None, chunks):
                table = pa.Table.from_struct_array(pa.array(chunk))
                schema = pa.unify_schemas([schema, table.schema], promote_options="permissive")
                files.append(f"{folder}/{len(files)}")
                pq.write_table(table, files[-1])
            with pq.ParquetWriter(path, schema) as writer:
                for file in files:
                    rows = pq.read_table(file).to_pylist()
                    writer.write_table(pa.Table.from_pylist(rows, schema))
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise InputError(
                f"Parquet cannot hold these columns, since each must have one type ({error}). "
                "Write to a .jsonl file."
            ) from None


_WRITERS: dict[str, Writer] = {
    "jsonl": _json_lines,
    "ndjson": _json_lines,
    "csv": _csv,
    "parquet": _parquet,
}
