"""What a part of a model declares: its weights, and as a sublayer its arithmetic too."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from training.parallel.region import Slice

if TYPE_CHECKING:
    from torch import Tensor

    from training.model.architecture import Architecture
    from training.model.context import Context

Tensors = dict[str, "Tensor"]
STD = 0.02
LOAD = "load"
"""Beside its further losses, a mixture gives under this name the tokens of each expert."""
_SPLIT = ("vocabulary", "heads", "queries", "keys", "neurons")
"""The axes that tensor parallelism splits (Shoeybi et al., 2019)."""


class Axis(NamedTuple):
    """What one axis of a weight counts, from which follows how it is split and pruned."""

    name: Literal[
        "hidden",
        "embedding",
        "vocabulary",
        "heads",
        "queries",
        "keys",
        "neurons",
        "experts",
        "other",
    ]
    size: int
    stacked: int = 1
    """So many projections lie one after another. Only the first of `own_axes` may hold several."""


@dataclass(frozen=True)
class Weight:
    axes: tuple[Axis, ...]
    optimizer: Literal["matrix", "table", "vector", "constant"] = "table"
    """Muon takes the matrices, and AdamW the others. A vector has no weight decay."""
    mean: float = 0
    deviation: float = STD
    """Its first values are normal, with this mean and deviation."""
    part: Literal["body", "source", "output", "pair", "task"] = "body"
    """Beside the body, a model may have a source encoder and several heads."""
    layer: str = ""
    """The name of the one layer that owns it, if there is one. Its own name starts with that."""
    sublayer: str = ""
    """The name of the sublayer whose heads or neurons it counts."""
    ends_sublayer: bool = False
    """Whether it projects a sublayer's result onto the residual stream."""
    adapts_to_source: bool = False
    """Whether it learns along with a new source encoder, while the rest is frozen."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.local_shape(1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def experts(self) -> int:
        """How many experts it holds, along its first axis; 0 if it serves every token."""
        return self.axes[0].size if self.axes and self.axes[0].name == "experts" else 0

    @property
    def has_row_per_piece(self) -> bool:
        return bool(self.axes) and self.axes[0].name == "vocabulary"

    @property
    def own_axes(self) -> tuple[Axis, ...]:
        """Those of one expert, or else all."""
        return self.axes[bool(self.experts) :]

    def spread_over(self, workers: int) -> Weight:
        """What each of so many expert-parallel workers holds of it."""
        if not self.experts:
            return self
        return replace(self, axes=(Axis("experts", self.experts // workers), *self.own_axes))

    def active_size(self, active_experts: int) -> int:
        """The values that one token meets."""
        return self.size // self.experts * active_experts if self.experts else self.size

    @property
    def stacked(self) -> int:
        """How many projections it holds, one after another."""
        return math.prod([self.experts or 1, *(axis.stacked for axis in self.axes)])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """That of each of the projections that it holds."""
        return self.own_axes[0].size, self.own_axes[1].size

    @property
    def is_split(self) -> bool:
        return any(axis.name in _SPLIT for axis in self.axes)

    @property
    def is_freed(self) -> bool:
        """Whether ZeRO 3 frees it after each use. Both passes need the outer ones throughout."""
        return bool(self.layer) and len(self.axes) > 1

    def local_shape(self, workers: int) -> tuple[int, ...]:
        """Its shape on each tensor-parallel worker. The last one's vocabulary is padded."""
        return tuple(
            stacked * (-(-size // workers) if name in _SPLIT else size)
            for name, size, stacked in self.axes
        )

    @property
    def periods(self) -> int:
        """How many runs of consecutive values a worker holds of it, if it is split."""
        first = self.own_axes[0]
        return self.stacked * (1 if first.name in _SPLIT else first.size)

    def slice(self, rank: int, workers: int) -> Slice:
        """One tensor-parallel worker's part of it, without any padding."""
        if workers == 1 or not self.is_split:
            return Slice.whole(self.size)
        period = self.size // self.periods
        width = math.prod(self.local_shape(workers)) // self.periods
        return Slice(period, rank * width, min(width, period - rank * width))


Weights = dict[str, Weight]


def vector(axis: Axis, value: float = 0) -> Weight:
    return Weight((axis,), "vector", mean=value, deviation=0)


def linear_weights(name: str, inputs: Axis, outputs: Axis, bias: bool, **fields: Any) -> Weights:
    weights = {f"{name}_weight": Weight((outputs, inputs), **fields)}
    return weights | ({f"{name}_bias": vector(outputs)} if bias else {})


def project(x: Tensor, weights: Tensors, name: str, fp8: bool = False) -> Tensor:
    from training.kernels.linear import linear

    return linear(x, weights[f"{name}_weight"], weights.get(f"{name}_bias"), fp8=fp8)


def norm_weights(name: str, axis: Axis, arch: Architecture) -> Weights:
    return {f"{name}_weight": vector(axis, 1)} | (
        {f"{name}_bias": vector(axis)} if arch.biases else {}
    )


def normalize(x: Tensor, weights: Tensors, name: str, arch: Architecture) -> Tensor:
    from training.kernels.norms import layer_norm, rms_norm

    weight = weights[f"{name}_weight"]
    if arch.rms_norm:
        return rms_norm(x, weight, arch.eps)
    return layer_norm(x, weight, weights.get(f"{name}_bias"), arch.eps)


def marked(weights: Weights, **fields: Any) -> Weights:
    return {name: replace(weight, **fields) for name, weight in weights.items()}


class Sublayer:
    """One residual branch of a layer. It keeps no state, and its block gives it a norm."""

    name: str
    further_losses: Mapping[str, float] = {}
    """The weight of each loss that it returns beside its output."""

    def weights(self, arch: Architecture) -> Weights:
        raise NotImplementedError

    def inner(self, x: Tensor, weights: Tensors, context: Context) -> Tensor:
        """The input of its last projection, as far as this worker computes it."""
        raise NotImplementedError

    def __call__(self, x: Tensor, weights: Tensors, context: Context) -> tuple[Tensor, Tensors]:
        """Its output, and each further loss for each token. Only the last stack may have any."""
        from training.kernels.linear import linear

        inner, name, group = self.inner(x, weights, context), f"{self.name}_out", context.group
        if group.size == 1:
            return project(inner, weights, name, context.fp8), {}
        total = group.sum(linear(inner, weights[f"{name}_weight"], fp8=context.fp8))
        bias = weights.get(f"{name}_bias")
        return total if bias is None else total + bias.to(total.dtype), {}

    def flops(self, arch: Architecture, seq_len: int, share: float) -> float:
        """Those of both passes for each of a row's tokens, of which its stack reads a `share`."""
        matrices = (weight for weight in self.weights(arch).values() if len(weight.axes) > 1)
        return 6 * share * sum(each.active_size(arch.active_experts) for each in matrices)

    def _first_projection(
        self, name: str, outputs: Axis, arch: Architecture, bias: bool | None = None
    ) -> Weights:
        bias = arch.biases if bias is None else bias
        hidden = Axis("hidden", arch.hidden)
        return linear_weights(f"{self.name}_{name}", hidden, outputs, bias, optimizer="matrix")

    def _last_projection(self, inputs: Axis, arch: Architecture, bias: bool = True) -> Weights:
        # Nothing normalises a pre-norm model's residual path, so what is added shrinks with depth.
        depth = 2 * (arch.decoder_layers or arch.encoder_layers) if arch.pre_norm else 1
        fields = {"optimizer": "matrix", "deviation": STD / math.sqrt(depth), "ends_sublayer": True}
        hidden = Axis("hidden", arch.hidden)
        return linear_weights(f"{self.name}_out", inputs, hidden, bias and arch.biases, **fields)


class LayerSpec(NamedTuple):
    """What may differ from one layer to the next."""

    sublayers: tuple[Sublayer, ...]
    reach: int | None = None
    """It sees the keys that are less far away than this; all of them if None."""
    rope_base: float | None = None
    """Where it has one of its own."""
    normalizes_input: bool = False
    """Whether its first norm acts on the residual stream itself, and not on a copy."""
