"""Estimates of a worker's memory, in bytes. They need no torch."""

import math
from typing import NamedTuple

from training.architecture import Architecture
from training.job import Teacher
from training.settings import TrainSettings

PROCESS = 600 << 20
"""Python, torch, DeepSpeed and Ray; on a GPU, its context."""
CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 28}
_MOST_KEYS = 1024
BUCKET = {"cpu": 1 << 22, "cuda": 1 << 26}
"""Gradients that are sent at once."""

# Larger micro-batches are no faster, and only take memory.
_ENOUGH_TOKENS = {"cpu": 4096, "cuda": 65536}
_GATHERED = 10**9
"""ZeRO-3 keeps up to this many weights whole from the forward pass to the backward one."""


class Peak(NamedTuple):
    state: int
    activations: int
    buffers: int
    """The process, one chunk of logits, and what is in flight."""
    offloaded: int
    """What lies in the host's memory, and so is no part of the total."""

    @property
    def total(self) -> int:
        return self.state + self.activations + self.buffers


def state(arch: Architecture, zero: int, workers: int) -> int:
    """Weights, gradients and the optimizer's state, as in fp32."""
    weights, gradients, optimizer = 4, 4, 16 if zero else 8  # ZeRO adds a copy of each
    shares = (workers if zero > 2 else 1, workers if zero > 1 else 1, workers if zero else 1)
    return int(
        arch.parameters * (weights / shares[0] + gradients / shares[1] + optimizer / shares[2])
    )


def teacher_bytes(teacher: Teacher | None, precision: str) -> int:
    """A teacher's weights, which each worker holds whole."""
    if not (teacher and teacher.settings.taught):
        return 0
    return teacher.arch.parameters * (4 if precision == "fp32" else 2)


def activations(
    arch: Architecture, seq_len: int, recompute: bool, device: str, bf16: bool = True
) -> int:
    """What one sequence keeps for the backward pass."""
    attention = 7 * arch.hidden
    if holds_scores(device, arch.dropout, bf16, seq_len):
        attention += (3 if arch.dropout else 1) * arch.heads * seq_len
    if arch.relative:
        attention += 6 * arch.heads * seq_len
    layer = attention + 3 * arch.hidden + (3 if arch.ffn_dropout else 2) * arch.ffn
    layers = sum(arch.stacks.values())
    if recompute:
        values = layers * arch.hidden + 2 * (layer + attention)
    else:
        crossing = arch.decoder_layers if arch.encoder_layers else 0
        values = (layers + 1) * layer + crossing * attention
    return values * seq_len * (4 if device == "cpu" else 2)


def holds_scores(device: str, dropout: float, learns_in_bf16: bool, keys: int) -> bool:
    """Whether attention is unfused: on a CPU, the fused one lacks dropout and is slow in bf16."""
    return device == "cpu" and bool(dropout or (learns_in_bf16 and keys <= _MOST_KEYS))


def _offloaded(arch: Architecture, train: TrainSettings, workers: int, device: str) -> int:
    return 16 * arch.parameters // workers if train.offload and device != "cpu" else 0


def stage_of(train: TrainSettings, workers: int, precision: str, device: str) -> int:
    """The ZeRO stage that runs. A lone worker needs one only to offload or for half weights."""
    plain = precision == "fp32" or (precision, device) == ("bf16", "cpu")
    return 0 if workers == 1 and plain and not train.offload else train.zero


def peak(
    arch: Architecture,
    train: TrainSettings,
    *,
    seq_len: int,
    rows: int,
    predicted: float,
    workers: int,
    device: str,
    precision: str,
) -> Peak:
    """A worker's peak with micro-batches of `rows`. The share `predicted` of tokens are targets."""
    zero = stage_of(train, workers, precision, device)
    count = arch.parameters
    width = 4 if precision == "fp32" or not zero else 2
    held = state(arch, zero, workers) - (4 - width) * count // (workers if zero > 2 else 1)
    offloaded = _offloaded(arch, train, workers, device)
    table = math.prod(arch.outer_shapes()["tokens"])
    logits = min(int(rows * seq_len * predicted) * arch.vocab_size, CHUNK_LOGITS[device])
    buffers = PROCESS + logits * (4 if device == "cpu" else 8) + 4 * table
    if zero:  # it flattens what it sends and updates, and the heap keeps the room for that
        buffers += 4 * min(count, 2 * BUCKET[device]) + 2 * width * count // max(workers, 2)
    elif workers > 1:
        buffers += 4 * min(count, _GATHERED // 2)
    if zero == 3:
        buffers += width * min(count, _GATHERED)
    recompute = train.activation_checkpointing
    kept = rows * activations(arch, seq_len, recompute, device, precision == "bf16")
    kept *= 2 if device != "cpu" and precision == "fp32" else 1
    return Peak(held - offloaded, kept, buffers, offloaded)


def most_rows(
    arch: Architecture, train: TrainSettings, seq_len: int, workers: int, device: str, total: int
) -> int:
    """The largest micro-batch for a worker that has `total` bytes to itself."""
    if train.micro_batch_size:
        return train.micro_batch_size
    offloaded = _offloaded(arch, train, workers, device)
    room = (total - PROCESS - state(arch, train.zero, workers) + offloaded) // 2
    fitting = room // activations(arch, seq_len, train.activation_checkpointing, device)
    return max(1, min(fitting, _ENOUGH_TOKENS[device] // seq_len))
