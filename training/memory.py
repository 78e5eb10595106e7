"""Estimates of a worker's memory, in bytes. They need no torch."""

from training.models.architecture import Architecture
from training.settings import TrainSettings

PROCESS = 600 << 20
"""Python, torch, DeepSpeed and Ray."""

# Larger micro-batches are no faster, and only take memory.
_ENOUGH_TOKENS = {"cpu": 4096, "cuda": 65536}


def state(arch: Architecture, zero: int, workers: int) -> int:
    """Weights, gradients and the optimizer's state, as in fp32."""
    weights, gradients, optimizer = 4, 4, 16 if zero else 8  # ZeRO adds a copy of each
    shares = (workers if zero > 2 else 1, workers if zero > 1 else 1, workers if zero else 1)
    return int(
        arch.parameters * (weights / shares[0] + gradients / shares[1] + optimizer / shares[2])
    )


def activations(arch: Architecture, seq_len: int, recompute: bool, device: str) -> int:
    """What one sequence keeps for the backward pass."""
    on_cpu = device == "cpu"
    attention = 7 * arch.hidden + (3 * arch.heads * seq_len if on_cpu and arch.dropout else 0)
    attention += 6 * arch.heads * seq_len * arch.relative
    layer = attention + 3 * arch.hidden + (3 if arch.ffn_dropout else 2) * arch.ffn
    layers = arch.encoder_layers + arch.decoder_layers
    if recompute:
        values = layers * arch.hidden + 2 * (layer + attention)
    else:
        crossing = arch.decoder_layers if arch.encoder_layers else 0
        values = (layers + 1) * layer + crossing * attention
    return values * seq_len * (4 if on_cpu else 2)


def most_rows(
    arch: Architecture, train: TrainSettings, seq_len: int, workers: int, device: str, total: int
) -> int:
    """The largest micro-batch for a worker that has `total` bytes to itself."""
    if train.micro_batch_size:
        return train.micro_batch_size
    room = (total - PROCESS - state(arch, train.zero, workers)) // 2
    fitting = room // activations(arch, seq_len, train.activation_checkpointing, device)
    return max(1, min(fitting, _ENOUGH_TOKENS[device] // seq_len))
