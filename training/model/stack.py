"""Our own model: an encoder, a decoder or both, around a shared token table.

Each module owns its weights directly, because ZeRO-3 gathers a module's own weights for as long
as its `forward` runs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training.kernels import vocabulary
from training.kernels.dropout import dropout
from training.kernels.flash import Documents
from training.kernels.packing import Packing, pack, packing_of, unpack
from training.kernels.rotary import Rotation
from training.model import ends
from training.model.architecture import Architecture, Stack
from training.model.attention import queries_keys_values
from training.model.base import Model, Trace, compiled_anew, saved_by_reference, states_at
from training.model.block import block, recomputed
from training.model.context import Context, KVCache
from training.model.positions import bucket_bias, rotation_at, tree_mask
from training.model.spec import LOAD, Tensors, Weights, normalize
from training.model.xlnet import relate
from training.parallel.tensor import ALONE, TensorGroup
from training.parallel.tokens import UNSHARED, TokenGroup


class Layer(nn.Module):
    is_recomputed = False

    def __init__(
        self, arch: Architecture, stack: Stack, number: int, workers: int, spread: int
    ) -> None:
        """`workers` split its heads and neurons, and its experts are `spread` over so many."""
        super().__init__()
        self.stack, self.number, self.spec = stack, number, arch.layer(stack, number)
        self.shared: dict[str, str] = {}
        """The model's name for each weight that serves the other layers too."""
        self.declared: Weights = {}
        """What it holds itself."""
        for sublayer in self.spec.sublayers:
            for name, weight in arch.sublayer_weights(sublayer).items():
                whole_name = arch.layer_weight(stack, number, name)
                if arch.weights[whole_name].layer:
                    self.declared[name] = own = weight.spread_over(spread)
                    self.register_parameter(name, _zeros(own.local_shape(workers)))
                else:
                    self.shared[name] = whole_name

    @property
    def weights(self) -> Tensors:
        return dict(self.named_parameters(recurse=False))

    def forward(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        return function(x, self, *rest)


class Transformer(Model):
    def __init__(
        self,
        arch: Architecture,
        compiled: bool = False,
        recomputed_layers: int = 0,
        group: TensorGroup = ALONE,
        fp8: bool = False,
        experts: TokenGroup = UNSHARED,
    ) -> None:
        """Among several workers in `group` or `experts`, this is one worker's part of the model."""
        super().__init__(arch, compiled)
        self._group, self._fp8, self._experts = group, fp8, experts
        for name, weight in arch.weights.items():
            if not weight.layer:
                self.register_parameter(name, _zeros(weight.local_shape(group.size)))
        for stack, count in arch.stacks.items():
            layers = (Layer(arch, stack, n, group.size, experts.size) for n in range(count))
            self.add_module(stack, nn.ModuleList(layers))
        all_layers = [module for module in self.modules() if isinstance(module, Layer)]
        for layer in all_layers[:recomputed_layers]:
            layer.is_recomputed = True

    def encode(
        self,
        ids: Tensor,
        mask: Tensor | None,
        segments: Tensor | None = None,
        wanted: Tensor | None = None,
        documents: Documents | None = None,
        row: TokenGroup = UNSHARED,
    ) -> Tensor:
        """[batch, length] ids, and a mask that is false at padding, to [batch, length, hidden].

        Given the [batch, count] positions that are `wanted`, the last layer computes those alone.
        Each worker of the `row` gets the states of its own stretch, in which `wanted` counts.
        """
        if self.arch.relative:  # all tokens have the first turn, and there is no query
            zeros = torch.zeros_like(ids)
            rank = zeros if mask is None else (~mask).long()
            segments = zeros if segments is None else segments
            content, _ = self.permute(ids, rank, segments, ids[:, :0], None, 1, content=True)
            return states_at(content, wanted)
        if self.arch.source_layers:
            x = F.embedding(ids, self.weights["source_tokens"])
            x = self._encode("source", self._embed("source", x, _count(ids)), mask, None, None)
        else:
            x = self._tokens(row.own(ids))
        x = self._embed("encoder", x, row.own(_count(ids)), segments)
        return self._encode("encoder", x, mask, wanted, documents, row)

    def _encode(
        self,
        stack: Stack,
        embedded: Tensor,
        mask: Tensor | None,
        wanted: Tensor | None,
        documents: Documents | None,
        row: TokenGroup = UNSHARED,
    ) -> Tensor:
        packing, dtype = self._packing(mask, row), embedded.dtype
        order = torch.arange(embedded.shape[1] * row.size, device=embedded.device)
        common: dict[str, Any] = {
            "mask": self._encoder_mask(order, None if documents else mask, None, dtype),
            "documents": documents,
            "row": row,
        }
        *first, (last, context) = self._layers(stack, row.own(order), packing=packing, **common)
        x = pack(embedded, packing)
        for layer, own in first:
            x = layer(self._run_block, x, own)
        needs_all_queries = context.layer.reach or documents or self.arch.buckets or self.trace
        if wanted is None or needs_all_queries or self.labelled or row.size > 1:
            x = self._finish(stack, last(self._run_block, x, context))
            return states_at(unpack(x, packing), wanted)
        context = context._replace(
            mask=self._encoder_mask(order, mask, wanted, dtype),
            keys=x,
            rotation=self._rotation(wanted, context.layer.rope_base),
            key_rotation=context.rotation,
            packing=None,
            key_packing=packing,
        )
        x = last(self._run_block, states_at(unpack(x, packing), wanted), context)
        return self._finish(stack, x)

    def _encoder_mask(
        self, order: Tensor, mask: Tensor | None, wanted: Tensor | None, dtype: torch.dtype
    ) -> Tensor | None:
        """The padding, with any bias of the scores. `order` counts a row's positions."""
        length = len(order)
        biases = [self._bucket_bias("encoder", length, length)] if self.arch.buckets else []
        if self._is_penalised:
            queries = order[None] if wanted is None else wanted
            biases.append(self._penalty(queries[:, None, :, None] - order))
        if not biases:
            return _over_keys(mask)
        if mask is not None:
            biases.append(torch.where(mask, 0, -torch.inf)[:, None, None])
        return reduce(torch.add, biases).to(dtype)

    def decode(
        self,
        ids: Tensor,
        encoded: Tensor | None = None,
        encoded_mask: Tensor | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        pasts: Sequence[KVCache] = (),
        branch_ends: Tensor | None = None,
        documents: Documents | None = None,
        row: TokenGroup = UNSHARED,
    ) -> Tensor:
        """The decoder's states. No token sees the padding after it, so `mask` only saves work.

        With `branch_ends`, a row is a tree, in which a token is seen only before that position.
        Each worker of the `row` gets the states of its own stretch.
        """
        packing, key_packing = self._packing(mask, row), self._packing(encoded_mask, row)
        positions = row.own(_count(ids) if positions is None else positions)
        x = pack(self._embed("decoder", self._tokens(row.own(ids)), positions), packing)
        common: dict[str, Any] = {"causal": True, "packing": packing, "key_packing": key_packing}
        if self.arch.buckets:
            keys = int(positions[-1]) + 1 if pasts else ids.shape[1]
            bias = self._bucket_bias("decoder", ids.shape[1], keys)
            common |= {"causal": False, "mask": bias.to(x.dtype)}
        if self._is_penalised and encoded is None:
            order = _count(ids)
            common["mask"] = self._penalty((order[:, None] - order)[None, None]).to(x.dtype)
        if encoded is not None:
            encoded = self._group.fan_out(pack(encoded, key_packing))
            common |= {"encoded": encoded, "encoded_mask": _over_keys(encoded_mask)}
        layers = self._layers("decoder", positions, documents=documents, row=row, **common)
        for (layer, own), past in zip_longest(layers, pasts):
            if branch_ends is not None:
                tree = tree_mask(branch_ends, positions, own.layer.reach, x.dtype)
                own = own._replace(causal=False, layer=own.layer._replace(reach=None), mask=tree)
            x = layer(self._run_block, x, own._replace(cache=past))
        return unpack(self._finish("decoder", x), packing)

    def permute(
        self,
        ids: Tensor,
        rank: Tensor,
        segments: Tensor,
        wanted: Tensor,
        memory: list[Tensor] | None,
        keep: int,
        content: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """XLNet's query stream at the `wanted` positions, and each layer's last `keep` inputs."""
        length = ids.shape[1]
        queries = self.weights["query"].expand(*wanted.shape, -1)
        x = dropout(torch.cat([self._tokens(ids), queries], 1), self._p)
        relative = relate(rank, segments, wanted, memory[0].shape[1] if memory else 0, x.shape[2])
        relative = relative._replace(encodings=dropout(relative.encodings.to(x.dtype), self._p))
        if self._is_penalised:
            relative = relative._replace(penalty=self._penalty(relative.distance - (length - 1)))
        new_memory = []
        for number, (layer, context) in enumerate(self._layers("encoder", _count(ids))):
            keys = torch.cat([memory[number], x[:, :length]], 1) if memory else x[:, :length]
            new_memory.append(keys[:, -keep:].detach())
            if number == self.arch.encoder_layers - 1 and not content:
                x = x[:, length:]  # nothing reads the last content states
                relative = relative.last(wanted.shape[1])
            x = layer(self._run_block, x, context._replace(keys=keys, relative=relative))
        return dropout(x, self._p), new_memory

    def _output(self, states: Tensor) -> vocabulary.Logits:
        weights = self.weights
        hidden = ends.before_output(states, weights, self.arch)
        table = weights["tokens" if self.arch.tied else "output_tokens"]
        logits = vocabulary.Logits(hidden, table, weights.get("output_bias"), self._group)
        return logits.cut_at(self.arch.vocab_size)

    def task_logits(self, states: Tensor) -> Tensor:
        return ends.task_logits(states, self.weights, self.arch, self._p)

    def pair_logits(self, states: Tensor) -> Tensor:
        return ends.pair_logits(states, self.weights)

    @property
    def _p(self) -> float:
        return self._aids.dropout if self.training else 0.0

    @property
    def _may_drop_out(self) -> bool:
        return bool(self._p)

    @property
    def _is_penalised(self) -> bool:
        return self.training and bool(self._aids.locality)

    def _penalty(self, offsets: Tensor) -> Tensor:
        return self._aids.penalty(offsets, self.arch.heads, self._group)

    def _bucket_bias(self, stack: Stack, queries: int, keys: int) -> Tensor:
        table = self.weights[f"{stack}_buckets"]
        return bucket_bias(table, queries, keys, stack == "decoder", self.arch.max_distance)

    def _rotation(self, positions: Tensor, own_base: float | None) -> Rotation | None:
        base = own_base or self._aids.rope_base
        return rotation_at(positions, base, self.arch) if base else None

    def _packing(self, mask: Tensor | None, row: TokenGroup) -> Packing | None:
        """None where each length would be a new kernel, or where workers exchange equal parts."""
        return None if self.compiles or max(row.size, self._experts.size) > 1 else packing_of(mask)

    def _tokens(self, ids: Tensor) -> Tensor:
        return ends.look_up(ids, self.weights, self.arch, self._group)

    def _embed(
        self, stack: Stack, x: Tensor, positions: Tensor, segments: Tensor | None = None
    ) -> Tensor:
        return ends.embed(x, positions, segments, self.weights, self.arch, stack, self._p)

    def _finish(self, stack: Stack, x: Tensor) -> Tensor:
        if not self.arch.pre_norm:
            return x
        norm = compiled_anew(normalize) if self.compiles and not x.is_cpu else normalize
        return norm(x, self.weights, f"{stack}_norm", self.arch)

    def _layers(
        self, stack: Stack, positions: Tensor, **common: Any
    ) -> Iterator[tuple[Layer, Context]]:
        """Each layer with its context, for tokens at [length] or [batch, length] `positions`."""
        rotation = cache(partial(self._rotation, positions))
        common |= {"fp8": self._fp8 and self.training, "experts": self._experts}
        common["real"] = self.labelled["real"] if self.labelled else None
        for layer in self.get_submodule(stack).children():
            assert isinstance(layer, Layer)
            own: dict[str, Any] = common | {"rotation": rotation(layer.spec.rope_base)}
            own["recomputes_experts"] = self._experts.size > 1 and not layer.is_recomputed
            yield layer, Context(self.arch, layer.spec, self._p, self._group, **own)

    def _run_block(self, x: Tensor, layer: Layer, context: Context) -> Tensor:
        own = layer.weights
        weights = own | {name: getattr(self, whole) for name, whole in layer.shared.items()}
        prepared: Any = compiled_anew if self.compiles else lambda function: function
        if self.compiles and context.documents:  # only now, since ZeRO replaces a layer's inputs
            context.documents.mark_sizes_dynamic()
        if layer.is_recomputed and self.training:
            output, losses = recomputed(prepared, x, weights, context)
        else:
            with saved_by_reference(own.values()):
                output, losses = prepared(block)(x, weights, context)
        load = losses.pop(LOAD, None)
        if load is not None and self.loads is not None and self.training:
            self.loads[layer.number].add_(load)
        if self.labelled:
            for name, each in losses.items():
                real = unpack(each[..., None], context.packing)[..., 0] * self.labelled["real"]
                self.further_losses[name] = self.further_losses.get(name, 0) + real.sum()
        if self.trace and layer.stack == self.trace.stack:
            with saved_by_reference(own.values()):
                _record(self.trace, x, output, weights, context)
        return output


def _record(trace: Trace, x: Tensor, output: Tensor, weights: Tensors, context: Context) -> None:
    """Add a layer's output to a trace, and what else is wanted of the first and the last."""
    arch, group = context.arch, context.group
    trace.states += [unpack(each, context.packing) for each in (x, output)[bool(trace.states) :]]
    if trace.wants_projections and len(trace.states) > arch.stacks[trace.stack]:
        x = normalize(x, weights, "self_norm", arch) if arch.pre_norm else x
        parts = queries_keys_values(group.fan_out(x), weights, context)
        trace.projections = [group.concatenate(part.transpose(1, 2).flatten(2)) for part in parts]


def _zeros(shape: tuple[int, ...]) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def _count(batch: Tensor) -> Tensor:
    """The positions along a batch's second axis."""
    return torch.arange(batch.shape[1], device=batch.device)


def _over_keys(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[:, None, None, :]
