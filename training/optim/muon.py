"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for the other weights.

DeepSpeed's and PyTorch's optimizers need whole matrices, or keep state that ZeRO does not shard.
Here the momentum is sharded like Adam's, and each matrix is orthogonalised by one worker.
"""

import heapq
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import compiler
from torch import Tensor
from torch.optim.adamw import adamw

from training.model.spec import Weight
from training.optim.matrices import Located, MatrixOptimizer, padded_to
from training.parallel.mesh import Holders, MeshAxis


def _uncompiled_newton_schulz() -> Callable[..., Tensor]:
    """Import DeepSpeed's iteration without its `torch.compile`, which takes seconds to load."""
    original = compiler.compile
    compiler.compile = lambda: compiler.dummy_decorator
    try:
        from deepspeed.runtime.zero.muon.original_muon import zeropower_via_gram_newtonschulz
    finally:
        compiler.compile = original
    return inspect.unwrap(zeropower_via_gram_newtonschulz)  # in case it was imported before


_orthogonalise = partial(_uncompiled_newton_schulz(), steps=5)
_ROUND_VALUES = 1 << 26
"""A worker holds so many values of whole weights at once, or one weight if that is larger."""


class Muon(MatrixOptimizer):
    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        means, squares, steps = (
            [self.state[weight][name] for weight in weights]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        grads = [weight.grad for weight in weights]
        adamw(
            *(weights, grads, means, squares, [], steps),
            **{key: group[key] for key in ("lr", "weight_decay")},
            beta1=self._train.beta1,
            beta2=self._train.beta2,
            eps=self._train.eps,
            fused=True,
            amsgrad=False,
            maximize=False,
        )

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        if not group["orthogonal"]:
            return self._adamw(weights, group)
        beta = self._train.muon_momentum
        for weight in weights:
            self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - beta)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        by_holders: dict[Holders, list[tuple[Any, Located]]] = {}
        for flat in weights:
            for located in self.located[flat]:
                by_holders.setdefault(self.mesh.holders(located.weight), []).append((flat, located))
        for holders, pairs in by_holders.items():
            self._orthogonal_step(pairs, holders, group["lr"])

    def _orthogonal_step(
        self, pairs: list[tuple[Any, Located]], holders: Holders, lr: float
    ) -> None:
        data = holders.data
        sends_a_part = not self.is_sharded and data.size > 1  # of what all of them hold
        for exchanged in rounds([each.weight for _, each in pairs], holders.everyone.size):
            ranks, indexes = zip(*exchanged, strict=True)
            flats, found = zip(*(pairs[index] for index in indexes), strict=True)
            parts = list(map(self._look_ahead, flats, found))
            if sends_a_part:
                parts = [_own_part(part, data) for part in parts]
            steps = _on_owners([located.weight for located in found], parts, ranks, holders)
            if sends_a_part:
                steps = _from_all(steps, data)
            for flat, located, step in zip(flats, found, steps, strict=True):
                size = lr * self._train.muon_scale * math.sqrt(max(located.weight.matrix_shape))
                flat.view(-1)[located.span].sub_(step[: located.length].to(flat), alpha=size)

    def _look_ahead(self, flat: Any, located: Located) -> Tensor:
        """This worker's part of a weight's momentum, with Nesterov's look ahead."""
        grad, mean = (x.view(-1)[located.span] for x in (flat.grad, self.state[flat]["exp_avg"]))
        return grad.lerp(mean, self._train.muon_momentum).to(self.device)


def _own_part(values: Tensor, data: MeshAxis) -> Tensor:
    padded = padded_to(values, data.size * math.ceil(len(values) / data.size))
    return padded.view(data.size, -1)[data.rank]


def _from_all(parts: list[Tensor], data: MeshAxis) -> list[Tensor]:
    own = torch.cat(parts)
    rows = own.new_empty(data.size, len(own))
    deepspeed.comm.allgather_fn(rows.view(-1), own, data.group)
    return [columns.flatten() for columns in rows.split([len(part) for part in parts], 1)]


def rounds(weights: Sequence[Weight], workers: int) -> list[list[tuple[int, int]]]:
    """The weights that are exchanged together, each as its owner's rank and its index.

    All owners get about the same arithmetic to do.
    """

    def cost(index: int) -> int:
        return weights[index].size * min(weights[index].matrix_shape)

    loads = [(0, rank) for rank in range(workers)]
    values = [0] * workers
    found: dict[int, list[tuple[int, int]]] = {}
    for index in sorted(range(len(weights)), key=cost, reverse=True):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + cost(index), owner))
        found.setdefault(values[owner] // _ROUND_VALUES, []).append((owner, index))
        values[owner] += min(weights[index].size, _ROUND_VALUES)
    return [sorted(found[number]) for number in sorted(found)]


def _on_owners(
    weights: Sequence[Weight], parts: Sequence[Tensor], owners: Sequence[int], holders: Holders
) -> list[Tensor]:
    """Have the `owners`, whose ranks must not fall, orthogonalise weights that lie in `parts`."""
    rank, workers, group = holders.everyone
    if workers == 1:
        return _in_batches(weights, parts)
    sent = [0] * workers
    for owner, part in zip(owners, parts, strict=True):
        sent[owner] += len(part)
    own = [index for index, owner in enumerate(owners) if owner == rank]
    outgoing = torch.cat(list(parts))
    incoming = outgoing.new_empty(workers, sent[rank])
    received = [sent[rank]] * workers
    dist.all_to_all_single(incoming.view(-1), outgoing, received, sent, group)

    if own:
        columns = incoming.split([len(parts[index]) for index in own], 1)
        owned = [weights[index] for index in own]
        wholes = [_join(*pair, holders) for pair in zip(owned, columns, strict=True)]
        results = _in_batches(owned, wholes)
        for weight, result, column in zip(owned, results, columns, strict=True):
            _divide(weight, result, column, holders)
    dist.all_to_all_single(outgoing, incoming.view(-1), sent, received, group)
    return list(outgoing.split([len(part) for part in parts]))


def _in_batches(weights: Sequence[Weight], wholes: Sequence[Tensor]) -> list[Tensor]:
    """Each flat, whole weight, orthogonalised. Matrices of one shape go together."""
    by_shape: dict[tuple[int, int], list[int]] = {}
    for index, weight in enumerate(weights):
        by_shape.setdefault(weight.matrix_shape, []).append(index)
    results: dict[int, Tensor] = {}
    for shape, indexes in by_shape.items():
        batch = torch.cat([wholes[index] for index in indexes]).view(-1, *shape)
        flat = _orthogonalise(batch).flatten().split([len(wholes[index]) for index in indexes])
        results |= zip(indexes, flat, strict=True)
    return [results[index] for index in range(len(weights))]


def _join(weight: Weight, columns: Tensor, holders: Holders) -> Tensor:
    """Every worker's part, as [workers, length], to the flat, whole weight."""
    count = holders.tensor.size if weight.is_split else 1
    by_slice = columns.unflatten(0, (holders.data.size, -1)).transpose(0, 1)[:count].flatten(1)
    by_slice = by_slice[:, : weight.size // count]
    return by_slice.unflatten(1, (weight.periods, -1)).transpose(0, 1).flatten()


def _divide(weight: Weight, whole: Tensor, columns: Tensor, holders: Holders) -> None:
    """The reverse of `_join`, into `columns`."""
    count = holders.tensor.size if weight.is_split else 1
    by_slice = whole.view(weight.periods, count, -1).transpose(0, 1).flatten(1)
    by_slice = padded_to(by_slice, holders.data.size * columns.shape[1])
    by_worker = by_slice.unflatten(1, (holders.data.size, -1)).transpose(0, 1)
    columns.unflatten(0, (holders.data.size, -1)).copy_(by_worker)
