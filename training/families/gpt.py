"""GPT-1, GPT-2 and GPT-3."""

from collections.abc import Iterator
from dataclasses import replace

from data_prep.objectives.base import Vocabulary
from data_prep.objectives.causal import NextToken
from training.architecture import Architecture
from training.families.base import Config, Family, TaskClass, common, token_classes
from training.families.weight_mapping import WeightMapping, module
from training.settings import ModelSettings

_KEYS = {
    "n_layer": "decoder_layers",
    "n_embd": "hidden",
    "n_head": "heads",
    "n_positions": "positions",
    "layer_norm_epsilon": "eps",
}


def _by_last_token(stem: str) -> dict[str, TaskClass]:
    scorer = TaskClass(f"{stem}ForSequenceClassification", "score", bias=False)
    return {"classify": scorer, "choice": scorer}


class Gpt2(Family):
    objectives = (NextToken,)
    model_type, model_class, auto_class = "gpt2", "GPT2LMHeadModel", "AutoModelForCausalLM"
    keys = _KEYS | {"n_inner": "ffn", "activation_function": "activation"}
    fixed = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    dropouts = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
    layout = "delimited"
    writes = ("summarize",)
    task_classes = _by_last_token("GPT2") | token_classes("GPT2")

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        return Architecture(
            **common(model, vocabulary),
            decoder_layers=model.layers,
            pre_norm=True,
            activation="gelu_new",
            window=model.window,
        )

    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]:
        yield from _outer("wte", "wpe", arch)
        for layer in range(arch.decoder_layers):
            ours, theirs = f"decoder.{layer}", f"transformer.h.{layer}"
            yield from module(f"{ours}.self_qkv", f"{theirs}.attn.c_attn", transposed=True)
            yield from module(f"{ours}.self_out", f"{theirs}.attn.c_proj", transposed=True)
            yield from _rest(ours, theirs, transposed=True)


class Gpt1(Gpt2):
    model_type, model_class = "openai-gpt", "OpenAIGPTLMHeadModel"
    keys = _KEYS
    fixed = {"afn": "gelu"}
    task_classes = _by_last_token("OpenAIGPT") | {
        task: names._replace(name=None) for task, names in token_classes("").items()
    }

    def architecture(self, model: ModelSettings, vocabulary: Vocabulary) -> Architecture:
        return replace(super().architecture(model, vocabulary), pre_norm=False, stack_norm=False)

    def problem(self, model: ModelSettings) -> str | None:
        wide = model.ffn in (None, 4 * model.hidden)
        return None if wide else "GPT-1's model.ffn must be four times model.hidden, or null"

    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]:
        yield from _outer("tokens_embed", "positions_embed", arch)
        yield from (
            link for link in super().pretraining_links(arch) if link.ours.startswith("decoder.")
        )


class Gpt3(Gpt2):
    """GPT-2 with a band on every second layer, which is GPT-Neo's class."""

    own_keys = ("window",)
    model_type, model_class = "gpt_neo", "GPTNeoForCausalLM"
    keys = {
        "num_layers": "decoder_layers",
        "hidden_size": "hidden",
        "num_heads": "heads",
        "intermediate_size": "ffn",
        "max_position_embeddings": "positions",
        "layer_norm_epsilon": "eps",
        "activation_function": "activation",
        "window_size": "window",
    }
    fixed = {}
    dropouts = ("embed_dropout", "attention_dropout", "resid_dropout")
    task_classes = _by_last_token("GPTNeo") | token_classes("GPTNeo")

    def exporter(self, arch: Architecture) -> Family:
        return self if arch.window else Gpt2()

    def config(self, arch: Architecture) -> Config:
        kinds = [("global", "local")[layer % 2] for layer in range(arch.decoder_layers)]
        return super().config(arch) | {"attention_layers": kinds, "attention_types": [[kinds, 1]]}

    def pretraining_links(self, arch: Architecture) -> Iterator[WeightMapping]:
        yield from _outer("wte", "wpe", arch)
        for layer in range(arch.decoder_layers):
            ours, theirs = f"decoder.{layer}", f"transformer.h.{layer}"
            names = tuple(f"{theirs}.attn.attention.{x}_proj.weight" for x in "qkv")
            # That class does not scale its attention, so the scale goes into Q.
            yield WeightMapping(
                f"{ours}.self_qkv_weight", names, scale=(arch.hidden // arch.heads) ** -0.5
            )
            yield from module(f"{ours}.self_out", f"{theirs}.attn.attention.out_proj")
            yield from _rest(ours, theirs, transposed=False)


def _outer(tokens: str, positions: str, arch: Architecture) -> Iterator[WeightMapping]:
    yield WeightMapping("tokens", (f"transformer.{tokens}.weight",))
    yield WeightMapping("decoder_positions", (f"transformer.{positions}.weight",))
    if arch.stack_norm:
        yield from module("decoder_norm", "transformer.ln_f")


def _rest(ours: str, theirs: str, transposed: bool) -> Iterator[WeightMapping]:
    yield from module(f"{ours}.self_norm", f"{theirs}.ln_1")
    yield from module(f"{ours}.ffn_norm", f"{theirs}.ln_2")
    yield from module(f"{ours}.ffn_in", f"{theirs}.mlp.c_fc", transposed=transposed)
    yield from module(f"{ours}.ffn_out", f"{theirs}.mlp.c_proj", transposed=transposed)
