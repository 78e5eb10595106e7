"""Opens a local or remote file as a stream of bytes, and decompresses it."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

from data_prep.errors import InputError
from data_prep.io import scratch, storage
from data_prep.io.download import Download
from data_prep.readers.base import HEAD_BYTES, Stream

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError)
_LONG_WINDOWS: Any = {zstd.DecompressionParameter.window_log_max: 31}
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": lambda file: zstd.ZstdFile(file, options=_LONG_WINDOWS),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
}
REMOTE_READ = 1 << 23
MAX_RATIO = 500
FREE_BYTES = 1 << 27
"""Only so many bytes in a row may be compressed by more than `MAX_RATIO`."""


class _Raw(io.RawIOBase):
    """Wraps a file so that each read is filled, and `BufferedReader` can peek at a whole head."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.bytes_read

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (chunk := self._file.read(len(buffer) - filled)):
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        self.bytes_read += filled
        return filled


class _Unpacking:
    """Decompresses a file. Where it expands too much, reads ahead to refuse it at once."""

    def __init__(self, packed: Stream, decompressor: Callable[[Any], Any], url: str) -> None:
        self._packed = _Raw(packed)
        self._file = decompressor(self._packed)
        self._url = url
        self._ahead = io.BytesIO()

    def read(self, size: int) -> bytes:
        return self._ahead.read(size) or self._read_ahead().read(size)

    def _read_ahead(self) -> io.BytesIO:
        self._ahead = io.BytesIO()
        self._file.peek(1)  # so that what the decompressor buffers is not counted
        start = self._packed.bytes_read
        while self._ahead.write(self._file.read(HEAD_BYTES)):
            packed = self._packed.bytes_read - start
            if self._ahead.tell() <= MAX_RATIO * packed:
                break
            check_ratio(self._url, packed, self._ahead.tell())
        self._ahead.seek(0)
        return self._ahead


def check_ratio(url: str, packed: int, unpacked: int) -> None:
    """Refuse a decompression bomb."""
    if unpacked > max(FREE_BYTES, MAX_RATIO * packed):
        raise InputError(
            f"{url} unpacks to more than {MAX_RATIO} times its size, which is the limit above "
            f"{FREE_BYTES >> 20} MiB. It only repeats itself. If that is meant, unpack it first."
        )


class _Range(io.RawIOBase):
    """A range of a file's bytes, read by requests that are retried through an outage."""

    def __init__(self, url: str, start: int, end: int) -> None:
        self._url = url
        self._start = self._at = start
        self._end = end
        self._most = HEAD_BYTES
        """The first request is small, since it may be the only one."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (self._start, self._at, self._end)[whence]
        return self._at - self._start

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + min(len(buffer), self._most), self._end)
        self._most = REMOTE_READ
        chunk = storage.read(self._url, self._at, end) if self._at < end else b""
        buffer[: len(chunk)] = chunk
        self._at += len(chunk)
        return len(chunk)


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def buffered(file: Any) -> Stream:
    return io.BufferedReader(_Raw(file), HEAD_BYTES)


@contextmanager
def opened(url: str, start: int = 0, end: int | None = None) -> Iterator[Stream]:
    if is_web(url):  # a web server need not serve ranges, so its files are read as streams
        with closing(Download(url)) as file:
            yield buffered(file)
    else:
        part = _Range(url, start, storage.size(url) if end is None else end)
        yield io.BufferedReader(part, HEAD_BYTES if storage.is_local(url) else REMOTE_READ)


def head_of(stream: Stream) -> bytes:
    return stream.peek(HEAD_BYTES)[:HEAD_BYTES]


def compression(head: bytes) -> Callable[[Any], Any] | None:
    return next((kind for mark, kind in _COMPRESSIONS.items() if re.match(mark, head)), None)


def unpacked(stream: Stream, url: str = "the file") -> Stream:
    """Decompressed by its content, not its name. Files joined with `cat` are read whole."""
    for _ in range(3):
        kind = compression(head_of(stream))
        if not kind:
            break
        stream = buffered(_Unpacking(stream, kind, url))
    return stream


def expansion(url: str) -> float:
    """The bytes that each byte of a file's start unpacks to."""
    with opened(url) as stream:
        kind = compression(head_of(stream))
        if not kind:
            return 1
        packed = _Raw(stream)
        return len(kind(packed).read(4 * HEAD_BYTES)) / packed.bytes_read


@contextmanager
def seekable(stream: Stream) -> Iterator[BinaryIO]:
    """The stream itself, or a temporary copy if it cannot seek."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile(dir=scratch.own()) as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy
