"""Fills in the defaults that a student's or a task's recipe takes from its starting model."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from math import gcd

from data_prep.errors import InputError
from data_prep.tasks.base import CHAT, EMBED, TASKS, WITH_LABELS, Head
from pipeline.recipe.files import (
    SHAPE_KEYS,
    Tree,
    nearest,
    over_shipped,
    overridden,
    section_of,
)
from pipeline.recipe.schema import NO_TEACHER, Recipe, from_tree, with_sections
from pipeline.resolve import chat, request
from pipeline.run.folder import RunFolder
from training.checkpoint import imported
from training.checkpoint.imported import Described
from training.export import sentences
from training.export.importing import (
    load_quietly,
    read_architecture,
    read_config,
    read_embedder,
    read_model,
    read_own,
)
from training.families import FAMILIES, family_of, foreign
from training.model.architecture import Architecture

Describe = Callable[[str, str], Described]
"""Gives a MODEL's family and shape. Its second argument is the model's role: init or teacher."""
_FOR_CAUSAL_TEACHERS = {"cosine": 0, "temperature": 1, "layers": "important"}
"""No term needs the teacher's states, so its logits can be stored. A deep decoder may rest on a
few of its layers, without which it is worse than a random one."""


def describer(run: RunFolder, with_head: bool) -> Describe:
    """Describe models from the run's own copies once it depends on those."""

    @cache
    def describe(source: str, role: str) -> Described:
        # Once the run has trained, its copy holds; another model is then refused by its key.
        folder = run.teacher if role == "teacher" else run.init
        own = imported.describe(folder, None if run.has_trained else source)
        if own and (run.has_trained or run.has_shards):
            return own
        read = read_model if with_head or role == "teacher" else read_architecture
        family, arch = read(source)
        if role == "teacher" and not arch.head and _has_only_vectors(source):
            family, arch, _ = read_embedder(source)
        return Described(family, arch)

    return describe


def _has_only_vectors(source: str) -> bool:
    """Whether it is a model of sentence-transformers that has no language-model head."""
    classes = read_config(source).get("architectures") or ()
    has_head = any("For" in name or "LMHead" in name for name in classes)
    return not has_head and bool(load_quietly(source, sentences.read))


def load(recipe: str, overrides: Sequence[str] = ()) -> Recipe:
    given = request.read(recipe, overrides)
    if any(word.startswith("model.family=") for word in overrides):  # a file may be someone else's
        with suppress(InputError):  # a run that has begun does without the class's file
            foreign.users_code(str(section_of(given, "model").get("family")))
    return derive(given)


def student_tree(recipe: str, overrides: Sequence[str]) -> Tree:
    """The keys of `lacuna distill`."""
    tree = request.read(recipe, overrides)
    if not (tree.get("teacher") or request.stored_run(tree).has_shards):
        raise InputError(NO_TEACHER)
    return tree


def task_tree(task: str, overrides: Sequence[str]) -> Tree:
    """The keys of `lacuna finetune`."""
    check_task(task)
    return overridden({"out": f"runs/{task}"}, [*overrides, f"task.name={task}"])


def is_derived(tree: Tree) -> bool:
    """Whether the recipe is a student's or a task's."""
    tree = with_sections(over_shipped(tree))
    return bool(tree.get("teacher") or tree["task"].get("name") or tree["data"].get("train"))


def needs_a_model(tree: Tree) -> bool:
    """Whether the recipe can be checked only with a model or a config at hand."""
    model = section_of(tree, "model")
    return is_derived(tree) or bool(model.get("config")) or foreign.is_foreign(model.get("family"))


def check_task(name: object, known: Sequence[str] = WITH_LABELS) -> None:
    if name not in known:
        hint = nearest(str(name), known) or f" These work: {', '.join(known)}."
        raise InputError(f"there is no task {name!r}.{hint}")


def derive(given: Tree, describe: Describe | None = None) -> Recipe:
    """Validate the given keys, over the shipped recipe or the run that they go on with."""
    asked = request.of(given)
    tree = with_sections(asked.keys)
    model, given_family = tree["model"], section_of(asked.given or {}, "model").get("family")
    if model.get("config") and not (given_family or foreign.is_foreign(model.get("family"))):
        model["family"] = foreign.NAME
    if foreign.is_foreign(model.get("family")) and asked.is_open:  # what the recipe's own model has
        inherited = {
            "model": SHAPE_KEYS,
            "data": ["mask_documents"],
            "objective": list(tree["objective"]),
        }
        for section, keys in inherited.items():
            own = section_of(asked.given or {}, section)
            tree[section] = {k: v for k, v in tree[section].items() if k in own or k not in keys}
    if is_derived(tree):
        _fill_in(tree, section_of(asked.given or {}, "distill"), describe)
    return from_tree(tree).model_copy(update={"given": asked.given, "is_open": asked.is_open})


def _fill_in(tree: Tree, given_weights: Tree, describe: Describe | None) -> None:
    """Add the defaults that follow from `model.init` or the teacher."""
    model, task = tree["model"], tree["task"]
    init, teacher = model.get("init"), tree.get("teacher")
    for key, value in {"teacher": teacher, "model.init": init}.items():
        if not isinstance(value, str | None) or value == "":
            raise InputError(f"{key} must be one path or name")
    describe = describe or describer(request.stored_run(tree), with_head=True)
    if not task.get("name"):
        _fill_in_task(tree, describe(teacher, "teacher").arch.head if teacher else None)
    if task.get("name") == EMBED and teacher:
        _fill_in_embedding(tree, given_weights)
    elif task.get("name"):
        check_task(task["name"])
        if not (init or teacher):
            raise InputError("model.init is not set. Name the model that is to be fine-tuned.")

    family, arch = describe(init, "init") if init else describe(str(teacher), "teacher")
    if foreign.is_foreign(family) and task.get("name") not in (None, CHAT):
        read_own(str(init or teacher))  # it says why no family of ours takes the model
    if init or foreign.is_foreign(model.get("family", family)):
        model.setdefault("family", family)
    elif not foreign.is_foreign(family):
        _fill_in_student(model, family, arch)
    defaults: dict[str, Tree]
    if task.get("name"):
        taught = describe(teacher, "teacher").arch if teacher else arch
        positions = min(arch.positions, taught.positions)
        defaults = {
            "data": {"seq_len": min(TASKS[task["name"]].seq_len, positions), "holdout": 0.1},
            "train": {"checkpoint_every": 500, "keep_checkpoints": 2, "max_spikes": 0},
        }
    else:
        defaults = {
            "data": {"seq_len": min(128, arch.positions)},
            "objective": {"online": bool(arch.encoder_layers)},  # GPT has no noise
        }
    if teacher and not arch.encoder_layers and task.get("name") in (None, CHAT):
        defaults["distill"] = _FOR_CAUSAL_TEACHERS
        if not task.get("name"):
            defaults["data"]["noised_copies"] = 1  # each copy would need logits of its own
    if teacher and family == "albert":  # a student learns no pairs
        defaults["objective"] = defaults.get("objective", {}) | {"name": "masked"}
    if family and family_of(family).dropout is not None:
        model.setdefault("dropout", family_of(family).dropout)
    for section, keys in defaults.items():
        tree[section] = keys | tree[section]


def _fill_in_task(tree: Tree, taught: Head | None) -> None:
    """Name the task that the data asks for, given the head of the teacher."""
    data = tree["data"]
    if taught and (data.get("train") or data.get("unlabelled") or taught.task == EMBED):
        tree["task"]["name"] = taught.task
    elif data.get("train") and _chats(tree.get("teacher")):
        tree["task"]["name"] = CHAT
    elif data.get("train"):
        raise InputError("data.train needs a task. Use `lacuna finetune`, or set task.name.")
    elif data.get("unlabelled"):
        tree["task"]["name"] = EMBED


def _chats(model: str | None) -> bool:
    with suppress(InputError):  # an earlier stage of a chain has no model yet
        return bool(model and chat.tokenizer_of(model).chat_template)
    return False


def _fill_in_embedding(tree: Tree, given_weights: Tree) -> None:
    """The teacher's vectors are the labels, so a soft or cosine term would repeat the hard one."""
    data = tree["data"]
    if isinstance(data.get("input"), str) and not data.get("unlabelled"):
        data["unlabelled"] = data.pop("input")
    if data.get("train") or not data.get("unlabelled"):
        raise InputError(
            f"teacher={tree['teacher']} gives vectors, which its student learns from texts alone. "
            "Name those in data.unlabelled, and leave out data.train."
        )
    for key in ("soft", "cosine"):
        if not re.fullmatch(r"0*\.?0*", str(given_weights.get(key, 0))):
            raise InputError(
                f"distill.{key}={given_weights[key]} cannot hold: teacher={tree['teacher']} gives "
                "vectors, which distill.hard compares. Leave that key out."
            )
        tree["distill"][key] = 0
    data.setdefault("holdout", 0.01)


def _fill_in_student(model: Tree, family: str, teacher: Architecture) -> None:
    """Fill in the student's family and shape."""
    is_mixture = teacher.experts and (model.get("family") == family or model.get("experts"))
    own = family if is_mixture else FAMILIES[family].student or family
    given = FAMILIES.get(str(model.get("family", own)))
    kinds = [FAMILIES[name].exporter(teacher).model_type for name in (family, own)]
    if given and given.exporter(teacher).model_type not in kinds:
        raise InputError(
            f"the teacher is a {family} model, which model.family={model['family']} does not fit. "
            f"Its student is a {own}."
        )
    if "family" not in model or (given and given.model_type != FAMILIES[own].model_type):
        model["family"] = own

    def number(key: str, default: int) -> int:  # a wrong value is named later
        text = str(model.setdefault(key, default))
        return max(1, int(text)) if text.isdecimal() else default

    half = max(1, (teacher.decoder_layers or teacher.encoder_layers) // 2)
    if teacher.encoder_layers and teacher.decoder_layers:
        number("decoder_layers", min(half, number("layers", teacher.encoder_layers)))
    else:
        number("layers", half)
    hidden = number("hidden", teacher.hidden)
    head_size = teacher.hidden // teacher.heads
    heads = number("heads", teacher.heads if hidden % head_size else hidden // head_size)
    model.setdefault(
        "ffn", (teacher.ffn if is_mixture else teacher.active_ffn) * hidden // teacher.hidden
    )
    model.setdefault("max_positions", teacher.positions)
    inherited = {key: getattr(teacher, key) for key in FAMILIES[own].own_keys}
    inherited |= {
        "decoder_layers": None,
        "kv_heads": teacher.kv_heads and gcd(teacher.kv_heads, heads),
    }
    if teacher.kv_heads == teacher.heads:
        inherited["kv_heads"] = heads
    if teacher.query_width == teacher.hidden:  # its heads follow from its width
        inherited["head_size"] = None
    for key, value in inherited.items():
        if value is not None:
            model.setdefault(key, value)
