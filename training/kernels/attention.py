"""Attention: PyTorch's fused kernel, except on a CPU with dropout, which that kernel lacks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels.dropout import keep_mask

_QUERY_CHUNK = 128


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, p: float
) -> Tensor:
    """[batch, heads, length, width] each. `mask` is true where a query may see a key."""
    if not (p and q.is_cpu):
        return F.scaled_dot_product_attention(q, k, v, mask, p, causal)
    q, k, v = (q * q.shape[-1] ** -0.5).contiguous(), k.contiguous(), v.contiguous()
    if not causal:
        return _with_dropout(q, k, v, mask, p)
    # A chunk of queries needs no key after its own last, which saves up to half of the work.
    length = q.shape[2]
    earlier = torch.ones(length, length, dtype=torch.bool).tril()
    parts = []
    for index, queries in enumerate(q.split(_QUERY_CHUNK, 2)):
        start, end = index * _QUERY_CHUNK, (index + 1) * _QUERY_CHUNK
        seen = earlier[start:end, :end]
        parts.append(_with_dropout(queries, k[:, :, :end], v[:, :, :end], seen, p))
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]


def _with_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    scores = q @ k.mT  # [batch, heads, queries, keys]
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf).to(scores.dtype)
    keep, scale = keep_mask(scores, p)
    return (scores.softmax(-1) * keep) @ v * scale
