"""The one model: an encoder, a decoder or both, around a shared token table.

Each module owns its weights directly, because ZeRO-3 gathers a module's own weights for as long
as its `forward` runs. Weights start at zero; the engine fills them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from training.kernels import vocabulary
from training.kernels.dropout import dropout
from training.models.architecture import Architecture, Shapes, Stack
from training.models.block import Context, Weights, block, normalize


class _Owner(nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    @property
    def weights(self) -> Weights:
        return dict(self.named_parameters(recurse=False))


class Layer(_Owner):
    def forward(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        return function(x, self.weights, *rest)


class Transformer(_Owner):
    def __init__(self, arch: Architecture, compiled: bool = False, recompute: bool = False) -> None:
        super().__init__(arch.outer_shapes())
        self.arch, self._compiled, self._recompute = arch, compiled, recompute
        self._block = _compile(block) if compiled else block
        for stack, layers in arch.stacks.items():
            shapes = arch.block_shapes(stack)
            self.add_module(stack, nn.ModuleList(Layer(shapes) for _ in range(layers)))

    def forward(self, task: Callable[["Transformer", Any], Tensor], batch: Any) -> Tensor:
        """Run a task, which calls the methods below, while this module's weights are whole."""
        return task(self, batch)

    def encode(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, length] ids, and a mask that is false at padding, to [batch, length, hidden]."""
        return self._stack("encoder", ids, Context(False, _over_keys(mask)))

    def decode(
        self, ids: Tensor, encoded: Tensor | None = None, encoded_mask: Tensor | None = None
    ) -> Tensor:
        """Padding comes last, where no earlier token sees it, so `ids` needs no mask."""
        return self._stack("decoder", ids, Context(True, None, encoded, _over_keys(encoded_mask)))

    def token_loss(self, states: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of `targets` at `places` in the flattened batch."""
        chosen = states.flatten(0, 1).index_select(0, places)  # [targets, hidden]
        compiled = self._compiled and self.training
        return vocabulary.cross_entropy(chosen, self.weights["tokens"], None, targets, compiled)

    def _stack(self, stack: Stack, ids: Tensor, context: Context) -> Tensor:
        arch, weights = self.arch, self.weights
        p = arch.dropout if self.training else 0.0
        positions = torch.arange(ids.shape[1], device=ids.device) + arch.position_offset
        # A sparse gradient is added into the output projection's, and needs no table of its own.
        x = F.embedding(ids, weights["tokens"], sparse=ids.is_cpu)
        x = x + F.embedding(positions, weights[f"{stack}_positions"])
        if not arch.pre_norm:
            x = normalize(x, weights, f"{stack}_norm", arch.eps)
        x = dropout(x, p)
        for layer in self.get_submodule(stack).children():
            x = layer(self._run_block, x, context, arch, p)
        return normalize(x, weights, f"{stack}_norm", arch.eps) if arch.pre_norm else x

    def _run_block(self, *arguments: Any) -> Tensor:
        if not self.training:
            return block(*arguments)  # evaluation is too short to repay compiling
        if self._recompute:
            return checkpoint(self._block, *arguments, use_reentrant=False)
        return self._block(*arguments)


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One kernel for each shape, always: else the rounding would depend on the steps before."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    return torch.compile(function, dynamic=False)


def _over_keys(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[:, None, None, :]
