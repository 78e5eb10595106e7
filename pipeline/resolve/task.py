"""What a fine-tuning run starts from: its examples, its head and its tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from data_prep.errors import InputError
from data_prep.task_files.inheriting import Start
from data_prep.task_files.splits import Splits
from data_prep.tasks import layout
from data_prep.tasks.base import CHAT, EMBED, TASKS, Example
from data_prep.tasks.chat import ChatEncoder
from data_prep.tasks.rows import Encoder
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.train import train_up_to
from pipeline import display
from pipeline.recipe.schema import Recipe
from pipeline.resolve import chat
from pipeline.run.folder import RunFolder
from training.checkpoint import imported
from training.export.importing import read_config, read_file


class TaskInput(NamedTuple):
    splits: Splits
    draft: tokenizers.Draft
    """The tokenizer as `tokenizer.path` has it; for a chat model, with its template."""
    encoder: Encoder | ChatEncoder


def read(recipe: Recipe) -> Splits:
    """The head that the recipe's model gets, and each split's examples."""
    known = (*recipe.family.task_classes, *recipe.family.writes)
    if recipe.task.name not in (*known, EMBED, CHAT):
        raise InputError(
            f"a {recipe.model.family} model cannot {recipe.task.name}. It can: {', '.join(known)}."
        )

    def answers(examples: Sequence[Example]) -> np.ndarray:
        from training.inference.predict import classified  # it loads torch

        return classified(str(recipe.teacher or recipe.model.init), recipe.data.seq_len, examples)

    model = recipe.imported_teacher or recipe.imported
    start = Start(model.head, bool(recipe.teacher), answers) if model and model.head else None
    return Splits(recipe.data, recipe.task, recipe.data_seed, start, display.note)


def gather(recipe: Recipe, run: RunFolder) -> tuple[Recipe, TaskInput | None]:
    """The recipe with its head; and the examples, unless the run has them as shards."""
    assert recipe.imported
    if recipe.task.name == CHAT:
        plain = recipe.model_copy(update={"imported": chat.language_model(recipe)})
        return plain, None if run.has_shards else _conversations(plain)
    stored = imported.describe(run.init)
    data = None
    if run.has_shards and stored and stored.arch.head:
        head = stored.arch.head
        if head.task not in (*recipe.family.task_classes, *recipe.family.writes, EMBED):
            return recipe, None  # another recipe's run, which is refused by its keys
        source_layers = stored.arch.source_layers
        source_vocab_size = stored.arch.source_vocab_size
    else:
        splits = read(recipe)
        head = splits.head
        draft, encoder = _tokenizer(recipe, splits)
        data = TaskInput(splits, draft, encoder)
        display.note("\n".join(splits.understood))
        source_layers = _source_layers(recipe)
        source = encoder.source
        source_vocab_size = source.get_vocab_size() if source else 0
    arch = recipe.family.exporter(recipe.imported).with_head(recipe.imported, head)
    arch = replace(arch, source_layers=source_layers, source_vocab_size=source_vocab_size)
    return recipe.model_copy(update={"imported": arch}), data


def _conversations(recipe: Recipe) -> TaskInput:
    encoder, splits = chat.encoder(recipe, display.note), read(recipe)
    display.note("\n".join(splits.understood))
    return TaskInput(splits, encoder.draft, encoder)


def _source_layers(recipe: Recipe) -> int:
    """The layers of the source encoder that the model has, or is to get."""
    assert recipe.imported
    if not TASKS[str(recipe.task.name)].translates or recipe.teacher or recipe.imported.head:
        return recipe.imported.source_layers
    wanted = recipe.task.source_layers
    if wanted and not recipe.imported.learns_positions:
        raise InputError(f"task.source_layers works for bart and mass, not {recipe.model.family}")
    return recipe.family.source_layers if wanted is None else wanted


def _tokenizer(recipe: Recipe, splits: Splits) -> tuple[tokenizers.Draft, Encoder]:
    """The tokenizer of the recipe's model, and what it becomes for the task."""
    arch, settings = recipe.imported, recipe.task
    assert arch
    task = TASKS[str(settings.name)]
    name = str(recipe.tokenizer.path)
    draft = tokenizers.from_path(name)
    if recipe.teacher:
        fitted = layout.unchanged(draft, read_config(name).get("decoder_start_token_id"))
    else:
        languages = settings.languages if task.translates and recipe.family.language_tags else []
        tags = [f"<lang:{language}>" for language in languages]
        fitted = layout.for_task(draft, recipe.family.layout, task.writes, tags)

    if arch.source_layers != (recipe.imported_teacher or arch).source_layers:
        raise InputError("model.init and the teacher must have the same source encoder")
    source = None
    if arch.source_layers:
        source = Tokenizer.from_file(read_file(name, tokenizers.SOURCE))
    elif _source_layers(recipe):
        texts = [example.text for example in splits.train]
        own = train_up_to(texts, settings.source_vocab_size)
        source = layout.for_task(own, "doubled", True, []).pipeline
    return draft, Encoder(arch, fitted, source, settings, recipe.data.seq_len)
