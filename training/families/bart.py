"""BART."""

from collections.abc import Iterator
from typing import Any

from data_prep.noise.bart import Denoising
from data_prep.noise.base import Vocabulary
from training.families.base import Family, common
from training.hub.names import Link, module
from training.models.architecture import Architecture
from training.settings import ModelSettings


class Bart(Family):
    objective = Denoising
    auto_class = "AutoModelForSeq2SeqLM"

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        return Architecture(
            **common(model, vocabulary),
            encoder_layers=model.layers,
            decoder_layers=model.layers,
            ffn_dropout=True,
            position_offset=2,
        )

    def config(self, arch: Architecture) -> dict[str, Any]:
        config = {
            "architectures": ["BartForConditionalGeneration"],
            "model_type": "bart",
            "is_encoder_decoder": True,
            "d_model": arch.hidden,
            "max_position_embeddings": arch.positions,
            "activation_function": "gelu",
            **dict.fromkeys(["dropout", "attention_dropout", "activation_dropout"], arch.dropout),
        }
        for stack, layers in arch.stacks.items():
            config[f"{stack}_layers"] = layers
            config[f"{stack}_attention_heads"] = arch.heads
            config[f"{stack}_ffn_dim"] = arch.ffn
        return config

    def links(self, arch: Architecture) -> Iterator[Link]:
        yield Link("tokens", ("model.shared.weight",))
        for stack, layers in arch.stacks.items():
            yield Link(f"{stack}_positions", (f"model.{stack}.embed_positions.weight",))
            yield from module(f"{stack}_norm", f"model.{stack}.layernorm_embedding")
            for layer in range(layers):
                ours, theirs = f"{stack}.{layer}", f"model.{stack}.layers.{layer}"
                own, other = f"{theirs}.self_attn", f"{theirs}.encoder_attn"
                yield from module(f"{ours}.self_qkv", *(f"{own}.{x}_proj" for x in "qkv"))
                yield from module(f"{ours}.self_out", f"{own}.out_proj")
                yield from module(f"{ours}.self_norm", f"{own}_layer_norm")
                if stack == "decoder":
                    yield from module(f"{ours}.cross_q", f"{other}.q_proj")
                    yield from module(f"{ours}.cross_kv", f"{other}.k_proj", f"{other}.v_proj")
                    yield from module(f"{ours}.cross_out", f"{other}.out_proj")
                    yield from module(f"{ours}.cross_norm", f"{other}_layer_norm")
                yield from module(f"{ours}.ffn_in", f"{theirs}.fc1")
                yield from module(f"{ours}.ffn_out", f"{theirs}.fc2")
                yield from module(f"{ours}.ffn_norm", f"{theirs}.final_layer_norm")
