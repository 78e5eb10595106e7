"""The terms of distillation that compare the two models' layers. Each is a sum over tokens.

`tokens` is [batch, length], and false at padding.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_RELATION_WIDTH = 4


def hidden_loss(ours: list[Tensor], theirs: list[Tensor], tokens: Tensor) -> Tensor:
    """TinyBERT's mean squared error between the states at the same relative depth.

    Each state is normalised first, since those of a pre-norm model grow from layer to layer.
    """
    stride = (len(theirs) - 1) / (len(ours) - 1)
    errors = []
    for depth, state in enumerate(ours):
        target = theirs[int(depth * stride + 0.5)]
        errors.append((_normalised(state) - _normalised(target)).square().mean(-1))
    return (torch.stack(errors).mean(0) * tokens).sum()


def _normalised(states: Tensor) -> Tensor:
    return F.layer_norm(states.float(), states.shape[-1:])


def relation_loss(
    ours: list[Tensor], theirs: list[Tensor], tokens: Tensor, most_heads: int
) -> Tensor:
    """MiniLMv2's KL divergences of how queries relate to queries, and keys and values likewise."""
    heads = relation_heads([each.shape[-1] for each in (*ours, *theirs)], most_heads)
    total = tokens.new_zeros((), dtype=torch.float32)
    for student, teacher in zip(ours, theirs, strict=True):
        log_p = _relations(student, heads, tokens)
        log_q = _relations(teacher, heads, tokens)
        divergence = F.kl_div(log_p, log_q, reduction="none", log_target=True).sum(-1).mean(1)
        total = total + (divergence * tokens).sum()
    return total


def relation_heads(widths: list[int], most: int) -> int:
    """The most parts of equal size into which each of the widths can be cut."""
    most = min(most, max(1, min(widths) // _LEAST_RELATION_WIDTH))
    return max(heads for heads in range(1, most + 1) if math.gcd(*widths) % heads == 0)


def _relations(vectors: Tensor, heads: int, tokens: Tensor) -> Tensor:
    """[batch, length, width] to [batch, heads, length, length] log-probabilities."""
    parts = vectors.float().unflatten(-1, (heads, -1)).transpose(1, 2)
    scores = parts @ parts.mT / math.sqrt(parts.shape[-1])
    return scores.masked_fill(~tokens[:, None, None], -1e4).log_softmax(-1)
