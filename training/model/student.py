"""A student's shape and first weights, from its teacher's. It needs no torch."""

from collections import defaultdict
from dataclasses import replace
from typing import Literal

import numpy as np

from training.model.architecture import Architecture, Stack
from training.model.foreign.architecture import ForeignArchitecture
from training.model.pruning import Arrays, can_prune
from training.settings import DistillSettings

_WIDTHS = (
    *("hidden", "heads", "query_width", "key_width", "ffn", "experts", "gated"),
    *("embedding", "share"),
)


def like_teacher(student: Architecture, teacher: Architecture) -> Architecture:
    """A family's usual architecture, with what the teacher's weights and tokenizer fix."""
    if isinstance(teacher, ForeignArchitecture):
        return replace(student, vocab_size=teacher.vocab_size)
    has_its_routers = student.experts == teacher.experts and student.active_experts > 1
    return replace(
        student,
        vocab_size=teacher.vocab_size,
        decoder_layers=student.decoder_layers if teacher.decoder_layers else 0,
        activation=teacher.activation,
        normalizes_gates=(teacher if has_its_routers else student).normalizes_gates,
        local_rope_base=teacher.local_rope_base,
        buckets=teacher.buckets,
        max_distance=teacher.max_distance,
        mean_pooling=teacher.mean_pooling,
        position_offset=teacher.position_offset,
        source_layers=teacher.source_layers,
        source_vocab_size=teacher.source_vocab_size,
        eps=teacher.eps if student.segment_types == teacher.segment_types else student.eps,
    )


def chosen_layers(teacher: int, student: int) -> list[int]:
    """The teacher's layers that a student copies, spread evenly: of twelve, 0, 2, 4, 7, 9, 11."""
    return [int(layer + 0.5) for layer in np.linspace(0, teacher - 1, student)]


def _important_layers(
    teacher: Architecture, stack: Stack, importance: Arrays, count: int
) -> list[int]:
    """The first layer, which alone knows how to read the tokens, and the best of the others."""
    sums: dict[str, float] = defaultdict(float)
    for name, scores in importance.items():
        sums[teacher.weights[name].layer] += scores.sum()
    names = teacher.layer_names(stack)
    others = sorted(range(1, len(names)), key=lambda number: -sums[names[number]])
    return sorted([0, *others][:count])


def kept_layers(
    student: Architecture,
    teacher: Architecture,
    stack: Stack,
    lower: bool = False,
    importance: Arrays | None = None,
) -> list[int]:
    """The `lower` layers, or those of the greatest `importance`, or else the chosen ones.

    Where local layers have their own rotary base, it takes the nearest of each one's kind.
    """
    if lower:
        return list(range(student.stacks[stack]))
    chosen = chosen_layers(teacher.stacks[stack], student.stacks[stack])
    if importance:
        chosen = _important_layers(teacher, stack, importance, len(chosen))
    if not teacher.local_rope_base:
        return chosen

    def nearest(ours: int, near: int) -> int:
        def distance(theirs: int) -> tuple[bool, int]:
            return teacher.is_local(theirs) != student.is_local(ours), abs(theirs - near)

        return min(range(teacher.stacks[stack]), key=distance)

    return [nearest(ours, near) for ours, near in enumerate(chosen)]


def can_copy(student: Architecture, teacher: Architecture) -> bool:
    return all(getattr(student, key) == getattr(teacher, key) for key in _WIDTHS)


def start_of(
    student: Architecture, teacher: Architecture, settings: DistillSettings, resets: bool
) -> Literal["copied", "pruned", "random"]:
    """Where a student's first weights come from."""
    if resets:
        return "random"
    if isinstance(student, ForeignArchitecture) or isinstance(teacher, ForeignArchitecture):
        return "copied" if _is_part(student, teacher, settings.layers == "lower") else "random"
    if can_copy(student, teacher):
        is_choice = settings.layers == "important" and student.stacks != teacher.stacks
        return "pruned" if is_choice and can_prune(student, teacher) else "copied"
    return "pruned" if settings.narrower == "pruned" and can_prune(student, teacher) else "random"


def without_segments(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A BERT's weights with its first segment added to each position, which computes the same."""
    kept = {name: weight for name, weight in weights.items() if name != "segments"}
    return kept | {"encoder_positions": weights["encoder_positions"] + weights["segments"][0]}


def copied(
    student: Architecture,
    teacher: Architecture,
    weights: dict[str, np.ndarray],
    lower: bool = False,
    importance: Arrays | None = None,
) -> dict[str, np.ndarray]:
    """The student's first weights: each of the teacher's that it has a place for."""
    return {
        name: weights[source][tuple(map(slice, student.weights[name].shape))]
        for name, source in _sources(student, teacher, lower, importance).items()
        if source in weights
    }


def _sources(
    student: Architecture, teacher: Architecture, lower: bool, importance: Arrays | None = None
) -> dict[str, str]:
    """The name that each of the student's weights would have in the teacher."""
    layers = {"": ""}
    for stack in student.stacks:
        theirs = teacher.layer_names(stack)
        kept = (theirs[n] for n in kept_layers(student, teacher, stack, lower, importance))
        layers |= zip(student.layer_names(stack), kept, strict=True)
    return {n: layers[w.layer] + n.removeprefix(w.layer) for n, w in student.weights.items()}


def _is_part(student: Architecture, teacher: Architecture, lower: bool) -> bool:
    """Whether the teacher has each of the student's weights, in the same shape."""
    if any(layers > teacher.stacks.get(stack, 0) for stack, layers in student.stacks.items()):
        return False
    theirs, ours = teacher.shapes(), student.shapes()
    sources = _sources(student, teacher, lower).items()
    return student.heads == teacher.heads and all(theirs.get(b) == ours[a] for a, b in sources)
