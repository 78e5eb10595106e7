"""XLNet's attention: relative positions and segments, over a memory and the current tokens.

Its two streams share all weights, so they travel as one list of queries, each with its own
position and its own row of the mask.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from training.model.attention import SelfAttention, join_heads
from training.model.spec import Axis, Tensors, Weight, Weights, project, vector

if TYPE_CHECKING:
    from torch import Tensor

    from training.model.architecture import Architecture
    from training.model.context import Context


class Relative(NamedTuple):
    """How [batch, queries] relate to [batch, keys]."""

    encodings: Tensor
    """[distances, hidden]"""
    distance: Tensor
    """[batch, 1, queries, keys]: a row of `encodings`."""
    other_segment: Tensor
    """[batch, 1, queries, keys]"""
    visible: Tensor
    """[batch, 1, queries, keys]"""
    penalty: Tensor | None = None
    """[batch, heads, queries, keys], to add to the scores."""

    def last(self, queries: int) -> Relative:
        parts: list[Any] = [part[:, :, -queries:] for part in self[1:] if part is not None]
        return Relative(self.encodings, *parts)


def relate(
    rank: Tensor, segments: Tensor, positions: Tensor, memory_len: int, hidden: int
) -> Relative:
    """Relate the content stream's [batch, length] queries, then the query stream's at `positions`.

    A token's `rank` is its turn in the order. Content sees its own turn; a query only earlier ones.
    """
    import torch

    batch, length = rank.shape
    here = torch.arange(length, device=rank.device)
    queries = torch.cat([here.expand(batch, -1), positions], 1)  # [batch, queries]
    turn = torch.cat([rank, rank.gather(1, positions) - 1], 1)
    keys = torch.arange(-memory_len, length, device=rank.device)

    def of_keys(values: Tensor) -> Tensor:  # all of the memory is in the first turn and segment
        return torch.cat([values.new_zeros(batch, memory_len), values], 1)[:, None, None]

    distances = torch.arange(1 - length, length + memory_len, device=rank.device)
    angles = distances[:, None] / 10000 ** (torch.arange(0, hidden, 2, device=rank.device) / hidden)
    return Relative(
        encodings=torch.cat([angles.sin(), angles.cos()], 1),
        distance=queries[:, None, :, None] - keys + (length - 1),
        other_segment=segments.gather(1, queries)[:, None, :, None] != of_keys(segments),
        visible=of_keys(rank) <= turn[:, None, :, None],
    )


class RelativeAttention(SelfAttention):
    def weights(self, arch: Architecture) -> Weights:
        width = Axis("other", arch.hidden)
        weights: Weights = {}
        for name, stacked in {"q": 1, "kv": 2, "r": 1}.items():
            weights |= self._first_projection(name, width._replace(stacked=stacked), arch, False)
        weights |= self._last_projection(width, arch, bias=False)
        weights |= {f"self_{by}_bias": vector(width) for by in ("content", "position", "segment")}
        return weights | {"self_segments": Weight((Axis("other", 2), width))}

    def inner(self, x: Tensor, weights: Tensors, context: Context) -> Tensor:
        import torch

        from training.kernels.attention import attention

        relative, heads = context.relative, context.arch.heads
        assert relative is not None
        assert context.keys is not None

        def split(x: Tensor) -> Tensor:
            return x.unflatten(-1, (heads, -1)).transpose(-2, -3)

        def biased(name: str) -> Tensor:
            return split(q + weights[f"self_{name}_bias"].to(q.dtype))

        q = project(x, weights, "self_q", context.fp8)
        k, v = map(split, project(context.keys, weights, "self_kv", context.fp8).chunk(2, -1))
        scale = k.shape[-1] ** -0.5
        # Never in FP8: its gradient is a sum over the batch, which each split would round apart.
        r = split(project(relative.encodings, weights, "self_r"))  # [heads, distances, width]
        by_distance = torch.einsum("bhqd,hrd->bhqr", biased("position"), r * scale)
        bias = by_distance.gather(3, relative.distance.expand(-1, heads, -1, -1))
        # Softmax ignores what is added to a whole row, so only the segments' difference counts.
        same, other = split(weights["self_segments"] * scale).unbind(1)  # [heads, width]
        bias = bias + (biased("segment") @ (other - same)[..., None]) * relative.other_segment
        if relative.penalty is not None:
            bias = bias + relative.penalty.to(bias.dtype)
        bias = bias.masked_fill(~relative.visible, torch.finfo(bias.dtype).min / 2)
        return join_heads(attention(biased("content"), k, v, bias, False, context.dropout), None)
