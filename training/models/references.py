"""Lets ZeRO 3 free a layer's weights between the forward and the backward pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def saved_by_reference(weights: Iterable[Tensor]) -> Iterator[None]:
    """Within this block, autograd saves a view of a weight as its place in that weight.

    ZeRO 3 frees a weight by swapping its data, but a view would keep the old data alive. A compiled
    block saves such views.
    """
    freed = {w.untyped_storage(): w for w in weights if not getattr(w, "ds_persist", True)}
    if not freed:
        yield
        return

    def pack(saved: Tensor) -> Any:
        weight = freed.get(saved.untyped_storage())
        if weight is None:
            return saved.detach()
        return weight, saved.size(), saved.stride(), saved.storage_offset()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        weight, *place = packed
        return weight.data.as_strided(*place)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    freed.clear()  # autograd keeps `pack`, which would keep the data
