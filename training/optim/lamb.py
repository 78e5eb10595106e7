"""LAMB (You et al., 2020), with each matrix's norms taken over all workers' parts of it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from training.optim.matrices import Located, MatrixOptimizer


class Lamb(MatrixOptimizer):
    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    update = self._adam(weight, group)
                    if not group["exempt"]:
                        self._scale(update.view(-1), weight.view(-1), self.located[weight])
                    weight.sub_(update, alpha=group["lr"])

    def _adam(self, weight: Any, group: dict[str, Any]) -> Tensor:
        state = self.state[weight]
        beta1, beta2 = group["betas"]
        step = state["step"].add_(1)
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(weight.grad, weight.grad, value=1 - beta2)
        update = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
        torch.div(mean, update, out=update).div_(1 - beta1**step)
        return update.add_(weight, alpha=group["weight_decay"])

    def _scale(self, update: Tensor, weight: Tensor, weights: list[Located]) -> None:
        """Make each matrix's update as long as the matrix."""
        spans = [span for each in weights for span in each.matrices(self.mesh.tensor.size)]
        squares = torch.stack(
            [torch.stack([x[span].dot(x[span]) for span in spans]) for x in (weight, update)]
        )
        if self.is_sharded or self.mesh.tensor.size > 1:
            dist.all_reduce(squares)  # what several workers hold counts as often in both norms
        trust = torch.where(squares.amin(0) > 0, (squares[0] / squares[1]).sqrt(), 1)
        for span, factor in zip(spans, trust, strict=True):
            update[span] *= factor
