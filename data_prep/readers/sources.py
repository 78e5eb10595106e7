"""Which files make up the corpus."""

import glob
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.readers import formats
from data_prep.readers.base import NoTextError, Reading, Record
from data_prep.readers.reading import WHOLE, Span, lines_before, records, spans
from data_prep.settings import DataSettings

PART_BYTES = 6 << 20
"""A file is split into parts of this size, where its format allows."""
_MOST_PARTS = 20_000


@dataclass(frozen=True)
class Source:
    """A file, or a part of a large one."""

    url: str
    size: int
    stamp: str
    """Changes when the file does."""
    limit: int | None = None
    """Read only this many documents."""
    entry: int = 0
    """Which entry of `data.input` named it."""
    span: Span = WHOLE

    def records(self, reading: Reading) -> Iterator[Record]:
        """Bad ones too, if they are to be skipped."""
        left = self.limit
        for record in records(reading, self.span):
            if record.problem and reading.data.on_error == "stop":
                number = record.number + lines_before(reading, self.span)
                raise InputError(
                    f"{record._replace(number=number).place(self.url)}: {record.problem} "
                    "To set bad records aside and go on, use data.on_error=skip."
                )
            yield record
            if left and is_document(record) and not (left := left - 1):
                return

    def documents(self, data: DataSettings) -> Iterator[str]:
        return (r.text for r in self.records(Reading(self.url, data)) if is_document(r))


def is_document(record: Record) -> bool:
    return bool(record.text) and not record.problem and not record.text.isspace()


def find_files(data: DataSettings, out: str, note: Callable[[str], None]) -> list[Source]:
    """Each once: in the order of `data.input`, and by name within an entry."""
    if not data.paths or not all(data.paths):
        raise InputError("data.input is not set. Name your text: data.input=my-text/")
    found = {
        source.url: replace(source, entry=entry)
        for entry, pattern in enumerate(data.paths)
        for source in expand(pattern, "data.input", data, out, note)
    }
    return list(found.values())


def find_sources(data: DataSettings, out: str, note: Callable[[str], None]) -> list[Source]:
    files = find_files(data, out, note)
    if not any(next(file.documents(data), None) for file in files):
        skipped = ", or every record is bad" * (data.on_error == "skip")
        raise InputError(
            f"the corpus is empty: there is no text in {', '.join(data.paths)}{skipped}"
        )
    if data.max_documents is not None:
        return _first(files, data, data.max_documents)
    each = max(PART_BYTES, sum(file.size for file in files) // _MOST_PARTS)
    return [part for file in files for part in _split(file, data, each)]


def _split(file: Source, data: DataSettings, each: int) -> Iterator[Source]:
    found = spans(Reading(file.url, data), file.size, each)
    for number, span in enumerate(found):
        size = file.size * (number + 1) // len(found) - file.size * number // len(found)
        yield replace(file, size=size, span=span)


def expand(
    pattern: str, key: str, data: DataSettings | None, out: str, note: Callable[[str], None]
) -> list[Source]:
    """With `data`, tables and archives that a folder holds must have text to be taken."""
    fs, local = storage.resolve(pattern)[0], storage.is_local(pattern)
    try:
        if (kind := storage.kind(pattern)) == "file":
            formats.check_name(pattern)
            return [_source(storage.absolute(pattern), storage.call(pattern, _info))]
        if not kind and not glob.has_magic(pattern):
            raise InputError(f"{key}: {pattern} does not exist")
        named, inside = storage.call(pattern, lambda fs, path: _matches(fs, path, bool(kind)))
    except OSError as error:
        raise InputError(f"{key}: cannot list {pattern}: {error}") from None

    own = storage.absolute(out) + "/"
    files, left_out, lacking = [], [], None
    for name, info in sorted((inside | named).items()):
        file = _source(name if local else fs.unstrip_protocol(name), info)
        if file.url.startswith(own):
            continue
        if name in named:
            formats.check_name(name)
        elif not formats.is_usual(name):
            left_out.append(file.url)
            continue
        elif data and formats.may_lack_text(name):
            try:
                next(records(Reading(file.url, data)), None)
            except NoTextError as error:
                note(f"Left out {(lacking := error)}")
                continue
        files.append(file)
    if left_out:
        note(
            f"Left out {len(left_out)} file(s) not named as a format that is read, such as "
            f"{left_out[0]}. A glob reads text files of any name."
        )
    if not files:
        raise lacking or InputError(f"{key}: {pattern} matches no file that is named as text")
    return files


def _info(fs: Any, path: str) -> dict[str, Any]:
    return fs.info(path)


def _matches(fs: Any, path: str, is_folder: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The files that a pattern names, and those inside the folders that it names."""
    matches = {path: {"type": "directory"}} if is_folder else fs.glob(path, detail=True)
    named: dict[str, Any] = {}
    inside: dict[str, Any] = {}
    for match, info in matches.items():
        if _is_folder(fs, match, info):
            inside.update(_walk(fs, match))
        elif not posixpath.basename(match).startswith("."):
            named[match] = info
    return named, inside


def _is_folder(fs: Any, name: str, info: dict[str, Any]) -> bool:
    return fs.isdir(name) if info.get("islink") else info["type"] == "directory"


def _walk(fs: Any, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every file below a folder, through links, but for hidden ones."""
    for info in fs.ls(folder, detail=True):
        name = info["name"].rstrip("/")
        if posixpath.basename(name).startswith(".") or name == folder.rstrip("/"):
            continue
        if _is_folder(fs, name, info):
            yield from _walk(fs, name)
        else:
            yield name, info


def _source(url: str, info: dict[str, Any]) -> Source:
    stamp = info.get("ETag") or info.get("mtime") or info.get("updated")
    return Source(url, info.get("size") or 0, str(stamp))


def _first(sources: list[Source], data: DataSettings, wanted: int) -> list[Source]:
    """With weights, each entry of `data.input` gives its share of them."""
    weights = data.weights or [1]
    left = [max(1, round(wanted * weight / sum(weights))) for weight in weights]
    kept = []
    for source in sources:
        if left[entry := source.entry if data.weights else 0]:
            kept.append(replace(source, limit=left[entry]))
            left[entry] -= sum(1 for _ in kept[-1].documents(data))
    return kept
