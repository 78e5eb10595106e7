"""A run's `init/` folder: the model that it started from, so that it needs the original no more."""

from dataclasses import asdict

import numpy as np

from data_prep import storage
from data_prep.secrets import hidden
from training import checkpoint
from training.checkpoint import Checkpoint
from training.models.architecture import Architecture

VERSION = 1
_NAME = "architecture.json"


def store(folder: str, source: str, arch: Architecture, weights: dict[str, np.ndarray]) -> None:
    storage.remove(storage.join(folder, _NAME))
    storage.remove(folder)
    where = checkpoint.folder_of(folder, 0)
    flat = {f"{name}/weight": (0, weight.ravel()) for name, weight in weights.items()}
    pieces = checkpoint.merge([checkpoint.stage_pieces(where, 0, flat)()])
    shapes = {name: list(weight.shape) for name, weight in weights.items()}
    Checkpoint(where, 0, 0, 0, {}, "", shapes, pieces).commit()
    description = {"version": VERSION, "source": hidden(source), "architecture": asdict(arch)}
    storage.write_json(storage.join(folder, _NAME), description)


def architecture(folder: str, source: str | None = None) -> Architecture | None:
    """That of a finished folder; if a `source` is given, only one made from that."""
    if not storage.exists(url := storage.join(folder, _NAME)):
        return None
    stored = storage.read_json(url)
    storage.check_version(url, stored, VERSION)
    return (
        Architecture(**stored["architecture"])
        if not source or hidden(source) == stored["source"]
        else None
    )
