"""Estimates of a worker's memory, in bytes. They need no torch.

`benchmarks.rehearse` checks those for a GPU, and `benchmarks.scaling` those for a CPU.
"""

import bisect
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from data_prep.objectives.base import Objective
from training.job.train_job import Teacher
from training.kernels.limits import CHUNK_LOGITS, holds_scores
from training.model.architecture import Architecture
from training.model.foreign.architecture import ForeignArchitecture
from training.model.spec import Axis
from training.parallel.split import Layout
from training.settings import TrainSettings

PROCESS = 600 << 20
"""Python, torch, DeepSpeed and Ray in a CPU worker."""
USABLE = 0.9
"""The share of a device that a job may fill. A GPU's context and NCCL's buffers take the rest."""
BUCKET = {"cpu": 1 << 22, "cuda": 1 << 26}
"""Gradients that are sent at once."""

_ENOUGH_TOKENS = {"cpu": 4096, "cuda": 65536}
"""Larger micro-batches are no faster, and only take memory."""
_UPDATED_AT_ONCE = 10**9
"""ZeRO copies the gradients of so many values for each call of the optimizer."""
_UNSHARDED_BUCKET = 5 * 10**8


class Peak(NamedTuple):
    state: int
    activations: int
    buffers: int
    """One chunk of logits, what is in flight, and a CPU worker's process."""
    offloaded: int
    """What lies in the host's memory, and so is no part of the total."""

    @property
    def total(self) -> int:
        return self.state + self.activations + self.buffers


class Sizes(NamedTuple):
    """Counts of the values in one worker's part of the model, before ZeRO shards it."""

    parameters: int
    outer: int
    """Those that no layer owns. They stay whole at every stage."""
    table: int
    """Those in the token table."""
    matrices: int
    """Those that Muon takes."""
    freed: int
    """Those that ZeRO 3 frees after each use: the matrices that the layers own."""
    largest_layer: int
    """The most of these in one layer."""
    experts: int
    """Those of its experts, which Muon takes and ZeRO 3 frees."""


@lru_cache(64)
def _sizes(arch: Architecture, tensor: int, expert: int) -> Sizes:
    own = (weight.spread_over(expert) for weight in arch.weights.values())
    weights = [(weight, math.prod(weight.local_shape(tensor))) for weight in own]
    outer = [(weight, size) for weight, size in weights if not weight.layer]
    freed: Counter[str] = Counter()
    for weight, size in weights:
        freed[weight.layer] += size if weight.is_freed else 0
    vocabulary = Axis("vocabulary", arch.vocab_size)
    return Sizes(
        parameters=sum(size for _, size in weights),
        outer=sum(size for _, size in outer),
        table=max(size for weight, size in outer if weight.axes[:1] == (vocabulary,)),
        matrices=sum(size for weight, size in weights if weight.optimizer == "matrix"),
        freed=freed.total(),
        largest_layer=max(freed.values()),
        experts=sum(size for weight, size in weights if weight.experts),
    )


@dataclass(frozen=True)
class Worker:
    """One worker of a job, on a `cpu` or `cuda` device."""

    arch: Architecture
    train: TrainSettings
    layout: Layout
    device: str
    precision: str
    seq_len: int
    objective: Objective
    teacher: Teacher | None = None

    @property
    def dtype(self) -> str:
        """The precision of all but the layers' matrix products."""
        return "bf16" if self.precision == "fp8" else self.precision

    @property
    def stage(self) -> int:
        """The ZeRO stage that runs. A lone replica needs one only to offload, or in 16 bits."""
        is_plain = self.precision == "fp32" or (self.dtype, self.device) == ("bf16", "cpu")
        is_alone = self.layout.holders == 1
        return 0 if is_alone and is_plain and not self.train.offload else self.train.zero

    @property
    def weight_width(self) -> int:
        """The bytes of each weight that the model computes with."""
        return 4 if self.precision == "fp32" or not self.stage else 2

    @cached_property
    def sizes(self) -> Sizes:
        return _sizes(self.arch, self.layout.parallel.tensor, self.layout.parallel.expert)

    @cached_property
    def unspread(self) -> "Worker":
        """With all experts. ZeRO leaves it the same share of the state."""
        parallel = self.layout.parallel._replace(expert=1)
        return replace(self, layout=self.layout._replace(parallel=parallel))

    @property
    def updated(self) -> int:
        """The values whose optimizer's state it keeps."""
        return self.unspread.parameters // self.layout.holders if self.stage else self.parameters

    @property
    def expert_rows(self) -> int:
        """The rows of its experts' input for each of its tokens. A GPU has room for the most."""
        arch, spread = self.arch, self.layout.parallel.expert
        if self.device == "cpu":
            return arch.active_experts
        return spread * min(arch.active_experts, arch.experts // spread)

    @property
    def _own_experts(self) -> int:
        """The values of experts that no other worker holds, which are never gathered or summed."""
        return self.sizes.experts if self.layout.of_experts.holders == 1 else 0

    @property
    def parameters(self) -> int:
        return self.sizes.parameters

    @property
    def stretch(self) -> int:
        """The tokens that it holds of each row."""
        return self.seq_len // self.layout.parallel.context

    @property
    def attended_width(self) -> int:
        """That of a token's queries, keys, values and result, as context parallelism sends them."""
        arch, (tensor, context, *_) = self.arch, self.layout.parallel
        heads = math.lcm((arch.kv_heads or arch.heads) // tensor, context)
        return 2 * (arch.query_width // tensor + heads * arch.head_width)

    @property
    def prefetched(self) -> int:
        """The values that are gathered ahead of their use: a layer's matrices, or a bucket."""
        return max(BUCKET[self.device], self.sizes.largest_layer)

    @property
    def layers(self) -> int:
        return sum(self.arch.stacks.values())

    @property
    def recomputed_layers(self) -> int:
        if not self.train.activation_checkpointing:
            return 0
        return min(self.train.recomputed_layers or self.layers, self.layers)

    @property
    def recomputes_last_projection(self) -> bool:
        return not self.arch.pre_norm or self.precision == "fp8" or bool(self.arch.experts)

    @property
    def gathers_in_node(self) -> bool:
        spans_nodes = self.layout.holders_in_node < self.layout.holders
        return self.train.gather_within_node and self.stage == 3 and spans_nodes

    def most_rows(self, total: int) -> int:
        """The largest micro-batch for a worker that has `total` bytes to itself."""
        if self.train.micro_batch_size:
            return self.train.micro_batch_size
        own = -(-self.train.batch_size // self.layout.replicas)
        rows = range(1, min(own, _ENOUGH_TOKENS[self.device] // self.stretch) + 1)
        if self.device == "cpu":  # its allocator holds much more than the tensors
            room = (total - PROCESS - self.state()) // 2
            return max(1, min(len(rows), room // self._activations()))
        if rows and self.peak(own, 1).total <= USABLE * total and rows[-1] == own:
            return own
        return max(1, bisect.bisect(rows, USABLE * total, key=lambda n: self.peak(n, 2).total))

    def peak(self, rows: int, accumulation: int) -> Peak:
        """The peak with so many micro-batches of so many rows in each step."""
        state = self.state(accumulation)
        kept = rows * self._activations()
        # The peak is at the loss, in the backward pass, at its end, or in the update.
        in_a_layer = self._reduced() + rows * self.stretch * self._mixture()[1]
        passing = self._gathered() + max(
            kept + self._logits(rows), kept + in_a_layer, self._reduced_last()
        )
        buffers = max(0, max(passing, self._updated()) - kept)
        if self.device == "cpu":  # the heap keeps the room for all of these
            buffers = PROCESS + self._gathered() + self._logits(rows) + self._reduced()
            buffers += self._updated()
        buffers = max(buffers, self.teacher_bytes - state - kept)  # while its logits are stored
        return Peak(state, kept, buffers, self._offloaded())

    def state(self, accumulation: int = 1) -> int:
        """The weights, a teacher's too, their gradients and the optimizer's state."""
        count, holders, width = self.parameters, self.layout.holders, self.weight_width
        held = self.teacher_bytes if self.teacher and self.teacher.runs else 0
        if not self.stage:
            return held + 8 * count + self.moment_bytes
        held += (width + 8) * self.updated + self.unspread.moment_bytes // holders
        held -= self._offloaded(copies=1)
        count -= self._own_experts
        if holders > 1:
            held += width * (self.sizes.outer if self.stage == 3 else count)
        if holders > 1 and self.stage == 1 and accumulation > 1:
            held += 4 * count
        if self.gathers_in_node:
            held += width * (self.sizes.freed - self.sizes.experts) // self.layout.holders_in_node
            shared = self.sizes.experts - self._own_experts
            held += width * shared // self.layout.of_experts.holders_in_node
        return held

    @property
    def teacher_bytes(self) -> int:
        """Those of a teacher that it holds, in each step or only before the first."""
        if not (self.teacher and (self.teacher.runs or self.teacher.logits)):
            return 0
        return self.teacher.arch.parameters * (4 if self.precision == "fp32" else 2)

    @property
    def moment_bytes(self) -> int:
        without_variance = self.sizes.matrices if self.train.optimizer == "muon" else 0
        return 8 * self.parameters - 4 * without_variance

    def _offloaded(self, copies: int = 2) -> int:
        """The fp32 weights, moments and gradients. The host holds two `copies` of the gradients."""
        if not self.train.offload or self.device == "cpu":
            return 0
        return 4 * (1 + copies) * self.updated + self.unspread.moment_bytes // self.layout.holders

    @property
    def _has_short_last_layer(self) -> bool:
        """Whether the last layer computes only the positions that are predicted."""
        is_own = not isinstance(self.arch, ForeignArchitecture)
        return is_own and self.arch.masked_head and not (self.teacher or self.arch.window)

    def _activations(self) -> int:
        """What one sequence keeps for the backward pass."""
        arch, parts = self.arch, self.layout.parallel.tensor
        width = 4 if self.device == "cpu" or self.precision == "fp32" else 2
        mask = (width if self.device == "cpu" else 1) if arch.dropout else 0
        operand = 1 if self.precision == "fp8" else width  # a projection's input
        # Each sublayer keeps its input, that of its norm, and its dropout's mask.
        sublayer = (operand + width + mask) * arch.hidden
        copies = 2 + bool(arch.rope_base) + arch.qk_norm  # of the queries, and of the keys
        inner = copies * width * (arch.query_width + arch.key_width)
        inner += arch.query_width if self.precision == "fp8" else 0  # beside attention's own output
        is_bf16, learns_bias = self.dtype == "bf16", bool(arch.buckets)
        if holds_scores(self.device, arch.dropout, is_bf16, self.seq_len, learns_bias):
            inner += width * (3 if arch.dropout else 1) * arch.heads * self.seq_len
        if arch.relative:
            inner += width * 6 * arch.heads * self.seq_len
        attention = sublayer + inner // parts
        if self.layout.parallel.context > 1:  # the result is kept by heads, and by positions
            attention += width * (
                self.attended_width - (arch.query_width + 2 * arch.key_width) // parts
            )
        ffn = (3 if arch.gated else 1) * width + operand + (mask if arch.ffn_dropout else 0)
        layer = (
            attention + sublayer + (self._mixture()[0] if arch.experts else ffn * arch.ffn // parts)
        )
        whole = self.layers - self.recomputed_layers
        crossing = arch.decoder_layers if arch.encoder_layers else 0
        kept = whole * layer + min(whole, crossing) * attention
        if whole and self._has_short_last_layer:  # its keys and values still cover the row
            keys = sublayer + copies * width * arch.key_width // parts
            kept -= int((1 - self.objective.predicted) * (layer - keys))
        again = layer + (attention if crossing else 0) if self.recomputed_layers else 0
        last_mask = 0 if self.recomputes_last_projection else mask
        inputs = self.recomputed_layers * (width + last_mask) * arch.hidden
        per_token = inputs + max(kept, again) + layer // 2  # and one layer's gradients
        if arch.gives_logits:  # with what is made of them, their gradient, and the loss's copy
            per_token += 4 * 4 * arch.vocab_size
        return per_token * self.stretch

    def _mixture(self) -> tuple[int, int]:
        """What a mixture keeps for each token, and what its backward pass needs beside that."""
        arch, (parts, _, spread) = self.arch, self.layout.parallel
        width = 4 if self.device == "cpu" or self.precision == "fp32" else 2
        # For each choice: its input, five values for each neuron, and its indices.
        rows = self.expert_rows * (width * (arch.hidden + 5 * arch.ffn // parts) + 32)
        if spread == 1 or self.device == "cpu":
            return rows + 4 * arch.experts, 0
        gathered = spread * (width * arch.hidden + 12 * arch.active_experts)
        return gathered + 4 * arch.experts, rows + spread * (
            arch.active_experts + 2
        ) * width * arch.hidden

    def _logits(self, rows: int) -> int:
        """One chunk of logits in several types, and the sum of the token table's gradient."""
        targets = int(rows * self.stretch * self.objective.predicted)
        logits = targets * self.arch.vocab_size // self.layout.parallel.tensor
        chunk = logits // max(1, -(-logits // CHUNK_LOGITS[self.device]))
        if self.device == "cpu":
            return 4 * chunk + 4 * self.sizes.table
        return max(8 * chunk + 4 * self.sizes.table, 6 * self.sizes.table)

    def _gathered(self) -> int:
        """ZeRO 3's current layer, and the next."""
        if self.stage < 3 or self.layout.holders == 1 or not self.sizes.freed:
            return 0
        values = min(self.prefetched, self.sizes.freed) * (1 - self._own_experts / self.sizes.freed)
        return self.weight_width * 2 * int(values)

    def _reduced(self) -> int:
        """A layer's gradients, and a bucket of them in fp32, beside the token table's gradient."""
        if not self.stage:
            return 4 * min(self.parameters, _UNSHARDED_BUCKET) if self.layout.holders > 1 else 0
        values = min(self.prefetched, self.parameters)
        return self.weight_width * (values + self.sizes.table) + 2 * values

    def _reduced_last(self) -> int:
        """The token table's two gradients, their sum, and that in fp32."""
        return (self.weight_width + 4) * self.sizes.table

    def _updated(self) -> int:
        if not self.stage or self.train.offload:
            return 0
        return 4 * min(self.updated, _UPDATED_AT_ONCE)
