"""Qwen3 with a mixture of experts in each layer."""

from dataclasses import replace
from typing import Any

from data_prep.errors import InputError
from data_prep.objectives.base import Vocabulary
from training.families.base import Config
from training.families.llama import Llama, llama_classes
from training.families.qwen3 import Qwen3
from training.families.weight_mapping import WeightMapping
from training.model.architecture import Architecture
from training.settings import EXPERT_KEYS, ModelSettings

_EXPERTS, _ACTIVE = 8, 2
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""A loaded model stacks these projections of all experts. Its files hold each one by itself."""


class Qwen3Moe(Llama):
    own_keys = (*Llama.own_keys, *EXPERT_KEYS)
    traits = Qwen3.traits
    student = dense = "qwen3"
    task_classes = llama_classes("Qwen3Moe")
    model_type = "qwen3_moe"
    model_class = "Qwen3MoeForCausalLM"
    gguf_architecture = "qwen3moe"
    config_fields = {key: field for key, field in Llama.config_fields.items() if field != "ffn"} | {
        "moe_intermediate_size": "ffn",
        "num_experts": "experts",
        "num_experts_per_tok": "active_experts",
        "norm_topk_prob": "normalizes_gates",
    }
    fixed_config = {**Qwen3.fixed_config, "decoder_sparse_step": 1, "mlp_only_layers": []}
    layer_names = Llama.layer_names | {
        "ffn_router": "mlp.gate",
        "ffn_gated_weight": "mlp.experts.gate_up_proj",
        "ffn_out_weight": "mlp.experts.down_proj",
    }
    del layer_names["ffn_gated"], layer_names["ffn_out"]
    rope_base = Qwen3.rope_base

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        experts, active = _counts(model)
        arch = replace(super().architecture(model, vocabulary), experts=experts)
        # A lone gate would always be 1, and its router would learn nothing.
        return replace(arch, active_experts=active, normalizes_gates=active > 1)

    def problem(self, model: ModelSettings) -> str | None:
        experts, active = _counts(model)
        if active > experts:
            return f"model.active_experts={active} must be at most model.experts={experts}"
        return super().problem(model)

    def from_dense(self, dense: Architecture, model: ModelSettings) -> Architecture:
        experts, active = _counts(model)
        if active == 1 < experts:
            raise InputError(
                "a dense model needs model.active_experts=2 or more to become a mixture. A lone "
                "expert must have the gate 1 to keep the loss, and its router could then not learn."
            )
        return replace(dense, experts=experts, active_experts=active, normalizes_gates=True)

    def laid_out(self, mapping: WeightMapping, arch: Architecture) -> WeightMapping:
        module, _, fused = mapping.theirs[0].rpartition(".")
        if fused not in _FUSED:
            return mapping
        return mapping._replace(theirs=_stored(module, fused, arch.experts), by_expert=True)

    def as_stored(self, tensors: dict[str, Any]) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        for name, tensor in tensors.items():
            module, _, fused = name.rpartition(".")
            if fused in _FUSED:
                names = _stored(module, fused, len(tensor))
                stored |= zip(names, tensor.reshape(len(names), -1, tensor.shape[2]), strict=True)
            else:
                stored[name] = tensor
        return stored

    def config(self, arch: Architecture) -> Config:
        return super().config(arch) | {"intermediate_size": arch.active_ffn}

    def exported_config(self, arch: Architecture, vocabulary: Vocabulary) -> Config:
        config = super().exported_config(arch, vocabulary)
        if arch.hidden % 8 or arch.ffn % 8:  # their grouped product fails on such widths
            config["experts_implementation"] = "eager"
        return config

    def as_written(self, config: Config) -> Config:
        experts = config.get("num_local_experts", config.get("num_experts"))
        return super().as_written(config) | {"num_experts": experts}

    def keys_without_effect(self, config: Config) -> set[str]:
        return super().keys_without_effect(config) | {"intermediate_size"}  # that of a dense layer


def _counts(model: ModelSettings) -> tuple[int, int]:
    experts = model.experts or _EXPERTS
    return experts, model.active_experts or min(_ACTIVE, experts)


def _stored(module: str, fused: str, experts: int) -> tuple[str, ...]:
    return tuple(f"{module}.{n}.{part}.weight" for n in range(experts) for part in _FUSED[fused])
