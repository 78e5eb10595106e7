"""The figures of `lacuna plan`, as text."""

from typing import Any

from pipeline.display import columns

_SIZE_COLUMNS = {
    "State": "state_bytes",
    "Activations": "activations_bytes",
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


def _row(option: dict[str, Any], is_chosen: bool) -> list[str]:
    remark = "" if option["fits"] else "too large"
    return [
        f"{option['zero']}, offload" if option["offload"] else str(option["zero"]),
        f"{option['accumulation']} × {option['micro_batch_size']}",
        *(format_bytes(option[key]) if option[key] else "-" for key in _SIZE_COLUMNS.values()),
        _format_duration(option["seconds"]),
        f"{remark} (as set)" if is_chosen else remark,
    ]


def describe(figures: dict[str, Any]) -> str:
    device, corpus, best = figures["device"], figures["corpus"], figures["recommended"]
    lines = [
        f"{figures['parameters']:,} parameters ({figures['family']}, {figures['vocabulary']:,} "
        f"pieces); a checkpoint takes {format_bytes(figures['checkpoint_bytes'])}",
        f"Up to {figures['tokens']:,} tokens of training, and {figures['flops']:.3g} FLOPs",
    ]
    if corpus:
        about = "About " if corpus["estimated"] else ""
        lines.append(
            f"{about}{corpus['tokens']:,} tokens of corpus: {corpus['passes']:,.2f} passes, "
            f"and {format_bytes(corpus['shard_bytes'])} of shards"
        )
    lines.append(
        f"\nFor each of {figures['workers']} × {device['name']} with "
        f"{format_bytes(device['memory'])}, assuming {device['utilisation']:.0%} of its peak and "
        f"{figures['network_gbit_per_s']:g} Gbit/s:"
    )
    rows = [_row(option, option == figures["chosen"]) for option in figures["stages"]]
    lines.append(columns([["ZeRO", "Batch", *_SIZE_COLUMNS, "Time", ""], *rows]))
    if best:
        keys = ("zero", "micro_batch_size", "offload", "activation_checkpointing")
        words = (f"train.{key}={str(best[key]).lower()}" for key in keys if best[key] is not False)
        lines.append(f"\nRecommended: {' '.join(words)}")
    lines += [f"Warning: {text}" for text in figures["warnings"]]
    return "\n".join(lines)
