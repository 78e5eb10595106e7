"""The figures of `lacuna plan`, as text."""

from typing import Any

from pipeline.display import columns

_SIZE_COLUMNS = {
    "Memory": "memory_bytes",
    "On the host": "offloaded_bytes",
    "Sent a step": "bytes_sent_per_step",
}


def format_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 20) // 10, 5)
    return f"{count / 1024**power:,.1f} {' KMGTP'[power]}iB"


def _format_duration(seconds: float) -> str:
    for name, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {name}"
    return f"{seconds:,.1f} seconds"


def _row(option: dict[str, Any], remark: str) -> list[str]:
    savings = {"offload": "offload", "activation_checkpointing": "recompute"}
    words = [str(option["zero"]), *(word for key, word in savings.items() if option[key])]
    if option["activation_checkpointing"] and option["recomputed_layers"]:
        words[-1] += f" {option['recomputed_layers']}"
    if option["gather_within_node"]:
        words.append("in node")
    return [
        ", ".join(words),
        str(option["tensor_parallel"]),
        f"{option['accumulation']} × {option['micro_batch_size']}",
        *(format_bytes(option[key]) if option[key] else "-" for key in _SIZE_COLUMNS.values()),
        f"{option['step_seconds']:,.3f} s",
        f"{option['utilisation']:.0%}",
        _format_duration(option["seconds"]),
        f"{'' if option['fits'] else 'too large'} {remark}".strip(),
    ]


def _bill(option: dict[str, Any], unit: str) -> str:
    price = "" if option["price"] is None else f", at a price of {option['price']:,.2f}"
    return (
        f"{option['tokens_per_s']:,.0f} tokens a second, {_format_duration(option['seconds'])}, "
        f"{option['gpu_hours']:,.1f} {unit}-hours{price}"
    )


def describe(figures: dict[str, Any]) -> str:
    device, corpus, best = figures["device"], figures["corpus"], figures["recommended"]
    lines = [
        f"{figures['parameters']:,} parameters ({figures['family']}, {figures['vocabulary']:,} "
        f"pieces); a checkpoint takes {format_bytes(figures['checkpoint_bytes'])}, and those that "
        f"are kept {format_bytes(figures['checkpoint_storage_bytes'])}",
        f"Up to {figures['tokens']:,} tokens of training, and {figures['flops']:.3g} FLOPs",
    ]
    if corpus:
        about = "About " if corpus["estimated"] else ""
        lines.append(
            f"{about}{corpus['tokens']:,} tokens of corpus: {corpus['passes']:,.2f} passes, "
            f"and {format_bytes(corpus['shard_bytes'])} of shards"
        )
    if cost := figures["preparation"]:
        lines.append(
            f"Preparing it takes about {cost['core_hours']:,.2f} core-hours, "
            f"{cost['requests']:,} requests if it is all in object storage, and at most "
            f"{format_bytes(cost['peak_storage_bytes'])} of storage"
        )
    lines.append(
        f"\nEstimates for {figures['workers']:,} × {device['name']} with "
        f"{format_bytes(device['memory'])} in {figures['nodes']:,} node(s), with "
        f"{device['link']:g} Gbit/s within a node and {figures['network_gbit_per_s']:g} between:"
    )
    chosen = figures["chosen"]
    rows = [_row(option, "(as set)" if option == chosen else "") for option in figures["stages"]]
    if best:
        rows.append(_row(best, "(recommended)"))
    head = ["ZeRO", "Split", "Batch", *_SIZE_COLUMNS, "Step", "Utilisation", "Time", ""]
    unit = "worker" if device["name"] == "cpu" else "GPU"
    lines += [columns([head, *rows]), f"\nAs set: {_bill(chosen, unit)}"]
    if best:
        lines.append(f"As recommended: {_bill(best, unit)}")
        lines.append(f"Recommended: {' '.join(figures['recommended_keys'])}")
    if figures["fewest_gpus"]:
        offloading = figures["fewest_gpus_with_offload"] or figures["fewest_gpus"]
        fewer = f", or {offloading:,} with offload" if offloading < figures["fewest_gpus"] else ""
        lines.append(f"The fewest GPUs that fit: {figures['fewest_gpus']:,}{fewer}")
    lines += [f"Warning: {text}" for text in figures["warnings"]]
    return "\n".join(lines)
