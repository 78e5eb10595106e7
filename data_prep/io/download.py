"""Reads a web server's file as a stream, and goes on where a connection has broken off."""

from contextlib import suppress
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage

_SKIPPED_AT_ONCE = 1 << 20
_PARTIAL_CONTENT = 206


class Download:
    def __init__(self, url: str) -> None:
        self._url = url
        self._file: Any = None
        self._offset = 0
        self._first_headers: Any = None
        storage.call(url, self._open)

    def read(self, size: int) -> bytes:
        def attempt(fs: Any, path: str) -> bytes:
            try:
                if not self._file:
                    self._open(fs, path)
                return self._file.read(size)
            except Exception:
                self.close()
                raise

        chunk = storage.call(self._url, attempt)
        self._offset += len(chunk)
        return chunk

    def _open(self, fs: Any, path: str) -> None:
        # A range would count the bytes as they are sent, and not as they are read.
        takes_range = self._offset and "Content-Encoding" not in self._first_headers
        options = {"headers": {"Range": f"bytes={self._offset}-"}} if takes_range else {}
        self._file = fs.open(path, "rb", block_size=0, **options)
        response = self._file.r
        self._first_headers = self._first_headers or response.headers
        stamps = ("ETag", "Last-Modified")
        if any(response.headers.get(name) != self._first_headers.get(name) for name in stamps):
            raise InputError(f"{self._url} has changed while it was being read")
        left = 0 if response.status == _PARTIAL_CONTENT else self._offset
        while left and (skipped := self._file.read(min(left, _SKIPPED_AT_ONCE))):
            left -= len(skipped)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(Exception):  # its connection may be broken
                file.close()
