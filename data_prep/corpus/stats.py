"""Counts of the documents and tokens that were read, kept and dropped."""

from collections.abc import Iterable, Iterator
from typing import Any

KEPT, BAD, MIX = "kept", "bad_record", "mix"

Account = tuple[int, str, int, int]
"""The number of a file or an entry, an outcome, and the documents and tokens that had it."""


class CorpusStats:
    def __init__(self, rows: Iterable[Account] = ()) -> None:
        self._counts: dict[int, dict[str, list[int]]] = {}
        for row in rows:
            self.add(*row)

    def add(self, file: int, outcome: str, documents: int, tokens: int) -> None:
        counts = self._counts.setdefault(file, {}).setdefault(outcome, [0, 0])
        counts[0] += documents
        counts[1] += tokens

    def drop(self, file: int, reason: str, documents: int, tokens: int) -> None:
        """Move to `reason` what an earlier step has counted as kept."""
        self.add(file, KEPT, -documents, -tokens)
        self.add(file, reason, documents, tokens)

    def of(self, file: int) -> list[tuple[str, int, int]]:
        """Each outcome of one file, with its documents and tokens."""
        outcomes = sorted(self._counts.get(file, {}).items())
        return [(name, documents, tokens) for name, (documents, tokens) in outcomes]

    def rows(self) -> Iterator[Account]:
        return ((file, *account) for file in sorted(self._counts) for account in self.of(file))

    def summary(self, files: Iterable[int]) -> dict[str, Any]:
        """For these files, the counts of what was `read`, `kept`, and `dropped` for each reason."""
        totals = {"read": [0, 0], KEPT: [0, 0]}
        for file in files:
            for outcome, counts in self._counts.get(file, {}).items():
                for name in ("read", outcome):
                    so_far = totals.get(name, [0, 0])
                    totals[name] = [so_far[0] + counts[0], so_far[1] + counts[1]]
        named = {name: {"documents": d, "tokens": t} for name, (d, t) in sorted(totals.items())}
        return {"read": named.pop("read"), KEPT: named.pop(KEPT), "dropped": named}
