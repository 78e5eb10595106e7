"""Resolves a run's shape and tokenizer, which `model.init` or a teacher may decide."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from posixpath import dirname

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.objectives.base import Vocabulary
from data_prep.tasks.base import CHAT, EMBED, TASKS
from pipeline.recipe.schema import Recipe, check_lengths
from pipeline.resolve import foreign
from pipeline.resolve.defaults import Describe, describer
from pipeline.run.folder import RunFolder
from training.checkpoint.imported import Described
from training.export import sentences
from training.export.importing import load_quietly, read_embedder
from training.families import FAMILIES, FOREIGN, family_of
from training.families.foreign import plain_name
from training.model import student
from training.model.architecture import Architecture
from training.settings import EXPERT_KEYS

_MAX_STEP_TOKENS = 1 << 25
"""The most tokens in one worker's part of a batch, which it holds in memory whole."""


def with_shape(
    recipe: Recipe,
    run: RunFolder,
    describe: Describe | None = None,
    note: Callable[[str], None] = lambda _: None,
    runs_code: bool = True,
) -> Recipe:
    """The recipe with the shape and tokenizer that it will use. A task's head comes later."""
    _check_batch(recipe)
    init = recipe.model.init
    source = recipe.teacher or init
    if not (source or recipe.family is FOREIGN):
        return recipe
    if source:
        _check_sources(recipe, run)
    # A chain's earlier stages lie beside this run, and have no model yet.
    is_planned = bool(describe and init and dirname(storage.absolute(init)) == dirname(run.url))
    describe = describe or describer(run, bool(recipe.task.name))
    taught_by = describe(recipe.teacher, "teacher") if recipe.teacher else None
    teacher = taught_by.arch if taught_by else None
    if teacher and recipe.task.name == EMBED and not teacher.head:
        teacher = _as_embedder(str(recipe.teacher))
    # A user's class may take a model that nothing else can read.
    start = (
        describe(init, "init") if init and (is_planned or recipe.family is not FOREIGN) else None
    )
    if start and not (recipe.was_given("model.family") or run.has_shards):
        recipe = _with_family(recipe, start.family, note)
    arch: Architecture
    if recipe.family is FOREIGN:
        origin = start if init else taught_by
        arch = foreign.architecture(recipe, run, origin, is_planned, runs_code, note)
        recipe = foreign.fitted(recipe, arch, run)
    elif start:
        arch = _fitting(recipe, str(init), start)
    else:
        assert teacher
        arch = _student(recipe, teacher)
    if init or recipe.family is FOREIGN:
        shape = _shape(arch, recipe)
        for conflict in _conflicts(recipe, shape, arch) if init else ():
            if not run.has_shards:
                raise InputError(f"{conflict} Leave that key out.")
            note(f"Warning: {conflict}")  # the command that began a run must go on with it
        recipe = recipe.changed("model", **shape if init or not run.has_trained else {})
    if teacher and not recipe.task.name:
        arch = replace(arch, pair_head=False)
    if source:
        recipe = _with_tokenizer(recipe, source, (teacher or arch).vocab_size, note)
    if teacher:
        _check_teacher(recipe, teacher, arch)
        recipe = foreign.with_teacher(recipe, teacher, arch)
        recipe = recipe.model_copy(update={"imported_teacher": teacher})
        is_live = recipe.distill.taught and not recipe.stores_logits
        projected = (is_live or teacher.embeds) and arch.hidden != teacher.hidden
        arch = replace(arch, projection=teacher.hidden if projected else None)
    return check_lengths(recipe.model_copy(update={"imported": arch, "imported_teacher": teacher}))


def _with_family(recipe: Recipe, family: str, note: Callable[[str], None]) -> Recipe:
    """A recipe takes a model of any family that has its objective, or that is none of ours."""
    ours, theirs = recipe.family, family_of(family or recipe.model.family)
    is_other = (
        ours is not FOREIGN and theirs is not FOREIGN and ours.model_type != theirs.model_type
    )
    fits = type(recipe.objective) in theirs.objectives
    fits &= theirs.masks_documents or not recipe.data.mask_documents
    if theirs is ours or family == ours.dense or not ((is_other and fits) or theirs is FOREIGN):
        return recipe
    note(
        f"Chose model.family={plain_name(family)}: it is the one that computes {recipe.model.init}."
    )
    unused = [key for key in EXPERT_KEYS if key not in theirs.own_keys]
    if given := [
        key for key in unused if getattr(recipe.model, key) and recipe.was_given(f"model.{key}")
    ]:
        raise InputError(
            f"model.{given[0]} cannot hold: model.init={recipe.model.init} is a {family} model, "
            f"and only a {ours.dense} can become a mixture."
        )
    return recipe.changed("model", family=plain_name(family), **dict.fromkeys(unused))


def _as_embedder(teacher: str) -> Architecture:
    if not load_quietly(teacher, sentences.read):
        raise InputError(
            f"data.unlabelled is labelled by the teacher, and teacher={teacher} is neither "
            "fine-tuned nor a model of sentence-transformers. Its text goes in data.input."
        )
    return read_embedder(teacher)[1]


def _check_batch(recipe: Recipe) -> None:
    size, seq_len, workers = recipe.train.batch_size, recipe.data.seq_len, recipe.cluster.workers
    most = workers * (_MAX_STEP_TOKENS // seq_len)
    if size > most:
        raise InputError(
            f"train.batch_size={size} is too large. It counts sequences, and with data.seq_len="
            f"{seq_len} and cluster.workers={workers} the limit is {most:,}."
        )


def _check_sources(recipe: Recipe, run: RunFolder) -> None:
    if recipe.tokenizer.path not in (None, recipe.teacher or recipe.model.init):
        key = "the teacher" if recipe.teacher else "model.init"
        raise InputError(f"{key} brings its own tokenizer, so tokenizer.path must be null")
    for key, name in {"model.init": recipe.model.init, "teacher": recipe.teacher}.items():
        if not name or storage.exists(name):
            continue
        if f"{run.url}/".startswith(f"{storage.absolute(name)}/"):
            raise InputError(
                f"out={run.shown} would make a folder named {name}, and {key}={name} would then "
                "mean that folder and not the hub's model. Choose another out=."
            )


def _with_tokenizer(recipe: Recipe, source: str, size: int, note: Callable[[str], None]) -> Recipe:
    """The recipe with the tokenizer of `source`. Keys for training another one are named."""
    size = max(size, 300)
    used = {"path", "vocab_size", *(("extend", "sample_chars") if recipe.tokenizer.extend else ())}
    unused = list(recipe.tokenizer.model_dump(exclude_defaults=True, exclude=used))
    unused += ["vocab_size"] * (recipe.tokenizer.vocab_size != size)
    for key in (key for key in unused if recipe.was_given(f"tokenizer.{key}")):
        note(f"tokenizer.{key} is not used: {source} brings its tokenizer, of {size:,} pieces.")
    return recipe.changed("tokenizer", path=source, vocab_size=size)


def _fitting(recipe: Recipe, source: str, model: Described) -> Architecture:
    """The architecture of `model.init`, if the recipe's family can take it."""
    family = model.family or recipe.model.family
    arch = model.arch
    if family == recipe.family.dense:
        family, arch = recipe.model.family, recipe.family.from_dense(arch, recipe.model)
        if problem := recipe.family.problem(recipe.model):
            raise InputError(problem)
    kind = family_of(family).exporter(arch).model_type
    fitting = [name for name, f in FAMILIES.items() if f.exporter(arch).model_type == kind]
    if recipe.model.family not in fitting:
        raise InputError(
            f"model.init={source} is a {family} model, which model.family="
            f"{recipe.model.family} does not fit. "
            + (f"Use a recipe of {' or '.join(fitting)}." if fitting else "Leave that key out.")
        )
    if arch.source_layers and recipe.task.name != "translate":
        raise InputError(f"model.init={source} has a source encoder, so it can only translate")
    lacks_decoder = "decoder_layers" in recipe.family.own_keys and not arch.decoder_layers
    if lacks_decoder and recipe.task.name != "tag":
        raise InputError(f"model.init={source} has no decoder, so it can only tag")
    return arch


def _shape(arch: Architecture, recipe: Recipe) -> dict[str, object]:
    layers = arch.encoder_layers or arch.decoder_layers
    own = {key: getattr(arch, key) for key in recipe.family.own_keys if key != "config"}
    if own.get("decoder_layers") in (layers, 0):
        own["decoder_layers"] = None
    sizes = {"layers": layers, "hidden": arch.hidden, "heads": arch.heads, "ffn": arch.ffn}
    return sizes | {"max_positions": arch.positions} | own


def _conflicts(recipe: Recipe, shape: dict[str, object], arch: Architecture) -> Iterator[str]:
    """A message for each key of the shape that was set beside `model.init`, to another value."""
    for key in sorted(shape.keys() & recipe.model.model_fields_set):
        given, actual = getattr(recipe.model, key), shape[key] or getattr(arch, key)
        is_unset = given is None and key != "window"  # there, null asks for dense layers
        is_unset |= key in EXPERT_KEYS and not recipe.was_given(f"model.{key}")
        is_no_limit = key == "max_positions" and recipe.family.relative_positions
        if given != actual and not (is_unset or is_no_limit):
            yield (
                f"model.{key}={json.dumps(given)} cannot hold: model.init={recipe.model.init} has "
                f"{json.dumps(actual)}, and a run keeps the shape of the model that it starts from."
                + (" A phase can change it." if key == "rope_base" else "")
            )


def _student(recipe: Recipe, teacher: Architecture) -> Architecture:
    usual = recipe.family.architecture(recipe.model, Vocabulary(0, (), 0, 0, 0))
    arch = student.like_teacher(usual, teacher)
    if student.start_of(arch, teacher, recipe.distill, recipe.model.reset) == "random":
        return arch
    sizes = {
        "layers": (recipe.model.layers, teacher.encoder_layers or teacher.decoder_layers),
        "decoder_layers": (arch.decoder_layers, teacher.decoder_layers),
    }
    if arch.learns_positions or arch.relative:
        sizes["max_positions"] = arch.positions, teacher.positions
    for key, (ours, theirs) in sizes.items():
        if ours > theirs:
            raise InputError(
                f"model.{key}={ours} cannot hold: a student is copied from its teacher, which has "
                f"{theirs}. It can have no more, unless model.reset=true starts it at random."
            )
    return arch


def _check_teacher(recipe: Recipe, teacher: Architecture, arch: Architecture) -> None:
    task = recipe.task.name
    known = teacher.head and teacher.head.task
    writes_untuned = task and TASKS[task].writes and teacher.encoder_layers and not known
    if known != (None if task == CHAT else task) and not writes_untuned:
        state = f"fine-tuned for {known}" if known else "not fine-tuned"
        way_out = "Give examples of that in data.train" if known else "Fine-tune it first"
        raise InputError(
            f"teacher={recipe.teacher} is {state}, and its student would "
            f"{f'learn to {task}' if task else 'be pretrained'}. {way_out}."
        )
    if not teacher.takes(recipe.data.seq_len):
        raise InputError(f"data.seq_len is above the teacher's {teacher.positions} positions")
    if teacher.head and known in recipe.family.task_classes:  # a head may do without the decoder
        arch = recipe.family.with_head(arch, teacher.head)
    kinds = {(bool(a.encoder_layers), bool(a.decoder_layers), a.relative) for a in (arch, teacher)}
    if len(kinds) > 1:
        raise InputError(
            "model.init and the teacher are of different kinds, and read text differently"
        )
    if teacher.relative and (recipe.distill.hidden or recipe.distill.relations):
        raise InputError(
            "distill.hidden and distill.relations do not work for XLNet. Set both to 0."
        )
    if recipe.objective.pairs and not task:
        raise InputError(
            f"a student learns no pairs, so model.init cannot be a {recipe.model.family}"
        )
