"""The stage that copies a run's teacher and its first weights into its folder."""

import numpy as np

from data_prep.errors import InputError
from data_prep.tasks.head import Head
from data_prep.tokenizer import folder as tokenizers
from pipeline.display import Display
from pipeline.resolve.settings import Training
from pipeline.run.folder import RunFolder
from training.architecture import Architecture, Stack
from training.checkpoint import imported
from training.checkpoint.imported import Described
from training.export import usage
from training.export.importing import (
    load_quietly,
    read_architecture,
    read_model,
    read_weights,
    read_whole,
)
from training.families import FAMILIES
from training.models import student


def store_models(training: Training, run: RunFolder, display: Display) -> None:
    """Copy the teacher and the first weights into the run, unless it has them already."""
    source = training.model.init or training.teacher_name
    arch = training.imported
    if not (source and arch) or run.has_trained:
        return
    # Only with its shards does a run record what it copied, and so know that to be unchanged.
    has_teacher = run.has_shards and imported.describe(run.teacher, training.teacher_name)
    if training.teacher_name and not has_teacher:
        _store_teacher(training, training.teacher_name, run)
    stored = imported.describe(run.init, source) if run.has_shards else None
    is_random = _starts_at_random(training, arch)
    if stored and stored.arch == arch and bool(imported.names(run.init)) != is_random:
        return
    if is_random:
        display.note(f"Starting from random weights, with the tokenizer of {source}.")
        weights = {}
    elif training.model.init:
        display.note(f"Starting from {source}, with its shape and tokenizer.")
        weights = _first_weights(training, source, arch, display)
    else:
        assert training.teacher
        teacher = training.teacher.arch
        stack: Stack = "decoder" if arch.decoder_layers else "encoder"
        kept = student.kept_layers(arch, teacher, stack)
        display.note(
            f"The student starts from the teacher's {stack} layers {', '.join(map(str, kept))}."
        )
        weights = student.copied(arch, teacher, imported.weights(run.teacher))
    keeps_usage = training.family.keeps_usage and not (is_random or arch.head)
    kept_usage = load_quietly(source, usage.read) if keeps_usage else None
    imported.store(run.init, source, Described(training.model.family, arch), weights, kept_usage)


def _starts_at_random(training: Training, arch: Architecture) -> bool:
    if training.model.reset:
        return True
    teacher = None if training.model.init else training.teacher
    return bool(teacher and not student.can_copy(arch, teacher.arch))


def _store_teacher(training: Training, source: str, run: RunFolder) -> None:
    family, arch = read_model(source)
    draft = tokenizers.from_path(source)
    init = training.model.init
    known = draft.pipeline.get_vocab().items()
    if init and not tokenizers.from_path(init).pipeline.get_vocab().items() <= known:
        raise InputError(f"model.init={init} has another tokenizer than teacher={source}")
    needed = tokenizers.fitted(draft, training.objective).vocabulary.size
    if needed > arch.vocab_size and not training.task.name:
        raise InputError(f"teacher={source} lacks special tokens that its objective needs")
    weights = read_whole(source, FAMILIES[family], arch)
    imported.store(run.teacher, source, Described(family, arch), weights)


def _first_weights(
    training: Training, source: str, arch: Architecture, display: Display
) -> dict[str, np.ndarray]:
    family, theirs = (read_model if training.task.name else read_architecture)(source)
    weights, _ = read_weights(source, FAMILIES[family], theirs)
    shapes = arch.shapes()
    same_head = _outputs(theirs.head) == _outputs(arch.head)
    weights = {
        name: weight
        for name, weight in weights.items()
        if name in shapes and (same_head or not name.startswith("task_"))
    }
    new = [name for name in shapes if name not in weights and not name.startswith("source")]
    if new:
        display.note(f"These start at random: {', '.join(new)}.")
    return weights


def _outputs(head: Head | None) -> object:
    return head and (head.task, head.labels, head.kind)
