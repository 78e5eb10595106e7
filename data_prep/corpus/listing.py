"""The parts of a corpus, in a work file from which each worker reads only its own."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import accumulate, groupby
from operator import attrgetter

import numpy as np

from data_prep.io import storage
from data_prep.io.secrets import hidden
from data_prep.readers.sources import Source

_GATHERED_BYTES = 1 << 22
_after_url = attrgetter(*(field.name for field in fields(Source)[1:]))

Part = list[tuple[int, Source]]
"""The sources that one worker reads, each with the number of its file."""


@dataclass(frozen=True)
class Listing:
    """The file has a table of offsets and sizes, and then a line of JSON for each part."""

    url: str
    parts: int
    size: int
    secret_urls: dict[int, str]
    """The URLs that hold a password or a signature, which must not be stored."""

    @classmethod
    def write(cls, url: str, sources: list[Source]) -> "Listing":
        secret: dict[int, str] = {}

        def rows() -> Iterator[tuple[object, ...]]:
            for file, (url, spans) in enumerate(groupby(sources, attrgetter("url"))):
                if (shown := hidden(url)) != url:
                    secret[file] = url
                yield from ((file, shown, *_after_url(source)) for source in spans)

        parts, waiting = gathered(sources), rows()
        lines = [json.dumps([next(waiting) for _ in part]).encode() + b"\n" for part in parts]
        offsets = accumulate(map(len, lines), initial=16 * (len(parts) + 1))
        sizes = [sum(source.size for source in part) for part in parts]
        table = np.array(list(zip(offsets, [*sizes, 0], strict=True)), "<u8")
        storage.write(url, b"".join([table.tobytes(), *lines]))
        return cls(url, len(parts), sum(sizes), secret)

    def sizes(self) -> list[int]:
        """The bytes of each part."""
        return np.frombuffer(storage.read(self.url, 0, 16 * self.parts), "<u8")[1::2].tolist()

    def part(self, number: int) -> Part:
        table = np.frombuffer(storage.read(self.url, 16 * number, 16 * number + 24), "<u8")
        return self._parse(storage.read(self.url, int(table[0]), int(table[2])))

    def all_parts(self) -> Iterator[Part]:
        return map(self._parse, storage.read(self.url, 16 * (self.parts + 1)).splitlines())

    def _parse(self, line: bytes) -> Part:
        part = []
        for file, url, size, stamp, limit, entry, (start, end), *rest in json.loads(line):
            url = self.secret_urls.get(file, url)
            part.append((file, Source(url, size, stamp, limit, entry, (start, end), *rest)))
        return part


def gathered(sources: list[Source]) -> list[list[Source]]:
    """The sources in groups: small neighbouring files are read by one worker."""
    parts: list[list[Source]] = []
    held = _GATHERED_BYTES
    for source in sources:
        if not parts or held + source.size > _GATHERED_BYTES or source.span[0]:
            parts.append([])
            held = 0
        parts[-1].append(source)
        held += source.size
    return parts
