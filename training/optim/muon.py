"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for the other weights.

DeepSpeed's and PyTorch's optimizers need whole matrices, or keep state that ZeRO does not shard.
Here the momentum is sharded like Adam's, and the workers join the parts of a split matrix.
"""

import inspect
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.muon.original_muon import zeropower_via_gram_newtonschulz
from torch import Tensor
from torch.optim.adamw import adamw

from training.optim.matrices import Matrix, MatrixOptimizer
from training.settings import TrainSettings

# DeepSpeed wraps this in `torch.compile`, which would take longer than a small run.
_orthogonalise = inspect.unwrap(zeropower_via_gram_newtonschulz)
_ITERATIONS = 5
_BATCH_VALUES = 1 << 26


class Muon(MatrixOptimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], train: TrainSettings) -> None:
        super().__init__(groups, {"lr": train.lr})
        self._train = train

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            update = self._muon if group["orthogonal"] else self._adamw
            if weights:
                update(weights, group)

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

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        beta = self._train.muon_momentum
        for weight in weights:
            self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - beta)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        for batch in self._batches(weights):
            first = batch[0][1]
            whole = torch.zeros(len(batch), math.prod(first.shape), device=self.device)
            for row, (weight, matrix) in zip(whole, batch, strict=True):
                flats = weight.grad, self.state[weight]["exp_avg"]
                grad, mean = (flat.view(-1)[matrix.span] for flat in flats)
                _own(row, matrix).copy_(grad.lerp(mean, beta))  # Nesterov's look ahead
            if first.split:
                dist.all_reduce(whole)
            steps = _orthogonalise(whole.unflatten(1, first.shape), _ITERATIONS).flatten(1)
            size = group["lr"] * self._train.muon_scale * math.sqrt(max(first.shape))
            for row, (weight, matrix) in zip(steps, batch, strict=True):
                weight.view(-1)[matrix.span].sub_(_own(row, matrix).to(weight), alpha=size)

    def _batches(self, weights: list[Any]) -> Iterator[list[tuple[Any, Matrix]]]:
        """Matrices of one shape: those that this worker has whole, or those that are split."""
        kinds: dict[tuple[bool, tuple[int, ...]], list[tuple[Any, Matrix]]] = {}
        for weight in weights:
            for matrix in self.matrices[weight]:
                if matrix.split or matrix.span.start < matrix.span.stop:
                    kinds.setdefault((matrix.split, matrix.shape), []).append((weight, matrix))
        for (_, shape), alike in sorted(kinds.items(), key=lambda kind: kind[0]):
            count = max(1, _BATCH_VALUES // math.prod(shape))
            yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _own(flat: Tensor, matrix: Matrix) -> Tensor:
    return flat[matrix.start : matrix.start + matrix.span.stop - matrix.span.start]
