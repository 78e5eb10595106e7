"""A run's own copies of its teacher and its first weights."""

import numpy as np

from data_prep.errors import InputError
from data_prep.tasks.head import Head
from data_prep.tokenizer import folder as tokenizers
from pipeline.display import Display
from pipeline.recipe.schema import Recipe
from pipeline.run.folder import RunFolder
from training.architecture import Architecture, Stack
from training.checkpoint import imported
from training.checkpoint.imported import Described
from training.export.importing import read_architecture, read_model, read_weights, read_whole
from training.families import FAMILIES
from training.models import student


def store_weights(recipe: Recipe, run: RunFolder, display: Display) -> None:
    source, arch = recipe.model.init or recipe.teacher, recipe.imported
    if not (source and arch) or run.has_trained:
        return
    has_teacher = run.has_shards and imported.describe(run / "teacher", recipe.teacher)
    if recipe.teacher and not has_teacher:
        _store_teacher(recipe, recipe.teacher, run)
    stored, anew = imported.describe(run / "init", source), _starts_anew(recipe)
    if stored and stored.arch == arch and bool(imported.names(run / "init")) != anew:
        return
    if anew:
        display.note(f"Starting from random weights, with the tokenizer of {source}.")
        weights = {}
    elif recipe.model.init:
        display.note(f"Starting from {source}, with its shape and tokenizer.")
        weights = _first_weights(recipe, source, arch, display)
    else:
        assert recipe.imported_teacher
        stack: Stack = "decoder" if arch.decoder_layers else "encoder"
        kept = student.chosen_layers(recipe.imported_teacher.stacks[stack], arch.stacks[stack])
        display.note(
            f"The student starts from the teacher's {stack} layers {', '.join(map(str, kept))}."
        )
        weights = student.copied(arch, recipe.imported_teacher, imported.weights(run / "teacher"))
    imported.store(run / "init", source, Described(recipe.model.family, arch), weights)


def _starts_anew(recipe: Recipe) -> bool:
    arch, teacher = recipe.imported, recipe.imported_teacher
    narrower = arch and teacher and not recipe.model.init and not student.can_copy(arch, teacher)
    return recipe.model.reset or bool(narrower)


def _store_teacher(recipe: Recipe, source: str, run: RunFolder) -> None:
    family, arch = read_model(source)
    draft = tokenizers.from_path(source)
    init, known = recipe.model.init, draft.pipeline.get_vocab().items()
    if init and not tokenizers.from_path(init).pipeline.get_vocab().items() <= known:
        raise InputError(f"model.init={init} has another tokenizer than teacher={source}")
    needed = tokenizers.fitted(draft, recipe.objective).vocabulary.size
    if needed > arch.vocab_size and not recipe.task.name:
        raise InputError(f"teacher={source} lacks special tokens that its objective needs")
    weights = read_whole(source, FAMILIES[family], arch)
    imported.store(run / "teacher", source, Described(family, arch), weights)


def _first_weights(
    recipe: Recipe, source: str, arch: Architecture, display: Display
) -> dict[str, np.ndarray]:
    family, theirs = (read_model if recipe.task.name else read_architecture)(source)
    weights, shapes = read_weights(source, FAMILIES[family], theirs)[0], arch.shapes()
    same_head = _answers(theirs.head) == _answers(arch.head)
    weights = {
        name: weight
        for name, weight in weights.items()
        if name in shapes and (same_head or not name.startswith("task_"))
    }
    new = (name for name in shapes if name not in weights and not name.startswith("source"))
    if lacking := ", ".join(new):
        display.note(f"These start at random: {lacking}.")
    return weights


def _answers(head: Head | None) -> object:
    return head and (head.task, head.labels, head.kind)
