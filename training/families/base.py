"""What a model family declares. Nothing here needs torch."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from data_prep.objectives.base import Objective, Vocabulary
from data_prep.tasks.base import EMBED, Head, Style
from training.families.weight_mapping import Mappings, Names, WeightMapping, module, renamed
from training.model.architecture import Architecture
from training.settings import ModelSettings

Config = dict[str, Any]
Objectives = tuple[type[Objective], ...]
WITH_SOURCE = "_with_source_encoder"
"""Ends the `model_type`, so that `transformers` refuses what it would load without that part."""


class TaskClass(NamedTuple):
    """The `transformers` class for a task, and the names of its head's layers."""

    name: str | None
    """None where there is no such class. Only Lacuna then loads the head."""
    output: str
    pooler: str | None = None
    bias: bool = True
    body: str | None = None
    """What the body's weights' names start with, where that is not as in pretraining."""


def token_classes(stem: str) -> dict[str, TaskClass]:
    return {
        "tag": TaskClass(f"{stem}ForTokenClassification", "classifier"),
        "qa": TaskClass(f"{stem}ForQuestionAnswering", "qa_outputs"),
    }


def encoder_classes(
    stem: str, pooler: str | None, head: str = "classifier"
) -> dict[str, TaskClass]:
    return token_classes(stem) | {
        "classify": TaskClass(f"{stem}ForSequenceClassification", head, pooler),
        "choice": TaskClass(f"{stem}ForMultipleChoice", head, pooler),
    }


def decoder_classes(stem: str) -> dict[str, TaskClass]:
    scorer = TaskClass(f"{stem}ForSequenceClassification", "score", bias=False)
    return {"classify": scorer, "choice": scorer} | token_classes(stem)


class Family:
    objectives: Objectives
    """The objectives that it can be pretrained with, the default first. Each names its loss."""
    own_keys: tuple[str, ...] = ()
    """Its keys in a recipe's `model` section that other families lack. Each is a field too."""
    traits: dict[str, Any] = {}
    """The fields of its `Architecture` that are not the usual ones, unless an own key is given."""
    relative_positions = False
    """Whether it has no position table, so that `model.max_positions` does not limit it."""
    student: str | None = None
    """The family of its students, where that is another one."""
    dense: str | None = None
    """For a mixture, the family whose models can become one."""
    fills_masks = False
    """Whether `lacuna generate` fills masks with it, though it has no masked head."""
    masks_documents = False
    """Whether it takes `data.mask_documents`."""
    dropout: float | None = None
    """The default for fine-tuning and distilling it, where that is not `model.dropout`'s."""
    keeps_usage = False
    """Whether a model that is continued keeps its chat template and generation settings."""

    layout: Style
    """Which special tokens surround a task's texts."""
    task_classes: Mapping[str, TaskClass]
    """The tasks for which it gets a new head."""
    writes: tuple[str, ...] = ()
    """The tasks that it does with its own vocabulary projection."""
    pooler_activation = "tanh"
    source_layers = 0
    """The layers of the new source encoder that it gets, by default, in order to translate."""
    language_tags = False
    """Whether it is told by a tag which language to translate into."""

    model_type: str
    model_class: str
    auto_class: str
    """The `transformers` Auto class that loads an export."""
    gguf_architecture: str | None = None
    """llama.cpp's name for it, if `--format gguf` takes it."""
    config_fields: Mapping[str, str]
    """The field of `Architecture` that each key of its `config.json` holds."""
    fixed_config: Mapping[str, Any] = {}
    """Keys of its `config.json` that must have these values."""
    dropouts: tuple[str, ...]
    """Keys of its `config.json` that take `model.dropout`."""
    token_ids: Mapping[str, str] = {}
    """Further keys of its `config.json` that hold a token's id, each with that token's role."""

    body = ""
    """What the names of the body's weights start with in `model_class`."""
    body_names: Names
    layer_prefix: str
    """What follows `body` in the names of the weights of a `{stack}`'s `{layer}`."""
    layer_names: Names
    head_names: Names = {}

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        """The model that a recipe's settings describe. It has the stacks that its config counts."""
        stacks = {"encoder_layers", "decoder_layers"}.intersection(self.config_fields.values())
        given = model.model_dump(include=set(self.own_keys), exclude_none=True)
        fields: dict[str, Any] = dict.fromkeys(stacks, model.layers) | self.traits | given
        return Architecture(
            vocab_size=vocabulary.size,
            hidden=model.hidden,
            heads=model.heads,
            ffn=model.ffn or 4 * model.hidden,
            positions=model.max_positions,
            dropout=model.dropout,
            **fields,
        )

    def from_dense(self, dense: Architecture, model: ModelSettings) -> Architecture:
        """The mixture that computes what a dense model does, if its experts are copies."""
        raise NotImplementedError

    def as_stored(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """A loaded model's arrays, as its files name and divide them."""
        return tensors

    def pretraining_mappings(self, arch: Architecture) -> Mappings:
        """Where each weight lies in `model_class`. Weights that `arch` lacks may be named too."""
        body = self.body_of(arch)
        yield from renamed(self.body_names, theirs=body)
        for stack, layers in arch.stacks.items():
            for layer in range(layers):
                theirs = body + self.layer_prefix.format(stack=stack, layer=layer)
                yield from renamed(self.layer_names, f"{stack}.{layer}.", theirs)
        yield from renamed(self.head_names)

    def laid_out(self, mapping: WeightMapping, arch: Architecture) -> WeightMapping:
        """One weight's mapping, with what a table of names cannot say."""
        return mapping

    def mappings(self, arch: Architecture) -> Mappings:
        """Where each weight lies in the class that holds the model with its task's head."""
        mappings = self.pretraining_mappings(arch)
        if arch.head and arch.outputs:
            names = self.task_classes[arch.head.task]
            body = (mapping for mapping in mappings if not mapping.ours.startswith("pooler"))
            pooler = module("pooler", str(names.pooler))
            mappings = chain(body, pooler, module("task", names.output))
        return (self.laid_out(each, arch) for each in mappings if each.ours in arch.weights)

    def body_of(self, arch: Architecture) -> str:
        """What the names of the body's weights start with in the class that holds the model."""
        own = self.task_classes[arch.head.task].body if arch.head and arch.outputs else None
        return self.body if own is None else own

    def class_of(self, arch: Architecture) -> str | None:
        """The `transformers` class that holds the whole model, if there is one."""
        if arch.head and arch.outputs:
            return self.task_classes[arch.head.task].name
        return None if arch.source_layers else self.model_class

    def loader_of(self, arch: Architecture) -> str | None:
        """The class with which a user loads an export."""
        stock = self.class_of(arch)
        return self.auto_class if stock == self.model_class and not arch.head else stock

    @property
    def body_class(self) -> str:
        """The `transformers` class of the model without any head."""
        return re.sub("(For|LMHead).*", "Model", self.model_class)

    def with_head(self, arch: Architecture, head: Head) -> Architecture:
        """The architecture with a task's head in place of its pretraining heads."""
        if head.task == EMBED:
            return replace(arch, head=head, masked_head=False, pair_head=False)
        if not head.outputs:
            return replace(arch, head=head)
        names = self.task_classes[head.task]
        pooler = self.pooler_activation if names.pooler else None
        head = replace(head, pooler=pooler, bias=names.bias)
        return replace(arch, head=head, masked_head=False, pair_head=False)

    def problem(self, model: ModelSettings) -> str | None:
        """A message, if its `transformers` class cannot have this shape."""
        return None

    def exporter(self, arch: Architecture) -> "Family":
        """The family whose `transformers` class holds this architecture."""
        return self

    def config(self, arch: Architecture) -> Config:
        """The keys of `config.json` that decide what the model computes."""
        config = {"vocab_size": arch.vocab_size, "tie_word_embeddings": arch.tied}
        config |= {key: getattr(arch, field) for key, field in self.config_fields.items()}
        return {**config, **self.fixed_config}

    def exported_config(self, arch: Architecture, vocabulary: Vocabulary) -> Config:
        """All of an export's `config.json` that `transformers` reads."""
        if not arch.learns_positions:  # other programs take this for the length that it has learnt
            arch = replace(arch, positions=arch.length)
        config = self.config(arch) | dict.fromkeys(self.dropouts, arch.dropout)
        name = self.body_class if arch.embeds else self.class_of(arch)
        config |= {
            "architectures": [name] if name else [],
            "model_type": self.model_type + (WITH_SOURCE if arch.source_layers else ""),
            "dtype": "float32",
        }
        roles = {f"{role}_token_id": role for role in ("bos", "eos", "pad")} | dict(self.token_ids)
        return config | {key: getattr(vocabulary, role) for key, role in roles.items()}

    def exported_code(self, arch: Architecture) -> dict[str, str]:
        """The Python files that an export needs, by their names."""
        return {}

    def overrules_tokenizer(self, arch: Architecture) -> bool:
        """Whether `AutoTokenizer` takes this type's own tokenizer, whatever an export names."""
        return False

    def as_written(self, config: Config) -> Config:
        """A config that `transformers` has loaded, in the spelling of the method above."""
        return config

    def keys_without_effect(self, config: Config) -> set[str]:
        """The keys of a loaded config whose values do not change what its model computes."""
        classes = config.get("architectures") or [self.model_class]
        has_output = any(re.search("LM|PreTraining|Generation", name) for name in classes)
        return set() if has_output else {"tie_word_embeddings", "decoder_bias"}

    def from_config(self, config: Config) -> Architecture:
        """The architecture nearest to a `config.json`. Its `config` shows whether they differ."""
        model = ModelSettings.model_validate({"family": ""})
        usual = self.architecture(model, Vocabulary(0, (), 0, 0, 1))
        fields = {field: config[key] for key, field in self.config_fields.items()}
        if "position_rows" in fields:
            fields["positions"] = fields.pop("position_rows")
        arch = replace(usual, vocab_size=config["vocab_size"], **fields)
        return replace(arch, ffn=fields.get("ffn") or 4 * arch.hidden)


def rotary_problem(model: ModelSettings) -> str | None:
    """A message, if the heads cannot take rotary positions."""
    if (model.head_size or model.hidden // model.heads) % 2:
        size = "model.head_size" if model.head_size else "model.hidden over model.heads"
        return f"{size} must be even, since rotary positions turn pairs of values"
    return None
