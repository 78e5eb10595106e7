"""Reads the `.bin` files of Megatron-LM, llm.c and nanoGPT, which hold ids end to end."""

import io
import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.readers import files, formats
from data_prep.readers.base import Reading, Record, Stream

MAX_DOCUMENT_TOKENS = 1 << 22
"""A longer document becomes several, to bound memory."""
_CHUNK_TOKENS = 1 << 17
_SCANNED_TOKENS = 1 << 12
_DOCUMENTS_AT_ONCE = 1 << 14

_LLMC = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
"""The mark and the version of its files for GPT-2 and for Llama 3. The number of ids follows."""
_LLMC_HEADER = 1024
_INDEX = struct.Struct("<9sQBQQ")
"""Megatron's mark, version and type of id, and its numbers of sequences and of document starts."""
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_TEXT = re.compile(rb"[ -~\t\r\n]{64,}")


class _Ids(NamedTuple):
    file: BinaryIO
    header: int
    dtype: np.dtype
    total: int

    def read(self, start: int, end: int) -> np.ndarray:
        self.file.seek(self.header + start * self.dtype.itemsize)
        return np.frombuffer(self.file.read((end - start) * self.dtype.itemsize), self.dtype)


def read(stream: Stream, reading: Reading, start: int, end: int | None) -> Iterator[Record]:
    """Rows of whole documents. Given a range of the file's bytes, only that share of them."""
    url = reading.url
    if formats.is_packed(url):  # by its name, since ids can spell the mark of a compression
        stream = files.unpacked(stream, url)
    with files.seekable(stream) as file:
        size, _ = file.seek(0, io.SEEK_END), file.seek(0)
        head = file.read(1 << 12)
        formats.check_pointer(head, url)

        def share(count: int) -> range:
            return range(count * start // size, count * (end or size) // size) if size else range(0)

        if storage.exists(index := formats.index_of(url)):
            reading.found["format"] = "Megatron-LM"
            listed = _Index(index)
            yield from listed.rows(listed.ids_in(file, size, url), share(listed.documents))
        else:
            find = _of_llmc if head[:8] in _LLMC else _of_nanogpt
            ids = find(file, size, head, reading)
            yield from _between_borders(ids, share(ids.total), reading)


def _check_size(url: str, size: int, ids: _Ids, says: str) -> None:
    """Raise unless the file has as many bytes as its header or its index `says`."""
    width, found = ids.dtype.itemsize, size - ids.header
    if found == ids.total * width:
        return
    listed = f"{says} lists {ids.total:,} ids of {8 * width} bits"
    if ids.total and found in (2 * ids.total, 4 * ids.total, 8 * ids.total):
        raise InputError(
            f"{url} has ids of the wrong width, or is cut off or damaged: {listed}, and it has "
            f"{8 * found // ids.total} bits for each"
        )
    cause = "is cut off" if found < ids.total * width else "is longer than it should be"
    raise InputError(f"{url} {cause}: {listed}, and it has {max(0, found):,} bytes of them")


def _of_llmc(file: BinaryIO, size: int, head: bytes, reading: Reading) -> _Ids:
    reading.found["format"] = "llm.c"
    ids = _Ids(file, _LLMC_HEADER, np.dtype(_LLMC[head[:8]]), int.from_bytes(head[8:12], "little"))
    _check_size(reading.url, size, ids, "its llm.c header")
    return ids


def _of_nanogpt(file: BinaryIO, size: int, head: bytes, reading: Reading) -> _Ids:
    """Nothing in it says how wide its ids are, so they must be as wide as the vocabulary needs."""
    url, pieces = reading.url, reading.tokenizer.size
    if re.search(r"_(document|sentence)\.idx$", index := formats.index_of(url)):
        raise InputError(f"{url} is named as Megatron-LM's files are, and {index} is missing")
    if head[:4] in (mark[:4] for mark in _LLMC):
        raise InputError(f"{url} has llm.c's header, in a version that cannot be read")
    if _TEXT.fullmatch(head):
        raise InputError(f"{url} holds text, and no ids")
    width = 2 if pieces <= 1 << 16 else 4
    reading.found["format"] = f"ids of {8 * width} bits"

    def fits(bytes_each: int) -> bool:
        values = np.frombuffer(head, f"<u{bytes_each}", len(head) // bytes_each)
        return bool(len(values) >= 8 and values.any() and (values < pieces).mean() > 0.9)

    # Wide ids pass for narrow ones with zeros between them, but narrow ones never for wide ones.
    if (seen := next(filter(fits, (8, 4, 2)), width)) != width:
        raise InputError(
            f"{url} has ids of the wrong width: they seem to have {8 * seen} bits. Without a "
            f"header, those of a vocabulary of {pieces:,} must have {8 * width}. Name the "
            f"tokenizer that made the file, or save its ids as uint{8 * width}."
        )
    if size % width:
        raise InputError(f"{url} is cut off: its {size:,} bytes end within a {8 * width}-bit id")
    return _Ids(file, 0, np.dtype(f"<u{width}"), size // width)


def _between_borders(ids: _Ids, own: range, reading: Reading) -> Iterator[Record]:
    """From the first end or start token within `own`, up to the first one after it."""

    def next_border(start: int, end: int) -> int:
        for at in range(start, end, _SCANNED_TOKENS):
            some = ids.read(at, min(at + _SCANNED_TOKENS, end))
            if (found := reading.tokenizer.is_border.take(some, mode="clip")).any():
                return at + int(found.argmax())
        return end

    at = next_border(own.start, own.stop) if own.start else 0
    stop = next_border(own.stop, ids.total) if at < own.stop else at
    while at < stop:
        end = next_border(at + _CHUNK_TOKENS, min(at + MAX_DOCUMENT_TOKENS, stop))
        yield Record(at + 1, "", unit="token", ids=ids.read(at, end))
        at = end


class _Index:
    """Megatron's `.idx`: each sequence's length, then its byte, then each document's sequence."""

    def __init__(self, url: str) -> None:
        self._url, size = url, storage.size(url)
        head = storage.read(url, 0, min(size, 1 << 10))
        formats.check_pointer(head, url)
        if size < _INDEX.size:
            raise InputError(f"{url} is cut off: it has only {size} bytes")
        mark, version, code, self._sequences, self._starts = _INDEX.unpack_from(head)
        if (mark, version) != (b"MMIDIDX\0\0", 1):
            raise InputError(f"{url} is damaged, or is no index of Megatron-LM in version 1")
        if code not in _INDEX_TYPES:
            raise InputError(f"{url} gives its ids the type {code}, which is no whole number")
        if size < _INDEX.size + 12 * self._sequences + 8 * self._starts:
            raise InputError(f"{url} is cut off: it lacks some of its {self._sequences:,} entries")
        self._dtype = np.dtype(_INDEX_TYPES[code])
        self.documents = self._starts - 1 if self._starts > 1 else self._sequences
        """If its writer has marked none, each sequence is one."""

    def _table(self, offset: int, dtype: str, first: int, end: int) -> np.ndarray:
        low, high = (_INDEX.size + offset + np.dtype(dtype).itemsize * n for n in (first, end))
        return np.frombuffer(storage.read(self._url, low, high), dtype).astype(np.int64)

    def _edges(self, first: int, end: int) -> np.ndarray:
        """The token at which each of these sequences starts, and that at which the last ends."""
        lengths = self._table(0, "<i4", first, end)
        offsets = self._table(4 * self._sequences, "<i8", first, end)
        width = self._dtype.itemsize
        if min(lengths.min(), offsets[0]) < 0 or (np.diff(offsets) != width * lengths[:-1]).any():
            raise InputError(
                f"{self._url} is damaged, or has ids of the wrong width: its offsets do not fit "
                f"its lengths at {8 * width} bits for each id"
            )
        return offsets[0] // width + np.append(0, lengths.cumsum())

    def ids_in(self, file: BinaryIO, size: int, url: str) -> _Ids:
        count = self._sequences
        total = int(self._edges(max(0, count - 2), count)[-1]) if count else 0
        ids = _Ids(file, 0, self._dtype, total)
        _check_size(url, size, ids, self._url)
        return ids

    def rows(self, ids: _Ids, own: range) -> Iterator[Record]:
        for first in own[::_DOCUMENTS_AT_ONCE]:
            end = min(first + _DOCUMENTS_AT_ONCE, own.stop)
            starts = np.arange(first, end + 1)
            if self._starts > 1:
                starts = self._table(12 * self._sequences, "<i8", first, end + 1)
            low, high = starts[[0, -1]].tolist()
            is_whole = (first or not low) and (end < self.documents or high == self._sequences)
            if not (is_whole and 0 <= low <= high <= self._sequences and min(np.diff(starts)) >= 0):
                raise InputError(f"{self._url} is damaged: its documents do not fit its sequences")
            edges = self._edges(low, high)[starts - low].tolist() if high > low else []
            for number, (start, stop) in enumerate(pairwise(edges), first + 1):
                for at in range(start, stop, MAX_DOCUMENT_TOKENS):
                    row = ids.read(at, min(at + MAX_DOCUMENT_TOKENS, stop))
                    yield Record(number, "", unit="document", ids=row)
