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
from training.models.block import Context, Weights, activate, block, normalize, project
from training.models.relative import relate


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
            shapes = arch.layer_shapes(stack)
            self.add_module(stack, nn.ModuleList(Layer(shapes) for _ in range(layers)))

    def forward(self, task: Callable[["Transformer", Any], Tensor], batch: Any) -> Tensor:
        """Run a task, which calls the methods below, while this module's weights are whole."""
        return task(self, batch)

    def encode(
        self,
        ids: Tensor,
        mask: Tensor | None,
        segments: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """[batch, length] ids, and a mask that is false at padding, to [batch, length, hidden].

        Given [batch, places] `wanted`, the last layer computes those places alone.
        """
        x, context = self._embed("encoder", ids, None, segments), Context(False, _over_keys(mask))
        *layers, last = self._layers("encoder")
        for layer in layers:
            x = layer(self._run_block, x, context)
        if wanted is not None:
            context = context._replace(keys=x)
            x = x.gather(1, wanted[..., None].expand(-1, -1, x.shape[2]))
        return last(self._run_block, x, context)

    def decode(
        self,
        ids: Tensor,
        encoded: Tensor | None = None,
        encoded_mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Padding comes last, where no earlier token sees it, so `ids` needs no mask."""
        arch, x = self.arch, self._embed("decoder", ids, positions, None)
        for number, layer in enumerate(self._layers("decoder")):
            window = arch.window if number % 2 else None
            x = layer(
                self._run_block, x, Context(True, None, encoded, _over_keys(encoded_mask), window)
            )
        return normalize(x, self.weights, "decoder_norm", arch.eps) if arch.pre_norm else x

    def permute(
        self,
        ids: Tensor,
        rank: Tensor,
        segments: Tensor,
        wanted: Tensor,
        memory: list[Tensor] | None,
        keep: int,
    ) -> tuple[Tensor, list[Tensor]]:
        """XLNet's query stream at [batch, places] `wanted`, and each layer's last `keep` inputs."""
        (batch, length), places = ids.shape, wanted.shape[1]
        queries = self.weights["query"].expand(batch, places, -1)
        x = dropout(torch.cat([self._tokens(ids), queries], 1), self._p)
        relative = relate(rank, segments, wanted, memory[0].shape[1] if memory else 0, x.shape[2])
        relative = relative._replace(encodings=dropout(relative.encodings.to(x.dtype), self._p))
        layers, remembered = self._layers("encoder"), []
        for number, layer in enumerate(layers):
            keys = torch.cat([memory[number], x[:, :length]], 1) if memory else x[:, :length]
            remembered.append(keys[:, -keep:].detach())
            if layer is layers[-1]:  # nothing reads the last content states
                x, relative = x[:, length:], relative.last(places)
            x = layer(self._run_block, x, Context(False, keys=keys, relative=relative))
        return dropout(x, self._p), remembered

    def token_loss(self, states: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of `targets` at `places` in the flattened batch."""
        chosen = self._head(states.flatten(0, 1).index_select(0, places))  # [targets, hidden]
        weight, bias = self.weights["tokens"], self.weights.get("output_bias")
        compiled = self._compiled and self.training
        return vocabulary.cross_entropy(chosen, weight, bias, targets, compiled)

    def token_logits(self, states: Tensor) -> Tensor:
        return F.linear(self._head(states), self.weights["tokens"], self.weights.get("output_bias"))

    def pair_logits(self, states: Tensor) -> Tensor:
        return project(project(states[:, 0], self.weights, "pooler").tanh(), self.weights, "pair")

    @property
    def _p(self) -> float:
        return self.arch.dropout if self.training else 0.0

    def _layers(self, stack: Stack) -> list[nn.Module]:
        return list(self.get_submodule(stack).children())

    def _tokens(self, ids: Tensor) -> Tensor:
        # A sparse gradient is added into the output projection's, and needs no table of its own.
        return F.embedding(ids, self.weights["tokens"], sparse=ids.is_cpu)

    def _embed(
        self, stack: Stack, ids: Tensor, positions: Tensor | None, segments: Tensor | None
    ) -> Tensor:
        arch, weights = self.arch, self.weights
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device)
        x = self._tokens(ids)
        x = x + F.embedding(positions + arch.position_offset, weights[f"{stack}_positions"])
        if arch.segment_types:
            table = weights["segments"]
            x = x + (table[0] if segments is None else F.embedding(segments, table))
        if arch.stack_norm and not arch.pre_norm:
            x = normalize(x, weights, f"{stack}_norm", arch.eps)
        x = dropout(x, self._p)
        return project(x, weights, "embedding_up") if arch.embedding else x

    def _head(self, states: Tensor) -> Tensor:
        if not self.arch.masked_head:
            return states
        inner = activate(project(states, self.weights, "head"), self.arch)
        return normalize(inner, self.weights, "head_norm", self.arch.eps)

    def _run_block(self, x: Tensor, own: Weights, context: Context) -> Tensor:
        outer = self.weights.items()
        shared = {
            name.removeprefix("shared_"): w for name, w in outer if name.startswith("shared_")
        }
        arguments = x, own | shared, context, self.arch, self._p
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
