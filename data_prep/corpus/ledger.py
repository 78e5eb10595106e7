"""What became of each file of a corpus, added up one part at a time so that memory stays flat."""

import json
from typing import IO, Any

from data_prep.corpus.listing import Part
from data_prep.corpus.stats import CorpusStats
from data_prep.io import storage


class Ledger:
    """Writes a line of `files.jsonl` for each file. The parts of a large file come in a row."""

    def __init__(self, lines: IO[str]) -> None:
        self.totals = CorpusStats()
        """The accounts by entry of `data.input`."""
        self.entries: list[tuple[int, int]] = []
        """The first file of each run of files from one entry, with that entry."""
        self.lines_before: dict[tuple[int, int], int] = {}
        """For a part and a file that it does not begin, the file's lines in earlier parts."""
        self._output = lines
        self._file, self._lines = -1, 0
        self._described: dict[str, Any] = {}
        self._stats = CorpusStats()

    def add(self, number: int, part: Part, readings: list[Any], stats: CorpusStats) -> None:
        """Take the next part, with the lines and the findings of each of its sources."""
        for (file, source), (lines, found) in zip(part, readings, strict=True):
            if file == self._file:
                self.lines_before[number, file] = self._lines
            else:
                self.end_file()
                self._file, self._lines, self._stats = file, 0, CorpusStats()
                url = storage.public(source.url)
                self._described = {"url": url, "size": 0, "entry": source.entry}
            if not self.entries or self.entries[-1][1] != source.entry:
                self.entries.append((file, source.entry))
            self._lines += lines
            self._described |= found | {"size": self._described["size"] + source.size}
            for account in stats.of(file):
                self._stats.add(file, *account)
                self.totals.add(source.entry, *account)

    def end_file(self) -> None:
        if self._described:
            line = self._described | {"accounts": self._stats.of(self._file)}
            print(json.dumps(line), file=self._output)
