"""The attention sublayers: over a layer's own input, and over the encoder's output."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from training.architecture import Architecture
from training.kernels.attention import attention
from training.kernels.linear import linear
from training.nn.packing import Packing, pack, unpack
from training.nn.projection import Weights, project, project_parts
from training.nn.relative import Relative, relative_attention
from training.parallel.tensor import ALONE, TensorGroup


class KVCache(NamedTuple):
    """What a decoder layer keeps from one generated token to the next."""

    extend: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Appends new keys and values, and returns all of them."""
    encoded: list[Tensor]
    """The encoder's keys and values, once they are computed."""


class Context(NamedTuple):
    """What a layer may attend to. A mask is [batch, 1, 1, keys], true where there is a token."""

    causal: bool
    mask: Tensor | None = None
    encoded: Tensor | None = None
    encoded_mask: Tensor | None = None
    window: int | None = None
    keys: Tensor | None = None
    """The states to attend to, where they are not the layer's own input."""
    relative: Relative | None = None
    packing: Packing | None = None
    """How the layer's input is packed."""
    key_packing: Packing | None = None
    """How `keys` or `encoded` is packed."""
    cache: KVCache | None = None
    group: TensorGroup = ALONE
    """The workers among which the heads and the feed-forward layer are split."""


def self_attention(
    x: Tensor, weights: Weights, context: Context, arch: Architecture, p: float
) -> Tensor:
    group = context.group
    x = group.fan_out(x)
    if context.keys is None:
        q, k, v = _split_heads(project(x, weights, "self_qkv"), context.packing, arch, group)
    elif context.relative:
        heads = relative_attention(x, context.keys, weights, context.relative, arch.heads, p)
        return project(_join_heads(heads, context.packing), weights, "self_out")
    else:
        sizes = [arch.hidden // group.size, 2 * arch.hidden // group.size]
        q_weight, kv_weight = weights["self_qkv_weight"].split(sizes)
        q_bias, kv_bias = weights["self_qkv_bias"].split(sizes)
        (q,) = _split_heads(linear(x, q_weight, q_bias), context.packing, arch, group)
        keys = linear(group.fan_out(context.keys), kv_weight, kv_bias)
        k, v = _split_heads(keys, context.key_packing, arch, group)
    if context.cache:
        k, v = context.cache.extend(k, v)
        if q.shape[2] == 1:  # the newest token, which sees all that its window holds
            k, v = (part[:, :, -(context.window or 0) :] for part in (k, v))
            context = context._replace(causal=False, window=None)
    heads = attention(q, k, v, context.mask, context.causal, p, context.window, group)
    return project_parts(_join_heads(heads, context.packing), weights, "self_out", group)


def cross_attention(
    x: Tensor, weights: Weights, context: Context, arch: Architecture, p: float
) -> Tensor:
    """The caller has passed `context.encoded` through `fan_out`, once for all layers."""
    assert context.encoded is not None
    group = context.group
    kv = context.cache.encoded if context.cache else []
    if not kv:
        keys = project(context.encoded, weights, "cross_kv")
        kv += _split_heads(keys, context.key_packing, arch, group)
    k, v = kv
    # The beams of one text share its keys, so they are laid out as that text's queries.
    queries = x.view(len(k), -1, arch.hidden) if context.cache else group.fan_out(x)
    (q,) = _split_heads(project(queries, weights, "cross_q"), context.packing, arch, group)
    heads = attention(q, k, v, context.encoded_mask, False, p, group=group)
    joined = _join_heads(heads, context.packing).reshape(*x.shape[:-1], -1)
    return project_parts(joined, weights, "cross_out", group)


def tree_mask(ends: Tensor, depths: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """What to add to the scores of trees in depth-first order, so a node sees its ancestors."""
    order = torch.arange(ends.shape[1], device=ends.device)
    visible = (order[:, None] >= order) & (order[:, None] < ends[:, None])  # [batch, queries, keys]
    if window:
        visible &= depths[:, :, None] - depths[:, None] < window
    return torch.where(visible, 0, -torch.inf).to(dtype)[:, None]


def _split_heads(
    x: Tensor, packing: Packing | None, arch: Architecture, group: TensorGroup
) -> list[Tensor]:
    """Projections that lie side by side, each as [batch, heads, length, head width]."""
    heads = arch.heads // group.size, arch.hidden // arch.heads
    parts = unpack(x, packing).unflatten(-1, (-1, *heads))
    return [part.transpose(1, 2) for part in parts.unbind(2)]


def _join_heads(x: Tensor, packing: Packing | None) -> Tensor:
    return pack(x.transpose(1, 2).flatten(2), packing)
