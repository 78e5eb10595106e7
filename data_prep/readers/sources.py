"""Finds the files of a corpus, and splits them into the parts that workers read."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, NamedTuple

from data_prep import seeds
from data_prep.errors import InputError, as_input_error
from data_prep.filters.basic import is_blank
from data_prep.io import storage
from data_prep.io.scratch import DiskDict, DiskList
from data_prep.readers import conversation_files, folders, formats, saved
from data_prep.readers.base import NoIdsError, NoTextError, Reading, Record
from data_prep.readers.reading import WHOLE, Span, lines_before, records
from data_prep.settings import DataSettings

if TYPE_CHECKING:
    from data_prep.tokenizer.decoder import Decoder

PART_BYTES = 6 << 20
"""A file is split into parts of this size, where its format allows."""
_MAX_PARTS = 20_000
_MOST_OPENED = 8
"""So many of a folder's tables and archives are opened to see if they have text. The workers do
that for the rest."""


class Source(NamedTuple):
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
    may_lack_text: bool = False
    """Whether it is left out, and no error, if it turns out to hold no text."""
    has_conversations: bool = False

    def records(self, reading: Reading) -> Iterator[Record]:
        """A bad record is an error, unless `data.on_error` is `skip`: then it is yielded."""
        documents = 0
        read = conversation_files.documents if self.has_conversations else records
        try:
            for record in read(reading, self.span):
                if record.problem and reading.data.on_error == "stop":
                    number = record.number + lines_before(reading, self.span)
                    raise InputError(
                        f"{record._replace(number=number).place(self.url)}: {record.problem} "
                        "To set bad records aside and go on, use data.on_error=skip."
                    )
                yield record
                if self.limit and is_document(record):
                    documents += 1
                    if documents == self.limit:
                        return
        except NoTextError:
            if not self.may_lack_text:
                raise

    def documents(self, data: DataSettings, decoder: "Decoder | None" = None) -> Iterator[str]:
        return (r.text for r in self.records(Reading(self.url, data, decoder)) if is_document(r))

    def ids_or_text(self, data: DataSettings, decoder: "Decoder | None") -> Iterator[Record]:
        """The records of a file that is read as the corpus is, but may be text beside its ids."""
        try:
            yield from self.records(Reading(self.url, data, decoder))
        except NoIdsError:
            yield from self.records(Reading(self.url, _as_text(data)))


def _as_text(data: DataSettings) -> DataSettings:
    keys = {"format": "auto", "text_field": "text"} if data.format == "tokens" else {}
    return data.model_copy(update=keys)


def spread(sources: Sequence[Source]) -> Iterator[Source]:
    """All of them, in a fixed order of which any beginning is spread over the whole."""
    return (sources[seeds.permuted(n, len(sources), "spread")] for n in range(len(sources)))


def is_document(record: Record) -> bool:
    return not (record.problem or is_blank(record.text))


def named_files(data: DataSettings, out: str, note: Callable[[str], None]) -> Sequence[Source]:
    """The files of `data.input`, each once: in its order, and by name within an entry."""
    if not data.paths or not all(data.paths):
        raise InputError("data.input is not set. Name your text: data.input=my-text/")
    real = folders.resolver()
    found = DiskDict[Source]()
    for entry, pattern in enumerate(data.paths):
        for source in expand(pattern, "data.input", data, out, note):
            found[real(source.url)] = source._replace(entry=entry)
    return DiskList(found.values())


def valid_files(data: DataSettings, out: str) -> Sequence[Source]:
    return expand(data.valid, "data.valid", data, out, lambda _: None) if data.valid else []


def benchmark_files(data: DataSettings, out: str) -> Sequence[Source]:
    found = (expand(p, "train.benchmarks", None, out, lambda _: None) for p in data.benchmarks)
    return [file for files in found for file in files]


def find_files(data: DataSettings, out: str, note: Callable[[str], None]) -> Sequence[Source]:
    """The `named_files`, without those on which the run is scored."""
    files = named_files(data, out, note)
    if not (data.valid or data.benchmarks):
        return files
    for key, find in (("data.valid", valid_files), ("train.benchmarks", benchmark_files)):
        try:
            scored = Copies((file.url, file.size) for file in find(data, out))
        except InputError:  # a phase needs no such file, and whoever reads it says what is wrong
            continue
        if left_out := {file.url for file in files if scored.has(file.url, file.size)}:
            note(f"Left out {len(left_out):,} file(s) of {key}, such as {min(left_out)}.")
            files = DiskList(file for file in files if file.url not in left_out)
        if not files:
            raise InputError(f"data.input has only the text of {key}, which is not trained on")
    return files


def find_sources(
    data: DataSettings, out: str, note: Callable[[str], None], decoder: "Decoder | None" = None
) -> Sequence[Source]:
    """The corpus as parts to read. It must hold a document."""
    files = find_files(data, out, note)
    _require_a_document(files, data, decoder)
    wanted = data.max_documents
    return _first(files, data, wanted, decoder) if wanted else parts_of(files)


def _require_a_document(
    files: Sequence[Source], data: DataSettings, decoder: "Decoder | None"
) -> None:
    hint = ""
    for file in files:
        for record in file.records(Reading(file.url, data, decoder)):
            if is_document(record):
                return
            if record.problem and not hint:
                first = f"{record.place(file.url)}: {record.problem}"
                hint = f", or every record is bad. The first is {first}"
    raise InputError(f"the corpus is empty: there is no text in {', '.join(data.paths)}{hint}")


def parts_of(files: Sequence[Source]) -> Sequence[Source]:
    """The files, with the large ones split."""
    each = max(PART_BYTES, sum(file.size for file in files) // _MAX_PARTS)
    return DiskList(part for file in files for part in _split(file, each))


def files_of(parts: Iterable[Source]) -> Iterator[Source]:
    """The reverse of `parts_of`."""
    for _, (first, *rest) in groupby(parts, lambda part: part.url):
        size = first.size + sum(part.size for part in rest)
        yield first._replace(size=size, span=WHOLE) if rest else first


def _split(file: Source, each: int) -> list[Source]:
    """Parts of about `each` bytes. This goes by the file's name, and reads nothing."""
    if file.size < 2 * each or not formats.may_be_split(file.url):
        return [file]
    count = -(-file.size // each)
    spans = pairwise(file.size * part // count for part in range(count + 1))
    return [file._replace(size=end - start, span=(start, end)) for start, end in spans]


def expand(
    pattern: str, key: str, data: DataSettings | None, out: str, note: Callable[[str], None]
) -> Sequence[Source]:
    """The files that one path names, without the parts of the run in `out` or of any other.

    `data` is given for a corpus: then a folder's tables and archives must have text to be taken.
    """
    wants_ids = bool(data and data.format == "tokens")
    with as_input_error(f"{key}: cannot list {pattern}", OSError):
        kind = storage.kind(pattern)
        if wants_ids and (file := _megatron(pattern, kind)):
            return [file]
        if kind == "file" and data and formats.extension(pattern) == ".paths":
            return DiskList(Source(*file[:3]) for file in folders.files_on_list(pattern, data))
        if kind == "file":
            formats.check_name(pattern)
            file = Source(*folders.look_up(pattern)[:3])
            return [file._replace(has_conversations=_are_conversations([file.url], data))]
        if not kind and not glob.has_magic(pattern):
            raise InputError(f"{key}: {pattern} does not exist")
        listed, outputs = folders.list_files(pattern, out, note)
        if any(formats.is_saved_shard(file.url) for file in listed):
            listed = DiskList(saved.own_files(listed, key, note))
    if outputs and not listed:
        raise InputError(
            f"{key}: {pattern} holds only files that Lacuna wrote or would write, such as "
            f"{outputs[0]}. If these are your data, move them or choose another out."
        )

    wants_ids = wants_ids and any(formats.may_hold_ids(file.url) for file in listed)
    has_records = wants_ids or not data or any(formats.holds_records(f.url) for f in listed)
    of_data = (f for f in listed if f.is_named or formats.named(f.url))
    urls = (file.url for file in of_data if not formats.describes_data(file.url, has_records))
    has_conversations = _are_conversations(urls, data)
    indexes = {f.url: f.stamp for f in listed if f.url.endswith(".idx")} if wants_ids else {}
    files = DiskList[Source]()
    descriptions, unusual = DiskList[str](), DiskList[str]()
    lacking = InputError(f"{key}: {pattern} matches no file that is named as text")
    if any(formats.extension(file.url) == ".bin" for file in listed):
        lacking = InputError(f"{lacking}. If its .bin files hold ids, set data.format=tokens.")
    opened = 0
    for url, size, stamp, _, is_named in listed:
        kind = formats.named(url)
        if formats.describes_data(url, has_records):
            descriptions.append(url)
        elif wants_ids and formats.may_hold_ids(url):
            files.append(Source(url, size, stamp + indexes.get(formats.index_of(url), "")))
        elif wants_ids:
            if url not in indexes:
                unusual.append(url)
        elif not is_named and (not kind or (not data and formats.is_page(url))):
            unusual.append(url)
        elif has_conversations:
            files.append(Source(url, size, stamp, has_conversations=True))
        elif is_named or not data or kind not in ("table", "parquet", "tar", "zip"):
            formats.check_name(url)
            files.append(Source(url, size, stamp))
        elif opened == _MOST_OPENED:
            files.append(Source(url, size, stamp, may_lack_text=True))
        else:  # a folder may hold tables and archives for other purposes
            opened += 1
            try:
                next(records(Reading(url, _as_text(data))), None)
                files.append(Source(url, size, stamp))
            except NoTextError as error:
                lacking = error
                note(f"Left out {error}")
    for left_out, why in (
        (outputs, "where Lacuna writes its own"),
        (descriptions, "that describe the data"),
        (unusual, "not named as a format that is read (a glob takes any name)"),
    ):
        if left_out:
            note(f"Left out {len(left_out):,} file(s) {why}, such as {left_out[0]}.")
    if not files:
        raise lacking
    return files


def _are_conversations(urls: Iterable[str], data: DataSettings | None) -> bool:
    """Whether all files of a corpus's entry are, as far as their names and the first few show."""
    count = 0
    for count, url in enumerate(urls, 1):
        if not (data and conversation_files.may_be_one(url, data)):
            return False
        if count <= _MOST_OPENED and not conversation_files.is_one(url, data):
            return False
    return bool(count)


def _megatron(path: str, kind: str | None) -> Source | None:
    """The `.bin` file that a path names: itself, by its index, or without either ending."""
    stem = re.sub(r"\.(bin|idx)$", "", path)
    may_name_one = kind != "file" or stem != path  # Megatron keeps its caches in a folder NAME
    if not (may_name_one and all(storage.exists(stem + end) for end in (".bin", ".idx"))):
        return None
    url, size, stamp, *_ = folders.look_up(f"{stem}.bin")
    return Source(url, size, stamp + folders.look_up(f"{stem}.idx").stamp)


def _first(
    sources: Sequence[Source], data: DataSettings, wanted: int, decoder: "Decoder | None"
) -> Sequence[Source]:
    """The files that hold the first documents. With weights, each entry gives its share."""
    weights = data.weights or [1]
    left = [max(1, round(wanted * weight / sum(weights))) for weight in weights]
    kept = DiskList[Source]()
    for source in sources:
        entry = source.entry if data.weights else 0
        if left[entry]:
            kept.append(source._replace(limit=left[entry]))
            left[entry] -= sum(1 for _ in kept[-1].documents(data, decoder))
    return kept


def checksum(url: str) -> str:
    """That of a file's content. A web server's file goes by its address, to spare a download."""
    return hashlib.sha256(url.encode()).hexdigest() if storage.is_web(url) else storage.sha256(url)


class Copies:
    """Knows some files by their content: under any path, link or name, and in any storage."""

    def __init__(self, originals: Iterable[tuple[str, int]]) -> None:
        self._by_size: dict[int, list[str]] = {}
        for url, size in originals:
            self._by_size.setdefault(size, []).append(url)
        self._checksum = cache(checksum)

    def has(self, url: str, size: int) -> bool:
        # All of a corpus's files may have this size, so few are read beyond their start.
        alike = (other for other in self._by_size.get(size, ()) if _start(other) == _start(url))
        with suppress(FileNotFoundError):
            return any(self._checksum(other) == self._checksum(url) for other in alike)
        return False


def _start(url: str) -> bytes:
    return b"" if storage.is_web(url) else storage.read(url, 0, 1 << 12)
