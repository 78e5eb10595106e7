"""One transformer layer, as a pure function of its weights, so that it compiles under ZeRO."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from training.kernels.attention import attention
from training.kernels.dropout import dropout, dropout_add
from training.kernels.linear import linear
from training.models.architecture import Architecture

Weights = dict[str, Tensor]


class Context(NamedTuple):
    """What a layer may attend to. A mask is [batch, 1, 1, keys], true where there is a token."""

    causal: bool
    mask: Tensor | None = None
    encoded: Tensor | None = None
    encoded_mask: Tensor | None = None


def project(x: Tensor, weights: Weights, name: str) -> Tensor:
    return linear(x, weights[f"{name}_weight"], weights.get(f"{name}_bias"))


def normalize(x: Tensor, weights: Weights, name: str, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}_weight"], weights[f"{name}_bias"], eps)


def block(x: Tensor, weights: Weights, context: Context, arch: Architecture, p: float) -> Tensor:
    """[batch, length, hidden] to the same, with dropout `p`."""

    def heads(x: Tensor, name: str) -> tuple[Tensor, ...]:
        split = project(x, weights, name).unflatten(-1, (-1, arch.heads, arch.hidden // arch.heads))
        return tuple(part.transpose(1, 2) for part in split.unbind(2))  # [batch, heads, length, d]

    def attend_to_self(x: Tensor) -> Tensor:
        q, k, v = heads(x, "self_qkv")
        return attention(q, k, v, context.mask, context.causal, p).transpose(1, 2).flatten(2)

    def attend_to_encoder(x: Tensor) -> Tensor:
        assert context.encoded is not None
        q, k, v = *heads(x, "cross_q"), *heads(context.encoded, "cross_kv")
        return attention(q, k, v, context.encoded_mask, False, p).transpose(1, 2).flatten(2)

    def feed_forward(x: Tensor) -> Tensor:
        inner = F.gelu(project(x, weights, "ffn_in"), approximate=arch.gelu)  # [batch, length, ffn]
        return dropout(inner, p) if arch.ffn_dropout else inner

    def residual(x: Tensor, name: str, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        inner = sublayer(normalize(x, weights, f"{name}_norm", arch.eps) if arch.pre_norm else x)
        x = dropout_add(project(inner, weights, f"{name}_out"), x, p)
        return x if arch.pre_norm else normalize(x, weights, f"{name}_norm", arch.eps)

    x = residual(x, "self", attend_to_self)
    if context.encoded is not None:
        x = residual(x, "cross", attend_to_encoder)
    return residual(x, "ffn", feed_forward)
