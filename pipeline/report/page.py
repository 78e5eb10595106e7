"""`lacuna report`: a self-contained HTML page on one run or several."""

import base64
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.io.secrets import hidden, hidden_in
from data_prep.shards.manifest import Manifest
from data_prep.tokenizer.folder import load_pipeline
from pipeline.report import corpus_stats, examples, experts, forecast, mistakes
from pipeline.report.charts import Chart, Curve, Line, curves_of, svg
from pipeline.report.costs import COSTS, by_cost, with_costs
from pipeline.run import events, resume_overrides
from pipeline.run.folder import RunFolder
from training.data.order import Rows
from training.eval.benchmarks import ZERO_SHOT
from training.eval.tasks import ONE_ANSWER, ONE_ANSWER_WARNING
from training.job.best import EVALUATED, OF_PART, by_part
from training.trackers.base import Record
from training.trackers.metrics import last_record, records

_EXAMPLES = 3
_MOST_PARAMETERS = 500_000_000
"""A larger model is not loaded for a report."""
_PROMPT_WORDS, _NEW_TOKENS = 12, 30
_CHARTED = ("loss", "valid_loss", "lr", "tokens_per_s", "utilisation", "grad_norm")
_SCORED = ("bits_per_byte", *ZERO_SHOT)
_TITLES = {"valid_loss": "Held-out loss", "bits_per_byte": "Bits per byte"}
_MOST_LINES = 10
"""A chart has so many colours."""
_LOG_RATIO = 10
"""Runs whose costs differ by more get a logarithmic axis."""
FILE = ownership.File(
    lambda url: " · Lacuna</title>".encode() in storage.read(url, 0, 1 << 16), has_receipt=True
)


def write(names: list[str], to: str | None) -> str:
    """Write the page, into the first run's folder by default, and return where it is."""
    first = RunFolder.at(names[0])
    to = to or first.show(first.report)
    if storage.kind(to) == "directory":
        raise InputError(f"--to {to} is a folder. Name a file.")
    FILE.check(to)
    names = [each for name in names for each in _runs_in(name)]
    folders = [RunFolder.at(name) for name in names]
    short = [posixpath.basename(folder.url) for folder in folders]
    labels = short if len(set(short)) == len(short) else hidden_in(names)
    runs = [_gather(folder, label) for folder, label in zip(folders, labels, strict=True)]
    recipes = [run["recipe"] for run in runs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    differing = [key for key in keys if any(r.get(key) != recipes[0].get(key) for r in recipes)]
    names_of_scores = dict.fromkeys(name for run in runs for name in run.get("scores", ()))
    metrics = [n for n in names_of_scores if n != ONE_ANSWER and not n.startswith("majority_")]
    template = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = pages.from_string(template).render(
        runs=runs,
        charts=_by_step(runs),
        by_cost=_by_cost(runs) if len(runs) > 1 else {},
        scored=[key for key in _SCORED if any(key in run["scored"] for run in runs)],
        parts=dict.fromkeys(name for run in runs for name in run["parts"]),
        differing=differing,
        metrics=metrics,
        warning=ONE_ANSWER_WARNING,
        not_noised=examples.NOT_NOISED,
    )
    FILE.write(to, page.encode(errors="backslashreplace"))
    return to


def _runs_in(name: str) -> list[str]:
    """The stages of a chain that have begun, or else the run itself."""
    stages = (storage.join(name, stage) for stage in RunFolder.at(name).stages())
    return [stage for stage in stages if RunFolder.at(stage).is_run] or [name]


def _gather(run: RunFolder, label: str) -> dict[str, Any]:
    recipe, results = run.recipe(), run.results()
    main_score = [f"valid_{name}" for name in recipe.score_names[:1]]
    head = recipe.imported.head if recipe.imported and "scores" in results else None
    manifest = run.manifest if run.has_shards else None
    arch = recipe.architecture(manifest.vocabulary) if manifest else None
    loads = experts.keys(arch)
    steps = with_costs(records(run.metrics), recipe, manifest)
    evaluated = last_record(run.metrics, having=EVALUATED)
    of_parts = [EVALUATED + OF_PART + name for name in by_part(evaluated)]
    drawn = (*_CHARTED, *_SCORED, *main_score, *COSTS, *of_parts, *loads)
    curves = curves_of(map(experts.with_each_load, steps), drawn)
    scored = {key: last_record(run.metrics, having=key) for key in _SCORED if curves[key].points}
    happened = [
        (e.time, e.step, e.event, hidden(e.text or "") or f"{e.workers} worker(s), ZeRO {e.zero}")
        for e in events.read(run)
    ]
    for entry in resume_overrides.history(run):
        changes = [f"{key}={value}" for key, value in entry["set"].items()]
        what = ", ".join(["went back", *changes] if entry["went_back"] else changes)
        happened.append((entry["time"], entry["after"], "steered", what))
    parameters = arch and arch.parameters
    can_write = run.has_model and not recipe.task.name
    is_small = parameters and parameters <= _MOST_PARAMETERS
    first = examples.examples(run, _EXAMPLES) if manifest else []
    return {
        **results,
        "label": label,
        "recipe": {key: value for key, value in hidden_in(recipe.flat()).items() if key != "out"},
        "curves": curves,
        "parameters": parameters,
        "active_parameters": arch.active_parameters if arch and arch.experts else None,
        "expert_charts": _drawn(experts.charts(curves, loads)),
        "expert_layers": experts.layers(run) if loads else None,
        "measures": list(_measures(run, curves, scored)),
        "scored": scored,
        "parts": _parts(evaluated, manifest),
        "forecast": _forecast(run, curves),
        "samples": list(_samples(run)) if can_write and is_small else [],
        "analysis": mistakes.analysis(run, head, recipe.data.language) if head else None,
        "main_score": main_score,
        "last": last_record(run.metrics),
        "events": sorted(happened, key=lambda event: event[0]),
        "restarts": [step for _, step, kind, _ in happened if kind == "start"][1:],
        "manifest": manifest,
        "corpus_stats": list(corpus_stats.rows(manifest, recipe.data)) if manifest else [],
        "dropped": corpus_stats.dropped_examples(run, recipe.data, _EXAMPLES),
        "borderline": corpus_stats.borderline(run),
        "examples": examples.marked(run, first) if manifest else [],
        "lacks_noise": any("input" not in example for example in first),
    }


def _parts(record: Record, manifest: Manifest | None) -> dict[str, tuple[Any, Any]]:
    """The held-out loss and the bits per byte of each source, or of each file of `data.valid`."""
    losses, bits = by_part(record), by_part(record, "bits_per_byte")
    names = (
        [name for name, rows in manifest.parts.get("valid", {}).items() if rows] if manifest else []
    )
    if record and not losses and len(names) == 1:
        return {names[0]: (record[EVALUATED], record.get("bits_per_byte"))}
    return {name: (loss, bits.get(name)) for name, loss in losses.items()}


def _forecast(run: RunFolder, curves: dict[str, Curve]) -> dict[str, Any] | None:
    """The run's forecast, with the `picture` of its own losses against that."""
    if not (stored := forecast.load(run)):
        return None
    last = last_record(run.metrics).get("step", 0)
    losses = (by_cost(curves[key], curves["flops"], last) for key in ("loss", "valid_loss"))
    [picture] = _drawn([forecast.chart(stored, *losses)]).values()
    return stored | {"picture": picture}


def _measures(
    run: RunFolder, curves: dict[str, Curve], scored: dict[str, Record]
) -> Iterator[tuple[str, Any, float, Any]]:
    """Each figure's name, its value before training and now, and its standard error."""
    before = next(records(run.metrics), {}).get("before", {})
    for key in ("valid_loss", *_SCORED):
        now = curves[key].last
        if now is not None and (before or key != "valid_loss"):
            error = scored.get(key, {}).get(f"{key}_stderr")
            yield _TITLES.get(key, f"{key}, % right"), before.get(key), now, error


def _samples(run: RunFolder) -> Iterator[tuple[str, str]]:
    """Prompts from the held-out text, each with what the model writes or fills in for it."""
    from training.inference.generate import generate
    from training.inference.load import Pretraining

    recipe, manifest = run.recipe(), run.manifest
    pretraining = Pretraining(recipe.objective, recipe.data.seq_len)
    has_mask = "mask" in recipe.objective.needs or recipe.objective.sentinels
    rows = Rows(run.shards, manifest, None, 0)  # without noise, which may be the user's code
    tokenizer = load_pipeline(run.tokenizer)
    for index in range(min(_EXAMPLES, manifest.splits["valid"]["rows"])):
        text = tokenizer.decode(rows.valid(index)["original"].tolist())
        sentence = re.search(r"(?s)[.!?]\s+(\S.{40,})", text)  # a row may begin within a word
        words = (sentence[1] if sentence else text)[: 10 * _PROMPT_WORDS].split()[:_PROMPT_WORDS]
        if not words:
            continue
        if has_mask:
            words[len(words) // 2] = "<mask>"
        prompt, new_tokens = " ".join(words), None if has_mask else _NEW_TOKENS
        with suppress(InputError):  # the prompt may be too long, or the model damaged
            yield prompt, generate(run.model, prompt, new_tokens, 0, 0, pretraining, is_plain=True)


def _lines(
    runs: list[dict[str, Any]], key: str, cost: str = "", style: str = "-", suffix: str = ""
) -> list[Line]:
    """Each run's curve of a metric, by step or else by one of the `COSTS`."""
    lines = []
    for colour, run in enumerate(runs):
        curves, last = run["curves"], run["last"].get("step", 0)
        if key in curves:
            points = by_cost(curves[key], curves[cost], last) if cost else curves[key].points
            lines.append(Line(run["label"] + suffix, points, colour, style))
    return lines


def _quality(runs: list[dict[str, Any]], cost: str = "") -> list[Chart]:
    """The charts of the loss and of each score."""
    scores = {key: _TITLES.get(key, f"{key}, % right") for key in _SCORED}
    for run in runs:
        scores |= {key: key.replace("valid_", "Held-out ", 1) for key in run["main_score"]}
    lines = {
        "Loss": _lines(runs, "loss", cost) + _lines(runs, "valid_loss", cost, "o", ", held out"),
        **{title: _lines(runs, key, cost, "o-") for key, title in scores.items()},
    }
    return [Chart(title, each, COSTS.get(cost, "Step"), False) for title, each in lines.items()]


def _by_part(runs: list[dict[str, Any]]) -> Iterator[Chart]:
    """A chart for each run, with the held-out loss of each of its sources or files."""
    for run in runs:
        curves = list(by_part(run["curves"]).items())[:_MOST_LINES]
        lines = [Line(name, each.points, n, "o-") for n, (name, each) in enumerate(curves)]
        title = "Held-out loss of each text" + f": {run['label']}" * (len(runs) > 1)
        yield Chart(title, lines, from_zero=False)


def _by_step(runs: list[dict[str, Any]]) -> dict[str, str]:
    charts = [
        *_quality(runs),
        *_by_part(runs),
        Chart("Learning rate", _lines(runs, "lr")),
        Chart("Tokens a second", _lines(runs, "tokens_per_s")),
        Chart("Utilisation", _lines(runs, "utilisation"), percent=True),
        Chart("Gradient norm", _lines(runs, "grad_norm")),
    ]
    marks = runs[0]["restarts"] if len(runs) == 1 else []
    return _drawn(chart._replace(marks=marks) for chart in charts)


def _by_cost(runs: list[dict[str, Any]]) -> dict[str, dict[str, str]]:
    """The charts of each cost, under its label."""
    found = {}
    for cost, label in COSTS.items():
        if totals := [run["curves"][cost].last for run in runs if run["curves"][cost].last]:
            is_wide = max(totals) > _LOG_RATIO * min(totals)
            found[label] = _drawn(chart._replace(log_x=is_wide) for chart in _quality(runs, cost))
    return found


def _drawn(charts: Iterable[Chart]) -> dict[str, str]:
    """The title of each chart that has a point, and its SVG in base64."""
    return {
        chart.title: base64.b64encode(svg(chart)).decode()
        for chart in charts
        if any(line.points for line in chart.lines)
    }
