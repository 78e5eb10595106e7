"""What tests of several packages share."""

import json
import tempfile
from functools import cache
from pathlib import Path

from data_prep.io import storage
from data_prep.job import PrepJob
from data_prep.readers.sources import find_sources
from data_prep.shards.manifest import Manifest
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.decoder import Decoder
from pipeline.resolve import defaults
from pipeline.run.folder import RunFolder, RunState

ROOT = Path(__file__).parent.parent
SMALL = {
    "tokenizer.vocab_size": 600,
    "data.seq_len": 32,
    "data.holdout": 0.05,
    "model.hidden": 30,
    "model.heads": 3,
    "model.ffn": None,
    "model.max_positions": 64,
    "train.batch_size": 7,
    "train.warmup_steps": 3,
    "train.precision": "fp32",
    "train.eval_examples": 9,
    "cluster.device": "cpu",
}
"""Sizes that divide by no worker count. The optimizer and all else are the shipped recipe's."""


def words(settings):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


_OWN = {
    "gpt3": {"model.window": 5},
    "llama": {"model.kv_heads": 1, "model.tied": False},
    "mistral": {"model.window": 5},
    "qwen2": {"model.kv_heads": 1},
    "qwen3": {"model.head_size": 8},
    "qwen3_moe": {"model.head_size": 8, "model.experts": 6, "model.active_experts": 2},
    "albert": {"model.embedding": 10},
    "modernbert": {"model.window": 8, "model.global_every": 3, "model.layers": 2},
    "t5": {"model.head_size": 8},
}
_PLAIN = {
    "train.optimizer": "adamw",
    "train.lr": 1e-3,
    "train.decay": "cosine",
    "train.final_lr_share": 0.1,
    "train.beta1": 0.9,
    "train.beta2": 0.98,
    "train.eps": 1e-6,
    "train.locality_share": 0,
    "train.softmax_stride": 1,
    "train.matching_head": False,
}


def plain(family):
    """The keys under which it trains as a plain PyTorch loop over a `transformers` model does."""
    return _PLAIN | ({"objective.pair_weight": 1} if family in ("bert", "albert") else {})


def small_recipe(family, settings):
    name = "roberta" if family == "distilbert" else family.replace("_", "-")
    usual = SMALL | _OWN.get(family, {})
    if "model.init" in settings:  # which brings its own shape
        usual = {key: value for key, value in usual.items() if not key.startswith("model.")}
    return defaults.load(f"{name}-tiny", words(usual | {"model.family": family} | settings))


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def job_for(recipe, pieces):
    """A preparation job, with its tokenizer in place. Without `pieces`, the run has one already."""
    run = RunFolder.at(recipe.out)
    if pieces:
        tokenizers.save(tokenizers.from_pieces(pieces), recipe.objective, run.tokenizer, "test")
    run.record(RunState(recipe.to_yaml()))
    decoder = Decoder.load(run.tokenizer) if recipe.data.format == "tokens" else None
    sources = find_sources(recipe.data, run.url, print, decoder)
    return PrepJob(sources, recipe.data, recipe.objective, recipe.seed, run)


def prepare(recipe, pieces):
    """The work that Beam would hand out, done in this process."""
    return job_for(recipe, pieces).run_here()


@cache
def _prepared_runs():
    return tempfile.TemporaryDirectory(), {}


def prepare_once(recipe, pieces):
    """As `prepare`, into a new folder, but equal work is done once and then copied.

    It is for tests that only need shards: it sees no patch, and no change of an input file.
    """
    folder, known = _prepared_runs()
    key = repr((recipe.data, recipe.objective, recipe.seed)), pieces
    if key not in known:
        out = tempfile.mkdtemp(dir=folder.name)
        prepare(recipe.model_copy(update={"out": out}), pieces)
        known[key] = out
    run = RunFolder.at(recipe.out)
    run.record(RunState(recipe.to_yaml()))
    for part in ("tokenizer", "tokens", "shards"):
        for path, content in tree_bytes(f"{known[key]}/{part}").items():
            storage.write(run / f"{part}/{path}", content)
    return Manifest.load(run.shards)


def tree_bytes(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
