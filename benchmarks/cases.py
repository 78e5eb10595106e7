"""The models and batch sizes that the speed benchmark and the profile train."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import machine
from pipeline.diagnostics.synthetic import write_synthetic_shards
from pipeline.recipe.schema import Recipe
from pipeline.resolve.defaults import load
from pipeline.run.folder import RunFolder
from training.checkpoint import imported
from training.distributed.precision import choose_precision
from training.families import FAMILIES
from training.model.initial import initial_weight

_PRETRAINED = [name for name in FAMILIES if name != "distilbert"]
_UNAIDED = [
    *("train.optimizer=adamw", "train.locality_share=0", "train.matching_head=false"),
    "train.softmax_stride=1",
]
_SMALL = [
    *("model.layers=4", "model.hidden=256", "model.heads=4", "tokenizer.vocab_size=50000"),
    *("data.seq_len=128", "train.batch_size=16", "model.dropout=0.1", "model.ffn=null"),
    *_UNAIDED,
]
_BASE = [
    *("model.layers=12", "model.hidden=768", "model.heads=12"),
    *("data.seq_len=512", "train.batch_size=64"),
]
_OWN = {
    **{name: ["objective.train_mask=null"] for name in ("bert", "roberta", "albert")},
    # Their classes in `transformers` have no dropout, or not in the same places.
    **{name: ["model.dropout=0"] for name in ("llama", "mistral", "qwen2", "qwen3", "modernbert")},
    # A token meets as many neurons as in the dense models.
    "qwen3_moe": ["model.dropout=0", "model.experts=16", "model.active_experts=2", "model.ffn=512"],
    # The Trainer carries no memory from one segment to the next.
    "xlnet": ["objective.segments=1"],
}
_SIZES = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024}
_HEADS = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 4}
_CONFIGS = {
    "gemma3_text": _HEADS | {"head_dim": 64},
    "gemma2": _HEADS | {"head_dim": 64},
    "olmo3": _HEADS,
    "phi3": _HEADS,
    "mamba": _SIZES | {"intermediate_size": 512},
    "deberta-v2": _SIZES | {"num_attention_heads": 4, "relative_attention": True},
}
"""Models that `transformers` computes on both sides."""
_FOREIGN = ["gpt2-tiny", *_SMALL, "model.family=transformers"]
# The Trainer's attention crosses the borders of documents.
_MODERNBERT = ["modernbert-base", "data.mask_documents=false"]
_CPU_CASES = {
    **{
        name: [f"{name.replace('_', '-')}-tiny", *_SMALL, *_OWN.get(name, [])]
        for name in _PRETRAINED
    },
    **dict.fromkeys(_CONFIGS, _FOREIGN),
    "deberta-v2": [*_FOREIGN, "objective.name=masked"],
    "qwen3-moe-tiny": ["qwen3-moe-tiny", "train.batch_size=16", *_UNAIDED],
    "gpt2-small": ["gpt2-small", "train.batch_size=2"],
    "bert-base": ["bert-base", "data.seq_len=512", "train.batch_size=4"],
    "bart-base": ["bart-base", "train.batch_size=4"],
    "llama-135m": ["llama-135m", "train.batch_size=1"],
    "modernbert-base": [*_MODERNBERT, "train.batch_size=2"],
    "t5-base": ["t5-base", "train.batch_size=4"],
    "distill": ["distilbert", *_SMALL, "model.layers=2"],
    "distilbert": ["distilbert", "data.seq_len=128", "train.batch_size=16"],
}
_WIDE = [
    *("model.layers=2", "tokenizer.vocab_size=8192", "data.mask_documents=false"),
    *("data.seq_len=4096", "train.batch_size=16", "train.micro_batch_size=4"),
    *("train.activation_checkpointing=false", "train.zero=2"),
]
_GPU_CASES = {
    **{name: [*_CPU_CASES[name], *_BASE] for name in _PRETRAINED},
    # The published speeds of this model, such as llm.c's, are without dropout.
    "gpt2-small": [
        "gpt2-small",
        "train.batch_size=64",
        "train.micro_batch_size=32",
        "model.dropout=0",
    ],
    "gpt2-xl": ["gpt2-xl", "train.batch_size=32", "train.micro_batch_size=4"],
    "llama-135m": ["llama-135m", "train.batch_size=32", "train.micro_batch_size=16"],
    "llama-wide": ["llama-8b", *_WIDE],
    "llama-long": [
        "llama-8b",
        *_WIDE,
        "data.seq_len=32768",
        "train.batch_size=2",
        "train.micro_batch_size=1",
    ],
    "qwen3-moe-wide": ["qwen3-30b-a3b", *_WIDE],
    "modernbert-base": [*_MODERNBERT, "train.batch_size=64", "train.micro_batch_size=32"],
    "t5-base": ["t5-base", "train.batch_size=64", "train.micro_batch_size=32"],
    "distilbert": ["distilbert", "train.batch_size=32"],
}


def available() -> dict[str, list[str]]:
    """The recipe name and the overrides of each case for this machine's device."""
    return _GPU_CASES if machine.device().type == "cuda" else _CPU_CASES


@contextmanager
def prepared(case: str, overrides: list[str]) -> Iterator[Recipe]:
    """Yield a case's recipe, whose temporary run folder holds synthetic shards and any teacher."""
    name, *keys = available()[case]
    device = machine.device()
    keys.append(f"train.precision={choose_precision('auto', device)}")
    if device.type == "cuda":
        keys.append("train.compile=true")  # as in any run that is long enough to be timed
    with tempfile.TemporaryDirectory() as out:
        if case in _CONFIGS:
            config = Path(out, "config.json")
            config.write_text(json.dumps(_CONFIGS[case] | {"model_type": case}))
            keys.append(f"model.config={config}")
        recipe = load(name, [*keys, *overrides, f"out={out}"])
        write_synthetic_shards(recipe, RunFolder.at(out).shards)
        yield _with_teacher(recipe) if recipe.model.family == "distilbert" else recipe


def _with_teacher(recipe: Recipe) -> Recipe:
    """Store a BERT of twice the layers, with random weights, as the recipe's teacher."""
    bert = recipe.changed("model", family="bert", layers=2 * recipe.model.layers)
    arch = bert.architecture(recipe.expected_vocabulary)
    weights = {name: initial_weight(arch, name, 1) for name in arch.weights}
    folder = RunFolder.at(recipe.out).teacher
    imported.store(folder, "random", imported.Described("bert", arch), weights)
    return recipe.model_copy(update={"imported_teacher": arch})
