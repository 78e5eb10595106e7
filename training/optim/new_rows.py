"""Larger steps for the rows that an extended vocabulary has added to a trained model's tables.

Only those rows take them. At the same rate, the old rows would lose more than the new ones gain.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_FACTOR = 30
_HIGHEST_RATE = 5e-3
"""About the most that tables are pretrained with."""


def speed_up(optimizer: torch.optim.Optimizer, values: Iterable[Tensor], peak_lr: float) -> None:
    """Stretch each step of these views of the optimizer's weights, as a higher rate would."""
    factor = max(1, min(_FACTOR, _HIGHEST_RATE / peak_lr)) if peak_lr else 1
    views, before = list(values), list[Tensor]()

    def remember(*_: Any) -> None:
        before[:] = [view.clone() for view in views]

    def stretch(*_: Any) -> None:
        for view in views:
            view.lerp_(before.pop(0), 1 - factor)

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(stretch)
