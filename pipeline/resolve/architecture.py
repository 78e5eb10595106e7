"""A run that takes its shape and tokenizer from `model.init` or its teacher."""

from collections.abc import Callable
from dataclasses import replace

from data_prep.errors import InputError
from data_prep.objectives.base import Vocabulary
from data_prep.tasks.settings import WRITING
from pipeline.recipe.schema import Recipe, check_lengths
from pipeline.resolve.defaults import Describe, describer
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.checkpoint.imported import Described
from training.families import FAMILIES
from training.models import student


def with_shape(
    recipe: Recipe,
    run: RunFolder,
    describe: Describe | None = None,
    note: Callable[[str], None] = lambda _: None,
) -> Recipe:
    """The recipe with the shape and the tokenizer of those models. A task's head comes later."""
    init, describe = recipe.model.init, describe or describer(run, bool(recipe.task.name))
    if not (source := recipe.teacher or init):
        return recipe
    if recipe.tokenizer.path not in (None, source):
        key = "the teacher" if recipe.teacher else "model.init"
        raise InputError(f"{key} brings its own tokenizer, so tokenizer.path must be null")
    teacher = describe(source, "teacher") if recipe.teacher else None
    if init:
        arch = _fitting(recipe, init, describe(init, "init"))
        shape = _shape(arch, recipe)
        if not run.has_shards:  # a run that has begun goes on under the command that began it
            _check_given_shape(recipe, shape, arch)
        recipe = recipe.changed("model", **shape)
    else:
        assert teacher
        arch = _student(recipe, teacher.arch)
    size = max((teacher.arch if teacher else arch).vocab_size, 300)
    if "vocab_size" in recipe.tokenizer.model_fields_set and recipe.tokenizer.vocab_size != size:
        note(f"tokenizer.vocab_size is not used: the tokenizer of {source} has {size:,} pieces.")
    recipe = recipe.changed("tokenizer", path=source, vocab_size=size)
    if teacher:
        _check_teacher(recipe, teacher.arch, arch)
        projected = recipe.distill.taught and arch.hidden != teacher.arch.hidden
        arch = replace(arch, projection=teacher.arch.hidden if projected else None)
    changes = {"imported": arch, "imported_teacher": teacher and teacher.arch}
    return check_lengths(recipe.model_copy(update=changes))


def _fitting(recipe: Recipe, source: str, model: Described) -> Architecture:
    family, arch = model.family or recipe.model.family, model.arch
    kind = FAMILIES[family].exporter(arch).model_type
    fitting = [name for name, f in FAMILIES.items() if f.exporter(arch).model_type == kind]
    if recipe.model.family not in fitting:
        raise InputError(
            f"model.init={source} is a {family} model, which model.family="
            f"{recipe.model.family} does not fit. Use a recipe of {' or '.join(fitting)}."
        )
    if arch.source_layers and recipe.task.name != "translate":
        raise InputError(f"model.init={source} has a source encoder, so it can only translate")
    return arch


def _shape(arch: Architecture, recipe: Recipe) -> dict[str, object]:
    layers = arch.encoder_layers or arch.decoder_layers
    own = {key: getattr(arch, key) for key in recipe.family.own_keys}
    if own.get("decoder_layers") == layers:
        own["decoder_layers"] = None
    sizes = {"layers": layers, "hidden": arch.hidden, "heads": arch.heads, "ffn": arch.ffn}
    return sizes | {"max_positions": arch.positions} | own


def _check_given_shape(recipe: Recipe, shape: dict[str, object], arch: Architecture) -> None:
    """Refuse a key of the shape that was set beside `model.init`, and that it does not have."""
    for key in sorted(shape.keys() & recipe.model.model_fields_set):
        given, actual = getattr(recipe.model, key), shape[key] or getattr(arch, key)
        if given not in (None, actual) and not (key == "max_positions" and arch.relative):
            raise InputError(
                f"model.{key}={given} cannot hold: model.init={recipe.model.init} has {actual}, "
                "and a run keeps the shape of the model that it starts from. Leave that key out."
            )


def _student(recipe: Recipe, teacher: Architecture) -> Architecture:
    usual = recipe.family.architecture(recipe.model, Vocabulary(0, (), 0, 0, 0))
    arch = student.like_teacher(usual, teacher)
    if student.can_copy(arch, teacher) and not recipe.model.reset:
        deeper = any(layers > teacher.stacks[stack] for stack, layers in arch.stacks.items())
        if deeper or (arch.positions > teacher.positions and not arch.relative):
            raise InputError(
                f"a student is copied from its teacher, which has {max(teacher.stacks.values())} "
                f"layers and {teacher.positions} positions. It can have no more."
            )
    return arch


def _check_teacher(recipe: Recipe, teacher: Architecture, arch: Architecture) -> None:
    task, known = recipe.task.name, teacher.head and teacher.head.task
    if known != task and not (known is None and task in WRITING and teacher.encoder_layers):
        state = f"fine-tuned for {known}" if known else "not fine-tuned"
        way_out = "Give examples of that in data.train" if known else "Fine-tune it first"
        raise InputError(
            f"teacher={recipe.teacher} is {state}, and its student would "
            f"{f'learn to {task}' if task else 'be pretrained'}. {way_out}."
        )
    if recipe.data.seq_len > teacher.positions:
        raise InputError(f"data.seq_len is above the teacher's {teacher.positions} positions")
    kinds = {(bool(a.encoder_layers), bool(a.decoder_layers), a.relative) for a in (arch, teacher)}
    if len(kinds) > 1:
        raise InputError(
            "model.init and the teacher are of different kinds, and read text differently"
        )
    if recipe.objective.pairs and not task:
        raise InputError(
            f"a student learns no pairs, so model.init cannot be a {recipe.model.family}"
        )
    if arch.vocab_size > teacher.vocab_size:
        raise InputError("model.init has a larger vocabulary than the teacher")
