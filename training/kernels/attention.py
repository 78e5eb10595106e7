"""Attention: PyTorch's fused kernel, but plain products where its CPU version falls short."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels import flash
from training.kernels.dropout import keep_mask
from training.parallel.tensor import ALONE, TensorGroup
from training.perf.memory import holds_scores

_QUERY_CHUNK = 128


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    p: float,
    window: int | None = None,
    group: TensorGroup = ALONE,
) -> Tensor:
    """[batch, heads, length, width] each.

    `mask` is false at the padding that ends a row of keys, or is added to the scores. Causal
    attention takes none, and may be limited to the last `window` keys.
    """
    length = q.shape[2]
    if flash.takes(q) and window and window < length:
        return flash.windowed(q, k, v, p, window)
    if flash.takes(q) and mask is not None and not mask.is_floating_point():
        return flash.padded(q, k, v, p, mask)
    learns_in_bf16 = q.requires_grad and q.dtype == torch.bfloat16
    if not holds_scores(q.device.type, p, learns_in_bf16, k.shape[2]):
        if window and window < length:
            mask, causal = _band(length, window, q.device), False
        return F.scaled_dot_product_attention(q, k, v, mask, p, causal)
    q, k, v = (q * q.shape[-1] ** -0.5).contiguous(), k.contiguous(), v.contiguous()
    if not causal:
        return _plain(q, k, v, mask, p, group)
    # A chunk of queries needs no key after its own last, which saves up to half of the work.
    band = _band(length, window or length, q.device)
    parts = []
    for index, queries in enumerate(q.split(_QUERY_CHUNK, 2)):
        start, end = index * _QUERY_CHUNK, (index + 1) * _QUERY_CHUNK
        keys = slice(max(0, start + 1 - (window or length)), end)
        visible = band[start:end, keys]
        parts.append(_plain(queries, k[:, :, keys], v[:, :, keys], visible, p, group))
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]


def _band(length: int, window: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


def _plain(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, group: TensorGroup
) -> Tensor:
    scores = q @ k.mT  # [batch, heads, queries, keys]
    if mask is not None:
        scores += mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    if not p:
        return scores.softmax(-1) @ v
    keep, scale = keep_mask(scores, p, group, axis=1)
    return (scores.softmax(-1) * keep) @ v * scale
