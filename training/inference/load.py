"""Loads a model into this process as our own transformer, with its tokenizer and objective."""

from typing import Any, NamedTuple

import numpy as np
import torch

from data_prep.errors import InputError
from data_prep.objectives.base import Objective
from data_prep.tokenizer import folder as tokenizers
from training.architecture import Architecture
from training.export.importing import read_architecture, read_whole
from training.families import FAMILIES
from training.models.transformer import Transformer, with_weights


class Pretraining(NamedTuple):
    """How a model was pretrained. Only its run can tell."""

    objective: Objective
    seq_len: int
    mask_documents: bool = False


class LanguageModel(NamedTuple):
    model: Transformer
    draft: tokenizers.Draft
    objective: Objective
    seq_len: int


def on_device(arch: Architecture, weights: dict[str, np.ndarray]) -> Transformer:
    return with_weights(arch, weights).to("cuda" if torch.cuda.is_available() else "cpu")


def device_of(model: Transformer) -> torch.device:
    return model.weights["tokens"].device


def load_model(name: str, family: str, arch: Architecture) -> Transformer:
    return on_device(arch, read_whole(name, FAMILIES[family], arch))


def load_language_model(name: str, pretraining: Pretraining | None) -> LanguageModel:
    """Without `pretraining`, the model gets its family's own objective."""
    family, arch = read_architecture(name)
    if not pretraining:
        objective: Any = FAMILIES[family].objectives[0]
        seq_len = 512 if arch.relative else min(arch.positions, 1024)
        pretraining = Pretraining(objective(), seq_len)
    model, draft = load_model(name, family, arch), tokenizers.from_path(name)
    return LanguageModel(model, draft, pretraining.objective, pretraining.seq_len)


def check_length(seq_len: int, arch: Architecture) -> None:
    if not arch.takes(seq_len):
        raise InputError(f"data.seq_len is above the model's {arch.positions} positions")
