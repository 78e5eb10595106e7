"""BERT, RoBERTa, ALBERT and DistilBERT."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from data_prep.objectives.base import Objective, Vocabulary
from data_prep.objectives.masked import FullSentences
from data_prep.objectives.pairs import NextSentence, SentenceOrder
from data_prep.tasks.head import Style
from training.architecture import Architecture
from training.families.base import Config, Family, TaskClass, common, encoder_classes
from training.families.weight_mapping import WeightMapping, module
from training.settings import ModelSettings

_KEYS = {
    "num_hidden_layers": "encoder_layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "intermediate_size": "ffn",
    "max_position_embeddings": "position_rows",
    "type_vocab_size": "segment_types",
    "hidden_act": "activation",
    "layer_norm_eps": "eps",
}


class Bert(Family):
    objectives: ClassVar[tuple[type[Objective], ...]] = (NextSentence, SentenceOrder)
    model_type, model_class, auto_class = "bert", "BertForPreTraining", "AutoModelForPreTraining"
    keys = _KEYS
    fixed = {"is_decoder": False, "position_embedding_type": "absolute"}
    dropouts: ClassVar[tuple[str, ...]] = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    task_classes = encoder_classes("Bert", "bert.pooler.dense")
    layout: ClassVar[Style] = "segments"
    student: ClassVar[str | None] = "distilbert"
    fills_masks = True

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        return Architecture(
            **common(model, vocabulary),
            encoder_layers=model.layers,
            eps=1e-12,
            segment_types=2,
            masked_head=True,
            pair_head=True,
        )

    def from_config(self, config: Config) -> Architecture:
        return replace(super().from_config(config), positions=config["max_position_embeddings"])

    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]:
        yield from _embeddings("bert")
        yield from _layers("bert", arch)
        yield from module("head", "cls.predictions.transform.dense")
        yield from module("head_norm", "cls.predictions.transform.LayerNorm")
        yield WeightMapping("output_bias", ("cls.predictions.bias",))
        yield from module("pooler", "bert.pooler.dense")
        yield from module("pair", "cls.seq_relationship")


class Roberta(Bert):
    objectives = (FullSentences,)
    model_type, model_class, auto_class = "roberta", "RobertaForMaskedLM", "AutoModelForMaskedLM"
    task_classes = encoder_classes("Roberta", "roberta.pooler.dense") | {
        "classify": TaskClass(
            "RobertaForSequenceClassification", "classifier.out_proj", "classifier.dense"
        )
    }
    layout, student = "doubled", None

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        assert vocabulary.pad is not None
        bert, offset = super().architecture(model, vocabulary), vocabulary.pad + 1
        return replace(bert, eps=1e-5, segment_types=1, pair_head=False, position_offset=offset)

    def from_config(self, config: Config) -> Architecture:
        arch, offset = super().from_config(config), config["pad_token_id"] + 1
        return replace(arch, positions=arch.positions - offset, position_offset=offset)

    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]:
        yield from _embeddings("roberta")
        yield from _layers("roberta", arch)
        yield from module("head", "lm_head.dense")
        yield from module("head_norm", "lm_head.layer_norm")
        yield WeightMapping("output_bias", ("lm_head.bias",))


class Albert(Bert):
    objectives = (SentenceOrder, NextSentence)
    own_keys = ("embedding", "share")
    model_type, model_class = "albert", "AlbertForPreTraining"
    keys = _KEYS | {"embedding_size": "embedding"}
    fixed = {"inner_group_num": 1, "position_embedding_type": "absolute"}
    dropouts = (*Bert.dropouts, "classifier_dropout_prob")
    task_classes = encoder_classes("Albert", "albert.pooler")
    student = None
    shares_layers = True

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        return replace(
            super().architecture(model, vocabulary),
            activation="gelu_new",
            embedding=model.embedding or 128,
            share=model.share or "all",
        )

    def config(self, arch: Architecture) -> Config:
        return super().config(arch) | {"num_hidden_groups": _groups(arch)}

    def from_config(self, config: Config) -> Architecture:
        arch = super().from_config(config)
        return replace(arch, share="all" if config["num_hidden_groups"] == 1 else "none")

    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]:
        yield from _embeddings("albert")
        yield from module("embedding_up", "albert.encoder.embedding_hidden_mapping_in")
        parts = {
            "self_qkv": ("attention.query", "attention.key", "attention.value"),
            "self_out": ("attention.dense",),
            "self_norm": ("attention.LayerNorm",),
            "ffn_in": ("ffn",),
            "ffn_out": ("ffn_output",),
            "ffn_norm": ("full_layer_layer_norm",),
        }
        for layer in range(_groups(arch)):
            group = f"albert.encoder.albert_layer_groups.{layer}.albert_layers.0"
            for name, theirs in parts.items():
                ours = arch.layer_weight("encoder", layer, name)
                yield from module(ours, *(f"{group}.{part}" for part in theirs))
        yield from module("head", "predictions.dense")
        yield from module("head_norm", "predictions.LayerNorm")
        yield WeightMapping("output_bias", ("predictions.bias",))
        yield from module("pooler", "albert.pooler")
        yield from module("pair", "sop_classifier.classifier")


class Distilbert(Bert):
    """BERT without segments and pairs."""

    objectives = (FullSentences,)
    model_type, model_class = "distilbert", "DistilBertForMaskedLM"
    auto_class = "AutoModelForMaskedLM"
    keys = {
        "n_layers": "encoder_layers",
        "dim": "hidden",
        "n_heads": "heads",
        "hidden_dim": "ffn",
        "max_position_embeddings": "position_rows",
        "activation": "activation",
    }
    fixed = {}
    dropouts = ("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout")
    task_classes = encoder_classes("DistilBert", "pre_classifier")
    pooler_activation, student = "relu", None

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        return replace(super().architecture(model, vocabulary), segment_types=0, pair_head=False)

    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]:
        yield from _embeddings("distilbert")
        for layer in range(arch.encoder_layers):
            ours, theirs = f"encoder.{layer}", f"distilbert.transformer.layer.{layer}"
            yield from module(f"{ours}.self_qkv", *(f"{theirs}.attention.{x}_lin" for x in "qkv"))
            yield from module(f"{ours}.self_out", f"{theirs}.attention.out_lin")
            yield from module(f"{ours}.self_norm", f"{theirs}.sa_layer_norm")
            yield from module(f"{ours}.ffn_in", f"{theirs}.ffn.lin1")
            yield from module(f"{ours}.ffn_out", f"{theirs}.ffn.lin2")
            yield from module(f"{ours}.ffn_norm", f"{theirs}.output_layer_norm")
        yield from module("head", "vocab_transform")
        yield from module("head_norm", "vocab_layer_norm")
        yield WeightMapping("output_bias", ("vocab_projector.bias",))


def _groups(arch: Architecture) -> int:
    """That class shares whole layers only, so partial sharing is exported as copies."""
    return 1 if arch.share == "all" else arch.encoder_layers


def _embeddings(body: str) -> Iterator[WeightMapping]:
    yield WeightMapping("tokens", (f"{body}.embeddings.word_embeddings.weight",))
    yield WeightMapping("encoder_positions", (f"{body}.embeddings.position_embeddings.weight",))
    yield WeightMapping("segments", (f"{body}.embeddings.token_type_embeddings.weight",))
    yield from module("encoder_norm", f"{body}.embeddings.LayerNorm")


def _layers(body: str, arch: Architecture) -> Iterator[WeightMapping]:
    for layer in range(arch.encoder_layers):
        ours, theirs = f"encoder.{layer}", f"{body}.encoder.layer.{layer}"
        qkv = (f"{theirs}.attention.self.{name}" for name in ("query", "key", "value"))
        yield from module(f"{ours}.self_qkv", *qkv)
        yield from module(f"{ours}.self_out", f"{theirs}.attention.output.dense")
        yield from module(f"{ours}.self_norm", f"{theirs}.attention.output.LayerNorm")
        yield from module(f"{ours}.ffn_in", f"{theirs}.intermediate.dense")
        yield from module(f"{ours}.ffn_out", f"{theirs}.output.dense")
        yield from module(f"{ours}.ffn_norm", f"{theirs}.output.LayerNorm")
