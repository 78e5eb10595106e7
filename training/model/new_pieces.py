"""The first weights of the pieces that are added to a trained model's vocabulary."""

import numpy as np

from training.model.architecture import Architecture


def with_new_pieces(
    arch: Architecture, weights: dict[str, np.ndarray], replaced: dict[int, list[int]]
) -> dict[str, np.ndarray]:
    """Each new id gets the mean of the rows that it replaces, in every table of the vocabulary.

    A table may have spare rows, which the first new ids then take.
    """
    grown = dict(weights)
    for name, old in weights.items() if replaced else ():
        if not arch.weights[name].has_row_per_piece:
            continue
        table = np.empty((max(len(old), max(replaced) + 1), *old.shape[1:]), old.dtype)
        table[: len(old)], table[len(old) :] = old, old.mean(0)
        for index, parts in replaced.items():
            table[index] = table[parts].mean(0)
        grown[name] = table
    return grown
