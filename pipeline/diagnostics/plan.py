"""`lacuna plan`: estimates a recipe's memory, arithmetic and time, without allocating it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from data_prep import seeds
from data_prep.costs import estimate, model
from data_prep.costs.model import survey
from data_prep.errors import InputError
from data_prep.readers.sources import Source, find_files, parts_of
from pipeline import display
from pipeline.diagnostics import synthetic
from pipeline.diagnostics.planner import Option, Planner, keys_of
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import budget, choices
from pipeline.resolve.hardware import UNKNOWN_FLOPS, Hardware
from pipeline.resolve.inputs import decoder_of
from pipeline.resolve.run import preview
from pipeline.run.folder import RunFolder
from training.job import spikes
from training.parallel.split import Parallelism
from training.perf.devices import Device
from training.perf.memory import USABLE, Worker
from training.settings import TrainSettings

Figures = dict[str, Any]
_NOTABLY_IDLE = 0.1
_TIMED_ROWS = 128
_SIZE_COLUMNS = {
    "Memory": "memory_bytes",
    "On the host": "offloaded_bytes",
    "Sent a step": "bytes_sent_per_step",
}


def plan(recipe: Recipe, hardware: Hardware) -> Figures:
    """The figures that `lacuna plan --json` prints."""
    recipe, left_out = recipe.without_users_code()
    recipe, run, files = preview(recipe, display.note, hardware)
    planner = Planner(recipe, hardware)
    worker, device, cluster = planner.worker, planner.device, recipe.cluster
    chosen, best = planner.option(), planner.recommend()

    arch = worker.arch
    tokens = sum(phase.tokens for phase in reached(recipe))
    corpus, preparing = _corpus(recipe, run, files)
    teaching = budget.teaching_flops(recipe, corpus["rows"] if corpus else None)
    whole = replace(worker, layout=worker.layout._replace(parallel=Parallelism()))
    checkpoint_bytes = 4 * arch.parameters + whole.moment_bytes
    warnings = _warnings(chosen, best, device)
    if corpus:
        corpus["passes"] = tokens / recipe.data.seq_len / corpus["rows"]
        warnings += choices.warn_of_passes(corpus["passes"])
    if device.flops == UNKNOWN_FLOPS and not hardware.tflops:
        warnings.append(f"The speed of {device.name} is not known. Give it with --tflops.")
    if worker.precision == "fp8":
        in_bf16 = Planner(recipe.changed("train", precision="bf16"), hardware).option()
        if device.kind == "cpu" or in_bf16["seconds"] < chosen["seconds"]:
            warnings.append(
                "train.precision=bf16 is likely to be faster. FP8 repays its conversions only in "
                "a wide model on a GPU."
            )
    if left_out and preparing:
        keys = " and ".join(left_out)
        warnings.append(
            f"The estimates leave out the Python code in {keys}, since a plan runs none."
        )
    return {
        "family": recipe.model.family,
        "parameters": replace(arch, projection=None).parameters,
        "vocabulary": arch.vocab_size,
        "steps": recipe.train.steps,
        "tokens": tokens,
        "batch_size": recipe.train.batch_size,
        "lr": recipe.train.lr,
        "passes": corpus and corpus["passes"],
        "flops": float(budget.flops(recipe) + teaching),
        "state_bytes_per_worker": _state_in_fp32(worker),
        "checkpoint_bytes": checkpoint_bytes,
        "checkpoint_storage_bytes": checkpoint_bytes * _most_checkpoints(recipe.train),
        "workers": cluster.workers,
        "nodes": -(-cluster.workers // worker.layout.node_size),
        "device": device._asdict(),
        "network_gbit_per_s": hardware.network,
        "chosen": chosen,
        "stages": planner.stages(),
        "recommended": best,
        "recommended_keys": keys_of(best) if best else [],
        "fewest_gpus": planner.fewest(offload=False),
        "fewest_gpus_with_offload": planner.fewest(offload=True),
        "corpus": corpus,
        "preparation": preparing,
        "warnings": warnings,
    }


def _state_in_fp32(worker: Worker) -> int:
    """Weights, gradients and the optimizer's state, as ZeRO's paper divides them."""
    stage, holders = worker.stage, worker.layout.holders
    parts = {3: 4, 2: 4, 1: 16 if stage else 8}  # the bytes that are sharded from each stage on
    shard = worker.unspread.parameters / holders
    return int(
        sum(size * (shard if stage >= n else worker.parameters) for n, size in parts.items())
    )


def _most_checkpoints(train: TrainSettings) -> int:
    """The most that exist at once, as far as steps and not minutes decide."""
    every = train.checkpoint_every or train.steps
    milestones = {step for step in train.milestones if step < train.steps}
    written = -(-train.steps // every) + sum(step % every > 0 for step in milestones)
    if not train.keep_checkpoints:
        return written
    newest = max(train.keep_checkpoints, spikes.most_kept(every) if train.max_spikes else 1)
    kept = newest + len(milestones) + 2  # the best stays, and the oldest until the next is whole
    return kept if train.checkpoint_minutes else min(kept, written)


def _corpus(
    recipe: Recipe, run: RunFolder, files: Sequence[Source]
) -> tuple[Figures | None, Figures | None]:
    """The corpus's size, and what preparing it costs if its files have yet to be read."""
    data, objective = recipe.data, recipe.objective
    tokens, vocab_size = 0, recipe.expected_vocabulary.size
    with suppress(InputError):
        if run.has_shards and run.recipe().data.seq_len == data.seq_len:
            manifest = run.manifest
            size = sum(shard.size for shard in manifest.shards)
            return _counts(manifest.tokens, manifest.splits["train"]["rows"], size, False), None
        if data.prepared:
            tokens = RunFolder.at(data.prepared).manifest.tokens
        else:
            files = files or find_files(data, run.url, lambda _: None)
            tokens = estimate.tokens(files, vocab_size)  # which stands if no sample can be read
            corpus, cost = _from_a_sample(recipe, files)
            if corpus["rows"] and not data.max_documents:
                return corpus, cost
    if not tokens:
        return None, None
    rows = estimate.rows(tokens, objective, data.seq_len)
    return _counts(tokens, rows, rows * estimate.row_bytes(objective, data, vocab_size)), None


def _counts(tokens: int, rows: int, shard_bytes: int, estimated: bool = True) -> Figures:
    return {"tokens": tokens, "rows": rows, "shard_bytes": shard_bytes, "estimated": estimated}


def _from_a_sample(recipe: Recipe, files: Sequence[Source]) -> tuple[Figures, Figures]:
    data, objective = recipe.data, recipe.objective
    found, vocab_size = survey(files, data, decoder_of(recipe)), recipe.expected_vocabulary.size
    tokens = model.Tokens(parts_of(files), found, data, vocab_size)
    by_length = {p.data.seq_len: p.data for p in reached(recipe) if p.data.paths == data.paths}
    shards = [
        model.Shards(tokens.count, tokens.documents, objective, own, vocab_size)
        for own in by_length.values()
    ]
    seconds = tokens.seconds(recipe.tokenizer, objective)
    seconds += sum(each.seconds(_noise_seconds(recipe, each.data.seq_len)) for each in shards)
    return _counts(round(tokens.count), shards[0].rows, sum(each.bytes for each in shards)), {
        "core_hours": seconds / 3600,
        "requests": round(tokens.requests() + sum(s.requests(tokens.pieces) for s in shards)),
        "peak_storage_bytes": round(model.peak_bytes(tokens, shards)),
    }


def _noise_seconds(recipe: Recipe, seq_len: int) -> float:
    """The time that one row's noise takes on this machine."""
    objective = recipe.objective
    if objective.online:
        return 0
    vocabulary, rng = synthetic.vocabulary_for(recipe), seeds.generator("plan")
    windows = synthetic.windows(objective, vocabulary, seq_len, _TIMED_ROWS, rng)
    objective.row(windows[0], vocabulary, rng)  # which fills the vocabulary's tables
    began = time.process_time()
    list(objective.stored_rows(enumerate(windows), vocabulary, "plan"))
    return (time.process_time() - began) / _TIMED_ROWS


def _warnings(chosen: Option, best: Option | None, device: Device) -> list[str]:
    warnings = []
    needs = (
        f"a worker needs {_size(chosen['memory_bytes'])}, and may fill {USABLE:.0%} of its "
        f"{_size(device.memory)}"
    )
    if best and not chosen["fits"]:
        warnings.append(f"As it is set, this job does not fit: {needs}.")
    elif not chosen["fits"]:
        warnings.append(
            f"This job cannot fit: {needs}. It needs more or larger devices, or a smaller model."
        )
    if chosen["idle_share"] >= _NOTABLY_IDLE:
        without = chosen["idle_workers"]
        cause = f"{without:,} of them get no rows" if without else "the batch divides unevenly"
        warnings.append(
            f"As it is set, the workers are idle for {chosen['idle_share']:.0%} of a step, since "
            f"{cause}. Change train.batch_size, cluster.workers or cluster.tensor_parallel."
        )
    return warnings


def describe(figures: Figures) -> str:
    device, corpus, best = figures["device"], figures["corpus"], figures["recommended"]
    lines = [
        f"{figures['parameters']:,} parameters ({figures['family']}, {figures['vocabulary']:,} "
        f"pieces); a checkpoint takes {_size(figures['checkpoint_bytes'])}, and those that "
        f"are kept {_size(figures['checkpoint_storage_bytes'])}",
        f"Up to {figures['tokens']:,} tokens of training, and {figures['flops']:.3g} FLOPs",
    ]
    if corpus:
        about = "About " if corpus["estimated"] else ""
        lines.append(
            f"{about}{corpus['tokens']:,} tokens of corpus: {corpus['passes']:,.2f} passes, "
            f"and {_size(corpus['shard_bytes'])} of shards"
        )
    if cost := figures["preparation"]:
        lines.append(
            f"Preparing it takes about {cost['core_hours']:,.2f} core-hours, "
            f"{cost['requests']:,} requests if it is all in object storage, and at most "
            f"{_size(cost['peak_storage_bytes'])} of storage"
        )
    lines.append(
        f"\nEstimates for {figures['workers']:,} × {device['name']} with "
        f"{_size(device['memory'])} in {figures['nodes']:,} node(s), with "
        f"{device['link']:g} Gbit/s within a node and {figures['network_gbit_per_s']:g} between:"
    )
    chosen = figures["chosen"]
    rows = [_row(option, "(as set)" if option == chosen else "") for option in figures["stages"]]
    if best:
        rows.append(_row(best, "(recommended)"))
    head = ["ZeRO", "Split", "Batch", *_SIZE_COLUMNS, "Step", "Utilisation", "Time", ""]
    unit = "worker" if device["name"] == "cpu" else "GPU"
    lines += [display.columns([head, *rows]), f"\nAs set: {_bill(chosen, unit)}"]
    if best:
        lines.append(f"As recommended: {_bill(best, unit)}")
        lines.append(f"Recommended: {' '.join(figures['recommended_keys'])}")
    if figures["fewest_gpus"]:
        offloading = figures["fewest_gpus_with_offload"] or figures["fewest_gpus"]
        fewer = f", or {offloading:,} with offload" if offloading < figures["fewest_gpus"] else ""
        lines.append(f"The fewest GPUs that fit: {figures['fewest_gpus']:,}{fewer}")
    lines += [f"Warning: {text}" for text in figures["warnings"]]
    return "\n".join(lines)


def _row(option: Option, remark: str) -> list[str]:
    savings = {"offload": "offload", "activation_checkpointing": "recompute"}
    words = [str(option["zero"]), *(word for key, word in savings.items() if option[key])]
    if option["activation_checkpointing"] and option["recomputed_layers"]:
        words[-1] += f" {option['recomputed_layers']}"
    if option["gather_within_node"]:
        words.append("in node")
    sizes = Parallelism.of(option)._asdict().items()
    return [
        ", ".join(words),
        ", ".join(f"{name} {size}" for name, size in sizes if size > 1) or "-",
        f"{option['accumulation']} × {option['micro_batch_size']}",
        *(_size(option[key]) if option[key] else "-" for key in _SIZE_COLUMNS.values()),
        f"{option['step_seconds']:,.3f} s",
        f"{option['utilisation']:.0%}",
        _duration(option["seconds"]),
        f"{'' if option['fits'] else 'too large'} {remark}".strip(),
    ]


def _bill(option: Option, unit: str) -> str:
    price = "" if option["price"] is None else f", at a price of {option['price']:,.2f}"
    return (
        f"{option['tokens_per_s']:,.0f} tokens a second, {_duration(option['seconds'])}, "
        f"{option['gpu_hours']:,.1f} {unit}-hours{price}"
    )


def _size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 20) // 10, 5)
    return f"{count / 1024**power:,.1f} {' KMGTP'[power]}iB"


def _duration(seconds: float) -> str:
    for name, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {name}"
    return f"{seconds:,.1f} seconds"
