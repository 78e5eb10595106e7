"""Flash attention with a window, with padding, or within documents.

PyTorch's public function takes these only as a dense mask, and then uses a slower kernel. Its flash
kernel itself takes them all, and unlike FlexAttention it has dropout.
"""

import torch
from torch import Tensor

from training.kernels import machine

IS_AVAILABLE = machine.has_flash_attention()
_WIDEST_HEAD = 128
"""With dropout, some GPUs lack the backward pass of wider ones."""


def takes(q: Tensor) -> bool:
    """Whether the kernel can serve for these [batch, heads, length, width] queries."""
    is_half = q.dtype in (torch.bfloat16, torch.float16)
    fits = q.shape[3] <= _WIDEST_HEAD and q.shape[3] % 8 == 0
    return IS_AVAILABLE and not q.is_cpu and is_half and fits


def windowed(
    q: Tensor, k: Tensor, v: Tensor, p: float, mask: Tensor | None, causal: bool, window: int
) -> Tensor:
    """Attention to the keys that are less than `window` away, and before any padding."""
    length = q.shape[2]
    if mask is not None:
        return separate(q, k, v, p, _text_and_padding(mask), causal, window)
    by_token = (x.transpose(1, 2) for x in (q, k, v))
    heads, *_ = torch.ops.aten._flash_attention_forward(
        *by_token, None, None, length, length, p, causal, False, **_sides(causal, window)
    )
    return heads.transpose(1, 2)


def separate(
    q: Tensor, k: Tensor, v: Tensor, p: float, starts: Tensor, causal: bool, window: int | None
) -> Tensor:
    """Attention within each of the sequences that begin at `starts` in the flattened batch."""
    batch, _, length, _ = q.shape
    end_to_end = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    heads, *_ = torch.ops.aten._flash_attention_forward(
        *end_to_end, starts, starts, length, length, p, causal, False, **_sides(causal, window)
    )
    return heads.unflatten(0, (batch, length)).transpose(1, 2)


def padded(q: Tensor, k: Tensor, v: Tensor, p: float, mask: Tensor) -> Tensor:
    """Attention to the keys before each row's padding, where [batch, 1, 1, keys] `mask` is false.

    The kernel takes sequences laid end to end. A row is two of them: its queries with its real
    keys, and no queries with its padding. So no shape depends on the lengths, and the host need not
    wait to learn them.
    """
    batch, _, queries, _ = q.shape
    keys = k.shape[2]
    query_starts = (torch.arange(2 * batch + 1, device=q.device) + 1) // 2 * queries
    end_to_end = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    heads, *_ = torch.ops.aten._flash_attention_forward(
        *end_to_end, query_starts.int(), _text_and_padding(mask), queries, keys, p, False, False
    )
    return heads.unflatten(0, (batch, queries)).transpose(1, 2)


def _text_and_padding(mask: Tensor) -> Tensor:
    """Where each row's text and its padding start in the flattened batch, and where that ends."""
    starts = torch.arange(2 * len(mask) + 1, device=mask.device) // 2 * mask.shape[-1]
    starts[1::2] += mask.flatten(1).sum(1)
    return starts.int()


def _sides(causal: bool, window: int | None) -> dict[str, int]:
    if not window:
        return {}
    return {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
