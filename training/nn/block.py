"""One transformer layer, as a pure function of its weights, so that it compiles under ZeRO."""

from collections.abc import Callable

from torch import Tensor

from training.architecture import Architecture
from training.kernels.dropout import dropout_add
from training.nn.attention import Context, cross_attention, self_attention
from training.nn.mlp import mlp
from training.nn.norm import normalize
from training.nn.projection import Weights


def block(x: Tensor, weights: Weights, context: Context, arch: Architecture, p: float) -> Tensor:
    """[batch, length, hidden] to the same, with dropout `p`."""

    def residual(x: Tensor, norm: str, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        if arch.pre_norm:
            return dropout_add(sublayer(normalize(x, weights, norm, arch)), x, p)
        return normalize(dropout_add(sublayer(x), x, p), weights, norm, arch)

    x = residual(x, "self_norm", lambda x: self_attention(x, weights, context, arch, p))
    if context.encoded is not None:
        x = residual(x, "cross_norm", lambda x: cross_attention(x, weights, context, arch, p))
    return residual(x, "ffn_norm", lambda x: mlp(x, weights, arch, p, context.group))
