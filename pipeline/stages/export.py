"""The last stage: a checkpoint as a `transformers` folder, with its model card."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.objectives.base import Vocabulary
from data_prep.tasks.settings import WRITING
from data_prep.tokenizer import folder as tokenizers
from pipeline.recipe.schema import Recipe
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.checkpoint import checkpoints, imported
from training.checkpoint.checkpoints import Checkpoint
from training.export import huggingface as hub
from training.trackers.metrics import read_metrics

_UNFINISHED = ".lacuna-unfinished"


def export(recipe: Recipe, run: RunFolder, saved: Checkpoint, folder: str) -> None:
    vocabulary = tokenizers.vocabulary(run / "tokenizer")
    arch = replace(recipe.architecture(vocabulary), projection=None)
    hub.write_weights(recipe.family, arch, saved.weight, folder)
    hub.write_tokenizer(run / "tokenizer", arch, folder)
    storage.write(storage.join(folder, "README.md"), _card(recipe, run, saved, arch))
    # The folder counts as finished once it has this file.
    config = hub.config_of(recipe.family, arch, vocabulary)
    config["lacuna_family"] = _kind(recipe)
    if arch.head:
        kept = recipe.task.model_dump(include={"stride", "answer_len", "target_len", "languages"})
        config[hub.TASK]["settings"] = kept | {"seq_len": recipe.data.seq_len}
    if recipe.task.name in WRITING:
        storage.write_json(storage.join(folder, hub.GENERATION), _search(recipe, arch, vocabulary))
    storage.write_json(storage.join(folder, hub.CONFIG), config)


def _search(recipe: Recipe, arch: Architecture, vocabulary: Vocabulary) -> dict[str, Any]:
    task, rewrites = recipe.task, bool(arch.encoder_layers)
    no_repeat = (
        3 * (rewrites and task.name == "summarize") if task.no_repeat is None else task.no_repeat
    )
    search = {
        "num_beams": task.beams or (4 if rewrites else 1),
        "no_repeat_ngram_size": no_repeat,
        "max_new_tokens": task.longest_target(recipe.data.seq_len, one_stack=not rewrites),
        "eos_token_id": vocabulary.eos,
        "pad_token_id": vocabulary.pad,
    }
    if rewrites:
        search["decoder_start_token_id"] = vocabulary.decoder_start
        search["forced_bos_token_id"] = None if vocabulary.tags else vocabulary.bos
    return search


def _kind(recipe: Recipe) -> str:
    """BART and MASS share a class, and how to use one depends on its objective."""
    return {"denoising": "bart", "masked_span": "mass"}.get(
        recipe.objective.name, recipe.model.family
    )


def export_step(run: RunFolder, step: int | None, to: str, note: Callable[[str], None]) -> int:
    """Export a chosen checkpoint, or the newest sound one, and return its step."""
    recipe, unfinished = run.recipe(), storage.join(to, _UNFINISHED)
    taken = storage.kind(to) == "file" or (storage.names(to) and not storage.exists(unfinished))
    if taken:
        raise InputError(f"--to {to} is there already and not empty. Choose a new folder.")
    root = run / "checkpoints"
    saved = checkpoints.latest_valid(root, note) if step is None else run.checkpoint(step)
    if not saved:
        raise InputError(f"{run.shown} has no checkpoint yet. Train it first.")
    storage.create(unfinished, b"")
    for name in storage.names(to):
        if name.startswith((".partial-", ".tmp")) or name.endswith(".safetensors"):
            storage.remove(storage.join(to, name))
    export(recipe, run, saved, to)
    storage.remove(unfinished)
    return saved.step


def _card(recipe: Recipe, run: RunFolder, saved: Checkpoint, arch: Architecture) -> str:
    """It names no path of the user's, since a card is made to be published."""
    records = read_metrics(run / "metrics.jsonl")
    losses = {record["step"]: record.get("valid_loss") for record in records}
    loss = losses.get(saved.step)
    model, stock = recipe.model, recipe.family.exporter(arch).class_of(arch)
    start = "another model's" if recipe.imported and imported.names(run / "init") else "random"
    how = f"Fine-tuned for `{recipe.task.name}`" if arch.head else "Pretrained"
    how += " under a teacher" * bool(recipe.teacher)
    use = "No `transformers` class holds all of it. `lacuna eval` and `lacuna generate` load it."
    if stock:
        auto = stock if arch.head else recipe.family.auto_class
        use = f"""```python
from transformers import {auto}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = {auto}.from_pretrained(folder)
```"""
    return f"""---
library_name: transformers
tags: [{model.family}, lacuna]
---

# A {model.family} model with {arch.parameters:,} parameters

{how} with Lacuna, from {start} weights. It will repeat what is in its data.

| | |
|---|---|
| Steps | {saved.step:,} of {recipe.train.steps:,} |
| Batch | {recipe.train.batch_size} sequences of {recipe.data.seq_len} tokens |
| Tokens seen | {saved.tokens_seen:,} |
| Held-out loss | {"not measured" if loss is None else f"{loss:.4f}"} |

{use}
"""
