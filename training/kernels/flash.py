"""Flash attention with a window, with padding, or within documents.

PyTorch's public function takes these only as a dense mask, and then uses a slower kernel. Its flash
kernel itself takes them all, and unlike FlexAttention it has dropout.
"""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import attention as versions

IS_AVAILABLE = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
_WIDEST_HEAD = 128
"""With dropout, some GPUs lack the backward pass of wider ones."""


class Documents(NamedTuple):
    """The documents in a batch's rows. Padding counts as a document of its own."""

    numbers: Tensor
    """[batch, length]: the document that each token is in."""
    starts: Tensor
    """Where each starts in the flattened batch, and then the batch's end."""
    longest: Tensor
    """Any vector as long as the longest, for which the kernel starts threads in each document.

    The host knows a size without waiting, and a compiled block can take one that varies.
    """

    def mark_sizes_dynamic(self) -> None:
        """Let one compiled block serve all batches. No kernel but the flash one sees these."""
        for vector in self.starts, self.longest:
            torch._dynamo.maybe_mark_dynamic(vector, 0)


def choose_version(may_drop_out: bool) -> None:
    """Have PyTorch's flash operators run FlashAttention 3, where it is installed and can serve.

    It has no dropout, and the choice holds for the whole process.
    """
    if not _has_version_3():
        return
    is_active = versions.current_flash_attention_impl() == "FA3"
    if is_active and may_drop_out:
        versions.restore_flash_attention_impl()
    elif not (is_active or may_drop_out):
        versions.activate_flash_attention_impl("FA3")


@cache
def _has_version_3() -> bool:
    is_hopper = IS_AVAILABLE and torch.cuda.get_device_capability()[0] == 9
    if not (is_hopper and find_spec("flash_attn_interface")):
        return False
    try:
        versions.activate_flash_attention_impl("FA3")
    except (ImportError, OSError, RuntimeError) as error:  # it was built for another PyTorch
        warnings.warn(f"FlashAttention 3 does not load, so version 2 runs: {error}", stacklevel=1)
        return False
    return True


def takes(q: Tensor) -> bool:
    """Whether the kernel can serve for these [batch, heads, length, width] queries."""
    is_half = q.dtype in (torch.bfloat16, torch.float16)
    fits = q.shape[3] <= _WIDEST_HEAD and q.shape[3] % 8 == 0
    return IS_AVAILABLE and not q.is_cpu and is_half and fits


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    p: float,
    window: int | None = None,
    documents: Documents | None = None,
) -> Tensor:
    """Attention within each of the `documents`.

    Without those, it ends at each row's padding, where [batch, 1, 1, keys] `mask` is false. The
    kernel takes sequences laid end to end, and a row is then two of them: its text and its padding.
    So no shape depends on the lengths, and the host need not wait to learn them.
    """
    batch, queries, keys = len(q), q.shape[2], k.shape[2]
    starts = key_starts = None
    longest = queries, keys
    if documents:
        starts = key_starts = documents.starts
        longest = documents.longest.shape[0], documents.longest.shape[0]
    elif mask is not None:
        borders = torch.arange(2 * batch + 1, device=q.device)
        key_starts = borders // 2 * keys
        key_starts[1::2] += mask.flatten(1).sum(1)
        starts = key_starts = key_starts.int()
        if not window:  # the queries may be other tokens than the keys, so all go with the text
            starts = ((borders + 1) // 2 * queries).int()
    by_token = [x.transpose(1, 2) for x in (q, k, v)]
    if starts is not None:
        by_token = [x.flatten(0, 1) for x in by_token]
    sides = {}
    if window:
        sides = {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
    heads, *_ = torch.ops.aten._flash_attention_forward(
        *by_token, starts, key_starts, *longest, p, causal, False, **sides
    )
    return (heads if starts is None else heads.unflatten(0, (batch, queries))).transpose(1, 2)
