"""The stage that copies a run's teacher and its first weights into its folder."""

import numpy as np

from data_prep.errors import InputError
from data_prep.tasks.base import CHAT
from data_prep.tokenizer import extend
from data_prep.tokenizer import folder as tokenizers
from pipeline import display
from pipeline.recipe.schema import Recipe
from pipeline.resolve import chat, jobs
from pipeline.run.folder import RunFolder, is_made_by_muon
from training.checkpoint import imported
from training.checkpoint.imported import Described
from training.export import sentences, usage
from training.export.huggingface import BY_MUON
from training.export.importing import (
    foreign_weights,
    load_quietly,
    read_architecture,
    read_model,
    read_weights,
    read_whole,
)
from training.families import family_of, foreign
from training.model import pruning, student
from training.model.architecture import Architecture, Stack
from training.model.foreign.architecture import ForeignArchitecture
from training.model.new_pieces import with_new_pieces


def store_models(recipe: Recipe, run: RunFolder) -> None:
    """Copy the teacher and the first weights into the run, unless it has them already."""
    source = recipe.model.init or recipe.teacher
    arch = recipe.imported
    if not arch or run.has_trained:
        return
    if not source:  # a model of a config, which with any class of the user's is kept here
        imported.store(run.init, "", Described(foreign.NAME, arch), {})
        return
    # Only with its shards does a run record what it copied, and so know that to be unchanged.
    has_teacher = run.has_shards and imported.describe(run.teacher, recipe.teacher)
    if recipe.teacher and not has_teacher:
        _store_teacher(recipe, recipe.teacher, run)
    stored = imported.describe(run.init, source) if run.has_shards else None
    start = _start(recipe, arch)
    has_weights = bool(stored and imported.names(run.init))
    is_cut = start in ("copied", "pruned")  # as the keys of `distill` say, which may have changed
    if stored and stored.arch == arch and has_weights == (start != "random") and not is_cut:
        return
    weights, added = {}, {}
    if start == "random":
        display.note(f"Starting from random weights, with the tokenizer of {source}.")
    elif start == "imported":
        display.note(f"Starting from {source}, with its shape and tokenizer.")
        weights = _first_weights(recipe, source, arch)
        if recipe.tokenizer.extend:
            old, new = tokenizers.from_path(source), tokenizers.load_pipeline(run.tokenizer)
            added = extend.replaced(new, old.pipeline)
        weights = with_new_pieces(arch, weights, added | chat.first_rows(recipe, run))
    elif start == "copied":
        weights = _from_teacher(recipe, arch, imported.weights(run.teacher))
    kept_usage = imported.usage(run.init) if stored else _usage(recipe, source, arch, start)
    imported.store(
        run.init,
        source,
        Described(foreign.plain_name(recipe.model.family), arch),
        weights,
        kept_usage,
        min(added, default=None),
    )


def prune_teacher(recipe: Recipe, run: RunFolder) -> None:
    """Store a pruned student's first weights. They depend on the shards, so this comes later."""
    arch, teacher = recipe.imported, recipe.imported_teacher
    if not (arch and teacher) or run.has_trained or _start(recipe, arch) != "pruned":
        return
    from training.eval.student import first_loss, importance  # it loads torch

    display.note("Finding the teacher's most important layers, channels, heads and neurons.")
    job = jobs.train_job(recipe, run, run.manifest)
    scores = importance(job)
    narrowed = pruning.pruned(arch, teacher, imported.weights(run.teacher), scores)
    of_layers = None
    if recipe.distill.layers == "important" and arch.stacks != teacher.stacks:
        # Some teachers rest on a few layers, and others suffer more from the loss of neighbours.
        spread, important = (
            first_loss(job, student.copied(arch, teacher, narrowed, importance=each))
            for each in (None, scores)
        )
        of_layers = scores if important < spread else None
    weights = _from_teacher(recipe, arch, narrowed, of_layers)
    described, kept_usage = Described(recipe.model.family, arch), imported.usage(run.init)
    imported.store(run.init, str(recipe.teacher), described, weights, kept_usage)


def _start(recipe: Recipe, arch: Architecture) -> str:
    """`imported`, or one of the starts of a student."""
    teacher, resets = recipe.imported_teacher, recipe.model.reset
    if teacher and not recipe.model.init:
        return student.start_of(arch, teacher, recipe.distill, resets)
    return "random" if resets else "imported"


def _from_teacher(
    recipe: Recipe,
    arch: Architecture,
    weights: dict[str, np.ndarray],
    importance: dict[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    assert recipe.imported_teacher
    teacher, is_lower = recipe.imported_teacher, recipe.distill.layers == "lower"
    stack: Stack = "decoder" if arch.decoder_layers else "encoder"
    kept = ", ".join(map(str, student.kept_layers(arch, teacher, stack, is_lower, importance)))
    display.note(f"The student starts from the teacher's {stack} layers {kept}.")
    if teacher.segment_types and not arch.segment_types:
        weights = student.without_segments(weights)
    return student.copied(arch, teacher, weights, is_lower, importance)


def _usage(recipe: Recipe, source: str, arch: Architecture, start: str) -> usage.Usage:
    """What an export will keep of how the model that it began from is used, and whose that is."""
    kept: usage.Usage = {"origin": load_quietly(source, usage.read_origin)._asdict()}
    if start != "random" and is_made_by_muon(source):
        kept[BY_MUON] = True
    if recipe.task.name == CHAT:
        return kept | chat.usage_of(recipe)
    if recipe.family.keeps_usage and start != "random" and not arch.head:
        kept |= load_quietly(source, usage.read)
    pooled = recipe.teacher if arch.embeds else source
    embedder = load_quietly(str(pooled), sentences.read) if arch.embeds or not arch.head else None
    if embedder and embedder.others:
        display.note(
            f"Warning: {pooled} has {embedder.others[0]}, which Lacuna does not implement. The "
            "export is a plain `transformers` model, and none of sentence-transformers."
        )
    elif embedder and embedder.prompt and arch.embeds:
        raise InputError(f"teacher={pooled} has a default prompt, which a student cannot learn")
    elif embedder:
        kept["embedder"] = embedder._replace(is_projected=bool(arch.projection))._asdict()
    return kept


def _store_teacher(recipe: Recipe, source: str, run: RunFolder) -> None:
    assert recipe.imported_teacher
    family, arch = read_model(source)[0], recipe.imported_teacher
    draft = tokenizers.from_path(source)
    init = recipe.model.init
    known = draft.pipeline.get_vocab().items()
    if init and not tokenizers.from_path(init).pipeline.get_vocab().items() <= known:
        raise InputError(f"model.init={init} has another tokenizer than teacher={source}")
    needed = tokenizers.fitted(draft, recipe.objective).vocabulary.size
    if needed > arch.vocab_size and not recipe.task.name:
        raise InputError(f"teacher={source} lacks special tokens that its objective needs")
    weights = read_whole(source, family_of(family), arch)
    imported.store(run.teacher, source, Described(family, arch), weights)


def _first_weights(recipe: Recipe, source: str, arch: Architecture) -> dict[str, np.ndarray]:
    if isinstance(arch, ForeignArchitecture):
        theirs: Architecture = arch
        weights, _, unused = foreign_weights(source, arch)
        if unused:
            display.note(f"These weights of {source} are not used: {', '.join(unused)}.")
    else:
        family, theirs = (read_model if recipe.task.name else read_architecture)(source)
        weights, _ = read_weights(source, family_of(family), theirs)
    declared = arch.weights
    same_head = arch.head and arch.head.starts_from(theirs.head)
    weights = {
        name: weight
        for name, weight in weights.items()
        if name in declared and (same_head or declared[name].part != "task")
    }
    if arch.experts and not theirs.experts:
        display.note(
            f"Each of the {arch.experts} experts starts as its layer's feed-forward layer."
        )
        for name in (name for name, each in declared.items() if each.experts):
            weights[name] = np.broadcast_to(weights[name], declared[name].shape)
    new = [name for name, each in declared.items() if name not in weights and each.part != "source"]
    if new:
        display.note(f"These start at random: {', '.join(new)}.")
    return weights
