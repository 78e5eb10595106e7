"""The results of `lacuna scale`, as a table, a JSON file and a plot."""

from contextlib import suppress
from typing import Any

from data_prep.errors import InputError
from data_prep.io import ownership, storage
from pipeline.display import columns
from pipeline.report import charts
from pipeline.report.charts import Chart, Line

Result = dict[str, Any]
"""The weak scaling of one worker count, with its strong scaling under `strong`."""


def _holds_results(url: str) -> bool:
    with suppress(InputError, RecursionError):
        match storage.read_json(url):
            case [{"workers": _, "efficiency": _, "shares": _, "strong": {"peak_bytes": _}}, *_]:
                return True
    return False


def _holds_plot(url: str) -> bool:
    content = storage.read(url)  # Matplotlib keeps each label in a comment
    labels = ("Tokens a second", "Efficiency", "Workers", "weak", "strong", "ideal")
    return all(f"<!-- {label} -->".encode() in content for label in labels)


_JSON_NAME, _PLOT_NAME = "scaling.json", "scaling.svg"
_JSON = ownership.File(_holds_results, has_receipt=True)
_PLOT = ownership.File(_holds_plot, has_receipt=True)


def check(folder: str) -> None:
    """Raise if `write` would replace a file of the user's."""
    _JSON.check(storage.join(folder, _JSON_NAME))
    _PLOT.check(storage.join(folder, _PLOT_NAME))


def write(folder: str, results: list[Result]) -> None:
    _JSON.write_json(storage.join(folder, _JSON_NAME), results)
    _PLOT.write(storage.join(folder, _PLOT_NAME), _plot(results))


def _by_kind(results: list[Result]) -> dict[str, list[Result]]:
    return {"weak": results, "strong": [r["strong"] | {"workers": r["workers"]} for r in results]}


def _plot(results: list[Result]) -> bytes:
    def lines(key: str) -> list[Line]:
        return [
            Line(kind, [(r["workers"], r[key]) for r in found], colour, "o-")
            for colour, (kind, found) in enumerate(_by_kind(results).items())
        ]

    per_worker = results[0]["tokens_per_s"] / results[0]["workers"]
    ideal = Line("ideal", [(r["workers"], per_worker * r["workers"]) for r in results], 7, "--")
    return charts.svg(
        Chart("Tokens a second", [*lines("tokens_per_s"), ideal], "Workers"),
        Chart("Efficiency", lines("efficiency"), "Workers", percent=True),
    )


def describe(results: list[Result]) -> str:
    names = ["Scaling", "Workers", "ZeRO", "Batch", "Tokens/s", "Efficiency", "Step (s)"]
    rows = [
        [
            *(kind, str(r["workers"]), str(r["zero"]), str(r["batch_size"])),
            *(f"{r['tokens_per_s']:,.0f}", f"{r['efficiency']:.0%}", f"{r['step_s']:.3f}"),
            *(f"{share:.1%}" for share in r["shares"].values()),
        ]
        for kind, found in _by_kind(results).items()
        for r in found
    ]
    return columns([[*names, "Compute", "Communication", "Data"], *rows])
