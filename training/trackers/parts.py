"""A file of lines and the parts that go on from it, read as one and never held whole.

The parts of `NAME` are `NAME.parts/OFFSET.jsonl`, where `OFFSET` counts the bytes before a part.
"""

import re
from collections.abc import Iterator

from data_prep.io import ranges, storage

_CHUNK_BYTES = 1 << 20
_TAIL_BYTES = 16 << 10


def folder_of(url: str) -> str:
    return f"{url}.parts"


def part_at(url: str, offset: int) -> str:
    return storage.join(folder_of(url), f"{offset:012d}.jsonl") if offset else url


def listed(url: str) -> dict[int, int]:
    """The offset and the size of each part, in order."""
    sizes = sorted(storage.sizes(folder_of(url)).items())
    return {int(name[:12]): size for name, size in sizes if re.fullmatch(r"\d{12}\.jsonl", name)}


class Joined:
    def __init__(self, url: str) -> None:
        self._url = url
        self._look()
        self.size = self._spans[-1][1].stop

    def _look(self) -> None:
        parts = listed(self._url)  # first, since a writer deletes them once the file holds them
        end = storage.size(self._url) if storage.exists(self._url) else 0
        self._spans = [(0, range(end))]
        for offset, size in parts.items():
            if offset <= end < offset + size:
                self._spans.append((offset, range(end, offset + size)))
                end = offset + size

    def read(self, start: int, stop: int) -> bytes:
        try:
            return self._read(start, stop)
        except FileNotFoundError:
            self._look()
            return self._read(start, stop)

    def _read(self, start: int, stop: int) -> bytes:
        requests = []
        for offset, span in self._spans:
            low, high = max(start, span.start), min(stop, span.stop)
            if low < high:
                requests.append((part_at(self._url, offset), low - offset, high - offset))
        return b"".join(ranges.each(lambda request: storage.read(*request), requests, self._url))

    def chunks(self, stop: int) -> Iterator[bytes]:
        for start in range(0, stop, _CHUNK_BYTES):
            yield self.read(start, min(start + _CHUNK_BYTES, stop))

    def copy(self, target: str, stop: int) -> None:
        """Write its first bytes as one file, which may take its own place."""
        with storage.writing(target) as path, open(path, "wb") as file:
            file.writelines(self.chunks(stop))

    def lines(self) -> Iterator[bytes]:
        rest = b""
        for chunk in self.chunks(self.size):
            *whole, rest = (rest + chunk).split(b"\n")
            yield from whole
        yield rest

    def lines_backwards(self) -> Iterator[tuple[int, bytes]]:
        """Each line with its line break, after the offset at which it ends."""
        start = end = self.size
        rest, size = b"", _TAIL_BYTES
        while start:
            stop, start = start, max(0, start - size)
            size = min(2 * size, _CHUNK_BYTES)
            lines = (self.read(start, stop) + rest).splitlines(keepends=True)
            rest = lines.pop(0) if start and lines else b""
            for line in reversed(lines):
                yield end, line
                end -= len(line)
