"""Attention: PyTorch's fused kernel, but plain products where its CPU version falls short."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training.kernels import flash, long_causal
from training.kernels.dropout import keep_mask
from training.kernels.flash import Documents
from training.kernels.limits import holds_scores
from training.parallel.tensor import ALONE, TensorGroup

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
    documents: Documents | None = None,
) -> Tensor:
    """[batch, heads, length, width] each. Keys and values may have a divisor of the heads.

    `mask` is false at the padding that ends a row of keys, or is added to the scores. Causal
    attention takes only the latter. A query sees only keys that are less than `window` away, and
    that are in its own one of the `documents`.
    """
    window = window if window and window < q.shape[2] else None
    is_biased = mask is not None and mask.is_floating_point()
    if flash.takes(q) and not is_biased:
        if not (documents or window) and mask is None:
            return _fused(q, k, v, None, p, causal)
        return flash.attention(q, k, v, mask, causal, p, window, documents)

    learns_in_bf16 = q.requires_grad and q.dtype == torch.bfloat16
    learns_bias = mask is not None and mask.requires_grad
    is_plain = holds_scores(q.device.type, p, learns_in_bf16, k.shape[2], learns_bias)
    is_only_causal = causal and mask is None and not (window or documents)
    if q.is_cpu and learns_in_bf16 and is_only_causal and not is_plain:
        return long_causal.attention(q, k, v)
    if k.shape[1] != q.shape[1] and (is_plain or not q.is_cpu):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if is_plain:
        q, k, v = (q * q.shape[-1] ** -0.5).contiguous(), k.contiguous(), v.contiguous()
    if not (window or documents or (causal and (is_plain or is_biased))):
        return _plain(q, k, v, mask, p, group) if is_plain else _fused(q, k, v, mask, p, causal)

    # A chunk of queries needs no key that is out of its reach, which saves much of the work.
    length = q.shape[2]
    chunk, reach = _QUERY_CHUNK if q.is_cpu else length, window or length
    bias = _limited(mask, q, causal, reach, documents)
    parts = []
    for index, queries in enumerate(q.split(chunk, 2)):
        start, end = index * chunk, (index + 1) * chunk
        keys = slice(max(0, start + 1 - reach), end if causal else end + reach - 1)
        arguments = queries, k[:, :, keys], v[:, :, keys], bias[..., start:end, keys], p
        parts.append(_plain(*arguments, group) if is_plain else _fused(*arguments, False))
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]


def _limited(
    mask: Tensor | None, q: Tensor, causal: bool, reach: int, documents: Documents | None
) -> Tensor:
    """What to add to the [queries, keys] scores of a sequence that attends to itself."""
    visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device)
    visible = visible.tril(0 if causal else reach - 1).triu(1 - reach)
    if documents:
        visible = visible & (
            documents.numbers[:, None, :, None] == documents.numbers[:, None, None]
        )
    bias = q.new_zeros(()) if mask is None else _additive(mask).to(q.dtype)
    # Padding may see nothing but padding, and a softmax needs one finite score.
    return torch.where(visible, bias.clamp(min=torch.finfo(q.dtype).min / 2), -torch.inf)


def _additive(mask: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool) -> Tensor:
    is_grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, p, causal, enable_gqa=is_grouped)


def _plain(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, group: TensorGroup
) -> Tensor:
    scores = q @ k.mT  # [batch, heads, queries, keys]
    if mask is not None:
        scores += _additive(mask)
    if not p:
        return scores.softmax(-1) @ v
    keep, scale = keep_mask(scores, p, group, axis=1)
    return (scores.softmax(-1) * keep) @ v * scale
