"""A run's `init/` or `teacher/` folder: a copy of a model, so that the original may go."""

import hashlib
import json
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from data_prep.io import ownership, storage
from data_prep.io.secrets import hidden_url
from training.checkpoint import checkpoints
from training.checkpoint.checkpoints import Checkpoint
from training.model.architecture import Architecture
from training.model.foreign.architecture import ForeignArchitecture

VERSION = 6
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


def store(
    folder: str,
    source: str,
    model: Described,
    weights: dict[str, np.ndarray],
    usage: dict[str, Any] | None = None,
    first_new_piece: int | None = None,
) -> None:
    FOLDER.begin(folder)
    checkpoints.write_weights(folder, 0, weights)
    description: dict[str, Any] = {"version": VERSION, "source": hidden_url(source)}
    description |= {
        "family": model.family,
        "architecture": asdict(model.arch),
        "usage": usage or {},
        "first_new_piece": first_new_piece,
    }
    storage.write_json(storage.join(folder, _NAME), description)
    FOLDER.finish(folder)


def describe(folder: str, source: str | None = None) -> Described | None:
    """The model in a finished folder. Given a `source`, None unless it was copied from that."""
    url = storage.join(folder, _NAME)
    if not storage.exists(url):
        return None
    stored = storage.read_json(url, newest=VERSION)
    FOLDER.check(folder)
    if source and hidden_url(source) != hidden_url(stored["source"]):
        return None
    kind = ForeignArchitecture if "config" in stored["architecture"] else Architecture
    return Described(stored.get("family", ""), kind.from_json(stored["architecture"]))


def usage(folder: str) -> dict[str, Any]:
    """The model's chat template and the like, which an export keeps. Version 2 has none."""
    return storage.read_json(storage.join(folder, _NAME)).get("usage", {})


def first_new_piece(folder: str) -> int | None:
    """The lowest id that `tokenizer.extend` added to the model, if there is one."""
    return storage.read_json(storage.join(folder, _NAME)).get("first_new_piece")


def digest(folder: str) -> str:
    """Tells the model from any other, wherever it was copied from."""
    shape = storage.read_json(storage.join(folder, _NAME))["architecture"]
    files = Checkpoint.open(folder, 0).worker_files  # a header has a checksum of the weights
    model = [shape, [(file.size, file.header_crc32) for file in files]]
    return hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()


def names(folder: str) -> list[str]:
    """The names of the stored weights."""
    return list(Checkpoint.open(folder, 0).shapes)


def weights(folder: str) -> dict[str, np.ndarray]:
    return Checkpoint.open(folder, 0).weights()
