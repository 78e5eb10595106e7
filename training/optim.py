"""The optimizer and its learning rate."""

import math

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


def learning_rate(step: int, train: TrainSettings) -> float:
    """For steps counted from 1."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return train.lr * (train.final_lr_share + (1 - train.final_lr_share) * left[train.decay])
