"""Which format a file has, by its content and its name."""

import io
import json
import posixpath
import re
from contextlib import suppress

from data_prep.errors import InputError
from data_prep.readers import files
from data_prep.readers.base import HEAD_BYTES, Reading, find_name

_NAMED = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ""], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".tar", ".tgz", ".txz", ".tbz2", ".tzst"], "tar"),
    **{".json": "json", ".wet": "wet", ".zip": "zip"},
}
_MARKED = {
    rb"PAR1\x15|PAR1\x00": "parquet",
    rb"PK(\x03\x04|\x05\x06)": "zip",
    rb"WARC/\d\.\d+\r?\n": "wet",
    rb"(?s).{257}ustar(\x00|  \x00)": "tar",
}
_UNREAD = re.compile(r"\.(arrow|feather|7z|rar|lz4|pdf|rtf|epub|od[st]|docx?|xlsx?)")
_PACKED = re.compile(r"(\.(gz|gzip|zstd?|bz2|xz))+$")


def extension(url: str) -> str:
    name = url.partition("?")[0] if files.is_web(url) else url
    return posixpath.splitext(_PACKED.sub("", name.lower()))[1]


def is_usual(url: str) -> bool:
    """Whether a file that was only found in a folder or archive is taken for part of the corpus."""
    return extension(url) in _NAMED


def may_lack_text(url: str) -> bool:
    return _NAMED.get(extension(url)) in ("table", "parquet", "tar", "zip")


def check_name(url: str) -> None:
    if _UNREAD.fullmatch(extension(url)):
        raise InputError(
            f"{url}: {extension(url)} files cannot be read. "
            "Convert it to text, JSON Lines, CSV or Parquet."
        )


def binary(name: str, head: bytes, reading: Reading) -> str | None:
    """The format, if it is one that is not decoded as a whole."""
    for mark, kind in _MARKED.items():
        if re.match(mark, head):
            return kind
    given = reading.data.format
    kind = _NAMED.get(extension(name), "text") if given == "auto" else given
    if kind in _MARKED.values() and head and kind != "tar":
        raise InputError(f"{reading.url} is damaged, or is not a {kind} file. Set data.format.")
    return "tar" if kind == "tar" and head else None


def sample_of(head: bytes, encoding: str) -> str:
    """The start of a text, up to a line's end."""
    sample = io.TextIOWrapper(io.BytesIO(head), encoding, "replace").read().removeprefix("\ufeff")
    return sample if len(head) < HEAD_BYTES else sample[: sample.rfind("\n") + 1 or None]


def textual(name: str, sample: str, reading: Reading) -> str:
    if (given := reading.data.format) != "auto":
        return "table" if given in ("csv", "tsv") else given
    kind, field = _NAMED.get(extension(name), "text"), reading.data.text_field
    first, _, rest = sample.lstrip().partition("\n")
    record = None
    with suppress(ValueError, RecursionError):
        record = json.loads(first)
    if reading.names and (kind == "json" or (kind == "text" and isinstance(record, dict))):
        return "json"
    if reading.names and kind == "text":
        cells = first.casefold().split("\t")
        named = any(name.casefold() in cells for name in reading.names if not name.isdecimal())
        return "table" if named else kind
    if kind in ("json", "jsonl"):
        is_array = first.startswith("[") and not (record and rest.strip() and kind == "jsonl")
        return "json" if is_array or first.strip() == "{" else "jsonl"
    if kind == "text" and extension(name) not in (".md", ".rst"):
        if isinstance(record, dict) and find_name(field, list(record)) is not None:
            return "jsonl"
        # A spreadsheet's "Unicode text" is a table that is named .txt.
        if "\t" in first and field.casefold() in first.casefold().split("\t"):
            return "table"
    return kind


def is_packed(url: str) -> bool:
    """By its name."""
    return bool(_PACKED.search(url.lower())) or extension(url) in (".zip", ".tgz", ".parquet")
