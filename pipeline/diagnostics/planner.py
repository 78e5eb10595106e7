"""Each way to run a job on some hardware, with its memory and time, and the best of them."""

import bisect
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from data_prep.errors import InputError
from pipeline.recipe.layout import suitable
from pipeline.recipe.phases import in_phase, reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.resolve.hardware import Hardware
from training.kernels.limits import fp8_refusal
from training.parallel.split import Parallelism, Split
from training.perf import timing
from training.perf.memory import USABLE, Worker

Option = dict[str, Any]

_TRAIN_KEYS = (
    "zero",
    "micro_batch_size",
    "offload",
    "activation_checkpointing",
    "recomputed_layers",
    "gather_within_node",
)
_AS_GOOD = 1.02
"""Of the options within this factor of the fastest, the simplest is recommended."""
_MOST_NODES = 4096
_LEAST_STRETCH = 2048
"""No row is split into shorter parts, for which the estimate leaves out too much latency."""


def keys_of(option: Option) -> list[str]:
    """The overrides that give exactly this option, whatever the recipe says."""
    keys = [f"train.{key}={json.dumps(option[key])}" for key in _TRAIN_KEYS]
    return keys + [f"cluster.{key}={option[key]}" for key in Parallelism().settings]


class Planner:
    def __init__(self, recipe: Recipe, hardware: Hardware) -> None:
        device, node_size = hardware.node(recipe.cluster)
        if recipe.cluster.tensor_parallel > node_size:
            raise InputError(
                f"cluster.tensor_parallel={recipe.cluster.tensor_parallel} must fit in a node, and "
                f"--gpus-per-node is {node_size}"
            )
        if recipe.train.precision == "fp8" and not device.has_fp8:
            raise InputError(fp8_refusal(f"the {device.name} has no FP8"))
        self.device, self.network, self.price = device, hardware.network, hardware.price
        self._recipe = recipe
        self._can_offload = device.kind != "cpu" and recipe.train.optimizer != "lamb"
        place = device.kind, device.precision, node_size
        self.worker = jobs.worker(recipe, *place)
        """In the run's largest phase, which an option's memory and step describe."""
        self.phases = [(jobs.worker(in_phase(recipe, p), *place), p.steps) for p in reached(recipe)]

    def option(self, **changes: Any) -> Option:
        """The job with these keys of `train`, or its `parallel`, changed."""
        return self._with_totals(self._step(**changes))

    def _step(self, **changes: Any) -> Option:
        """The figures of one step in the largest phase."""
        worker = _changed(self.worker, **changes)
        train, layout = worker.train, worker.layout
        split = Split.of(train.batch_size, layout.replicas, worker.most_rows(self.device.memory))
        peak = worker.peak(split.size, split.accumulation)
        seconds = timing.step_seconds(worker, split, self.device, self.network)
        tokens_per_s = train.batch_size * worker.seq_len / seconds
        flops = timing.flops_per_token(
            worker.arch, worker.objective, worker.seq_len, worker.teacher
        )
        padded_rows = layout.replicas * split.accumulation * split.size
        return {
            **{key: getattr(train, key) for key in _TRAIN_KEYS},
            **layout.parallel.settings,
            "micro_batch_size": split.size,
            "accumulation": split.accumulation,
            "memory_bytes": peak.total,
            **{f"{name}_bytes": size for name, size in peak._asdict().items()},
            "fits": peak.total <= USABLE * self.device.memory,
            "bytes_sent_per_step": timing.bytes_sent(worker, split),
            "step_seconds": seconds,
            "tokens_per_s": tokens_per_s,
            "utilisation": tokens_per_s * flops / (layout.workers * self.device.flops),
            "idle_share": 1 - train.batch_size / padded_rows,
            "idle_workers": max(0, layout.replicas - train.batch_size)
            * layout.parallel.row_workers,
        }

    def _with_totals(self, option: Option) -> Option:
        """Add the time and the price of all phases."""
        keys = {key: option[key] for key in _TRAIN_KEYS}
        seconds, rows = 0.0, option["micro_batch_size"]
        for phase, steps in self.phases:
            worker = _changed(phase, Parallelism.of(option), **keys)
            split = Split.of(phase.train.batch_size, worker.layout.replicas, rows)
            seconds += steps * timing.step_seconds(worker, split, self.device, self.network)
        hours = seconds * self.worker.layout.workers / 3600
        price = None if self.price is None else hours * self.price
        return option | {"seconds": seconds, "gpu_hours": hours, "price": price}

    def stages(self) -> list[Option]:
        """The job at each ZeRO stage, and with offload."""
        pairs = [(zero, False) for zero in range(4)]
        if self._can_offload:
            pairs += [(2, True), (3, True)]
        return [self.option(zero=zero, offload=offload) for zero, offload in pairs]

    def recommend(self) -> Option | None:
        """Offload is tried only if nothing else fits, since the host's memory is not known."""
        for offload in (False, True) if self._can_offload else (False,):
            fitting = [option for option in self._simplest_first(offload) if option["fits"]]
            if fitting:
                limit = _AS_GOOD * min(option["step_seconds"] for option in fitting)
                return self._with_totals(next(o for o in fitting if o["step_seconds"] <= limit))
        return None

    def fewest(self, offload: bool) -> int | None:
        """The fewest GPUs that can hold the job: within one node, or else whole nodes."""
        if self.device.kind == "cpu" or (offload and not self._can_offload):
            return None
        node = self.worker.layout.node_size
        frugal: Option = {
            "offload": offload,
            "activation_checkpointing": True,
            "gather_within_node": False,
        }
        worker = _changed(self.worker, zero=3, recomputed_layers=None, **frugal)
        layouts = self._layouts(node)

        def fits(count: int) -> bool:
            whole = (each for each in layouts if not count % each.group_size)
            peaks = (_changed(worker, each, count).peak(1, 2) for each in whole)
            return any(peak.total <= USABLE * self.device.memory for peak in peaks)

        within_a_node = next(filter(fits, range(1, node + 1)), None)
        nodes = range(2 * node, _MOST_NODES * node, node)
        if within_a_node or not fits(nodes[-1]):
            return within_a_node
        return nodes[bisect.bisect_left(nodes, True, key=fits)]

    def _layouts(self, workers: int) -> list[Parallelism]:
        """The ways in which so many workers can split this job, with the least split first."""
        arch, in_node = self.worker.arch, math.gcd(self.worker.layout.node_size, workers)
        widest = Parallelism(in_node, math.gcd(arch.heads, workers), in_node if arch.experts else 1)
        whole = (
            each
            for each in widest.divisors()
            if each.context <= max(1, self.worker.seq_len // _LEAST_STRETCH)
            and each.tensor * each.expert <= in_node
            and not workers % each.group_size
        )
        return sorted(suitable(self._recipe, whole), key=lambda each: (each.product, each[::-1]))

    def _simplest_first(self, offload: bool) -> Iterator[Option]:
        stages = [(1, False), (2, False), (3, False), (3, True), (0, False)]
        layouts = self._layouts(self.worker.layout.workers)
        for parallel, recompute, (zero, in_node) in product(layouts, (False, True), stages):
            if zero > 1 or not offload:
                keys: Option = {"zero": zero, "gather_within_node": in_node, "offload": offload}
                keys |= {"activation_checkpointing": recompute, "parallel": parallel}
                option = self._step(micro_batch_size=None, recomputed_layers=None, **keys)
                yield option
                if recompute and option["fits"]:
                    yield self._recomputing_least(option["micro_batch_size"], keys)

    def _recomputing_least(self, rows: int, keys: dict[str, Any]) -> Option:
        """Spend the memory that micro-batches of this size leave on layers that run only once."""

        def option(layers: int) -> Option:
            return self._step(micro_batch_size=rows, recomputed_layers=layers, **keys)

        counts = range(1, self.worker.layers + 1)
        return option(counts[bisect.bisect_left(counts, True, key=lambda n: option(n)["fits"])])


def _changed(
    worker: Worker, parallel: Parallelism | None = None, workers: int = 0, **train: Any
) -> Worker:
    old = worker.layout
    layout = old._replace(parallel=parallel or old.parallel, workers=workers or old.workers)
    return replace(worker, layout=layout, train=worker.train.model_copy(update=train))
