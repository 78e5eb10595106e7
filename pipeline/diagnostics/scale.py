"""`lacuna scale`: the same training step on several worker counts."""

import statistics
from dataclasses import replace
from functools import partial
from typing import Any

from cluster.settings import ClusterSettings
from data_prep import host
from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.shards.manifest import FOLDER as SHARDS
from data_prep.shards.manifest import Manifest
from pipeline.diagnostics.synthetic import write_synthetic_shards
from pipeline.display import Display, columns
from pipeline.launch import capacity, preflight, ray_workers
from pipeline.report import charts
from pipeline.report.charts import Chart, Line
from pipeline.resolve.settings import Training
from pipeline.run import log
from pipeline.run.folder import RunFolder
from training import worker
from training.job import TrainJob

WARM_UP = 2
_FIGURES = ownership.File(lambda url: b'"efficiency"' in storage.read(url), has_receipt=True)
_PLOT = ownership.File(lambda url: b"<!-- Tokens a second -->" in storage.read(url), True)
Result = dict[str, Any]


def counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) for word in words):
        raise InputError(f"--workers {text} should be counts from 1, as in 1,2,4")
    return sorted(set(map(int, words)))


def scale(
    training: Training, run: RunFolder, workers: list[int], steps: int, display: Display
) -> list[Result]:
    """Weak scaling keeps each worker's batch, and strong scaling the global one."""
    if training.teacher or training.task.name:
        raise InputError("scale times pretraining. Give it a recipe without a teacher or a task.")
    each = -(-training.train.batch_size // training.cluster.workers)
    most = training.cluster.model_copy(update={"workers": workers[-1], "min_workers": None})
    training = replace(training, cluster=capacity.placement(most))
    capacity.check(training)
    folder = RunFolder.at(run.show(run.scaling))
    figures, plot = folder / "scaling.json", folder / "scaling.svg"
    if storage.kind(run.url) == "file" or storage.kind(folder.url) == "file":
        raise ownership.ForeignError(folder.url)
    SHARDS.check(folder.shards)
    if folder.has_shards and Manifest.load(folder.shards).tokens:  # synthetic ones count none
        raise ownership.ForeignError(folder.shards)
    _FIGURES.check(figures)
    _PLOT.check(plot)
    if not most.address and training.cluster.device == "cpu" and workers[-1] > host.cores():
        display.note(f"{workers[-1]} workers will share {host.cores()} cores, which limits them.")

    results: list[Result] = []
    with log.silenced(), ray_workers.joined(training.cluster) as ray:
        if most.address:
            preflight.check_nodes(training, folder)
        preflight.announce(display)
        cluster = _with_fixed_cores(training.cluster)
        try:
            manifest = write_synthetic_shards(training, folder.shards)
            job = replace(training.job(folder, manifest), init=None)  # any weights take as long
            for count in workers:
                display.note(f"Timing {count} worker{'s' * (count > 1)}.")
                batches = {"weak": each * count, "strong": training.train.batch_size}
                jobs = {str(size): trial_job(job, size, steps) for size in batches.values()}
                settings = cluster.model_copy(update={"workers": count})
                events = ray_workers.errand(
                    partial(worker.time_steps, jobs), settings, folder.url, ray
                )
                weak, strong = (summary(events, size) for size in batches.values())
                results.append({"workers": count, **weak, "strong": strong})
        finally:
            SHARDS.remove(folder.shards)
    for result in results:
        ratio = result["workers"] / workers[0]
        for own, first in ((result, results[0]), (result["strong"], results[0]["strong"])):
            own["efficiency"] = round(own["tokens_per_s"] / first["tokens_per_s"] / ratio, 4)
    _FIGURES.write_json(figures, results)
    _PLOT.write(plot, _plot(results))
    display.note(f"The figures and their plot are in {folder.shown}.")
    return results


def _with_fixed_cores(cluster: ClusterSettings) -> ClusterSettings:
    """Fewer workers must not get more cores each."""
    from cluster.nodes import Nodes, least_resources

    if cluster.cores or "GPU" in least_resources(cluster, nodes := Nodes.now()):
        return cluster
    return cluster.model_copy(update={"cores": nodes.most_cores(cluster.workers)})


def trial_job(job: TrainJob, batch_size: int, steps: int) -> TrainJob:
    changes = {"batch_size": batch_size, "steps": WARM_UP + steps}
    return replace(job, train=job.train.model_copy(update=changes), init=None)


def summary(events: list[dict[str, Any]], batch_size: int) -> Result:
    steps = [e for e in events if e.get("trial") == str(batch_size) and e["number"] > WARM_UP]
    timed, split = ([step for step in steps if step[use]] for use in ("for_speed", "for_split"))
    whole = sum(step["step_s"] for step in split)
    shares = {
        name: sum(s[f"{name}_s"] for s in split) / whole for name in ("communication", "data")
    }
    return {
        "tokens_per_s": round(statistics.median(s["tokens"] / s["step_s"] for s in timed), 1),
        "batch_size": batch_size,
        "zero": steps[0]["zero"],
        "step_s": round(statistics.median(step["step_s"] for step in timed), 5),
        "shares": {
            k: round(v, 4) for k, v in ({"compute": 1 - sum(shares.values())} | shares).items()
        },
        "peak_bytes": steps[-1]["peak_bytes"],
    }


def _kinds(results: list[Result]) -> dict[str, list[Result]]:
    return {"weak": results, "strong": [r["strong"] | {"workers": r["workers"]} for r in results]}


def _plot(results: list[Result]) -> bytes:
    def lines(key: str) -> list[Line]:
        return [
            Line(kind, [(r["workers"], r[key]) for r in found], colour, "o-")
            for colour, (kind, found) in enumerate(_kinds(results).items())
        ]

    each = results[0]["tokens_per_s"] / results[0]["workers"]
    ideal = Line("ideal", [(r["workers"], each * r["workers"]) for r in results], 7, "--")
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
        for kind, found in _kinds(results).items()
        for r in found
    ]
    return columns([[*names, "Compute", "Communication", "Data"], *rows])
