"""Weak scaling to two workers, what Ray costs beside `torchrun`, and `plan`'s memory estimates.

Run it as `python -m benchmarks.scaling [CASE…]`. `namespaces` needs the right to make them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.local_context import LocalContext
from data_prep.shards.manifest import Manifest
from pipeline.diagnostics import plan, scale
from pipeline.diagnostics.synthetic import write_synthetic_shards
from pipeline.launch import ray_workers
from pipeline.launch.capacity import ALLOCATOR
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.resolve.defaults import load
from pipeline.run import log
from pipeline.run.folder import RunFolder
from training.job import timed
from training.job.events import StepTimed
from training.job.train_job import TrainJob
from training.worker import entry

Figures = dict[str, Any]

_COMMON = [
    "train.optimizer=adamw",
    "train.batch_size=32",
    "model.dropout=0.1",
    "train.precision=fp32",
    "cluster.device=cpu",
    "cluster.cores=1",
    "data.seq_len=128",
]
_SCALED = [
    *("model.layers=8", "model.hidden=512", "model.heads=8", "tokenizer.vocab_size=16000"),
    *("train.locality_share=0", "train.softmax_stride=1"),
]
"""34M parameters."""
_SIZES = {
    "bert, 11M": [
        *("bert-tiny", "model.layers=4", "model.hidden=384", "train.batch_size=32"),
        "train.softmax_stride=1",
    ],
    "bart, 53M": ["bart-tiny", *_SCALED, "model.layers=6", "train.batch_size=8"],
    "gpt2, 124M": ["gpt2-small", "train.batch_size=4"],
}
_STEPS = 3
_ROWS = 32
"""Sequences for each worker."""
_FEW_ROWS = 8
"""Ray's cost for each step would show most in short steps."""


def _recipe(out: str, name: str, *words: str) -> Recipe:
    return load(name, [*_COMMON, *words, f"out={out}"])


def _job(recipe: Recipe, steps: int) -> TrainJob:
    run = RunFolder.at(recipe.out)
    if not run.has_shards:
        write_synthetic_shards(recipe, run.shards)
    job = jobs.train_job(recipe, run, Manifest.load(run.shards))
    return timed.trial_job(job, recipe.train.batch_size, steps)


def _events(recipe: Recipe, steps: int, work: Any = entry.time_steps) -> list[Any]:
    jobs = {str(recipe.train.batch_size): _job(recipe, steps)}
    return ray_workers.run_once(partial(work, jobs), recipe.cluster, recipe.out)


def _trial(recipe: Recipe, steps: int) -> Figures:
    return scale.summary(_events(recipe, steps), recipe.train.batch_size)


def _scaled(out: str, workers: int, zero: int, rows: int = _ROWS) -> Recipe:
    split = (
        f"cluster.workers={workers}",
        f"train.batch_size={rows * workers}",
        f"train.zero={zero}",
    )
    return _recipe(out, "gpt2-tiny", *_SCALED, *split)


def efficiency(out: str) -> Iterator[Figures]:
    """Time two workers at each stage, and one before and after, since a machine's speed drifts."""
    before = _trial(_scaled(out, 1, 2), _STEPS)["tokens_per_s"]
    pairs = {zero: _trial(_scaled(out, 2, zero), _STEPS) for zero in (1, 2, 3)}
    after = _trial(_scaled(out, 1, 2), _STEPS)["tokens_per_s"]
    for zero, pair in pairs.items():
        ratio = round(pair["tokens_per_s"] / (before + after), 3)
        yield {"zero": zero, "efficiency": ratio, "alone": [before, after], **pair["shares"]}


def _time_steps_and_ray(jobs: dict[str, TrainJob], context: Any) -> None:
    """Before each step's event, emit the clock and the CPU seconds of Ray and the driver so far."""
    emit = context.emit
    driver = psutil.Process().parents()[1]
    others = [p for p in (driver, *driver.children(True)) if "TrainWorker" not in str(p.cmdline())]

    def emit_with_times(event: Any) -> None:
        if isinstance(event, StepTimed) and event.step > timed.WARM_UP:
            cpu_s = 0.0
            for process in others:
                with suppress(psutil.Error):
                    cpu_s += sum(process.cpu_times()[:2])
            emit((time.perf_counter(), cpu_s))
        emit(event)

    context.emit = emit_with_times
    entry.time_steps(jobs, context)


def overhead(out: str) -> Iterator[Figures]:
    """Time the same steps under Ray, `torchrun`, `torchrun` and Ray, which cancels a drift."""
    recipe = _scaled(out, 2, 2, _FEW_ROWS)
    times: dict[str, list[float]] = {"ray": [], "torchrun": []}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "-m", "benchmarks.scaling", f"--torchrun={out}"]
    for side in ("ray", "torchrun", "torchrun", "ray"):
        if side == "ray":
            events = _events(recipe, 2 * _STEPS, _time_steps_and_ray)
            times[side] += [step.step_s for step in timed.timed_steps(events)]
        else:
            with ray_workers.joined(recipe.cluster) as of_workers:
                environment = os.environ | ALLOCATOR | of_workers | {"OMP_NUM_THREADS": "1"}
            subprocess.run(command, env=environment, check=True)
            times[side] += json.loads(Path(out, "times.json").read_text())
    medians = {side: round(statistics.median(found), 3) for side, found in times.items()}
    (began, cpu_before), *_, (ended, cpu_after) = [e for e in events if isinstance(e, tuple)]
    busy_cores = (cpu_after - cpu_before) / (ended - began)
    yield {
        "step_s": medians,
        "range_s": {side: [round(min(t), 2), round(max(t), 2)] for side, t in times.items()},
        "ratio": round(medians["ray"] / medians["torchrun"], 3),
        "share_of_two_cores_in_ray_and_driver": round(busy_cores / 2, 4),
    }


def _under_torchrun(out: str) -> None:
    import torch.distributed as dist

    events: list[Any] = []
    context = LocalContext(
        emit=events.append,
        broadcast=lambda _: f"{out}/store-{os.getppid()}",
        rank=int(os.environ["RANK"]),
        world_size=2,
        local_world_size=2,
    )
    entry.time_steps({"": _job(_scaled(out, 2, 2, _FEW_ROWS), 2 * _STEPS)}, context)
    dist.destroy_process_group()
    if not context.rank:
        times = [step.step_s for step in timed.timed_steps(events)]
        Path(out, "times.json").write_text(json.dumps(times))


def memory(out: str) -> Iterator[Figures]:
    """Compare `plan`'s estimate with a worker's peak."""
    for size, words in _SIZES.items():
        for zero in (1, 3):
            recipe = _recipe(f"{out}/{size}", *words, "cluster.workers=2", f"train.zero={zero}")
            planned = plan.plan(recipe, plan.Hardware("cpu"))["chosen"]["memory_bytes"] >> 20
            measured = _trial(recipe, 1)["peak_bytes"] >> 20
            ratio = round(planned / measured, 2)
            yield {"size": size, "zero": zero, "plan_mb": planned, "mb": measured, "ratio": ratio}


def namespaces(out: str) -> Iterator[Figures]:
    """Run `lacuna scale` on two Ray nodes, each in a network namespace."""
    from tests.rigs.nodes import running_cluster
    from tests.rigs.shell import Shell

    shell = Shell(Path(out), None)
    with running_cluster(shell) as cluster:
        words = [*_COMMON, *_SCALED, f"cluster.address={cluster.address}", "out=s3://lacuna/run"]
        words += [f"train.batch_size={_ROWS}", f"--steps={_STEPS}"]
        _, pair = shell.json("scale", "gpt2-tiny", *words)
        yield {"apart": cluster.apart, "efficiency": pair["efficiency"], **pair["shares"]}


def main() -> None:
    cases: dict[str, Callable[..., Iterator[Figures]]] = {
        case.__name__: case for case in (efficiency, overhead, memory, namespaces)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(cases)}")
    parser.add_argument("--torchrun", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.torchrun:
        return _under_torchrun(arguments.torchrun)
    unknown = set(arguments.cases) - set(cases)
    if unknown:
        parser.error(f"no such case: {', '.join(unknown)}")
    wanted = arguments.cases or list(cases)
    stdout = os.fdopen(os.dup(1), "w", buffering=1)  # a copy, which `log.silenced` leaves alone

    def run(name: str) -> None:
        with tempfile.TemporaryDirectory() as out:
            for figures in cases[name](out):
                print(json.dumps({"case": name} | figures), file=stdout)

    if "namespaces" in wanted:
        run("namespaces")
    rest = [name for name in wanted if name != "namespaces"]
    if rest:
        with log.silenced(), ray_workers.joined(_scaled("unused", 2, 2).cluster):
            for name in rest:
                run(name)


if __name__ == "__main__":
    main()
