"""The log-probability that a model gives to continuations of texts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from data_prep.objectives.base import Vocabulary
from training.job.train_job import Continuation
from training.kernels import machine
from training.model.architecture import Architecture
from training.model.foreign.architecture import ForeignArchitecture
from training.model.stack import Transformer
from training.tasks.base import Arrays, Inputs, at_positions, ids_and_mask, padded, token_mask

BATCH_TOKENS = 2048
_ROW_TOKENS = 192
"""Longer trees would share a little more, but cost more attention."""
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}


def batches(
    texts: Sequence[Continuation],
    vocabulary: Vocabulary,
    loss: str,
    arch: Architecture,
    tokens: int = BATCH_TOKENS,
) -> Iterator[Arrays]:
    """The texts in the form that suits a model which was trained with the loss of this name.

    Beside the model's inputs, a batch has the `positions` of the states that predict. For each of
    its `targets`, it has the index among those (`sources`) and that of the continuation (`owners`).
    """
    if loss == "causal_lm":  # only our own decoder takes trees
        return _as_trees(texts, not isinstance(arch, ForeignArchitecture), tokens)
    if loss == "permutation_lm":
        return _whole(texts, tokens)
    arranged = _masked_in_turn if loss == "masked_lm" else _source_and_target
    return arranged(texts, vocabulary, tokens)


def _states(model: Transformer, inputs: Inputs) -> Tensor:
    ids, mask = inputs["ids"], inputs.get("mask")
    if "ends" in inputs:
        return model.decode(ids, positions=inputs["depths"], mask=mask, branch_ends=inputs["ends"])
    if "wanted" in inputs:
        return model.encode(ids, None, None, inputs["wanted"])
    if "contexts" in inputs:
        read = inputs["contexts"]
        encoded = model.encode(ids, mask)[read]
        return model.decode(inputs["decoder_ids"], encoded, None if mask is None else mask[read])
    order = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)  # from left to right
    return model.permute(ids, order + 1, torch.zeros_like(ids), order, None, 1)[0]


def score(model: Transformer, inputs: Inputs) -> Tensor:
    """[targets, 2]: each one's log-probability, and 1 if another token is likelier."""
    logits = model.output(at_positions(_states(model, inputs), inputs))
    sources, targets = inputs["sources"], logits.own(inputs["targets"])
    logits = logits.ready()
    group = logits.group
    found = logits.hidden.new_zeros(len(targets), 2, dtype=torch.float32)
    size = max(1, _CHUNK_LOGITS[machine.kind(found.device)] // len(logits.weight))
    for start in range(0, len(logits.hidden), size):
        chunk = logits.of(slice(start, start + size)).float()
        is_here = (sources >= start) & (sources < start + size)
        rows, columns = sources[is_here] - start, targets[is_here]
        chosen = group.sum(chunk[rows, columns].where(columns >= 0, 0))
        highest = chunk.amax(-1)
        total = chunk.sub_(highest[:, None]).exp_().sum(-1).log() + highest
        if group.size > 1:
            highest, total = group.stack(highest).amax(0), group.stack(total).logsumexp(0)
        found[is_here] = torch.stack([chosen - total[rows], chosen < highest[rows]], 1)
    return found


def _by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """The indexes of rows, in batches that need no padding."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for length, same in groupby(order, lengths.__getitem__):
        indexes, size = list(same), max(1, tokens // length)
        yield from (indexes[start : start + size] for start in range(0, len(indexes), size))


def _masked_in_turn(
    texts: Sequence[Continuation], vocabulary: Vocabulary, tokens: int
) -> Iterator[Arrays]:
    """A row for each token but the end token, which gives the pseudo-log-likelihood."""
    assert vocabulary.mask is not None
    masks = [(n, at) for n, text in enumerate(texts) for at in range(text.start, len(text.ids) - 1)]
    for batch in _by_length([len(texts[owner].ids) for owner, _ in masks], tokens):
        owners, wanted = np.array([masks[index] for index in batch]).T.copy()
        ids = np.array([texts[owner].ids for owner in owners], np.int64)
        rows = np.arange(len(ids))
        targets = ids[rows, wanted]
        ids[rows, wanted] = vocabulary.mask
        scored = {"positions": rows, "sources": rows, "targets": targets, "owners": owners}
        yield scored | {"ids": ids, "wanted": wanted[:, None]}


def _whole(texts: Sequence[Continuation], tokens: int) -> Iterator[Arrays]:
    """A row for each text, in which a target is predicted at its own position."""
    for batch in _by_length([len(text.ids) for text in texts], tokens):
        ids = np.array([texts[owner].ids for owner in batch], np.int64)
        is_target = np.arange(ids.shape[1]) >= np.array([[texts[owner].start] for owner in batch])
        yield {
            "ids": ids,
            "positions": np.flatnonzero(is_target),
            "sources": np.arange(is_target.sum()),
            "targets": ids[is_target],
            "owners": np.repeat(batch, is_target.sum(1)),
        }


def _source_and_target(
    texts: Sequence[Continuation], vocabulary: Vocabulary, tokens: int
) -> Iterator[Arrays]:
    """A decoder row for each text. Its context is encoded once for all rows that share it."""
    order = sorted(range(len(texts)), key=lambda index: (texts[index].start, index))
    size = max(1, tokens // max((len(text.ids) for text in texts), default=1))
    for first in range(0, len(order), size):
        owners = order[first : first + size]
        batch = [texts[owner] for owner in owners]
        numbers: dict[tuple[int, ...], int] = {}
        read = [numbers.setdefault(tuple(ids[:start]), len(numbers)) for ids, start in batch]
        contexts = list(map(np.array, numbers))
        targets = [ids[start:] for ids, start in batch]
        width = max(1, *map(len, targets))
        shifted = [np.append(vocabulary.decoder_start, target)[: len(target)] for target in targets]
        is_target = token_mask(targets, len(batch), width)
        yield ids_and_mask(contexts, len(contexts), max(map(len, contexts)), 0) | {
            "contexts": np.array(read),
            "decoder_ids": padded(shifted, len(batch), width, 0),
            "positions": np.flatnonzero(is_target),
            "sources": np.arange(is_target.sum()),
            "targets": np.concatenate(targets).astype(np.int64),
            "owners": np.repeat(owners, is_target.sum(1)),
        }


@dataclass
class _Tree:
    """A row of texts as a prefix tree, so that a decoder computes a shared beginning only once.

    It holds its nodes in depth-first order. A node is then visible to those after it, up to the end
    of its branch, and its depth is its position.
    """

    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    """The nodes of the text that was added last."""
    scored: list[tuple[int, int, int]] = field(default_factory=list)
    """For each target: the node that predicts it, its token, and the number of its text."""

    def shared(self, given: list[int]) -> int:
        """The length of the beginning that these tokens share with the last text."""
        pairs = enumerate(zip(self.path, given, strict=False))
        differing = (depth for depth, (node, token) in pairs if self.ids[node] != token)
        return next(differing, min(len(self.path), len(given)))

    def add(self, tokens: list[int], start: int, owner: int) -> None:
        given = tokens[:-1]
        shared = self.shared(given)
        first = len(self.ids)
        self.ids += given[shared:]
        self.depths += range(shared, len(given))
        self.path[shared:] = range(first, len(self.ids))
        self.ends += [0] * (len(self.ids) - first)
        for node in self.path:
            self.ends[node] = len(self.ids)
        self.scored += [(self.path[at - 1], tokens[at], owner) for at in range(start, len(tokens))]


def _as_trees(texts: Sequence[Continuation], branches: bool, tokens: int) -> Iterator[Arrays]:
    """Without `branches` each row is one plain text, which any model can read."""
    batch: list[_Tree] = []
    for tree in _trees(texts, branches):
        width = max(len(each.ids) for each in (*batch, tree))
        if batch and (len(batch) + 1) * width > tokens:
            yield _tree_arrays(batch)
            batch = []
        batch.append(tree)
    if batch:
        yield _tree_arrays(batch)


def _trees(texts: Sequence[Continuation], branches: bool) -> Iterator[_Tree]:
    """Sorting puts the texts that begin alike side by side."""
    scored = (n for n, text in enumerate(texts) if text.start < len(text.ids))
    tree = _Tree()
    for tokens, owner in sorted((texts[n].ids.tolist(), n) for n in scored):
        shared = tree.shared(tokens[:-1])
        added = len(tokens) - 1 - shared
        is_full = len(tree.ids) + added > _ROW_TOKENS + shared * 4
        if tree.ids and (is_full if branches else shared < len(tree.ids)):
            yield tree
            tree = _Tree()
        tree.add(tokens, texts[owner].start, owner)
    if tree.ids:
        yield tree


def _tree_arrays(trees: list[_Tree]) -> Arrays:
    size, width = len(trees), max(len(tree.ids) for tree in trees)
    ids = [np.array(tree.ids) for tree in trees]
    ends = padded([np.array(tree.ends) for tree in trees], size, width, 0)
    scored = [np.add(tree.scored, [row * width, 0, 0]) for row, tree in enumerate(trees)]
    nodes, targets, owners = np.concatenate(scored).T.copy()
    positions, sources = np.unique(nodes, return_inverse=True)
    return {
        "ids": padded(ids, size, width, 0),
        "mask": token_mask(ids, size, width),
        "depths": padded([np.array(tree.depths) for tree in trees], size, width, 0),
        "ends": np.maximum(ends, np.arange(width) + 1),  # padding sees only itself
        "positions": positions,
        "sources": sources,
        "targets": targets,
        "owners": owners,
    }
