"""The last stage: a checkpoint as a `transformers` folder, with its model card."""

from collections.abc import Callable

from data_prep import storage
from data_prep.errors import InputError
from data_prep.tokenizer import folder as tokenizers
from pipeline.recipe import Recipe
from pipeline.run_folder import RunFolder
from training import checkpoint
from training.checkpoint import Checkpoint
from training.hub import export as hub
from training.metrics import read_metrics

_UNFINISHED = ".lacuna-unfinished"


def export(recipe: Recipe, run: RunFolder, saved: Checkpoint, folder: str) -> None:
    vocabulary = tokenizers.vocabulary(run / "tokenizer")
    arch = recipe.architecture(vocabulary)
    hub.write_weights(recipe.family, arch, saved.weight, folder)
    hub.write_tokenizer(run / "tokenizer", arch, folder)
    storage.write(storage.join(folder, "README.md"), _card(recipe, run, saved, arch.parameters))
    # The folder counts as finished once it has this file.
    config = hub.config_of(recipe.family, arch, vocabulary) | {"lacuna_family": _kind(recipe)}
    storage.write_json(storage.join(folder, hub.CONFIG), config)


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
    saved = checkpoint.newest_sound(root, note) if step is None else run.checkpoint(step)
    if not saved:
        raise InputError(f"{run.shown} has no checkpoint yet. Train it first.")
    storage.create(unfinished, b"")
    for name in storage.names(to):
        if name.startswith((".partial-", ".tmp")) or name.endswith(".safetensors"):
            storage.remove(storage.join(to, name))
    export(recipe, run, saved, to)
    storage.remove(unfinished)
    return saved.step


def _card(recipe: Recipe, run: RunFolder, saved: Checkpoint, parameters: int) -> str:
    """It names no path of the user's, since a card is made to be published."""
    records = read_metrics(run / "metrics.jsonl")
    losses = {record["step"]: record.get("valid_loss") for record in records}
    loss = losses.get(saved.step)
    auto, model = recipe.family.auto_class, recipe.model
    start = "another model's" if model.init else "random"
    return f"""---
library_name: transformers
tags: [{model.family}, lacuna]
---

# A {model.family} model with {parameters:,} parameters

Pretrained with Lacuna, from {start} weights. It will repeat what is in its corpus.

| | |
|---|---|
| Steps | {saved.step:,} of {recipe.train.steps:,} |
| Batch | {recipe.train.batch_size} sequences of {recipe.data.seq_len} tokens |
| Tokens seen | {saved.tokens_seen:,} |
| Held-out loss | {"not measured" if loss is None else f"{loss:.4f}"} |

```python
from transformers import {auto}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = {auto}.from_pretrained(folder)
```
"""
