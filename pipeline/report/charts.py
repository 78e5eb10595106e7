"""Line charts, as SVG."""

import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from training.trackers.base import Record

_STYLE = {
    "text.parse_math": False,  # labels are the user's text
    "svg.hashsalt": "lacuna",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}
_MOST_LABELS = 24
"""A longer legend would not fit."""


class Line(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    colour: int = 0
    style: str = "-"


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_label: str = "Step"
    from_zero: bool = True
    percent: bool = False
    marks: Sequence[int] = ()
    """The steps at which to draw a vertical line."""
    log_x: bool = False


def svg(*charts: Chart) -> bytes:
    """Draw charts side by side."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.4 * len(charts), 3.1), layout="constrained")
        [row] = figure.subplots(1, len(charts), squeeze=False)
        for axes, chart in zip(row, charts, strict=True):
            lines = [line for line in chart.lines if line.points]
            for _, points, colour, style in lines:
                axes.plot(*zip(*points, strict=True), style, color=f"C{colour}", ms=5, mec="k")
            if 1 < len(lines) <= _MOST_LABELS:
                axes.legend(axes.lines, [line.label for line in lines], frameon=False)
            for mark in chart.marks:
                axes.axvline(mark, color="grey", linestyle=":", linewidth=1)
            axes.set_title(chart.title, loc="left", fontweight="bold")
            axes.set(xlabel=chart.x_label, ylim=(0 if chart.from_zero else None, None))
            if chart.log_x:
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
            else:
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            if chart.percent:
                axes.yaxis.set_major_formatter(PercentFormatter(1))
        content = io.BytesIO()
        figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()


_MOST_POINTS = 2000


class Curve:
    """Averages neighbouring values, twice as many of them whenever it has too many points."""

    def __init__(self) -> None:
        self.last: float | None = None
        self.points: list[tuple[float, float]] = []
        self._firsts: list[float] = []
        self._count, self._width = 0, 1

    def add(self, step: int, value: float) -> None:
        if self._count == _MOST_POINTS * self._width:
            self.points = list(map(tuple, np.reshape(self.points, (-1, 2, 2)).mean(1).tolist()))
            self._firsts, self._width = self._firsts[::2], 2 * self._width
        if n := self._count % self._width:  # the last point has this many values so far
            x, y = self.points.pop()
            self.points.append(((n * x + step) / (n + 1), (n * y + value) / (n + 1)))
        else:
            self.points.append((step, value))
            self._firsts.append(value)
        self.last, self._count = value, self._count + 1

    @property
    def median(self) -> float | None:
        """Of all values, or in a long run of evenly spaced ones."""
        return float(np.median(self._firsts)) if self._firsts else None


def curves_of(records: Iterable[Record], keys: Iterable[str]) -> dict[str, Curve]:
    curves = {key: Curve() for key in keys}
    for record in records:
        for key, curve in curves.items():
            if record.get(key) is not None:
                curve.add(record["step"], record[key])
    return curves
