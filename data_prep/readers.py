"""The documents of one file: text or JSON Lines, plain or gzip."""

import codecs
import gzip
import io
import json
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from data_prep import storage
from data_prep.errors import InputError
from data_prep.settings import DataSettings

MAX_DOCUMENT_CHARS = 1 << 24
"""A text file's document is cut at the first line end past this, to bound memory."""

Lines = Iterable[tuple[int, str]]

_JSON = {".jsonl", ".ndjson", ".json"}
_TEXT = {".txt", ".text", ".md", ".rst", ""}
_UNREAD = re.compile(r"\.(csv|tsv|parquet|arrow|tar|tgz|zip|zstd?|bz2|xz|pdf|docx?|xlsx?|wet)")
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def _extension(url: str) -> str:
    name = url.partition("?")[0] if url.startswith(("http://", "https://")) else url
    return posixpath.splitext(name.lower().removesuffix(".gz"))[1]


def is_usual(url: str) -> bool:
    """Whether a file that was only found in a folder is taken for part of the corpus."""
    return _extension(url) in _JSON | _TEXT


def check_format(url: str) -> None:
    if _UNREAD.fullmatch(_extension(url)):
        raise InputError(
            f"{url}: {_extension(url)} files cannot be read. "
            "Convert it to text or JSON Lines, plain or gzip."
        )


def documents(url: str, data: DataSettings) -> Iterator[str]:
    """A file's documents in order, without those that are only white space."""
    lines = _lines(url, data.encoding)
    if _extension(url) in _JSON:
        texts = _json_texts(url, lines, data.text_field)
    else:
        texts = _plain_texts(lines, data.text_unit)
    return (text for text in texts if text and not text.isspace())


def _lines(url: str, encoding: str) -> Lines:
    """Numbered lines. Only LF, CRLF and CR end one: U+2028 and its kin are text."""
    fs, path = storage.resolve(url)
    try:
        with ExitStack() as stack:
            # A web server need not serve ranges, so its files are read as streams.
            options = {"block_size": 0} if url.startswith(("http://", "https://")) else {}
            raw = stack.enter_context(fs.open(path, "rb", **options))
            stream = io.BufferedReader(_Raw(raw), 1 << 20)
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = io.BufferedReader(_Raw(gzip.GzipFile(fileobj=stream)), 1 << 20)
            head = stream.peek(4)
            encoding = next((e for mark, e in _MARKS.items() if head.startswith(mark)), encoding)
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            for number, line in enumerate(text, 1):
                if "\0" in line or not _is_unicode(line):
                    raise InputError(
                        f"{url}, line {number}: this is not {encoding} text. If it is text, set "
                        "data.encoding, for example to cp1252 or utf-16-le."
                    )
                yield number, line.removeprefix("\ufeff")  # on any line: files get joined
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{url} is cut off or damaged: {error}") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {url}: {error}") from None


class _Raw(io.RawIOBase):
    """Any readable file, as one that `BufferedReader` can peek into."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._file.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _plain_texts(lines: Lines, unit: str) -> Iterator[str]:
    held: list[str] = []
    chars = 0

    def take() -> str:
        nonlocal chars
        text, chars = "".join(held), 0
        held.clear()
        return text if unit == "file" else text.removesuffix("\n")

    for _, line in lines:
        if unit == "block" and line.isspace():
            yield take()
            continue
        held.append(line)
        chars += len(line)
        if unit == "line" or chars > MAX_DOCUMENT_CHARS:
            yield take()
    yield take()


def _json_texts(url: str, lines: Lines, field: str) -> Iterator[str]:
    for number, line in lines:
        if not line or line.isspace():
            continue
        try:
            yield _json_text(line, field)
        except ValueError as error:
            raise InputError(f"{url}, line {number}: {error}") from None


def _json_text(line: str, field: str) -> str:
    try:
        record = json.loads(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"broken JSON at column {error.colno} ({error.msg.removesuffix(' at')}). "
            "Each line must hold one whole JSON object."
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply. Mend or remove the line.") from None
    if not isinstance(record, dict):
        raise ValueError(f'each line must hold one JSON object, like {{"{field}": "..."}}.')
    if field not in record:
        fields = ", ".join(map(repr, list(record)[:10])) or "none"
        raise ValueError(f"no field {field!r}; it has {fields}. Set data.text_field.")
    text = record[field]
    if not isinstance(text, str):
        raise ValueError(
            f"the field {field!r} holds {json.dumps(text)[:40]}, not a string. "
            "Mend the line or set data.text_field."
        )
    if not _is_unicode(text):
        raise ValueError("the text holds half of a surrogate pair. Mend or remove the line.")
    return text
