"""Resolves a model that `transformers` computes, and refuses what only our own families do."""

from collections.abc import Callable
from typing import Any

from data_prep.errors import InputError
from data_prep.objectives.base import Vocabulary
from data_prep.tasks.base import CHAT
from pipeline.recipe.files import SHAPE_KEYS, section_of
from pipeline.recipe.schema import Recipe, validate
from pipeline.run.folder import RunFolder
from training.checkpoint import imported
from training.checkpoint.imported import Described
from training.export.importing import read_foreign
from training.families import FOREIGN, family_of, foreign
from training.model.architecture import Architecture
from training.model.foreign import code
from training.model.foreign.architecture import ForeignArchitecture

_AIDS = {"locality_share": 0.0, "matching_head": False, "softmax_stride": 1}
"""The keys of `train` that change what a step computes, each with the value that does not."""


def architecture(
    recipe: Recipe,
    run: RunFolder,
    start: Described | None,
    is_planned: bool,
    runs_code: bool,
    note: Callable[[str], None],
) -> ForeignArchitecture:
    """The run's model. `start` is `model.init` or else the teacher, which a chain may only plan.

    Unless it `runs_code`, a class that the recipe names must be one that the user has trusted.
    """
    model = recipe.model
    stored = imported.describe(run.init) if run.has_shards else None
    may_change = runs_code and not run.has_trained and foreign.has_its_files(model)
    if stored and isinstance(stored.arch, ForeignArchitecture) and not may_change:
        if runs_code and stored.arch.code:
            code.trust(stored.arch.code)
        return stored.arch
    from training.model.foreign import configs, network  # they load torch

    if model.init and model.config:
        raise InputError("model.init brings its own config, so model.config must be null")
    own = foreign.users_code(model.family, trusts=runs_code)
    # Beside `model.init`, the keys of the shape are checked and not set.
    settable = ("dropout", *(() if model.init else network.CONFIG_KEYS))
    given = {key: getattr(model, key) for key in settable if recipe.was_given(f"model.{key}")}
    keys = {key: value for key, value in given.items() if value is not None}
    is_masked = recipe.objective.loss == "masked_lm" if recipe.was_given("objective.name") else None
    vocabulary = Vocabulary(
        start.arch.vocab_size if start else recipe.tokenizer.vocab_size, (), 2, 0, 1
    )
    if model.init and not is_planned:
        return read_foreign(model.init, own, keys, is_masked)
    if start and (model.init or (foreign.is_foreign(start.family) and not model.config)):
        settings = family_of(start.family).exported_config(start.arch, vocabulary)
        if not model.init:  # a student
            keys = {"layers": max(1, sum(start.arch.stacks.values()) // 2)} | keys
        own = own or getattr(start.arch, "code", None)
        name = str(model.init or recipe.teacher)
        return configs.described(name, settings, own, keys, start.arch.masked_head)
    arch = FOREIGN.architecture(model, vocabulary, keys, is_masked)
    for line in configs.unread_keys(arch):
        note(f"Warning: {line}")
    return arch


def fitted(recipe: Recipe, arch: ForeignArchitecture, run: RunFolder) -> Recipe:
    """The recipe with this model's family, objective and dropout, and without the aids."""
    if recipe.task.name not in (None, CHAT):
        raise InputError(
            f"{arch.class_name} cannot {recipe.task.name}: a task needs one of Lacuna's own "
            "families. model.family=transformers is for language models, and for chat."
        )
    if recipe.data.mask_documents and recipe.was_given("data.mask_documents"):
        raise InputError(f"data.mask_documents does not work for {arch.class_name}")
    if recipe.was_given("train.phases") and any(phase.rope_base for phase in recipe.train.phases):
        raise InputError(f"a rope_base in train.phases does not work for {arch.class_name}")
    for key, neutral in _AIDS.items():
        works = key == "softmax_stride" and not arch.gives_logits
        if not recipe.was_given(f"train.{key}"):
            recipe = recipe.changed("train", **{key: neutral})
        elif getattr(recipe.train, key) != neutral and not works:
            raise InputError(f"train.{key} does not work for {arch.class_name}. Leave it out.")
    if run.has_trained:
        return recipe
    unused: dict[str, Any] = {
        key: None
        for key in SHAPE_KEYS
        if type(recipe.model).model_fields[key].default is None
        and not recipe.was_given(f"model.{key}")
    }
    recipe = recipe.changed("model", dropout=arch.dropout, **unused)
    phases = [phase.model_copy(update={"rope_base": None}) for phase in recipe.train.phases]
    recipe = recipe.changed("train", phases=phases)
    kind = FOREIGN.objectives[arch.masked_head]
    if type(recipe.objective) is not kind:
        given = section_of(recipe.given or {}, "objective")
        if wrong := [key for key in given if key == "name" or key not in kind.model_fields]:
            what = "masked" if arch.masked_head else "causal"
            raise InputError(f"objective.{wrong[0]} does not fit {arch.class_name}, a {what} model")
        recipe = recipe.model_copy(update={"objective": validate(kind, given, "objective.")})
    return recipe.changed("data", mask_documents=False)


def with_teacher(recipe: Recipe, teacher: Architecture, student: Architecture) -> Recipe:
    """The recipe without the terms of distillation that such a model does not show."""
    for arch in (each for each in (teacher, student) if isinstance(each, ForeignArchitecture)):
        lacks = {"relations": True, "cosine": arch.gives_logits, "hidden": not arch.layer_list}
        for key in (key for key in lacks if lacks[key] and getattr(recipe.distill, key)):
            if recipe.was_given(f"distill.{key}"):
                raise InputError(f"distill.{key} does not work for {arch.class_name}. Set it to 0.")
            recipe = recipe.changed("distill", **{key: 0.0})
    return recipe
