"""LAMB (You et al., 2020), with each matrix's norms taken over all workers' parts of it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Lamb(torch.optim.Optimizer):
    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})
        self.spans: dict[Tensor, list[tuple[int, slice]]] = {}
        """For each tensor whose steps are scaled: which matrix lies where in it."""
        self.matrices, self.sharded = 0, False

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    update = self._adam(weight, group)
                    if group["adaptive"]:
                        self._scale(update.view(-1), weight.view(-1), self.spans.get(weight, []))
                    weight.sub_(update, alpha=group["lr"])

    def _adam(self, weight: Any, group: dict[str, Any]) -> Tensor:
        state, (beta1, beta2) = self.state[weight], group["betas"]
        step = state["step"].add_(1)
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(weight.grad, weight.grad, value=1 - beta2)
        update = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
        torch.div(mean, update, out=update).div_(1 - beta1**step)
        return update.add_(weight, alpha=group["weight_decay"])

    def _scale(self, update: Tensor, weight: Tensor, spans: list[tuple[int, slice]]) -> None:
        """Make each matrix's update as long as the matrix."""
        squares = weight.new_zeros(2, self.matrices)
        for matrix, span in spans:
            squares[0, matrix] = weight[span].dot(weight[span])
            squares[1, matrix] = update[span].dot(update[span])
        if self.sharded:
            dist.all_reduce(squares)
        trust = torch.where(squares.amin(0) > 0, (squares[0] / squares[1]).sqrt(), 1)
        for matrix, span in spans:
            update[span] *= trust[matrix]
