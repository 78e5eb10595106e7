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
        from torch.utils.checkpoint import checkpoint

        from training.kernels.grouped import has_fixed_sizes
        from training.kernels.linear import autocast

        arch, group = context.arch, context.group
        scores = project(x, weights, "ffn_router").float().softmax(-1)
        gates, chosen = scores.flatten(0, -2).topk(arch.active_experts)
        if arch.normalizes_gates:
            gates = gates / gates.sum(-1, keepdim=True)
        is_chosen = torch.zeros_like(scores).flatten(0, -2).scatter(1, chosen, 1)

        # Every expert-parallel worker gets all their tokens. Sending each only to its experts'
        # workers would need the counts on the host, which would wait for the device in each layer.
        own = autocast(group.fan_out(x)).flatten(0, -2), group.fan_out(gates), chosen
        tokens, gates, chosen = map(context.experts.gather, own)
        inputs = tokens, gates, chosen, weights, context
        if context.recomputes_experts and has_fixed_sizes(x):
            outputs = checkpoint(_mixed, *inputs, use_reentrant=False, preserve_rng_state=False)
        else:
            outputs = _mixed(*inputs)
        output = group.sum(context.experts.scatter(outputs).view(x.shape))
        return output, _balance(scores, is_chosen.view_as(scores), context)


def _mixed(x: Tensor, gates: Tensor, chosen: Tensor, weights: Tensors, context: Context) -> Tensor:
    """What this worker's experts add to each of the [tokens, hidden] tokens.

    The gates act before the last projection, whose output then need not be kept for their gradient.
    With fixed sizes, there is room for every token to choose this worker's experts, which is too
    much to keep for the backward pass.
    """
    from training.kernels.grouped import Sorting, grouped_linear

    first, last = weights["ffn_gated_weight"], weights["ffn_out_weight"]
    count, spread = len(first), context.experts
    sorting, ends = Sorting.of(chosen - spread.rank * count, count, has_others=spread.size > 1)
    switches, values = grouped_linear(sorting.spread(x), first, ends).chunk(2, -1)
    inner = activate(switches, context.arch) * values * sorting.sort(gates).to(x.dtype)
    return sorting.collect(grouped_linear(inner, last, ends))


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
