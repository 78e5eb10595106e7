"""What a family is. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from data_prep.noise.base import Objective, Vocabulary
from training.hub.names import Link
from training.models.architecture import Architecture
from training.settings import ModelSettings


class Family(ABC):
    objective: type[Objective]
    auto_class: str
    """The `transformers` Auto class that loads an export."""

    @abstractmethod
    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture: ...

    @abstractmethod
    def config(self, arch: Architecture) -> dict[str, Any]:
        """An export's `config.json`, but for its special tokens."""

    @abstractmethod
    def links(self, arch: Architecture) -> Iterator[Link]: ...


def common(model: ModelSettings, vocabulary: Vocabulary) -> dict[str, Any]:
    """The part of an architecture that all families take from the recipe alike."""
    return {
        "vocab_size": vocabulary.size,
        "hidden": model.hidden,
        "heads": model.heads,
        "ffn": model.ffn or 4 * model.hidden,
        "positions": model.max_positions,
        "dropout": model.dropout,
    }
