"""A teacher's distribution in 292 bytes: its most likely pieces, and a sample of the others.

The sampled pieces share the probability that the most likely ones leave. So a loss over these few
pieces, and its gradient, are unbiased estimates of those over the whole vocabulary.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TOP, SAMPLED = 32, 40
WORDS = TOP + SAMPLED + 1
"""The 32-bit words of one target: each piece with its log-probability, and then what is left."""
_LEAST_LOG = -32


class TopLogits(NamedTuple):
    """Each is [targets, TOP + SAMPLED]."""

    ids: Tensor
    log_q: Tensor
    """The teacher's log-probabilities, at the temperature."""
    weights: Tensor
    """The probability that each piece stands for. A target's add up to 1."""

    def of(self, rows: slice) -> "TopLogits":
        return TopLogits(*(each[rows] for each in self))


def _bits(pieces: int) -> tuple[int, float]:
    """A word's low bits that hold the id, and the log-probability of one unit in the others."""
    bits = max(10, (pieces - 1).bit_length())
    return bits, _LEAST_LOG / ((1 << 32 - bits) - 1)


def packed(logits: Tensor, temperature: float, offsets: Tensor) -> Tensor:
    """[targets, pieces] logits as [targets, WORDS] words. `offsets` are uniform in [0, 1)."""
    pieces = logits.shape[1]
    q = (logits if temperature == 1 else logits.float() / temperature).softmax(-1, torch.float32)
    if pieces < TOP:
        q = F.pad(q, (0, TOP - pieces))
    top, top_ids = q.topk(TOP, sorted=False)
    sums = q.scatter_(1, top_ids, 0).cumsum(1)
    rest = sums[:, -1:]
    # Evenly spaced draws vary far less than independent ones.
    draws = (torch.arange(1, SAMPLED + 1, device=q.device) - offsets[:, None]) / SAMPLED
    sampled_ids = torch.searchsorted(sums, draws * rest).clamp_(max=pieces - 1)
    log_q = torch.cat([top, q.gather(1, sampled_ids)], 1).log().clamp_(_LEAST_LOG, 0)
    ids = torch.cat([top_ids.clamp(max=pieces - 1), sampled_ids], 1)
    bits, unit = _bits(pieces)
    words = (log_q.double() / unit).round().long() << bits | ids
    return torch.cat([words.to(torch.int32), rest.contiguous().view(torch.int32)], 1)


def unpacked(words: Tensor, pieces: int) -> TopLogits:
    bits, unit = _bits(pieces)
    entries = words[:, :-1].long() & 0xFFFF_FFFF
    log_q = (entries >> bits) * unit
    rest = words[:, -1:].contiguous().view(torch.float32)
    weights = torch.cat([log_q[:, :TOP].exp(), (rest / SAMPLED).expand(-1, SAMPLED)], 1)
    return TopLogits(entries & (1 << bits) - 1, log_q, weights / weights.sum(1, keepdim=True))
