"""Causal attention over long rows on a CPU in bf16, where PyTorch's fused kernel is slow.

Like that kernel it keeps no scores: the backward pass computes each chunk's again.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK = 128


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[batch, heads, length, width] each. Keys and values may have a divisor of the heads."""
    return _attend(q * q.shape[-1] ** -0.5, k.contiguous(), v.contiguous())


# As operators, these two are hidden from the compiler, which would keep the scores after all.
@torch.library.custom_op("lacuna::long_causal", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _joined([weights @ v[:, :, : weights.shape[3]] for _, weights in _weights(q, k)], q)


@torch.library.custom_op("lacuna::long_causal_backward", mutates_args=())
def _gradients(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    of_q = []
    # Transposed, since a product whose large factor is on the right is the faster one.
    of_k, of_v = (x.new_zeros(x.mT.shape, dtype=torch.float32) for x in (k, v))
    for (queries, weights), of_out in zip(_weights(q, k), _chunks(gradient, k), strict=True):
        seen = weights.shape[3]
        of_weights = of_out @ v[:, :, :seen].mT
        of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
        of_q.append(of_scores @ k[:, :, :seen])
        of_k[..., :seen] += queries.mT.contiguous() @ of_scores
        of_v[..., :seen] += of_out.mT.contiguous() @ weights
    return _joined(of_q, q), of_k.to(k.dtype).mT.contiguous(), of_v.to(v.dtype).mT.contiguous()


_attend.register_fake(lambda q, k, v: q.new_empty(q.shape))
_gradients.register_fake(lambda _, *inputs: tuple(x.new_empty(x.shape) for x in inputs))
_attend.register_autograd(
    lambda ctx, gradient: _gradients(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _weights(q: Tensor, k: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk of queries, with its attention weights over the keys up to its end."""
    sharing = q.shape[1] // k.shape[1]
    future = q.new_full((_CHUNK, _CHUNK), -torch.inf).triu(1)
    for index, queries in enumerate(_chunks(q, k)):
        start, size = index * _CHUNK, queries.shape[2] // sharing
        scores = queries @ k[:, :, : start + size].mT
        scores[..., start:] += future[:size, :size].repeat(sharing, 1)
        yield queries, scores.softmax(-1)


def _chunks(x: Tensor, k: Tensor) -> Iterator[Tensor]:
    """Cut along the length, with the heads that share their keys one after another in it."""
    for chunk in x.split(_CHUNK, 2):
        yield chunk.reshape(*k.shape[:2], -1, x.shape[3])


def _joined(chunks: list[Tensor], q: Tensor) -> Tensor:
    by_head = [chunk.view(*q.shape[:2], -1, q.shape[3]) for chunk in chunks]
    return torch.cat(by_head, 2).contiguous()
