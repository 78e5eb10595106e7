"""A penalty on distant keys, with which a model begins its training.

From random weights, a masked model takes thousands of steps to find a token's neighbours, and
learns only token frequencies until then. The penalty shows them to it, as ALiBi's does (Press et
al., 2022). A decoder with learned positions gains from it too. It then fades to nothing, so the
trained model is an ordinary one.
"""

import torch
from torch import Tensor

from training.parallel.tensor import TensorGroup

_FLATTEST = 1 / 16
"""The last head's slope. The first has 1, and those between fall by equal factors."""
_MOST = 30
"""A larger penalty would give weights so small that a CPU multiplies them slowly."""


def distance_penalty(
    offsets: Tensor, strength: float, heads: int, group: TensorGroup, matches: bool = False
) -> Tensor:
    """What to add to this worker's [batch, heads, queries, keys] scores.

    `offsets` is [batch, 1, queries, keys]: each query's position less each key's. In a model that
    `matches` two texts, the last head and the first query, which gives the verdict, see all alike.
    """
    slopes = _FLATTEST ** torch.linspace(0, 1, heads, device=offsets.device)
    if matches:
        slopes[-1] = 0
        offsets = offsets * (torch.arange(offsets.shape[2], device=offsets.device) > 0)[:, None]
    own = slopes.chunk(group.size)[group.rank][:, None, None]
    return (offsets.abs() * (-strength * own)).clamp_(min=-_MOST)
