"""A MODEL as our own transformer in this process, with its tokenizer and objective."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from data_prep.io import storage
from data_prep.objectives.base import Objective
from data_prep.tokenizer import folder as tokenizers
from pipeline.recipe.files import STORED
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.export.importing import read_architecture, read_whole
from training.families import FAMILIES
from training.models.transformer import Transformer, with_weights


@dataclass
class Loaded:
    model: Transformer
    draft: tokenizers.Draft
    objective: Objective
    """The run's, or the family's own."""
    seq_len: int


def on_device(arch: Architecture, weights: dict[str, np.ndarray]) -> Transformer:
    return with_weights(arch, weights).to("cuda" if torch.cuda.is_available() else "cpu")


def model_of(name: str, family: str, arch: Architecture) -> Transformer:
    return on_device(arch, read_whole(name, FAMILIES[family], arch))


def load(name: str) -> Loaded:
    family, arch = read_architecture(name)
    model = model_of(name, family, arch)
    if storage.exists(storage.join(name, STORED)):
        recipe = RunFolder.at(name).recipe()
        return Loaded(model, tokenizers.from_path(name), recipe.objective, recipe.data.seq_len)
    kind: Any = FAMILIES[family].objectives[0]
    seq_len = 512 if arch.relative else min(arch.positions, 1024)
    return Loaded(model, tokenizers.from_path(name), kind(), seq_len)
