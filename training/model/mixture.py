"""A mixture of experts in place of the feed-forward sublayer. No token is dropped."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from training.kernels.packing import pack, unpack
from training.model.feedforward import FeedForward, activate
from training.model.spec import LOAD, Axis, Sublayer, Tensors, Weight, Weights, project

if TYPE_CHECKING:
    from torch import Tensor

    from training.model.architecture import Architecture
    from training.model.context import Context

BALANCE = "balance"


class Mixture(Sublayer):
    """Its weights are those of a gated feed-forward layer for each expert, and a router."""

    name = FeedForward.name
    further_losses = MappingProxyType({BALANCE: 1})

    def weights(self, arch: Architecture) -> Weights:
        experts, dense = Axis("experts", arch.experts), FeedForward().weights(arch)
        router = Weight((Axis("other", arch.experts), Axis("hidden", arch.hidden)))
        stacked = {name: replace(each, axes=(experts, *each.axes)) for name, each in dense.items()}
        return stacked | {"ffn_router_weight": router}

    def __call__(self, x: Tensor, weights: Tensors, context: Context) -> tuple[Tensor, Tensors]:
        import torch

        from training.kernels.grouped import Sorting
        from training.kernels.linear import autocast

        arch, group = context.arch, context.group
        scores = project(x, weights, "ffn_router").float().softmax(-1)
        gates, chosen = scores.flatten(0, -2).topk(arch.active_experts)
        if arch.normalizes_gates:
            gates = gates / gates.sum(-1, keepdim=True)
        is_chosen = torch.zeros_like(scores).flatten(0, -2).scatter(1, chosen, 1)

        sorting = Sorting.of(chosen)
        tokens = sorting.spread(autocast(group.fan_out(x)).flatten(0, -2))
        gates = sorting.sort(group.fan_out(gates)).to(tokens.dtype)
        outputs = through_experts(tokens, gates, is_chosen.sum(0).int(), weights, context)
        output = group.sum(sorting.collect(outputs).view(x.shape))
        return output, _balance(scores, is_chosen.view_as(scores), context)


def through_experts(
    tokens: Tensor, gates: Tensor, counts: Tensor, weights: Tensors, context: Context
) -> Tensor:
    """Each of the [choices, hidden] tokens through its expert, times its [choices, 1] gate.

    They are sorted by expert, and `counts` says how many each expert has. The gates act before the
    last projection, whose output then need not be kept for their gradient.
    """
    from training.kernels.grouped import grouped_linear

    ends = counts.cumsum(0).int()
    switches, values = grouped_linear(tokens, weights["ffn_gated_weight"], ends).chunk(2, -1)
    inner = activate(switches, context.arch) * values * gates
    return grouped_linear(inner, weights["ffn_out_weight"], ends)


def _balance(scores: Tensor, is_chosen: Tensor, context: Context) -> Tensors:
    """Each token's part of the balancing loss (Fedus et al., 2022), and each expert's tokens.

    The loss weighs an expert's score by its share of the choices in the token's own row, so it does
    not depend on which rows lie together. Its mean is 1 where the shares are even.
    """
    if context.real is None:
        return {}
    arch, packing = context.arch, context.packing
    counts = (unpack(is_chosen, packing) * context.real[..., None]).sum(1, keepdim=True)
    in_row = context.row.total(counts)  # [batch, 1, experts]
    shares = in_row / in_row.sum(2, keepdim=True).clamp(min=1)
    each = pack((unpack(scores, packing) * shares).sum(2, keepdim=True), packing)[..., 0]
    return {BALANCE: each * (arch.experts / arch.decoder_layers), LOAD: counts.sum((0, 1))}
