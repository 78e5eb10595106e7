"""Bytes as lines, and the documents of plain text."""

import codecs
import io
from collections.abc import Iterator

from data_prep.errors import InputError
from data_prep.readers.base import HEAD_BYTES, Reading, Record, Stream, is_unicode

MAX_DOCUMENT_CHARS = 1 << 24
"""A longer document of a text file becomes several, to bound memory."""

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_PUNCTUATION = "\u2018\u2019\u201c\u201d\u2022\u2013\u2014\u2026\xa0".encode("cp1252")
"""Quotes, dashes and their kin, which Windows' code pages share."""


def find_encoding(head: bytes, reading: Reading) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if reading.data.encoding != "auto":
        return reading.data.encoding
    if b"\0" not in head[:4096]:
        sample = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
        sound = sample.encode(errors="ignore").decode()
        # A few bad bytes among good UTF-8 are damage, and not another encoding.
        if len(sample) - len(sound) <= len(sound) - len(sound.encode("ascii", "ignore")):
            return "utf-8"
        head = b"".join(line for line in head.splitlines(keepends=True) if not line.isascii())
    reading.found["guessed"] = encoding = _guess(head, reading.url)
    return encoding


def _guess(sample: bytes, url: str) -> str:
    import chardet

    if b"\0" not in sample and sample.translate(None, _PUNCTUATION).isascii():
        return "cp1252"  # no letter tells the language, so chardet's guess would be chance
    guesses = chardet.detect_all(sample[: 1 << 16], ignore_threshold=True)
    odds = {codecs.lookup(g["encoding"]).name: g["confidence"] for g in guesses if g["encoding"]}
    best = max(odds, key=odds.__getitem__, default=None)
    if best and odds.get("cp1252", 0) >= 0.75 * odds[best]:
        return "cp1252"  # far more common than the others that fit as well
    if best and odds[best] >= 0.1:
        return best
    raise InputError(
        f"{url} is not UTF-8 text, and its encoding cannot be told. If it is text, set "
        "data.encoding, for example to cp1252 or utf-16-le."
    )


def decoded(stream: Stream, encoding: str) -> io.TextIOWrapper:
    """Only LF, CRLF and CR end a line: U+2028 and its kin are text."""
    file = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    file._CHUNK_SIZE = HEAD_BYTES  # type: ignore[attr-defined]  # each is one read of the storage
    return file


def undecodable(text: str, encoding: str) -> str | None:
    if "\0" in text or not is_unicode(text):
        return (
            f"this is not {encoding} text. If it is text, set data.encoding, for example to "
            "cp1252 or utf-16-le."
        )
    return None


def lines(file: io.TextIOWrapper, reading: Reading, most: int, cut: bool) -> Iterator[Record]:
    """A line above `most` characters is a bad record, unless it may be `cut` into several."""
    number = 1
    while line := file.readline(most):
        if len(line) == most and not cut and not line.endswith("\n"):
            yield Record(number, line[:1000], too_large(most))
            while line and not line.endswith("\n"):
                line = file.readline(1 << 20)
        else:  # a byte-order mark may stand on any line: files get joined
            yield Record(number, line.removeprefix("\ufeff"), undecodable(line, file.encoding))
        number += line.endswith("\n")
    reading.lines = number - 1


def too_large(most: int) -> str:
    return f"the record is longer than data.max_record_chars={most}. Split it, or raise that."


def read(file: io.TextIOWrapper, reading: Reading) -> Iterator[Record]:
    if reading.names:
        yield from lines(file, reading, reading.data.max_record_chars, cut=False)
        return
    unit = "line" if reading.everything else reading.data.text_unit
    held: list[str] = []
    first = chars = 0

    def take() -> Iterator[Record]:
        nonlocal chars
        text, chars = "".join(held), 0
        held.clear()
        if text and not text.isspace():
            yield Record(first, text if unit == "file" else text.removesuffix("\n"))

    for line in lines(file, reading, MAX_DOCUMENT_CHARS, cut=True):
        if line.problem:
            yield line
        elif unit == "block" and line.text.isspace():
            yield from take()
        else:
            first = first if held else line.number
            held.append(line.text)
            chars += len(line.text)
            if unit == "line" or chars >= MAX_DOCUMENT_CHARS:
                yield from take()
    yield from take()
