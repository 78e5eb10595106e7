"""What a recipe will take, without allocating it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from data_prep.errors import InputError
from data_prep.readers.sources import find_files
from data_prep.shards import estimate
from data_prep.shards.manifest import Manifest
from pipeline.diagnostics import devices
from pipeline.diagnostics.devices import Device
from pipeline.display import columns
from pipeline.resolve.settings import Preparation, Training
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.data.split import Split
from training.perf import costs, memory

_HEADROOM = 0.9


def plan(
    preparation: Preparation,
    training: Training,
    run: RunFolder,
    device_name: str | None = None,
    network: float = 100,
) -> dict[str, Any]:
    arch, train, cluster = training.architecture(), training.train, training.cluster
    device = devices.find(device_name, cluster.workers, cluster.cores, cluster.device)
    tokens = train.steps * train.batch_size * training.seq_len
    teacher = training.teacher
    flops = tokens * costs.flops_per_token(arch, training.objective, training.seq_len, teacher)

    def option(**changes: Any) -> dict[str, Any]:
        changed = replace(training, train=train.model_copy(update=changes))
        return _option(changed, arch, device, flops / train.steps, network)

    chosen = option()
    stages = [option(zero=zero, offload=False) for zero in range(4)]
    if device.kind != "cpu" and train.optimizer == "adamw":
        stages += [option(zero=zero, offload=True) for zero in (2, 3)]
    # Each saving of memory costs time, so it is tried only where the ones before it fail.
    ladder = [
        [
            option(zero=zero, offload=off, activation_checkpointing=again, micro_batch_size=None)
            for zero in zeros
        ]
        for off, zeros in ((False, (1, 2, 3, 0)), (True, (2, 3)))[: 1 + (len(stages) > 4)]
        for again in (False, True)
    ]
    fitting = next(filter(None, ([o for o in rung if o["fits"]] for rung in ladder)), [])
    fastest = min((each["seconds"] for each in fitting), default=0)
    best = next((each for each in fitting if each["seconds"] <= 1.05 * fastest), None)
    corpus = _corpus(preparation, run, arch.vocab_size)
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
        "corpus": corpus and corpus | {"passes": train.steps * train.batch_size / corpus["rows"]},
        "warnings": _warnings(chosen, best, device),
    }


def _option(
    training: Training, arch: Architecture, device: Device, flops: float, network: float
) -> dict[str, Any]:
    train, workers, seq_len = training.train, training.cluster.workers, training.seq_len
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
    slow = 15 if precision == "fp32" and device.kind != "cpu" else 1  # without tensor cores
    computing = slow * flops / (workers * device.flops * device.utilisation)
    computing *= 4 / 3 if train.activation_checkpointing else 1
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
        "seconds": train.steps * (computing + 8 * sent / (network * 1e9)),
    }


def _corpus(preparation: Preparation, run: RunFolder, vocab_size: int) -> dict[str, Any] | None:
    """From the shards if they are made, and else from the size of the text, if that is at hand."""
    data, objective = preparation.data, preparation.objective
    tokens = 0
    with suppress(InputError):
        if run.has_shards and run.recipe().data.seq_len == data.seq_len:
            manifest = Manifest.load(run.shards)
            size, rows = (
                sum(shard.size for shard in manifest.shards),
                manifest.splits["train"]["rows"],
            )
            return {
                "tokens": manifest.tokens,
                "rows": rows,
                "shard_bytes": size,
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


def _warnings(chosen: dict[str, Any], best: dict[str, Any] | None, device: Device) -> list[str]:
    if chosen["fits"]:
        return []
    needs = f"a worker needs {_size(chosen['memory_bytes'])}, and has {_size(device.memory)}"
    if best:
        return [f"As it is set, this job does not fit: {needs}."]
    return [f"This job cannot fit: {needs}. It needs more or larger devices, or a smaller model."]


def _size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 20) // 10, 5)
    return f"{count / 1024**power:,.1f} {' KMGTP'[power]}iB"


def _duration(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, each = next(((n, s) for n, s in units if seconds >= 2 * s), ("seconds", 1))
    return f"{seconds / each:,.1f} {name}"


def describe(figures: dict[str, Any]) -> str:
    device, corpus, best = figures["device"], figures["corpus"], figures["recommended"]
    lines = [
        f"{figures['parameters']:,} parameters ({figures['family']}, {figures['vocabulary']:,} "
        f"pieces); a checkpoint takes {_size(figures['checkpoint_bytes'])}",
        f"Up to {figures['tokens']:,} tokens of training, and {figures['flops']:.3g} FLOPs",
    ]
    if corpus:
        lines.append(
            f"{'About ' * corpus['estimated']}{corpus['tokens']:,} tokens of corpus: "
            f"{corpus['passes']:,.2f} passes, and {_size(corpus['shard_bytes'])} of shards"
        )
    lines += [
        f"\nFor each of {figures['workers']} × {device['name']} with {_size(device['memory'])}, "
        f"assuming {device['utilisation']:.0%} of its peak and "
        f"{figures['network_gbit_per_s']:g} Gbit/s:",
    ]
    rows = [
        [
            "ZeRO",
            "Batch",
            "State",
            "Activations",
            "Memory",
            "On the host",
            "Sent a step",
            "Time",
            "",
        ]
    ]
    for option in figures["stages"]:
        sizes = (
            "state_bytes",
            "activations_bytes",
            "memory_bytes",
            "offloaded_bytes",
            "bytes_sent_per_step",
        )
        rows.append(
            [
                f"{option['zero']}{', offload' * option['offload']}",
                f"{option['accumulation']} × {option['micro_batch_size']}",
                *(_size(option[name]) if option[name] else "-" for name in sizes),
                _duration(option["seconds"]),
                ("" if option["fits"] else "too large")
                + " (as set)" * (option == figures["chosen"]),
            ]
        )
    lines.append(columns(rows))
    if best:
        keys = ("zero", "micro_batch_size", "offload", "activation_checkpointing")
        words = (f"train.{key}={str(best[key]).lower()}" for key in keys if best[key] is not False)
        lines.append(f"\nRecommended: {' '.join(words)}")
    return "\n".join([*lines, *(f"Warning: {text}" for text in figures["warnings"])])
