"""A MODEL as our own transformer in this process, with its tokenizer and objective."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from data_prep.objectives.base import Objective
from data_prep.tokenizer import folder as tokenizers
from training.architecture import Architecture
from training.export.importing import read_architecture, read_whole
from training.families import FAMILIES
from training.models.transformer import Transformer, with_weights


class Pretraining(NamedTuple):
    """How a model was pretrained, where its run is at hand to tell."""

    objective: Objective
    seq_len: int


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


def load(name: str, pretraining: Pretraining | None = None) -> Loaded:
    family, arch = read_architecture(name)
    model = model_of(name, family, arch)
    if pretraining:
        return Loaded(model, tokenizers.from_path(name), *pretraining)
    kind: Any = FAMILIES[family].objectives[0]
    seq_len = 512 if arch.relative else min(arch.positions, 1024)
    return Loaded(model, tokenizers.from_path(name), kind(), seq_len)
