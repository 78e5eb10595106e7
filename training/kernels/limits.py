"""What the kernels hold in memory, for the estimates too. It needs no torch."""

CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 28}
FP8_GRAIN = 16
"""A GPU multiplies in FP8 only along sizes that are multiples of this."""
_MOST_KEYS = 1024


def fp8_refusal(cause: str) -> str:
    return f"train.precision=fp8 does not work here: {cause}. Use auto."


def holds_scores(
    device: str, dropout: float, learns_in_bf16: bool, keys: int, learns_bias: bool
) -> bool:
    """Whether attention is unfused.

    On a CPU, the fused one has no dropout, gives a bias no gradient, and is slow in bf16.
    """
    is_slow = learns_in_bf16 and keys <= _MOST_KEYS
    return device == "cpu" and bool(dropout or learns_bias or is_slow)
