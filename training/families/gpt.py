"""GPT-2."""

from collections.abc import Iterator
from typing import Any

from data_prep.noise.base import Vocabulary
from data_prep.noise.causal import NextToken
from training.families.base import Family, common
from training.hub.names import Link, module
from training.models.architecture import Architecture
from training.settings import ModelSettings


class Gpt2(Family):
    objective = NextToken
    auto_class = "AutoModelForCausalLM"

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        return Architecture(
            **common(model, vocabulary), decoder_layers=model.layers, pre_norm=True, gelu="tanh"
        )

    def config(self, arch: Architecture) -> dict[str, Any]:
        return {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "n_layer": arch.decoder_layers,
            "n_embd": arch.hidden,
            "n_head": arch.heads,
            "n_inner": arch.ffn,
            "n_positions": arch.positions,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": arch.eps,
            **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], arch.dropout),
        }

    def links(self, arch: Architecture) -> Iterator[Link]:
        yield Link("tokens", ("transformer.wte.weight",))
        yield Link("decoder_positions", ("transformer.wpe.weight",))
        yield from module("decoder_norm", "transformer.ln_f")
        for layer in range(arch.decoder_layers):
            ours, theirs = f"decoder.{layer}", f"transformer.h.{layer}"
            yield from module(f"{ours}.self_norm", f"{theirs}.ln_1")
            yield from module(f"{ours}.self_qkv", f"{theirs}.attn.c_attn", transposed=True)
            yield from module(f"{ours}.self_out", f"{theirs}.attn.c_proj", transposed=True)
            yield from module(f"{ours}.ffn_norm", f"{theirs}.ln_2")
            yield from module(f"{ours}.ffn_in", f"{theirs}.mlp.c_fc", transposed=True)
            yield from module(f"{ours}.ffn_out", f"{theirs}.mlp.c_proj", transposed=True)
