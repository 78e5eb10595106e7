"""ALBERT: BERT with narrow embeddings, and layers that share their weights."""

from dataclasses import replace

from data_prep.objectives.masked import FullSentences, NextSentence, SentenceOrder
from training.families.base import Config, encoder_classes
from training.families.bert import Bert
from training.families.weight_mapping import Mappings
from training.model.architecture import Architecture


class Albert(Bert):
    objectives = (SentenceOrder, NextSentence, FullSentences)
    own_keys = ("embedding", "share")
    traits = Bert.traits | {"activation": "gelu_new", "embedding": 128, "share": "all"}
    student = None
    task_classes = encoder_classes("Albert", "albert.pooler")
    model_type = "albert"
    model_class = "AlbertForPreTraining"
    config_fields = Bert.config_fields | {"embedding_size": "embedding"}
    fixed_config = {"inner_group_num": 1, "position_embedding_type": "absolute"}
    dropouts = (*Bert.dropouts, "classifier_dropout_prob")
    body = "albert."
    body_names = Bert.body_names | {"embedding_up": "encoder.embedding_hidden_mapping_in"}
    layer_prefix = "encoder.albert_layer_groups.{layer}.albert_layers.0."
    layer_names = {
        "self_qkv": ("attention.query", "attention.key", "attention.value"),
        "self_out": "attention.dense",
        "self_norm": "attention.LayerNorm",
        "ffn_in": "ffn",
        "ffn_out": "ffn_output",
        "ffn_norm": "full_layer_layer_norm",
    }
    head_names = {
        "head": "predictions.dense",
        "head_norm": "predictions.LayerNorm",
        "output_bias": "predictions.bias",
        "pooler": "albert.pooler",
        "pair": "sop_classifier.classifier",
    }

    def config(self, arch: Architecture) -> Config:
        return super().config(arch) | {"num_hidden_groups": _groups(arch)}

    def from_config(self, config: Config) -> Architecture:
        arch = super().from_config(config)
        return replace(arch, share="all" if config["num_hidden_groups"] == 1 else "none")

    def pretraining_mappings(self, arch: Architecture) -> Mappings:
        """Each of its groups holds one layer, with a copy of any weight that the layers share."""
        for mapping in super().pretraining_mappings(replace(arch, encoder_layers=_groups(arch))):
            shared = "shared_" + mapping.ours.rpartition(".")[2]
            yield mapping._replace(ours=shared) if shared in arch.weights else mapping


def _groups(arch: Architecture) -> int:
    """`transformers` shares whole layers only, so partial sharing is exported as copies."""
    return 1 if arch.share == "all" else arch.encoder_layers
