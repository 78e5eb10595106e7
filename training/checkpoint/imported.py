"""A run's `init/` or `teacher/` folder: a copy of a model, so that the original may go."""

from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from data_prep.io import ownership, storage
from data_prep.io.secrets import hidden
from training.architecture import Architecture
from training.checkpoint import checkpoints
from training.checkpoint.checkpoints import Checkpoint

VERSION = 2
_NAME = "architecture.json"
FOLDER = ownership.Folder(
    rf"architecture\.json|step-0{{8}}/({checkpoints.FILES})",
    lambda url: ownership.is_json_with(storage.join(url, _NAME), "version", "architecture"),
    _NAME,
)


class Described(NamedTuple):
    family: str
    """Empty in version 1."""
    arch: Architecture


def store(folder: str, source: str, model: Described, weights: dict[str, np.ndarray]) -> None:
    FOLDER.begin(folder)
    checkpoints.write_weights(folder, 0, weights)
    description = {"version": VERSION, "source": hidden(source), "family": model.family}
    storage.write_json(
        storage.join(folder, _NAME), description | {"architecture": asdict(model.arch)}
    )
    FOLDER.finish(folder)


def describe(folder: str, source: str | None = None) -> Described | None:
    """The model in a finished folder. Given a `source`, None unless it was copied from that."""
    url = storage.join(folder, _NAME)
    if not storage.exists(url):
        return None
    stored = storage.read_json(url)
    storage.check_version(url, stored, VERSION)
    FOLDER.check(folder)
    if source and hidden(source) != stored["source"]:
        return None
    return Described(stored.get("family", ""), Architecture.from_json(stored["architecture"]))


def names(folder: str) -> list[str]:
    """The names of the stored weights."""
    return list(Checkpoint.open(folder, 0).shapes)


def weights(folder: str) -> dict[str, np.ndarray]:
    return Checkpoint.open(folder, 0).weights()
