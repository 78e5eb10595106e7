"""A padded batch as a plain list of its tokens, so that only attention pays for the padding."""

from typing import NamedTuple

from torch import Tensor

_WORTH_IT = 0.95
"""A fuller batch would spend more on the copying than it saves."""


class Packing(NamedTuple):
    places: Tensor
    """Of the tokens, in the flattened batch."""
    shape: tuple[int, int]


def packing_of(mask: Tensor | None) -> Packing | None:
    """None on a GPU, for which counting the tokens would mean waiting."""
    if mask is None or not mask.is_cpu:
        return None
    places = mask.flatten().nonzero()[:, 0]
    shape = len(mask), mask.shape[1]
    return Packing(places, shape) if len(places) < _WORTH_IT * mask.numel() else None


def pack(x: Tensor, packing: Packing | None) -> Tensor:
    """[batch, length, width] to [tokens, width]."""
    return x.flatten(0, 1).index_select(0, packing.places) if packing else x


def unpack(x: Tensor, packing: Packing | None) -> Tensor:
    """The other way, with zeros for padding."""
    if not packing:
        return x
    flat = x.new_zeros(packing.shape[0] * packing.shape[1], x.shape[1])
    return flat.index_copy_(0, packing.places, x).unflatten(0, packing.shape)
