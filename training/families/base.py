"""What a family is. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar, NamedTuple

from data_prep.objectives.base import Objective, Vocabulary
from data_prep.tasks.head import Head, Style
from training.architecture import Architecture
from training.families.weight_mapping import WeightMapping, module
from training.settings import ModelSettings

Config = dict[str, Any]


class TaskClass(NamedTuple):
    """The `transformers` class for a task, and the names of its head's layers."""

    name: str | None
    """None where there is no such class. Only Lacuna then loads the head."""
    output: str
    pooler: str | None = None
    bias: bool = True


def token_classes(stem: str) -> dict[str, TaskClass]:
    return {
        "tag": TaskClass(f"{stem}ForTokenClassification", "classifier"),
        "qa": TaskClass(f"{stem}ForQuestionAnswering", "qa_outputs"),
    }


def encoder_classes(stem: str, pooler: str, output: str = "classifier") -> dict[str, TaskClass]:
    return token_classes(stem) | {
        "classify": TaskClass(f"{stem}ForSequenceClassification", output, pooler),
        "choice": TaskClass(f"{stem}ForMultipleChoice", output, pooler),
    }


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
    task_classes: ClassVar[Mapping[str, TaskClass]]
    writes: ClassVar[tuple[str, ...]] = ()
    """The tasks that it does with its own vocabulary projection."""
    layout: ClassVar[Style]
    """The special tokens round a task's texts."""
    pooler_activation: ClassVar[str] = "tanh"
    student: ClassVar[str | None] = None
    """Its students' family, where that is another."""
    shares_layers: ClassVar[bool] = False
    """Whether its layers share weights, so that a student with half of them is no smaller."""
    relative_positions: ClassVar[bool] = False
    """Whether it has no position table, so that `model.max_positions` does not limit it."""
    fills_masks: ClassVar[bool] = False
    """Whether `lacuna generate` fills masks with it, and does not call `transformers`."""
    source_layers: ClassVar[int] = 0
    """The layers of the new source encoder that it gets, by default, in order to translate."""
    language_tags: ClassVar[bool] = False
    """Whether it is told by a tag which language to translate into."""

    @abstractmethod
    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture: ...

    @abstractmethod
    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]: ...

    def links(self, arch: Architecture) -> Iterator[WeightMapping]:
        shapes, links = arch.shapes(), self.pretraining_links(arch)
        if arch.head and arch.outputs:
            names = self.task_classes[arch.head.task]
            body = (link for link in links if not link.ours.startswith("pooler"))
            links = chain(body, module("pooler", str(names.pooler)), module("task", names.output))
        return (link for link in links if link.ours in shapes)

    def class_of(self, arch: Architecture) -> str | None:
        """The `transformers` class that holds all of it."""
        if arch.head and arch.outputs:
            return self.task_classes[arch.head.task].name
        return None if arch.source_layers else self.model_class

    def with_head(self, arch: Architecture, head: Head) -> Architecture:
        if not head.outputs:
            return replace(arch, head=head)
        names = self.task_classes[head.task]
        pooler = self.pooler_activation if names.pooler else None
        head = replace(head, pooler=pooler, bias=names.bias)
        return replace(arch, head=head, masked_head=False, pair_head=False)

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
