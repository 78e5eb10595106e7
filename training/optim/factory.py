"""Makes the optimizer that a recipe names, with its parameter groups. LAMB is here too."""

from collections.abc import Container
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training.model.base import Model
from training.optim.matrices import Located, MatrixOptimizer
from training.optim.muon import Muon
from training.settings import TrainSettings


def make_optimizer(
    model: Model, train: TrainSettings, frozen_at_first: Container[str]
) -> torch.optim.Optimizer:
    """A group may be `exempt` from weight decay, `orthogonal` for Muon, and frozen until `late`."""
    kinds: dict[tuple[bool, bool, bool], list[nn.Parameter]] = {}
    for name, parameter in model.stored_weights().items():
        role = model.arch.weights[name].optimizer
        orthogonal = train.optimizer == "muon" and role == "matrix"
        kind = role == "vector", orthogonal, name in frozen_at_first
        kinds.setdefault(kind, []).append(parameter)
    groups: list[dict[str, Any]] = []
    for (exempt, orthogonal, late), weights in sorted(kinds.items()):
        marks = {"exempt": exempt, "orthogonal": orthogonal, "late": late}
        groups.append(
            {"params": weights, "weight_decay": 0.0 if exempt else train.weight_decay} | marks
        )
    if train.optimizer == "adamw":
        return torch.optim.AdamW(
            groups, train.lr, (train.beta1, train.beta2), train.eps, fused=True
        )
    return (Lamb if train.optimizer == "lamb" else Muon)(groups, train)


class Lamb(MatrixOptimizer):
    """LAMB (You et al., 2020), with each matrix's norms taken over all workers' parts of it."""

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            update = self._adam(weight).add_(weight, alpha=group["weight_decay"])
            if not group["exempt"]:
                self._scale(update.view(-1), weight.view(-1), self.located[weight])
            weight.sub_(update, alpha=group["lr"])

    def _adam(self, weight: Any) -> Tensor:
        state, beta1, beta2 = self.state[weight], self._train.beta1, self._train.beta2
        step = state["step"].add_(1)
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(weight.grad, weight.grad, value=1 - beta2)
        update = (square / (1 - beta2**step)).sqrt_().add_(self._train.eps)
        return torch.div(mean, update, out=update).div_(1 - beta1**step)

    def _scale(self, update: Tensor, weight: Tensor, weights: list[Located]) -> None:
        """Make each matrix's update as long as the matrix."""
        spans = [span for each in weights for span in each.matrices(self.mesh.tensor.size)]
        squares = torch.stack(
            [torch.stack([x[span].dot(x[span]) for span in spans]) for x in (weight, update)]
        )
        if self.is_sharded or self.mesh.tensor.size > 1:
            # What several workers hold counts as often in both norms.
            dist.all_reduce(squares, group=self.mesh.holders(weights[0].weight).everyone.group)
        trust = torch.where(squares.amin(0) > 0, (squares[0] / squares[1]).sqrt(), 1)
        for span, factor in zip(spans, trust, strict=True):
            update[span] *= factor
