"""Cuts a teacher down to a narrower student: its most important channels, heads and neurons.

A mixture's dense student gets the mean of the most important experts in each layer.

Importance comes as an array for each weight that ends a sublayer, of that weight's shape.
"""

from dataclasses import replace

import numpy as np

from training.model import attention
from training.model.architecture import Architecture
from training.model.spec import Axis

Arrays = dict[str, np.ndarray]
_UNCHANGED = ("head_width", "gated", "embedding", "share")


def can_prune(student: Architecture, teacher: Architecture) -> bool:
    """Whether each part of the student is a part of the teacher."""
    ours, theirs = _groups(student), _groups(teacher)
    return (
        not teacher.relative
        and all(getattr(student, key) == getattr(teacher, key) for key in _UNCHANGED)
        and student.hidden <= teacher.hidden
        and student.experts in (0, teacher.experts)
        and student.ffn <= teacher.ffn * (1 if student.experts else teacher.experts or 1)
        and ours <= theirs
        and student.heads // ours <= teacher.heads // theirs
    )


def _groups(arch: Architecture) -> int:
    return arch.kv_heads or arch.heads


def pruned(
    student: Architecture, teacher: Architecture, weights: Arrays, importance: Arrays
) -> Arrays:
    """All of the teacher's layers at the student's width.

    `projection_weight` puts each kept channel back in its place among the teacher's.
    """
    if teacher.experts and not student.experts:
        teacher, weights, importance = _as_dense(teacher, student.ffn, weights, importance)
    declared = teacher.weights
    by_channel = (each.sum(-1).reshape(-1, teacher.hidden) for each in importance.values())
    channels = _best(np.sum([each.sum(0) for each in by_channel], 0), student.hidden)
    inner = {declared[name].sublayer: each.sum(-2) for name, each in importance.items()}
    for stack in teacher.stacks if teacher.buckets else ():  # its layers share the heads' biases
        sharing = [f"{layer}.self" for layer in teacher.layer_names(stack)]
        inner |= dict.fromkeys(sharing, np.sum([inner[name] for name in sharing], 0))

    def kept(axis: Axis, sublayer: str, expert: tuple[int, ...]) -> np.ndarray:
        if axis.name == "hidden":
            return channels
        if axis.name == "neurons":
            return _best(inner[sublayer][expert], student.ffn)
        heads, groups = _heads(student, teacher, inner[sublayer])
        if axis.name == "heads":
            return heads
        return _spans(heads if axis.name == "queries" else groups, teacher.head_width)

    def narrowed(name: str, *expert: int) -> np.ndarray:
        array, weight = weights[name][expert], declared[name]
        for number, axis in enumerate(weight.own_axes):
            if axis.name not in ("vocabulary", "embedding", "other"):
                firsts = axis.size * np.arange(axis.stacked)[:, None]
                array = array.take((firsts + kept(axis, weight.sublayer, expert)).ravel(), number)
        return array

    cut = {}
    for name in weights:
        experts = [narrowed(name, expert) for expert in range(declared[name].experts)]
        cut[name] = np.stack(experts) if experts else narrowed(name)
    if teacher.groups_queries and not student.groups_queries:
        cut = attention.ungrouped(cut, teacher.layer_names("decoder"))
    places = np.eye(teacher.hidden, dtype=np.float32)[:, channels]
    return cut | {"projection_weight": np.ascontiguousarray(places)}


def _as_dense(
    mixture: Architecture, neurons: int, weights: Arrays, importance: Arrays
) -> tuple[Architecture, Arrays, Arrays]:
    """A dense model with enough of each layer's best experts for so many neurons, side by side."""
    count = -(-neurons // mixture.ffn)
    dense = replace(mixture, ffn=count * mixture.ffn, experts=0, active_experts=0)
    weights = {name: array for name, array in weights.items() if name in dense.weights}
    importance = dict(importance)
    for layer in mixture.layer_names("decoder"):
        first, last = f"{layer}.ffn_gated_weight", f"{layer}.ffn_out_weight"
        best = _best(importance[last].sum((1, 2)), count)
        halves = weights[first][best].reshape(count, 2, mixture.ffn, -1)
        weights[first] = halves.swapaxes(0, 1).reshape(-1, mixture.hidden)
        weights[last] = np.concatenate(weights[last][best], 1) / count
        importance[last] = np.concatenate(importance[last][best], 1)
    return dense, weights, importance


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indexes of the highest scores, in their old order."""
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def _spans(indexes: np.ndarray, width: int) -> np.ndarray:
    return (indexes[:, None] * width + np.arange(width)).ravel()


def _heads(
    student: Architecture, teacher: Architecture, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The kept query heads, and the heads of keys and values that they use."""
    scores = columns.reshape(_groups(teacher), -1, teacher.head_width).sum(2)
    groups = _best(scores.sum(1), _groups(student))
    each = student.heads // len(groups)
    heads = [group * scores.shape[1] + _best(scores[group], each) for group in groups]
    return np.concatenate(heads), groups
