"""Tells a file's format from its content and its name."""

import io
import posixpath
import re
from typing import NamedTuple

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.readers import text
from data_prep.readers.base import HEAD_BYTES, NoIdsError, Reading

_NAMED = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst", ""], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".tar", ".tgz", ".txz", ".tbz2", ".tzst"], "tar"),
    **{".json": "json", ".wet": "wet", ".warc": "wet", ".zip": "zip"},
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
}
_GIVEN = {"csv": "table", "tsv": "table", "warc": "wet"}
"""The values of `data.format` that share a reader with another."""
_MARKED = {
    rb"PAR1\x15|PAR1\x00": "parquet",
    rb"ARROW1\x00\x00|(?s:\xff{4}...\x00.\x00\x00\x00)": "arrow",
    rb"PK(\x03\x04|\x05\x06)": "zip",
    rb"WARC/\d\.\d+\r?\n": "wet",
    rb"(?s).{257}ustar(\x00|  \x00)": "tar",
}
_UNREAD = re.compile(r"\.(7z|rar|lz4|pdf|rtf|epub|od[st]|docx?|xlsx?)")
_SAVED = re.compile(r"data-\d+-of-\d+\.arrow")
"""The files of `save_to_disk`. Other Arrow files beside them are caches of the same rows."""
_PACKED = re.compile(r"(\.(gz|gzip|zstd?|bz2|xz))+$")
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant|state)\.json"
    r"|_success|_metadata|_common_metadata|dummy_data\.zip|cache-[0-9a-f]{16}\w*\.arrow"
)
_README = re.compile(r"(readme|licen[sc]e|copying|citation)(\.(md|txt|rst))?")
_POINTERS = (b"version https://git-lfs.github.com/spec/", b"/annex/objects/")
_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_JSON = re.compile(r'\s*(\[\s*\{|\{[ \t]*\n)\s*"[^"]*"\s*:')
"""The start of an array of objects, or of an object that spans several lines."""


class Format(NamedTuple):
    kind: str
    encoding: str = ""
    """Of a format that is decoded as a whole: text, table, jsonl or json."""
    sample: str = ""
    """The start of its text, up to a line's end."""


def extension(url: str) -> str:
    """The one before any of compression, in lower case."""
    return posixpath.splitext(_PACKED.sub("", _name(url)))[1]


def _name(url: str) -> str:
    """The file's own, in lower case and without a web address's query."""
    return posixpath.basename(url.partition("?")[0] if storage.is_web(url) else url).lower()


def named(url: str) -> str | None:
    """The format that a file's name stands for, if it is one that is read."""
    return "arrow" if is_saved_shard(url) else _NAMED.get(extension(url))


def is_saved_shard(url: str) -> bool:
    return bool(_SAVED.fullmatch(_name(url)))


def may_hold_ids(url: str) -> bool:
    return extension(url) in (".bin", ".arrow") or named(url) in ("jsonl", "json", "parquet")


def index_of(url: str) -> str:
    """Where Megatron-LM has the index of a `.bin` file."""
    return re.sub(r"(?i)\.bin(\.\w+)?(?=$|\?)", ".idx", url, count=1)


def is_page(url: str) -> bool:
    return extension(url) == ".warc" or named(url) == "html"


def holds_records(url: str) -> bool:
    return named(url) not in ("text", None)


def is_packed(url: str) -> bool:
    """Whether its name says that a file is compressed."""
    return bool(_PACKED.search(_name(url))) or extension(url) in (".zip", ".tgz", ".parquet")


def may_be_split(url: str) -> bool:
    """Whether its name leaves it possible that several workers read parts of it."""
    is_whole = storage.is_web(url) or _PACKED.search(_name(url))
    return not is_whole and named(url) in (None, "text", "jsonl", "json", "parquet")


def describes_data(url: str, among_records: bool) -> bool:
    """Whether a file is a data set's metadata. Among plain text, a README is a document."""
    name = _name(url)
    return bool(_METADATA.fullmatch(name) or (among_records and _README.fullmatch(name)))


def check_name(url: str) -> None:
    if _UNREAD.fullmatch(extension(url)):
        raise InputError(
            f"{url}: {extension(url)} files cannot be read. "
            "Convert it to text, JSON Lines, CSV or Parquet."
        )


def check_pointer(head: bytes, url: str) -> None:
    if head.startswith(_POINTERS) and len(head) < 1024:
        raise InputError(
            f"{url} is a Git LFS or git-annex pointer, and not the data that it stands for. "
            "Fetch that with `git lfs pull` or `git annex get`."
        )


def detect(name: str, head: bytes, reading: Reading) -> Format:
    """The format of a file that is not empty, from its first bytes once it is decompressed."""
    check_pointer(head, reading.url)
    found = _detect(name, head, reading)
    if reading.reads_ids and found.kind not in ("parquet", "arrow", "jsonl", "json"):
        raise NoIdsError(
            f"{reading.url} holds no ids. data.format=tokens reads .bin files, and a column of "
            "ids in Parquet, Arrow or JSON Lines."
        )
    return found


def _detect(name: str, head: bytes, reading: Reading) -> Format:
    for mark, marked in _MARKED.items():
        if re.match(mark, head):
            return Format(marked)
    given = "auto" if reading.reads_ids else reading.data.format
    usual = named(name) or ("arrow" if extension(name) in (".arrow", ".feather") else "text")
    kind = usual if given == "auto" else _GIVEN.get(given, given)
    if given == reading.data.encoding == "auto" and extension(name) == ".bin" and b"\0" in head:
        raise InputError(f"{reading.url} is no text. If it holds ids, set data.format=tokens.")
    if kind in ("tar", "html"):  # an old tar has no mark
        return Format(kind)
    if kind in _MARKED.values():
        raise InputError(f"{reading.url} is damaged, or is not a {kind} file. Set data.format.")
    encoding = text.find_encoding(head, reading)
    sample = io.TextIOWrapper(io.BytesIO(head), encoding, "replace").read().removeprefix("\ufeff")
    sample = sample if len(head) < HEAD_BYTES else sample[: sample.rfind("\n") + 1 or None]
    kind = _by_content(kind, extension(name), sample, reading) if given == "auto" else kind
    return Format(kind, encoding, sample)


def _by_content(kind: str, extension: str, sample: str, reading: Reading) -> str:
    """The format of a text whose name says that it is of this `kind`."""
    lines = [line for line in sample.lstrip().split("\n", 20)[:20] if line.strip()] or [""]
    if kind == "text" and (reading.names or extension not in (".md", ".rst")):
        kind = _of_unnamed(sample, lines, bool(extension), reading)
    if kind == "jsonl" or (kind == "json" and not reading.names):
        first = lines[0].rstrip()
        is_one_of_many = kind == "jsonl" and len(lines) > 1 and first.endswith("]")
        is_array = first.startswith("[") and not is_one_of_many
        return "json" if is_array or first == "{" else "jsonl"
    return kind


def _of_unnamed(sample: str, lines: list[str], has_extension: bool, reading: Reading) -> str:
    """The format of a file whose name says that it is text, or says nothing."""
    wanted = {name.casefold() for name in reading.names or [reading.wanted]}
    objects = [line for line in lines if _OBJECT.match(line)]
    has_field = any(f'"{name}"' in lines[0].casefold() for name in wanted)
    if 2 * len(objects) > len(lines) or (has_field and _OBJECT.match(lines[0])):
        return "jsonl"
    if _JSON.match(sample):
        return "json"
    # A spreadsheet's "Unicode text" is a table that is named .txt.
    cells = re.split("\t" if has_extension else "[\t,;]", lines[0].casefold())
    is_header = any(cell in wanted and not cell.isdecimal() for cell in cells)
    return "table" if is_header and (len(cells) > 1 or reading.names) else "text"
