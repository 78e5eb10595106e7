"""The attention sublayers: over a layer's own input, and over the encoder's output."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from training.kernels.packing import Packing, pack, unpack
from training.model.spec import (
    Axis,
    Sublayer,
    Tensors,
    Weights,
    marked,
    norm_weights,
    normalize,
    project,
)

if TYPE_CHECKING:
    from torch import Tensor

    from training.model.architecture import Architecture
    from training.model.context import Context
    from training.parallel.tokens import TokenGroup


class SelfAttention(Sublayer):
    name = "self"

    def weights(self, arch: Architecture) -> Weights:
        queries, bias = Axis("queries", arch.query_width), arch.has_qkv_bias
        if arch.groups_queries:
            weights = self._first_projection("q", queries, arch, bias)
            weights |= self._first_projection("kv", Axis("keys", arch.key_width, 2), arch, bias)
        else:
            weights = self._first_projection("qkv", queries._replace(stacked=3), arch, bias)
        weights = marked(weights, adapts_to_source=True) | self._last_projection(queries, arch)
        for name in ("query_norm", "key_norm") if arch.qk_norm else ():
            weights |= norm_weights(name, Axis("other", arch.head_width), arch)
        return weights

    def flops(self, arch: Architecture, seq_len: int, share: float) -> float:
        return super().flops(arch, seq_len, share) + 12 * arch.query_width * share**2 * seq_len

    def inner(self, x: Tensor, weights: Tensors, context: Context) -> Tensor:
        from training.kernels.attention import attention
        from training.kernels.rotary import rotate

        causal, window = context.causal, context.layer.reach
        q, k, v = queries_keys_values(context.group.fan_out(x), weights, context)
        if context.arch.qk_norm:
            q = _head_norm(q, weights, "query_norm", context)
            k = _head_norm(k, weights, "key_norm", context)
        if context.rotation:
            q, k = rotate(q, context.rotation), rotate(k, context.key_rotation or context.rotation)
        if context.cache:
            k, v = context.cache.extend(k, v)
            if q.shape[2] == 1:  # the newest token, which sees all that its window holds
                k, v = (part[:, :, -(window or 0) :] for part in (k, v))
                causal, window = False, None
        limits = causal, context.dropout, window, context.group, context.documents
        if context.row.size == 1:
            return join_heads(attention(q, k, v, context.mask, *limits), context.packing)
        q, k, v, mask = _by_heads(q, k, v, context.mask, context.row)
        return _by_positions(attention(q, k, v, mask, *limits), context.row)


def _by_heads(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, row: TokenGroup
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """From all heads at this worker's positions to its heads at all (Jacobs et al., 2023)."""
    import torch

    copies = row.size // math.gcd(row.size, k.shape[1])  # so that each worker gets whole heads
    if copies > 1:
        k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
    # Each as [workers, positions, batch, heads, head width].
    parts = [x.unflatten(1, (row.size, -1)).permute(1, 3, 0, 2, 4) for x in (q, k, v)]
    whole = row.exchange(torch.cat(parts, 3)).flatten(0, 1).permute(1, 2, 0, 3)
    q, k, v = whole.split([part.shape[3] for part in parts], 1)
    if mask is not None and mask.shape[1] > 1:
        mask = mask.chunk(row.size, 1)[row.rank]
    return q, k, v, mask


def _by_positions(heads: Tensor, row: TokenGroup) -> Tensor:
    """The way back, to [batch, this worker's positions, all heads' width]."""
    parts = row.exchange(heads.permute(2, 0, 1, 3)).unflatten(0, (row.size, -1))
    return parts.permute(2, 1, 0, 3, 4).flatten(2)


def queries_keys_values(x: Tensor, weights: Tensors, context: Context) -> list[Tensor]:
    from training.kernels.linear import linear

    packing, arch, fp8 = context.packing, context.arch, context.fp8
    if arch.groups_queries:
        q = _split_heads(project(x, weights, "self_q", fp8), 1, packing, arch)
        return q + _split_heads(project(x, weights, "self_kv", fp8), 2, packing, arch)
    if context.keys is None:
        return _split_heads(project(x, weights, "self_qkv", fp8), 3, packing, arch)
    weight, bias = weights["self_qkv_weight"], weights.get("self_qkv_bias")
    sizes = [len(weight) // 3, 2 * len(weight) // 3]
    q_weight, kv_weight = weight.split(sizes)
    q_bias, kv_bias = (None, None) if bias is None else bias.split(sizes)
    q = _split_heads(linear(x, q_weight, q_bias, fp8=fp8), 1, packing, arch)
    keys = linear(context.group.fan_out(context.keys), kv_weight, kv_bias, fp8=fp8)
    return q + _split_heads(keys, 2, context.key_packing, arch)


def ungrouped(weights: dict[str, np.ndarray], layers: list[str]) -> dict[str, np.ndarray]:
    """These layers' weights as one projection, once each query head has keys of its own."""
    joined = dict(weights)
    for q in (f"{layer}.self_q_{kind}" for layer in layers for kind in ("weight", "bias")):
        if q in joined:
            parts = joined.pop(q), joined.pop(q.replace("_q_", "_kv_"))
            joined[q.replace("_q_", "_qkv_")] = np.concatenate(parts)
    return joined


def _head_norm(x: Tensor, weights: Tensors, name: str, context: Context) -> Tensor:
    """Normalise each head. All heads share the weight, so the workers add up its gradients."""
    shared = {f"{name}_weight": context.group.fan_out(weights[f"{name}_weight"])}
    return normalize(x.transpose(1, 2), shared, name, context.arch).transpose(1, 2)


class CrossAttention(Sublayer):
    """The stack has passed `context.encoded` through `fan_out`, once for all layers."""

    name = "cross"

    def weights(self, arch: Architecture) -> Weights:
        queries = Axis("queries", arch.query_width)
        weights = self._first_projection("q", queries, arch)
        weights |= self._first_projection("kv", Axis("keys", arch.key_width, 2), arch)
        return weights | self._last_projection(queries, arch)

    def flops(self, arch: Architecture, seq_len: int, share: float) -> float:
        of_source = 12 * arch.hidden * arch.key_width * (1 - share)  # keys and values take it all
        attending = 12 * arch.query_width * share * seq_len
        return super().flops(arch, seq_len, share) + of_source + attending

    def inner(self, x: Tensor, weights: Tensors, context: Context) -> Tensor:
        from training.kernels.attention import attention

        assert context.encoded is not None
        arch, group, fp8 = context.arch, context.group, context.fp8
        kv = context.cache.encoded if context.cache else []
        if not kv:
            keys = project(context.encoded, weights, "cross_kv", fp8)
            kv += _split_heads(keys, 2, context.key_packing, arch)
        k, v = kv
        # The beams of one text share its keys, so they are laid out as that text's queries.
        queries = x.view(len(k), -1, arch.hidden) if context.cache else group.fan_out(x)
        (q,) = _split_heads(project(queries, weights, "cross_q", fp8), 1, context.packing, arch)
        heads = attention(q, k, v, context.encoded_mask, False, context.dropout, group=group)
        return join_heads(heads, context.packing).reshape(*x.shape[:-1], -1)


def _split_heads(
    x: Tensor, count: int, packing: Packing | None, arch: Architecture
) -> list[Tensor]:
    """So many projections that lie side by side, each as [batch, heads, length, head width]."""
    joined = unpack(x, packing).unflatten(-1, (count, -1, arch.head_width))
    parts = joined.unbind(2) if count > 1 else [joined.squeeze(2)]
    return [part.transpose(1, 2) for part in parts]


def join_heads(x: Tensor, packing: Packing | None) -> Tensor:
    return pack(x.transpose(1, 2).flatten(2), packing)
