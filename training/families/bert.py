"""BERT, an encoder that fills masks and compares two segments, and its nearest kin."""

from dataclasses import replace

from data_prep.objectives.base import Vocabulary
from data_prep.objectives.masked import FullSentences, NextSentence, SentenceOrder
from data_prep.tasks.base import Style
from training.families.base import Config, Family, Objectives, TaskClass, encoder_classes
from training.families.weight_mapping import Names
from training.model.architecture import Architecture
from training.settings import ModelSettings


class Bert(Family):
    objectives: Objectives = (NextSentence, SentenceOrder, FullSentences)
    traits = {"eps": 1e-12, "segment_types": 2, "masked_head": True, "pair_head": True}
    student: str | None = "distilbert"
    layout: Style = "segments"
    task_classes = encoder_classes("Bert", "bert.pooler.dense")
    model_type = "bert"
    model_class = "BertForPreTraining"
    auto_class = "AutoModelForPreTraining"
    config_fields = {
        "num_hidden_layers": "encoder_layers",
        "hidden_size": "hidden",
        "num_attention_heads": "heads",
        "intermediate_size": "ffn",
        "max_position_embeddings": "position_rows",
        "type_vocab_size": "segment_types",
        "hidden_act": "activation",
        "layer_norm_eps": "eps",
    }
    fixed_config = {"is_decoder": False, "position_embedding_type": "absolute"}
    dropouts: tuple[str, ...] = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    body = "bert."
    body_names: Names = {
        "tokens": "embeddings.word_embeddings.weight",
        "encoder_positions": "embeddings.position_embeddings.weight",
        "segments": "embeddings.token_type_embeddings.weight",
        "encoder_norm": "embeddings.LayerNorm",
    }
    layer_prefix = "encoder.layer.{layer}."
    layer_names: Names = {
        "self_qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "self_out": "attention.output.dense",
        "self_norm": "attention.output.LayerNorm",
        "ffn_in": "intermediate.dense",
        "ffn_out": "output.dense",
        "ffn_norm": "output.LayerNorm",
    }
    head_names: Names = {
        "head": "cls.predictions.transform.dense",
        "head_norm": "cls.predictions.transform.LayerNorm",
        "output_bias": "cls.predictions.bias",
        "pooler": "bert.pooler.dense",
        "pair": "cls.seq_relationship",
    }

    def class_of(self, arch: Architecture) -> str | None:
        if arch.masked_head and not arch.pair_head:
            return self.model_class.replace("PreTraining", "MaskedLM")
        return super().class_of(arch)


class Roberta(Bert):
    """BERT without pairs. Its positions start after the padding token's id."""

    objectives = (FullSentences,)
    traits = Bert.traits | {"eps": 1e-5, "segment_types": 1, "pair_head": False}
    student = None
    layout = "doubled"
    task_classes = encoder_classes("Roberta", "roberta.pooler.dense") | {
        "classify": TaskClass(
            "RobertaForSequenceClassification", "classifier.out_proj", "classifier.dense"
        )
    }
    model_type = "roberta"
    model_class = "RobertaForMaskedLM"
    auto_class = "AutoModelForMaskedLM"
    body = "roberta."
    head_names = {
        "head": "lm_head.dense",
        "head_norm": "lm_head.layer_norm",
        "output_bias": "lm_head.bias",
    }

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        assert vocabulary.pad is not None
        return replace(super().architecture(model, vocabulary), position_offset=vocabulary.pad + 1)

    def from_config(self, config: Config) -> Architecture:
        arch = super().from_config(config)
        offset = config["pad_token_id"] + 1
        return replace(arch, positions=arch.positions - offset, position_offset=offset)


class Distilbert(Bert):
    """BERT without segments and pairs."""

    objectives = (FullSentences,)
    traits = Bert.traits | {"segment_types": 0, "pair_head": False}
    student = None
    task_classes = encoder_classes("DistilBert", "pre_classifier")
    pooler_activation = "relu"
    model_type = "distilbert"
    model_class = "DistilBertForMaskedLM"
    auto_class = "AutoModelForMaskedLM"
    config_fields = {
        "n_layers": "encoder_layers",
        "dim": "hidden",
        "n_heads": "heads",
        "hidden_dim": "ffn",
        "max_position_embeddings": "position_rows",
        "activation": "activation",
    }
    fixed_config = {}
    dropouts = ("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout")
    body = "distilbert."
    layer_prefix = "transformer.layer.{layer}."
    layer_names = {
        "self_qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "self_out": "attention.out_lin",
        "self_norm": "sa_layer_norm",
        "ffn_in": "ffn.lin1",
        "ffn_out": "ffn.lin2",
        "ffn_norm": "output_layer_norm",
    }
    head_names = {
        "head": "vocab_transform",
        "head_norm": "vocab_layer_norm",
        "output_bias": "vocab_projector.bias",
    }
