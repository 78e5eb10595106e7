"""Compiles one worker's real training step for an H100, without one, and lists its kernels.

Launches, bytes, registers and spills are counted. Times are estimates, which leave out the traffic
between workers and any wait for the host. It needs the CUDA build of PyTorch.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import warnings
from collections import Counter
from typing import Any, get_args
from unittest import mock

import numpy as np
import torch

from benchmarks import kernel_costs, meta_compiler, meta_gpu
from benchmarks.kernel_costs import Costs, Kernel
from benchmarks.kernel_peer import peer_step
from benchmarks.local_context import LocalContext
from data_prep.errors import InputError
from pipeline.diagnostics import synthetic
from pipeline.recipe.phases import all_phases, in_phase
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.resolve.defaults import load
from pipeline.resolve.run import preview
from pipeline.run.folder import RunFolder
from training.data.loader import Loader
from training.job.train_job import TrainJob
from training.parallel.split import Split
from training.perf import timing
from training.perf.devices import GPUS

_H100 = GPUS["h100"]
_MEAN_DOCUMENT = 1000
_WARM_UP = 3
_COUNTED = 4
"""The steps that are counted, each with other rows."""
_MICRO_BATCHES = 3
"""A step with more runs with so many, and the middle one counts for those left out."""


def estimate(recipe: str, keys: list[str], peers: list[str]) -> dict[str, Any]:
    """The first worker's figures in the first phase. It can be called only once in a process."""
    with tempfile.TemporaryDirectory() as out:
        asked = preview(load(recipe, ["train.compile=true", *keys, f"out={out}"]))[0]
        if asked.teacher or asked.task.name:
            raise InputError("only pretraining can be estimated, without a teacher or a task")
        asked = in_phase(asked, all_phases(asked)[0])
        job = _job(asked)
        costs, workers = Costs(), asked.cluster.workers
        meta_gpu.install(0, workers, _H100.memory, costs.waited)
        meta_compiler.install(costs.launched)
        with warnings.catch_warnings(), costs:
            warnings.simplefilter("ignore")
            split, totals, found = _steps(job, workers, costs)
            tokens = job.train.batch_size * job.seq_len / workers
            costs.documents = None
            theirs = {
                name: _sums(peer_step(job, asked.family, split, costs, name == "bf16"), tokens)
                for name in peers
            }
    ours = _sums(totals, tokens)
    for peer in theirs.values():
        peer["bytes_ratio"] = ours["other_bytes_per_token"] / peer["other_bytes_per_token"]
    mfu = ours["tokens_per_s"] * found.pop("flops_per_token") / _H100.flops
    kernels = [_row(kernel, totals, split) for kernel, cost in totals if cost == "seconds"]
    kernels.sort(key=lambda row: -row["ms"])
    spilling = sum(bool(row["spilled_bytes"]) for row in kernels)
    return {"kernels": kernels, **found, "spilling": spilling, **ours, "mfu": mfu, "peers": theirs}


def _job(recipe: Recipe) -> TrainJob:
    """With made-up rows, in which a document ends at random after `_MEAN_DOCUMENT` tokens."""
    run, whole_rows = RunFolder.at(recipe.out), synthetic.windows

    def windows(objective: Any, vocabulary: Any, seq_len: int, count: int, rng: Any) -> Any:
        made = whole_rows(objective, vocabulary, seq_len, count, rng)
        for tokens, *_ in made if recipe.data.mask_documents else ():
            ends = np.flatnonzero(rng.random(len(tokens) - 1) < 1 / _MEAN_DOCUMENT)
            tokens[ends], tokens[ends + 1] = vocabulary.eos, vocabulary.bos
        return made

    with mock.patch.object(synthetic, "windows", windows):
        shards = synthetic.write_synthetic_shards(recipe.changed("train", batch_size=4), run.shards)
    return jobs.train_job(recipe, run, shards)


def _steps(job: TrainJob, workers: int, costs: Costs) -> tuple[Split, Counter, dict[str, Any]]:
    """The mean costs of the steps that follow the first three."""
    import training.worker.trainer

    module: Any = training.worker.trainer
    module.common_node_size = lambda own, _: own  # no peer answers
    context = LocalContext(world_size=workers, local_world_size=min(workers, 8))
    trainer = module.Trainer(job, context, meta_gpu.DEVICE)
    trainer.engine.publish()
    whole = trainer.loader(1)
    split = whole.split
    few = Split(1, min(split.accumulation, _MICRO_BATCHES), split.size)
    phase = whole.phase._replace(batch_size=few.accumulation * few.size)
    loader = Loader(job, phase, whole.manifest, trainer.task, few)
    before_each: list[Counter] = []
    lengths = []
    forward = trainer.forward

    def watched(function: Any, inputs: dict[str, Any]) -> Any:
        before_each.append(costs.kernels.copy())
        if "document_starts" in inputs:
            costs.documents = np.diff(inputs["document_starts"].numpy()).astype(float)
            lengths.append(costs.documents)
        return forward(function, inputs)

    for step in range(1, _WARM_UP + 1):
        batch = loader.batch(step, 0, False)
        trainer.step(step, batch._replace(micro_batches=batch.micro_batches[:1]))
    compiler = torch._dynamo.utils.counters
    graphs = compiler["stats"]["unique_graphs"]
    trainer.forward = watched
    totals: Counter = Counter()
    for step in range(_WARM_UP + 1, _WARM_UP + _COUNTED + 1):
        before_each.clear()
        costs.kernels.clear()
        trainer.step(step, loader.batch(step, 0, False))
        totals.update(costs.kernels)
        if left_out := split.accumulation - few.accumulation:
            totals.update({k: left_out * v for k, v in (before_each[2] - before_each[1]).items()})
            lengths += left_out * [lengths[-2]] if lengths else []

    # A token's attention counts over its own document.
    each = np.concatenate(lengths or [np.array([job.seq_len])])
    span = float(each @ each / each.sum())
    found = {
        "micro_batch_size": split.size,
        "accumulation": split.accumulation,
        "span": round(span),
        "peak_bytes": costs.peak,
        "graphs": graphs,
        "graph_breaks": compiler["graph_break"].total(),
        "later_graphs": compiler["stats"]["unique_graphs"] - graphs,
        "flops_per_token": timing.model_flops(trainer._worker, span),
    }
    return split, Counter({key: value / _COUNTED for key, value in totals.items()}), found


def _sums(totals: Counter, tokens: float) -> dict[str, Any]:
    by_kind: Counter = Counter()
    for (kernel, cost), value in totals.items():
        by_kind[kernel.kind, cost] += value
    seconds = {kind: by_kind[kind, "seconds"] for kind in get_args(kernel_costs.Kind)}
    return {
        "other_bytes_per_token": round(by_kind["other", "bytes"] / tokens),
        "time_shares": {k: round(v / sum(seconds.values()), 3) for k, v in seconds.items()},
        "tokens_per_s": round(tokens / sum(seconds.values())),
    }


def _row(kernel: Kernel, totals: Counter, split: Split) -> dict[str, Any]:
    """A kernel's costs for each micro-batch."""
    registers, spilled_bytes = kernel.triton.resources if kernel.triton else (None, None)
    return {
        "name": kernel.name,
        "kind": kernel.kind,
        "launches": totals[kernel, "launches"] / split.accumulation,
        "bytes": round(totals[kernel, "bytes"] / split.accumulation),
        "flops": round(totals[kernel, "flops"] / split.accumulation),
        "ms": 1e3 * totals[kernel, "seconds"] / split.accumulation,
        "registers": registers,
        "spilled_bytes": spilled_bytes,
    }


def _text(found: dict[str, Any]) -> str:
    lines = ["launches       MB      ms  registers  spilled  kernel, for each micro-batch"]
    for row in found["kernels"]:
        registers, spilled = (
            (row["registers"], row["spilled_bytes"]) if row["registers"] else ("", "")
        )
        lines.append(
            f"{row['launches']:8.1f} {row['bytes'] / 1e6:8.0f} {row['ms']:7.2f} "
            f"{registers:>10} {spilled:>8}  {row['name'].removeprefix('triton_')[:70]}"
        )
    return "\n".join(lines + [f"{k}: {v}" for k, v in found.items() if k != "kernels"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("recipe", metavar="RECIPE")
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*")
    parser.add_argument(
        "--peers",
        nargs="*",
        default=["autocast"],
        choices=["autocast", "bf16"],
        help="the compiled Trainer with its usual fp32 weights, or with weights in bf16",
    )
    parser.add_argument("--json", action="store_true")
    given = parser.parse_intermixed_args()
    if not torch.version.cuda:
        parser.exit(2, f"{parser.prog}: it needs the CUDA build of PyTorch; see docs/gpu.md\n")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed prints
            found = estimate(given.recipe, given.keys, given.peers)
    except InputError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(json.dumps(found) if given.json else _text(found))


if __name__ == "__main__":
    main()
