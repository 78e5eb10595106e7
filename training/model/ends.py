"""The two ends of a model: the embeddings before its layers, and the heads after them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from training.model.feedforward import activate
from training.model.spec import (
    Axis,
    Tensors,
    Weight,
    Weights,
    linear_weights,
    marked,
    norm_weights,
    normalize,
    project,
    vector,
)

if TYPE_CHECKING:
    from torch import Tensor

    from training.model.architecture import Architecture, Stack
    from training.parallel.tensor import TensorGroup


def _width(arch: Architecture) -> Axis:
    return Axis("embedding", arch.embedding) if arch.embedding else Axis("hidden", arch.hidden)


def token_weights(arch: Architecture) -> Weights:
    return {"tokens": Weight((Axis("vocabulary", arch.vocab_size), _width(arch)))}


def look_up(ids: Tensor, weights: Tensors, arch: Architecture, group: TensorGroup) -> Tensor:
    import torch.nn.functional as F

    # A sparse gradient is added into the output projection's, and needs no table of its own.
    is_sparse = ids.is_cpu and arch.tied and arch.predicts_tokens
    table = weights["tokens"]
    if group.size == 1:
        return F.embedding(ids, table, sparse=is_sparse)
    rows = ids - group.rank * len(table)
    is_own = (rows >= 0) & (rows < len(table))
    own = F.embedding(rows.where(is_own, 0), table, sparse=is_sparse)
    return group.sum(own.where(is_own[..., None], 0))


def stack_weights(arch: Architecture, stack: Stack) -> Weights:
    """What each stack has for itself: its positions and its norm."""
    weights = {}
    if arch.learns_positions:
        rows = Axis("other", arch.position_rows)
        weights[f"{stack}_positions"] = Weight((rows, _width(arch)), adapts_to_source=True)
    if arch.buckets:
        axes = Axis("heads", arch.heads), Axis("other", arch.buckets)
        weights[f"{stack}_buckets"] = Weight(axes, sublayer=f"{stack}.0.self")
    return weights | (norm_weights(f"{stack}_norm", _width(arch), arch) if arch.stack_norm else {})


def embedding_weights(arch: Architecture) -> Weights:
    width, weights = _width(arch), {}
    if arch.segment_types:
        weights["segments"] = Weight((Axis("other", arch.segment_types), width))
    if arch.embedding:
        weights |= linear_weights("embedding_up", width, Axis("hidden", arch.hidden), True)
    if arch.source_layers:
        rows = Axis("other", arch.source_vocab_size)
        weights["source_tokens"] = Weight((rows, width), part="source")
    if arch.relative:
        weights["query"] = Weight((width,))
    return weights


def embed(
    x: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    weights: Tensors,
    arch: Architecture,
    stack: Stack,
    p: float,
) -> Tensor:
    """A stack's input, from the vectors of its tokens."""
    import torch.nn.functional as F

    from training.kernels.dropout import dropout

    if arch.learns_positions:
        x = x + F.embedding(positions + arch.position_offset, weights[f"{stack}_positions"])
    if arch.segment_types:
        table = weights["segments"]
        x = x + (table[0] if segments is None else F.embedding(segments, table))
    if arch.stack_norm and not arch.pre_norm:
        x = normalize(x, weights, f"{stack}_norm", arch)
    x = dropout(x, p)
    return project(x, weights, "embedding_up") if arch.embedding else x


def head_weights(arch: Architecture) -> Weights:
    hidden, width = Axis("hidden", arch.hidden), _width(arch)
    vocabulary = Axis("vocabulary", arch.vocab_size)
    output: Weights = {}
    if arch.masked_head:
        output |= linear_weights("head", hidden, width, arch.biases)
        output |= norm_weights("head_norm", width, arch)
    if arch.predicts_tokens and (arch.masked_head or arch.relative):
        output["output_bias"] = vector(vocabulary)
    if arch.predicts_tokens and not arch.tied:
        output["output_tokens"] = Weight((vocabulary, width))
    weights = marked(output, part="output")
    if arch.pair_head or (arch.outputs and arch.head and arch.head.pooler):
        weights |= marked(linear_weights("pooler", hidden, hidden, True), part="pair")
    if arch.pair_head:
        weights |= marked(linear_weights("pair", hidden, Axis("other", 2), True), part="pair")
    if arch.head and arch.outputs:
        outputs = Axis("other", arch.outputs)
        weights |= marked(linear_weights("task", hidden, outputs, arch.head.bias), part="task")
    return weights | projection_weights(arch)


def projection_weights(arch: Architecture) -> Weights:
    """What maps a student's states to its teacher's width."""
    if not arch.projection:
        return {}
    hidden, theirs = Axis("hidden", arch.hidden), Axis("other", arch.projection)
    return linear_weights("projection", hidden, theirs, False)


def before_output(states: Tensor, weights: Tensors, arch: Architecture) -> Tensor:
    if not arch.masked_head:
        return states
    return normalize(activate(project(states, weights, "head"), arch), weights, "head_norm", arch)


def task_logits(states: Tensor, weights: Tensors, arch: Architecture, p: float) -> Tensor:
    from training.kernels.dropout import dropout

    assert arch.head
    states = before_output(states, weights, arch)
    if arch.head.pooler:
        states = getattr(project(states, weights, "pooler"), arch.head.pooler)()
    return project(dropout(states, p).to(weights["task_weight"].dtype), weights, "task").float()


def pair_logits(states: Tensor, weights: Tensors) -> Tensor:
    return project(project(states[:, 0], weights, "pooler").tanh(), weights, "pair")


def flops(arch: Architecture, predicted: float) -> float:
    """Those of both passes for each token, of which a share is `predicted`."""
    outputs = arch.outputs or arch.vocab_size + (arch.hidden if arch.masked_head else 0)
    return 6 * (predicted * _width(arch).size * outputs + (arch.embedding or 0) * arch.hidden)
