"""One transformer layer, as a pure function of its weights, so that it compiles under ZeRO."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from training.architecture import Architecture
from training.kernels.attention import attention
from training.kernels.dropout import dropout, dropout_add
from training.kernels.linear import linear
from training.nn.packing import Packing, pack, unpack
from training.nn.relative import Relative, relative_attention

Weights = dict[str, Tensor]


class KVCache(NamedTuple):
    """What a decoder layer keeps from one generated token to the next."""

    extend: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Adds keys and values to its own, and gives all of them."""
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
    """That of the layer's input."""
    other_packing: Packing | None = None
    """That of `keys` or `encoded`."""
    past: KVCache | None = None


def project(x: Tensor, weights: Weights, name: str) -> Tensor:
    return linear(x, weights[f"{name}_weight"], weights.get(f"{name}_bias"))


def normalize(x: Tensor, weights: Weights, name: str, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}_weight"], weights[f"{name}_bias"], eps)


def activate(x: Tensor, arch: Architecture) -> Tensor:
    return F.gelu(x, approximate="tanh" if arch.activation == "gelu_new" else "none")


def block(x: Tensor, weights: Weights, context: Context, arch: Architecture, p: float) -> Tensor:
    """[batch, length, hidden] to the same, with dropout `p`."""

    def heads(x: Tensor, packing: Packing | None = context.packing) -> tuple[Tensor, ...]:
        split = unpack(x, packing).unflatten(-1, (-1, arch.heads, arch.hidden // arch.heads))
        return tuple(part.transpose(1, 2) for part in split.unbind(2))  # [batch, heads, length, d]

    def attend_to_self(x: Tensor) -> Tensor:
        causal, window = context.causal, context.window
        if context.keys is None:
            q, k, v = heads(project(x, weights, "self_qkv"))
        elif context.relative:
            return join(
                relative_attention(x, context.keys, weights, context.relative, arch.heads, p)
            )
        else:
            parts = (weights[f"self_qkv_{name}"] for name in ("weight", "bias"))
            of_q, of_kv = zip(
                *(part.split([arch.hidden, 2 * arch.hidden]) for part in parts), strict=True
            )
            (q,) = heads(linear(x, *of_q))
            k, v = heads(linear(context.keys, *of_kv), context.other_packing)
        if context.past:
            k, v = context.past.extend(k, v)
            if q.shape[2] == 1:  # the newest token, which sees all that its window holds
                k, v = (part[:, :, -(window or 0) :] for part in (k, v))
                causal, window = False, None
        return join(attention(q, k, v, context.mask, causal, p, window))

    def attend_to_encoder(x: Tensor) -> Tensor:
        assert context.encoded is not None
        kept = context.past.encoded if context.past else []
        if not kept:
            kept += heads(project(context.encoded, weights, "cross_kv"), context.other_packing)
        k, v = kept
        # The beams of one text share its keys, so they ask as that text's queries.
        asking = x.view(len(k), -1, arch.hidden) if context.past else x
        (q,) = heads(project(asking, weights, "cross_q"))
        return join(attention(q, k, v, context.encoded_mask, False, p)).reshape(x.shape)

    def join(x: Tensor) -> Tensor:
        return pack(x.transpose(1, 2).flatten(2), context.packing)

    def feed_forward(x: Tensor) -> Tensor:
        inner = activate(project(x, weights, "ffn_in"), arch)  # [batch, length, ffn]
        return dropout(inner, p) if arch.ffn_dropout else inner

    def residual(x: Tensor, name: str, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        inner = sublayer(normalize(x, weights, f"{name}_norm", arch.eps) if arch.pre_norm else x)
        x = dropout_add(project(inner, weights, f"{name}_out"), x, p)
        return x if arch.pre_norm else normalize(x, weights, f"{name}_norm", arch.eps)

    x = residual(x, "self", attend_to_self)
    if context.encoded is not None:
        x = residual(x, "cross", attend_to_encoder)
    return residual(x, "ffn", feed_forward)
