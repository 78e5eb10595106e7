"""T5's positions: each head adds a learnt bias to a score, by the range that the distance is in."""

import math

import torch
from torch import Tensor


def bucket_bias(table: Tensor, queries: int, keys: int, causal: bool, max_distance: int) -> Tensor:
    """[1, heads, queries, keys] from a [heads, buckets] table. The queries are the last keys.

    A causal bias also hides the later keys.
    """
    offsets = torch.arange(1 - keys, queries, device=table.device)  # a key's place less a query's
    buckets = table.shape[1]
    if causal:
        chosen = _bucket((-offsets).clamp(min=0), buckets, max_distance)
    else:
        chosen = _bucket(offsets.abs(), buckets // 2, max_distance) + (offsets > 0) * (buckets // 2)
    by_offset = table.float().index_select(1, chosen)
    if causal:
        by_offset = by_offset.masked_fill(offsets > 0, -torch.inf)
    return by_offset.unfold(1, keys, 1).flip(1)[None].contiguous()


def _bucket(distances: Tensor, buckets: int, max_distance: int) -> Tensor:
    """Half of the buckets hold one distance each, and the others grow by equal factors."""
    exact = buckets // 2
    share = (distances.clamp(min=exact) / exact).log() / math.log(max_distance / exact)
    far = (exact + (share * (buckets - exact)).long()).clamp(max=buckets - 1)
    return torch.where(distances < exact, distances, far)
