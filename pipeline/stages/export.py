"""The last stage: a checkpoint as a `transformers` folder, with its model card."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths
from data_prep.objectives.base import Vocabulary
from data_prep.tasks.settings import WRITING
from data_prep.tokenizer import folder as tokenizers
from pipeline.resolve.settings import Training
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.checkpoint import checkpoints, imported
from training.checkpoint.checkpoints import Checkpoint
from training.export import FORMATS, huggingface
from training.export.model import TrainedModel
from training.families import trained_as
from training.trackers.metrics import read_metrics


def export_final(training: Training, run: RunFolder, note: Callable[[str], None]) -> None:
    """Write the last step's model into the run. A model that was exported there is kept."""
    if run.has_model:
        aside = RunPaths.at(run.new_superseded())
        huggingface.FOLDER.move(run.model, aside.model)
        note(f"The model of an earlier step is now in {run.show(aside.model)}.")
    _write(training, run, run.checkpoint(training.train.steps), run.model)


def export_step(run: RunFolder, step: int | None, to: str, note: Callable[[str], None]) -> int:
    """Export a chosen checkpoint, or the newest valid one, and return its step."""
    training = Training.of(run.recipe())
    was_interrupted = storage.exists(storage.join(to, ownership.UNFINISHED))
    if storage.kind(to) == "file" or (storage.names(to) and not was_interrupted):
        raise InputError(f"--to {to} is there already and not empty. Choose a new folder.")
    target = storage.absolute(to) + "/"
    if any(target.startswith(f"{part}/") for part in run.parts) and target != f"{run.model}/":
        raise InputError(f"--to {to} is a place that the run itself uses. Choose a new folder.")
    if step is None:
        saved = checkpoints.latest_valid(run.checkpoints, note)
    else:
        saved = run.checkpoint(step)
        saved.verify()
    if not saved:
        raise InputError(f"{run.shown} has no checkpoint yet. Train it first.")
    _write(training, run, saved, to)
    return saved.step


def _write(training: Training, run: RunFolder, saved: Checkpoint, folder: str) -> None:
    vocabulary = tokenizers.vocabulary(run.tokenizer)
    arch = replace(training.architecture(vocabulary), projection=None)
    lengths = training.task.model_dump(include={"stride", "answer_len", "target_len", "languages"})
    model = TrainedModel(
        family=training.family,
        arch=arch,
        weight=saved.weight,
        tokenizer=run.tokenizer,
        card=_card(training, run, saved, arch),
        lacuna_family=trained_as(training.model.family, training.objective),
        task_settings=lengths | {"seq_len": training.seq_len} if arch.head else None,
        generation=_search(training, arch, vocabulary) if training.task.name in WRITING else None,
    )
    FORMATS["transformers"](model, folder)


def _search(training: Training, arch: Architecture, vocabulary: Vocabulary) -> dict[str, Any]:
    task, rewrites = training.task, bool(arch.encoder_layers)
    no_repeat = (
        3 * (rewrites and task.name == "summarize") if task.no_repeat is None else task.no_repeat
    )
    search = {
        "num_beams": task.beams or (4 if rewrites else 1),
        "no_repeat_ngram_size": no_repeat,
        "max_new_tokens": task.longest_target(training.seq_len, one_stack=not rewrites),
        "eos_token_id": vocabulary.eos,
        "pad_token_id": vocabulary.pad,
    }
    if rewrites:
        search["decoder_start_token_id"] = vocabulary.decoder_start
        search["forced_bos_token_id"] = None if vocabulary.tags else vocabulary.bos
    return search


def _card(training: Training, run: RunFolder, saved: Checkpoint, arch: Architecture) -> str:
    """It names no path of the user's, since a card is made to be published."""
    records = read_metrics(run.metrics)
    losses = {record["step"]: record.get("valid_loss") for record in records}
    loss = losses.get(saved.step)
    model, stock = training.model, training.family.exporter(arch).class_of(arch)
    start = "another model's" if training.imported and imported.names(run.init) else "random"
    how = f"Fine-tuned for `{training.task.name}`" if arch.head else "Pretrained"
    if training.teacher:
        how += " under a teacher"
    use = "No `transformers` class holds all of it. `lacuna eval` and `lacuna generate` load it."
    if stock:
        auto = stock if arch.head else training.family.auto_class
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
| Steps | {saved.step:,} of {training.train.steps:,} |
| Batch | {training.train.batch_size} sequences of {training.seq_len} tokens |
| Tokens seen | {saved.tokens_seen:,} |
| Held-out loss | {"not measured" if loss is None else f"{loss:.4f}"} |

{use}
"""
