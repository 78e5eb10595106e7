"""A model's work on many batches, in this process or spread over workers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from training.architecture import Architecture
from training.inference.load import on_device
from training.models.transformer import Transformer

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Does what `map` does, which is one."""


@dataclass(frozen=True)
class OnModel:
    """A function of a model and a batch, as a function of the batch that a worker can be sent."""

    model: Transformer
    function: Callable[[Transformer, Any], Any]

    def __call__(self, batch: Any) -> Any:
        with torch.no_grad():
            return self.function(self.model, batch)

    def __reduce__(self) -> tuple[Any, ...]:
        """The weights travel as arrays, and go to the device that the receiver has."""
        weights = {name: w.detach().cpu().numpy() for name, w in self.model.named_parameters()}
        return _received, (self.model.arch, weights, self.function)


def _received(
    arch: Architecture, weights: dict[str, np.ndarray], function: Callable[..., Any]
) -> OnModel:
    own = {name: weight.copy() for name, weight in weights.items()}  # Ray's are read-only
    return OnModel(on_device(arch, own), function)
