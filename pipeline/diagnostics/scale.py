"""`lacuna scale`: times the same training step on several worker counts."""

import math
import re
import statistics
from contextlib import suppress
from functools import partial
from typing import Any

from cluster.settings import ClusterSettings
from data_prep import host
from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.shards import manifest
from pipeline import display
from pipeline.diagnostics import synthetic
from pipeline.launch import capacity, preflight, ray_workers
from pipeline.recipe.phases import in_phase
from pipeline.recipe.schema import Recipe
from pipeline.report.charts import Chart, Line, svg
from pipeline.resolve import jobs
from pipeline.resolve.run import preview
from pipeline.run import log
from pipeline.run.folder import RunFolder
from training.job.timed import timed_steps, trial_job
from training.worker import entry

Result = dict[str, Any]
"""The weak scaling of one worker count, with its strong scaling under `strong`."""
MOST_WORKERS = 100_000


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


_FIGURES = ownership.File(_holds_results, has_receipt=True)
_PLOT = ownership.File(_holds_plot, has_receipt=True)


def parse_worker_counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"\d{1,9}", word) and 1 <= int(word) <= MOST_WORKERS for word in words):
        raise InputError(
            f"--workers {text[:60]} should be counts from 1 to {MOST_WORKERS:,}, as in 1,2,4"
        )
    return sorted(set(map(int, words)))


def measure_scaling(recipe: Recipe, workers: list[int], steps: int) -> list[Result]:
    """Weak scaling keeps each worker's batch, and strong scaling the global one."""
    recipe, run = preview(recipe)[0], RunFolder.at(recipe.out)
    if recipe.teacher or recipe.task.name:
        raise InputError("scale times pretraining. Give it a recipe without a teacher or a task.")
    recipe = in_phase(recipe)
    group = recipe.cluster.group_size
    if any(count % group for count in workers):
        raise InputError(f"--workers must be multiples of {recipe.cluster.group_keys}")
    replica_batch_size = math.ceil(recipe.train.batch_size * group / recipe.cluster.workers)
    largest = recipe.cluster.model_copy(update={"workers": workers[-1], "min_workers": None})
    recipe = recipe.model_copy(update={"cluster": capacity.placement(largest)})
    capacity.check(recipe)
    folder = RunFolder.at(run.show(run.scaling))
    for url in (run.url, folder.url):
        if storage.kind(url) == "file":
            raise ownership.ForeignError(url)
    synthetic.check_folder(folder.shards)
    figures, plot = folder / "scaling.json", folder / "scaling.svg"
    _FIGURES.check(figures)
    _PLOT.check(plot)
    if not largest.address and recipe.cluster.device == "cpu" and workers[-1] > host.cores():
        display.note(f"{workers[-1]} workers will share {host.cores()} cores, which limits them.")

    results: list[Result] = []
    with log.silenced(), ray_workers.joined(recipe.cluster):
        if largest.address:
            preflight.check(recipe, folder)
        preflight.announce()
        cluster = _with_fixed_cores(recipe.cluster)
        try:
            job = jobs.train_job(
                recipe, folder, synthetic.write_synthetic_shards(recipe, folder.shards)
            )
            for count in workers:
                display.note("Timing 1 worker." if count == 1 else f"Timing {count} workers.")
                batch_sizes = replica_batch_size * count // group, recipe.train.batch_size
                trials = {str(size): trial_job(job, size, steps) for size in batch_sizes}
                settings = cluster.model_copy(update={"workers": count})
                events = ray_workers.run_once(
                    partial(entry.time_steps, trials), settings, folder.url
                )
                weak, strong = (summary(events, size) for size in batch_sizes)
                results.append({"workers": count, **weak, "strong": strong})
        finally:
            manifest.FOLDER.remove(folder.shards)
    for result in results:
        ratio = result["workers"] / workers[0]
        for own, first in ((result, results[0]), (result["strong"], results[0]["strong"])):
            own["efficiency"] = round(own["tokens_per_s"] / first["tokens_per_s"] / ratio, 4)
    _FIGURES.write_json(figures, results)
    _PLOT.write(plot, _plot(results))
    display.note(f"The figures and their plot are in {folder.shown}.")
    return results


def _with_fixed_cores(cluster: ClusterSettings) -> ClusterSettings:
    """Fix the cores of a CPU worker, so that fewer workers do not get more cores each."""
    from cluster.nodes import Nodes, least_resources

    if cluster.cores or "GPU" in least_resources(cluster, nodes := Nodes.now()):
        return cluster
    return cluster.model_copy(update={"cores": nodes.most_cores(cluster.workers)})


def summary(events: list[Any], batch_size: int) -> Result:
    """The speed of the trial that is named after its batch size, and where its time goes."""
    steps = [step for step in timed_steps(events) if step.trial == str(batch_size)]
    for_speed = [step for step in steps if step.measures_speed]
    for_shares = [step for step in steps if step.measures_shares]
    seconds = sum(step.step_s for step in for_shares)
    communication = sum(step.communication_s for step in for_shares) / seconds
    data = sum(step.data_s for step in for_shares) / seconds
    return {
        "tokens_per_s": round(statistics.median(s.tokens / s.step_s for s in for_speed), 1),
        "batch_size": batch_size,
        "zero": steps[0].zero,
        "step_s": round(statistics.median(step.step_s for step in for_speed), 5),
        "shares": {
            "compute": round(1 - communication - data, 4),
            "communication": round(communication, 4),
            "data": round(data, 4),
        },
        "peak_bytes": steps[-1].peak_bytes,
    }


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
    return svg(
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
    return display.columns([[*names, "Compute", "Communication", "Data"], *rows])
