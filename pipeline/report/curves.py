"""A run's metrics, thinned as they are read, so that a long run takes no more memory."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

from training.trackers.base import Record

_MOST_GROUPS = 2000


class _Group(NamedTuple):
    """Neighbouring points: their number, their sums, and the first one's value."""

    points: int
    steps: float
    values: float
    sample: float

    def plus(self, other: "_Group") -> "_Group":
        sums = self.points + other.points, self.steps + other.steps, self.values + other.values
        return _Group(*sums, self.sample)


class Curve:
    def __init__(self) -> None:
        self.last: float | None = None
        self._groups: list[_Group] = []
        self._width = 1

    def add(self, step: int, value: float) -> None:
        self.last = value
        groups, new = self._groups, _Group(1, step, value, value)
        if groups and groups[-1].points < self._width:
            groups[-1] = groups[-1].plus(new)
            return
        if len(groups) == _MOST_GROUPS:
            groups[:] = map(_Group.plus, groups[::2], groups[1::2])
            self._width *= 2
        groups.append(new)

    @property
    def points(self) -> list[tuple[float, float]]:
        return [(group.steps / group.points, group.values / group.points) for group in self._groups]

    @property
    def median(self) -> float | None:
        """Of all values, or in a long run of evenly spaced ones."""
        return statistics.median(group.sample for group in self._groups) if self._groups else None


def curves_of(records: Iterable[Record], keys: Iterable[str]) -> dict[str, Curve]:
    curves = {key: Curve() for key in keys}
    for record in records:
        for key, curve in curves.items():
            if record.get(key) is not None:
                curve.add(record["step"], record[key])
    return curves
