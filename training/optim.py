"""The optimizer."""

import torch
from torch import nn

from training.lamb import Lamb
from training.models.architecture import is_norm_or_bias
from training.settings import TrainSettings


def make_optimizer(model: nn.Module, train: TrainSettings) -> torch.optim.Optimizer:
    named = dict(model.named_parameters())
    groups = [
        {"params": [p for name, p in named.items() if is_norm_or_bias(name) == exempt]}
        | {"weight_decay": 0.0 if exempt else train.weight_decay, "adaptive": not exempt}
        for exempt in (False, True)
    ]
    betas = train.beta1, train.beta2
    if train.optimizer == "lamb":
        return Lamb(groups, train.lr, betas, train.eps)
    return torch.optim.AdamW(groups, train.lr, betas, train.eps, fused=True)
