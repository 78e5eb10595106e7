"""A student's shape and first weights, from its teacher's. It needs no torch."""

from dataclasses import replace

import numpy as np

from training.architecture import Architecture

_WIDTHS = ("hidden", "heads", "ffn")


def like_teacher(student: Architecture, teacher: Architecture) -> Architecture:
    """A family's usual architecture, with what the teacher's weights and tokenizer fix."""
    return replace(
        student,
        vocab_size=teacher.vocab_size,
        activation=teacher.activation,
        position_offset=teacher.position_offset,
        source_layers=teacher.source_layers,
        source_vocab_size=teacher.source_vocab_size,
        eps=teacher.eps if student.segment_types == teacher.segment_types else student.eps,
    )


def chosen_layers(teacher: int, student: int) -> list[int]:
    """The teacher's layers that a student copies, spread evenly: of twelve, 0, 2, 4, 7, 9, 11."""
    return [int(layer + 0.5) for layer in np.linspace(0, teacher - 1, student)]


def can_copy(student: Architecture, teacher: Architecture) -> bool:
    return all(getattr(student, key) == getattr(teacher, key) for key in _WIDTHS)


def copied(
    student: Architecture, teacher: Architecture, weights: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The student's first weights: each of the teacher's that it has a place for."""
    names = {name: name for name in student.outer_shapes()}
    for stack, layers in student.stacks.items():
        for ours, theirs in enumerate(chosen_layers(teacher.stacks[stack], layers)):
            for name in student.layer_shapes(stack):
                names[f"{stack}.{ours}.{name}"] = f"{stack}.{theirs}.{name}"
    shapes = student.shapes()
    return {
        ours: weights[theirs][: shapes[ours][0]]
        for ours, theirs in names.items()
        if theirs in weights
    }
