"""Flash attention with a window or with padding.

PyTorch's public function takes these only as a dense mask, and then uses a slower kernel. Its flash
kernel itself takes both, and unlike FlexAttention it has dropout.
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


def windowed(q: Tensor, k: Tensor, v: Tensor, p: float, window: int) -> Tensor:
    """Causal attention in which a query sees `window` keys, its own being the last."""
    length = q.shape[2]
    by_token = (x.transpose(1, 2) for x in (q, k, v))
    options = {"window_size_left": window - 1, "window_size_right": 0}
    heads, *_ = torch.ops.aten._flash_attention_forward(
        *by_token, None, None, length, length, p, True, False, **options
    )
    return heads.transpose(1, 2)


def padded(q: Tensor, k: Tensor, v: Tensor, p: float, mask: Tensor) -> Tensor:
    """Attention to the keys before each row's padding, where [batch, 1, 1, keys] `mask` is false.

    The kernel takes sequences laid end to end. A row is two of them: its queries with its real
    keys, and no queries with its padding. So no shape depends on the lengths, and the host need not
    wait to learn them.
    """
    batch, _, queries, _ = q.shape
    keys = k.shape[2]
    halves = torch.arange(2 * batch + 1, device=q.device)
    query_starts = (halves + 1) // 2 * queries
    key_starts = halves // 2 * keys
    key_starts[1::2] += mask.flatten(1).sum(1)
    end_to_end = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    heads, *_ = torch.ops.aten._flash_attention_forward(
        *end_to_end, query_starts.int(), key_starts.int(), queries, keys, p, False, False
    )
    return heads.unflatten(0, (batch, queries)).transpose(1, 2)
