"""The parts of a corpus, in a work file from which each worker reads only its own."""

import json
from dataclasses import astuple, dataclass, replace
from itertools import accumulate

import numpy as np

from data_prep.io import storage
from data_prep.io.secrets import hidden
from data_prep.readers.sources import Source

_GATHERED_BYTES = 1 << 22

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
        files = {file: n for n, file in enumerate(dict.fromkeys(source.url for source in sources))}
        parts = gathered(sources)
        lines = [
            json.dumps([(files[s.url], hidden(s.url), *astuple(s)[1:]) for s in part]) + "\n"
            for part in parts
        ]
        offsets = accumulate(map(len, lines), initial=16 * (len(parts) + 1))
        sizes = [sum(source.size for source in part) for part in parts]
        table = np.array(list(zip(offsets, [*sizes, 0], strict=True)), "<u8")
        storage.write(url, table.tobytes() + "".join(lines).encode())
        secret = {number: file for file, number in files.items() if hidden(file) != file}
        return cls(url, len(parts), sum(sizes), secret)

    def sizes(self) -> list[int]:
        """The bytes of each part."""
        return np.frombuffer(storage.read(self.url, 0, 16 * self.parts), "<u8")[1::2].tolist()

    def part(self, number: int) -> Part:
        table = np.frombuffer(storage.read(self.url, 16 * number, 16 * number + 24), "<u8")
        return self._parse(storage.read(self.url, int(table[0]), int(table[2])))

    def all_parts(self) -> list[Part]:
        return list(map(self._parse, storage.read(self.url)[16 * (self.parts + 1) :].splitlines()))

    def _parse(self, line: bytes) -> Part:
        part = []
        for file, url, *fields in json.loads(line):
            source = Source(self.secret_urls.get(file, url), *fields)
            part.append((file, replace(source, span=(source.span[0], source.span[1]))))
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
