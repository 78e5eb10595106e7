"""A MODEL as our own transformer in this process, with its tokenizer and objective."""

from dataclasses import dataclass
from typing import Any

import torch

from data_prep import storage
from data_prep.errors import InputError
from data_prep.noise.base import Objective
from data_prep.tokenizer import folder as tokenizers
from pipeline.recipe_files import STORED
from pipeline.run_folder import RunFolder
from training.families import FAMILIES
from training.hub.importing import read_architecture, read_weights
from training.models.transformer import Transformer


@dataclass
class Loaded:
    model: Transformer
    draft: tokenizers.Draft
    objective: Objective
    """The run's, or the family's own."""
    seq_len: int


def load(name: str) -> Loaded:
    family, arch = read_architecture(name)
    weights, lacking = read_weights(name, FAMILIES[family], arch)
    if any(not weight.startswith(("pair", "pooler")) for weight in lacking):
        raise InputError(f"{name} has no language-model head: it lacks {', '.join(lacking)}")
    model = Transformer(arch).eval().requires_grad_(False)
    model.load_state_dict({k: torch.from_numpy(v) for k, v in weights.items()}, strict=False)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    if storage.exists(storage.join(name, STORED)):
        recipe = RunFolder.at(name).recipe()
        return Loaded(model, tokenizers.from_path(name), recipe.objective, recipe.data.seq_len)
    kind: Any = FAMILIES[family].objectives[0]
    seq_len = 512 if arch.relative else min(arch.positions, 1024)
    return Loaded(model, tokenizers.from_path(name), kind(), seq_len)
