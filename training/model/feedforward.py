"""The feed-forward sublayer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from training.model.spec import Axis, Sublayer, Tensors, Weights, project

if TYPE_CHECKING:
    from torch import Tensor

    from training.model.architecture import Architecture
    from training.model.context import Context

ACTIVATIONS = ("gelu", "gelu_new", "relu", "silu")
"""As `transformers` names them. `gelu_new` is GELU's tanh approximation."""


def activate(x: Tensor, arch: Architecture) -> Tensor:
    import torch.nn.functional as F

    if arch.activation.startswith("gelu"):
        return F.gelu(x, approximate="tanh" if arch.activation == "gelu_new" else "none")
    return F.silu(x) if arch.activation == "silu" else F.relu(x)


class FeedForward(Sublayer):
    name = "ffn"

    def weights(self, arch: Architecture) -> Weights:
        name, stacked = ("gated", 2) if arch.gated else ("in", 1)
        first = self._first_projection(name, Axis("neurons", arch.ffn, stacked), arch)
        return first | self._last_projection(Axis("neurons", arch.ffn), arch)

    def inner(self, x: Tensor, weights: Tensors, context: Context) -> Tensor:
        from training.kernels.dropout import dropout

        arch, x = context.arch, context.group.fan_out(x)
        if arch.gated:
            gates, values = project(x, weights, "ffn_gated", context.fp8).chunk(2, -1)
            inner = activate(gates, arch) * values
        else:
            inner = activate(project(x, weights, "ffn_in", context.fp8), arch)
        return dropout(inner, context.dropout, context.group) if arch.ffn_dropout else inner
