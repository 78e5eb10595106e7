"""What a family is. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from data_prep.noise.base import Objective, Vocabulary
from training.hub.names import Link
from training.models.architecture import Architecture
from training.settings import ModelSettings

Config = dict[str, Any]


class Family(ABC):
    objectives: ClassVar[tuple[type[Objective], ...]]
    """Those that fit it; its own first."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `model` that not every family has."""
    model_type: ClassVar[str]
    model_class: ClassVar[str]
    auto_class: ClassVar[str]
    """The `transformers` Auto class that loads an export."""
    keys: ClassVar[Mapping[str, str]]
    """The field of the architecture that each key of its config holds."""
    fixed: ClassVar[Mapping[str, Any]] = {}
    """Keys of its config that must have these values."""
    dropouts: ClassVar[tuple[str, ...]]

    @abstractmethod
    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture: ...

    @abstractmethod
    def links(self, arch: Architecture) -> Iterator[Link]: ...

    def problem(self, model: ModelSettings) -> str | None:
        """Why its `transformers` class cannot have this shape."""
        return None

    def exporter(self, arch: Architecture) -> "Family":
        """The family whose `transformers` class holds this architecture."""
        return self

    def config(self, arch: Architecture) -> Config:
        """What decides the model's mathematics in `config.json`."""
        held = {key: getattr(arch, field) for key, field in self.keys.items()}
        return {"vocab_size": arch.vocab_size, "tie_word_embeddings": True, **held, **self.fixed}

    def from_config(self, config: Config) -> Architecture:
        """The nearest architecture; `config` of it tells whether it is the same."""
        model = ModelSettings.model_validate({"family": ""})
        usual = self.architecture(model, Vocabulary(0, (), 0, 0, 1))
        fields = {
            field: config[key] for key, field in self.keys.items() if field != "position_rows"
        }
        arch = replace(usual, vocab_size=config["vocab_size"], **fields)
        return replace(arch, ffn=fields.get("ffn") or 4 * arch.hidden)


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
