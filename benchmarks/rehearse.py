"""Runs one worker's real training step without a GPU, at any worker count, and counts its costs.

It sees no values, no kernel's speed and no race between streams. Blocks run unfused, so compiled
ones need somewhat less memory.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from benchmarks import meta_gpu
from benchmarks.local_context import LocalContext
from benchmarks.meta_counts import Counts
from data_prep.errors import InputError
from pipeline.diagnostics.synthetic import write_synthetic_shards
from pipeline.recipe.phases import in_phase
from pipeline.resolve import jobs
from pipeline.resolve.defaults import load
from pipeline.resolve.run import preview
from pipeline.run.folder import RunFolder
from training.job.train_job import TrainJob
from training.kernels.limits import fp8_refusal
from training.perf.devices import GPUS

_MICRO_BATCHES = 3
"""A step with more is rehearsed with so many, and the middle one counts for those left out."""


def rehearse(recipe: str, keys: list[str], device: str = "h100", node_size: int = 8) -> dict:
    """The counts of the first worker's third step. It can be called only once in a process."""
    with tempfile.TemporaryDirectory() as out:
        asked = preview(load(recipe, [*keys, f"out={out}"]))[0]
        if asked.teacher or asked.task.name:
            raise InputError("only pretraining can be rehearsed, without a teacher or a task")
        if asked.train.precision == "fp8" and not GPUS[device].has_fp8:
            raise InputError(fp8_refusal(f"the {device} has no FP8"))
        asked = in_phase(asked)
        few_rows = asked.changed("train", batch_size=2)
        run = RunFolder.at(out)
        job = jobs.train_job(asked, run, write_synthetic_shards(few_rows, run.shards))
        workers = asked.cluster.workers
        context = LocalContext(world_size=workers, local_world_size=min(workers, node_size))
        counts = Counts()
        if job.arch.experts:
            rows = jobs.worker(asked, "cuda", "bf16", node_size).expert_rows
            counts.filled = job.arch.active_experts / rows
        meta_gpu.install(0, workers, GPUS[device].memory, counts.waited)
        meta_gpu.fuse_rms_norm()
        with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"), counts:
            warnings.simplefilter("ignore")
            return _third_step(job, context, counts)


def _third_step(job: TrainJob, context: LocalContext, counts: Counts) -> dict[str, Any]:
    """ZeRO needs two steps to learn the order in which it must prefetch."""
    import training.worker.trainer

    _watch_engine(counts, job.train.offload)
    module: Any = training.worker.trainer
    module.common_node_size = lambda own, _: own  # no peer answers
    trainer = module.Trainer(job, context, meta_gpu.DEVICE)
    trainer.engine.publish()
    loader = trainer.loader(1)
    split = loader.split
    loader.split = replace(split, accumulation=min(split.accumulation, _MICRO_BATCHES))
    batch = loader.batch(1, split.workers - 1, pin=False)  # the last replica always has full rows
    for step in (1, 2):
        trainer.step(step, batch._replace(micro_batches=batch.micro_batches[:1]))

    before_each: list[Counter] = []
    trainer.engine.model.register_forward_pre_hook(
        lambda *_: before_each.append(counts.totals.copy()), prepend=True
    )
    counts.totals.clear()
    counts.peak = counts.held
    trainer.step(3, batch)
    totals = counts.totals
    for _ in range(_MICRO_BATCHES, split.accumulation):
        totals = totals + (before_each[2] - before_each[1])

    def of(kind: str) -> dict[str, int]:
        return {name: count for (each, name), count in totals.items() if each == kind and count}

    gathered = of("gathered")
    is_gathering = trainer.engine.stage == 3 and trainer.mesh.data.size > 1
    return {
        "workers": context.world_size,
        **job.parallel.settings,
        "zero": trainer.engine.stage,
        "precision": trainer.precision,
        "compiled": trainer.compiled,
        "micro_batch_size": split.size,
        "accumulation": split.accumulation,
        "peak_bytes": counts.peak,
        "sent_bytes": sum(of("sent").values()),
        "sent_bytes_by_kind": of("sent"),
        "collectives": sum(of("collective").values()),
        "gradients_summed_in": sorted(of("summed in")),
        "device_syncs": sum(of("wait").values()),
        "device_syncs_by_cause": of("wait"),
        "prefetched": 1 - gathered.get("late", 0) / gathered["all"] if is_gathering else None,
        "layers_gathered_ahead": counts.totals["gathered", "ahead"] if is_gathering else None,
        "tensor_ops": totals["operation", ""] // split.accumulation,
        "dense_masks": totals["dense mask", ""],
        "model_flops": totals["flops", "model"],
        "fp8_flops": totals["flops", "fp8"],
        "optimizer_flops": totals["flops", "optimizer"],
    }


def _watch_engine(counts: Counts, offload: bool) -> None:
    """Count the weights that are gathered late and how early they may be, and mark the update."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    from training.distributed.zero import Gatherer

    computing = get_accelerator().default_stream()

    def around(owner: Any, name: str, watch: Any) -> None:
        function = getattr(owner, name)

        def watched(*arguments: Any, **options: Any) -> Any:
            with contextlib.contextmanager(watch)(*arguments):
                return function(*arguments, **options)

        setattr(owner, name, watched)

    def fetch(_: Any, module: Any, *__: Any) -> Any:
        lacking = (p for p in module.parameters(False) if p.ds_status.name == "NOT_AVAILABLE")
        counts.totals["gathered", "late"] += sum(parameter.ds_numel for parameter in lacking)
        yield
        computing.layers += 1

    def gather(_: Any, parameters: Any) -> Any:
        counts.totals["gathered", "all"] += sum(parameter.ds_numel for parameter in parameters)
        yield
        if not all(parameter.ds_persist for parameter in parameters):
            ahead = 1 + computing.layers - get_accelerator().current_stream().layers
            counts.totals["gathered", "ahead"] = max(ahead, counts.totals["gathered", "ahead"])

    def update(*_: Any) -> Any:
        counts.phase = "optimizer"
        yield
        counts.phase = "model"

    def initialize() -> Any:
        counts.fakes_host_memory = offload
        yield
        counts.fakes_host_memory = False

    around(PartitionedParameterCoordinator, "fetch_sub_module", fetch)
    around(Gatherer, "start", gather)
    around(deepspeed.DeepSpeedEngine, "step", update)
    around(deepspeed, "initialize", initialize)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rehearse", description=__doc__)
    parser.add_argument("recipe", metavar="RECIPE")
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--device", default="h100", choices=GPUS)
    parser.add_argument("--gpus-per-node", type=int, default=8)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_intermixed_args()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed prints
            found = rehearse(given.recipe, given.keys, given.device, given.gpus_per_node)
    except InputError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    lines = (
        f"{name}: {value:,}" if type(value) is int else f"{name}: {value}"
        for name, value in found.items()
    )
    print(json.dumps(found) if given.json else "\n".join(lines))


if __name__ == "__main__":
    main()
