"""`lacuna plan`: estimates a recipe's memory, arithmetic and time, without allocating it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from data_prep.errors import InputError
from data_prep.readers.sources import find_files
from data_prep.shards import estimate
from data_prep.shards.manifest import Manifest
from pipeline.diagnostics import devices
from pipeline.diagnostics.devices import Device
from pipeline.diagnostics.plan_output import format_bytes
from pipeline.resolve.settings import Preparation, Training
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.data.split import Split
from training.perf import costs, memory

_HEADROOM = 0.9
Option = dict[str, Any]
"""One way to run the job, with its memory and time."""


def plan(
    preparation: Preparation,
    training: Training,
    run: RunFolder,
    device_name: str | None = None,
    network: float = 100,
) -> dict[str, Any]:
    """The figures that `lacuna plan --json` prints. `network` is in Gbit/s for each worker."""
    arch = training.architecture()
    train, cluster = training.train, training.cluster
    device = devices.find(device_name, cluster.workers, cluster.cores, cluster.device)
    tokens = train.steps * train.batch_size * training.seq_len
    per_token = costs.flops_per_token(arch, training.objective, training.seq_len, training.teacher)
    flops = tokens * per_token

    def option(**changes: Any) -> Option:
        changed = replace(training, train=train.model_copy(update=changes))
        return _estimate(changed, arch, device, flops / train.steps, network)

    can_offload = device.kind != "cpu" and train.optimizer == "adamw"
    chosen = option()
    best = _recommend(option, can_offload)
    stages = [option(zero=zero, offload=False) for zero in range(4)]
    if can_offload:
        stages += [option(zero=zero, offload=True) for zero in (2, 3)]
    corpus = _corpus(preparation, run, arch.vocab_size)
    if corpus:
        corpus["passes"] = train.steps * train.batch_size / corpus["rows"]
    return {
        "family": training.model.family,
        "parameters": replace(arch, projection=None).parameters,
        "vocabulary": arch.vocab_size,
        "tokens": tokens,
        "flops": flops,
        "state_bytes_per_worker": memory.state(arch, train.zero, cluster.workers),
        "checkpoint_bytes": 12 * arch.parameters,
        "workers": cluster.workers,
        "device": device._asdict(),
        "network_gbit_per_s": network,
        "chosen": chosen,
        "stages": stages,
        "recommended": best,
        "corpus": corpus,
        "warnings": _warnings(chosen, best, device),
    }


def _recommend(option: Callable[..., Option], can_offload: bool) -> Option | None:
    """Each saving of memory costs time, so it is tried only where the ones before it fail."""
    for offload in (False, True) if can_offload else (False,):
        stages = (2, 3) if offload else (1, 2, 3, 0)
        for recompute in (False, True):
            keys = {"offload": offload, "activation_checkpointing": recompute}
            options = [option(zero=zero, micro_batch_size=None, **keys) for zero in stages]
            fitting = [each for each in options if each["fits"]]
            if fitting:
                fastest = min(each["seconds"] for each in fitting)
                return next(each for each in fitting if each["seconds"] <= 1.05 * fastest)
    return None


def _estimate(
    training: Training, arch: Architecture, device: Device, step_flops: float, network: float
) -> Option:
    train, seq_len = training.train, training.seq_len
    workers = training.cluster.workers
    precision = device.precision if train.precision == "auto" else train.precision
    teacher = memory.teacher_bytes(training.teacher, precision)
    most = memory.most_rows(arch, train, seq_len, workers, device.kind, device.memory - teacher)
    split = Split.of(train.batch_size, workers, most)
    peak = memory.peak(
        arch,
        train,
        seq_len=seq_len,
        rows=split.size,
        predicted=training.objective.predicted,
        workers=workers,
        device=device.kind,
        precision=precision,
    )
    peak = peak._replace(state=peak.state + teacher)
    sent = costs.bytes_sent(arch.parameters, train.zero, workers, split.accumulation, precision)
    slowdown = 15 if precision == "fp32" and device.kind != "cpu" else 1  # without tensor cores
    compute_s = slowdown * step_flops / (workers * device.flops * device.utilisation)
    if train.activation_checkpointing:
        compute_s *= 4 / 3
    return {
        "zero": train.zero,
        "offload": train.offload,
        "activation_checkpointing": train.activation_checkpointing,
        "micro_batch_size": split.size,
        "accumulation": split.accumulation,
        "memory_bytes": peak.total,
        **{f"{name}_bytes": size for name, size in peak._asdict().items()},
        "fits": peak.total <= _HEADROOM * device.memory,
        "bytes_sent_per_step": sent,
        "seconds": train.steps * (compute_s + 8 * sent / (network * 1e9)),
    }


def _corpus(preparation: Preparation, run: RunFolder, vocab_size: int) -> dict[str, Any] | None:
    """The corpus's size: from the shards if they are made, or else estimated from its files."""
    data, objective = preparation.data, preparation.objective
    tokens = 0
    with suppress(InputError):
        if run.has_shards and run.recipe().data.seq_len == data.seq_len:
            manifest = Manifest.load(run.shards)
            return {
                "tokens": manifest.tokens,
                "rows": manifest.splits["train"]["rows"],
                "shard_bytes": sum(shard.size for shard in manifest.shards),
                "estimated": False,
            }
        if data.prepared:
            tokens = Manifest.load(RunFolder.at(data.prepared).shards).tokens
        else:
            tokens = estimate.tokens(find_files(data, run.url, lambda _: None))
    if not tokens:
        return None
    rows = estimate.rows(tokens, objective, data.seq_len)
    size = rows * estimate.row_bytes(objective, data, vocab_size)
    return {"tokens": tokens, "rows": rows, "shard_bytes": size, "estimated": True}


def _warnings(chosen: Option, best: Option | None, device: Device) -> list[str]:
    if chosen["fits"]:
        return []
    needed = format_bytes(chosen["memory_bytes"])
    needs = f"a worker needs {needed}, and has {format_bytes(device.memory)}"
    if best:
        return [f"As it is set, this job does not fit: {needs}."]
    return [f"This job cannot fit: {needs}. It needs more or larger devices, or a smaller model."]
