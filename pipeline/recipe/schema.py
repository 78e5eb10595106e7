"""A recipe: every package's settings, joined and checked."""

import math
import re
import reprlib
from dataclasses import replace
from decimal import Decimal
from typing import Any

import yaml
from pydantic import BaseModel, Field, SerializeAsAny, ValidationError

from cluster.settings import ClusterSettings
from data_prep.errors import InputError
from data_prep.filters import rule_of
from data_prep.filters.base import UsersRule
from data_prep.io.secrets import hidden_in
from data_prep.objectives.base import Objective, Vocabulary
from data_prep.settings import DataSettings, Settings, TokenizerSettings
from data_prep.tasks.base import TASKS
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer.published import USUAL
from pipeline.recipe.files import VERSION, Tree, flatten, nearest
from training.eval.benchmarks import ZERO_SHOT
from training.families import FAMILIES, FOREIGN, family_of, foreign
from training.families.base import Family
from training.kernels.limits import FP8_GRAIN
from training.model.architecture import Architecture
from training.parallel.split import Parallelism
from training.settings import DistillSettings, ModelSettings, ResumeSettings, TrainSettings

SECTIONS: dict[str, type[BaseModel]] = {
    "data": DataSettings,
    "tokenizer": TokenizerSettings,
    "model": ModelSettings,
    "distill": DistillSettings,
    "task": TaskSettings,
    "train": TrainSettings,
    "cluster": ClusterSettings,
    "resume": ResumeSettings,
}
PATH_KEYS = (
    *("data.input", "data.root", "data.prepared", "data.exclude", "data.train", "data.valid"),
    *("data.like", "data.unlabelled", "tokenizer.path", "model.init", "model.config", "teacher"),
)
NO_TEACHER = "teacher is not set. Add teacher=MODEL: a run's folder, a model's, or a hub name."


class Recipe(Settings):
    out: str = Field(min_length=1)
    """The run's folder; `runs/` and the recipe's name by default."""
    seed: int = 0
    """Decides the holdout, the noise, the order, the first weights and dropout."""
    teacher: str | None = None
    """Train a student of this run, `transformers` folder or hub name."""
    data: DataSettings
    tokenizer: TokenizerSettings
    model: ModelSettings
    objective: SerializeAsAny[Objective]
    distill: DistillSettings
    task: TaskSettings
    train: TrainSettings
    cluster: ClusterSettings
    resume: ResumeSettings = Field(exclude=True)  # a request, not a part of the stored recipe
    # The shapes of `model.init` and the teacher, which `resolve` reads and fills in.
    imported: Architecture | None = Field(None, exclude=True)
    imported_teacher: Architecture | None = Field(None, exclude=True)
    # That of `tokenizer.path`, where a command that starts no run has read it.
    vocabulary: Vocabulary | None = Field(None, exclude=True)
    # The keys that the user gave, and whether Lacuna has yet to choose among the others.
    given: Tree | None = Field(None, exclude=True)
    is_open: bool = Field(False, exclude=True)

    @property
    def family(self) -> Family:
        return family_of(self.model.family)

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed

    @property
    def score_names(self) -> tuple[str, ...]:
        """Those of its task's scores, with the main one first."""
        head = self.imported.head if self.imported else None
        return TASKS[head.task].score_names(head) if head else ()

    @property
    def stores_logits(self) -> bool:
        """Whether the student learns from the stored logits of a causal teacher."""
        teacher, distill = self.imported_teacher, self.distill
        is_causal = teacher and not (teacher.encoder_layers or teacher.outputs or teacher.embeds)
        is_enough = distill.soft and not distill.compares_states
        return bool(is_causal and is_enough and distill.stored_logits)

    @property
    def noiser(self) -> str | None:
        return getattr(self.objective, "noiser", None)

    @property
    def expected_vocabulary(self) -> Vocabulary:
        """Stands in for the tokenizer's, until there is one."""
        size = self.tokenizer.vocab_size + self.tokenizer.extend
        size += len(set(self.objective.tags) - {*USUAL.values()})
        return self.vocabulary or Vocabulary(size, (), 2, 0, 1)

    def architecture(self, vocabulary: Vocabulary | None = None) -> Architecture:
        vocabulary = vocabulary or self.expected_vocabulary
        if not self.imported:
            arch = self.family.architecture(self.model, vocabulary)
            return replace(arch, pair_head=arch.pair_head and self.objective.pairs)
        return replace(self.imported.for_vocabulary(vocabulary), dropout=self.model.dropout)

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism.of(dict(self.cluster))

    def grain(self, least: int) -> int:
        """A multiple of `least` whose own multiples are widths that suit its layout."""
        each = FP8_GRAIN if self.train.precision == "fp8" else 1
        return math.lcm(least, each * self.cluster.tensor_parallel)

    def without_users_code(self) -> tuple["Recipe", list[str]]:
        """The recipe with only built-in noise and rules, and the keys that have lost something.

        A run may be someone else's. Only the commands that prepare or train run the code it names.
        """
        recipe, keys = self, []
        if self.noiser:
            recipe = recipe.changed("objective", noiser=None)
            keys.append("objective.noiser")
        rules = [entry for entry in self.data.filters if not isinstance(rule_of(entry), UsersRule)]
        if rules != self.data.filters:
            recipe = recipe.changed("data", filters=rules)
            keys.append("data.filters")
        return recipe, keys

    def changed(self, section: str, **keys: Any) -> "Recipe":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    def was_given(self, *keys: str) -> bool:
        """Whether the user gave any of these."""
        return any(key in keys for key, _ in flatten(self.given or {}))

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        return dict(flatten(self.model_dump()))

    def to_yaml(self) -> str:
        tree = {"version": VERSION, **hidden_in(self.model_dump(mode="json"))}
        if self.task.name and "text_field" not in self.data.model_fields_set:
            tree["data"]["text_field"] = None  # a task then goes by the usual names
        return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def validated(tree: Tree, sections: dict[str, type[BaseModel]]) -> dict[str, Any]:
    """The settings of each of these sections. Raises on an unknown key."""
    _check_keys(tree, sections)
    return {name: validate(kind, tree[name], f"{name}.") for name, kind in sections.items()}


def with_sections(tree: Tree) -> Tree:
    """Return a copy of the tree that has every section. Raises on an unknown key."""
    tree = dict(tree)
    if "stages" in tree:
        raise InputError("this recipe has stages, and only `lacuna run` takes it. Name one's run.")
    for name in [*SECTIONS, "objective"]:
        section = {} if tree.get(name) is None else tree[name]
        if not isinstance(section, dict):
            raise InputError(f"{name} is a section: set a key in it, as {name}.KEY=VALUE")
        tree[name] = dict(section)
    if tree["data"].get("text_field", "") is None:
        del tree["data"]["text_field"]
    _check_keys(tree, SECTIONS)
    return tree


def from_tree(tree: Tree) -> Recipe:
    """Validate a tree of keys, and fill in the defaults."""
    tree = with_sections(tree)
    family = tree["model"].get("family")
    if not (isinstance(family, str) and (family in FAMILIES or foreign.is_foreign(family))):
        if family is None and tree["distill"]:
            raise InputError(NO_TEACHER)
        problem = "is not set" if family is None else f"cannot be {reprlib.repr(family)}"
        raise InputError(
            f"model.family {problem}. The families are {', '.join(FAMILIES)}. "
            "Any other model is `transformers`, or a class of yours as FILE.py:Class."
        )
    parts = validated(tree, SECTIONS | {"objective": _objective(tree)})
    recipe = validate(Recipe, tree | parts, "")
    scored = [file for each in recipe.train.benchmarks.values() for file in each.files]
    recipe = recipe.changed("data", benchmarks=scored)
    _check_together(recipe)
    is_shaped_later = recipe.model.init or recipe.model.size or recipe.family is FOREIGN
    return recipe if is_shaped_later else check_lengths(recipe)


def check_lengths(recipe: Recipe) -> Recipe:
    length, model = recipe.data.seq_len, recipe.model
    if length > model.max_positions and not recipe.family.relative_positions:
        raise InputError(
            f"data.seq_len={length} is above model.max_positions={model.max_positions}. "
            f"Lower it{'' if model.init else ', or raise the other'}."
        )
    return recipe


def _objective(tree: Tree) -> type[Objective]:
    family = tree["model"]["family"]
    fitting = {kind.model_fields["name"].default: kind for kind in family_of(family).objectives}
    # A foreign model tells later which it takes.
    keys = tree["objective"].keys() if foreign.is_foreign(family) else set()
    usual = next((name for name in fitting if keys <= fitting[name].model_fields.keys()), None)
    name = tree["objective"].get("name", usual or next(iter(fitting)))
    if not isinstance(name, str) or name not in fitting:
        raise InputError(
            f"model.family={family} does not fit objective.name={reprlib.repr(name)}. "
            f"It takes {' or '.join(fitting)}."
        )
    return fitting[name]


def _check_together(recipe: Recipe) -> None:
    """Refuse keys of different sections that do not fit each other."""
    model, data, task = recipe.model, recipe.data, recipe.task.name
    for key, value in model:
        families = FAMILIES | {foreign.NAME: FOREIGN}
        owners = [name for name, family in families.items() if key in family.own_keys]
        if owners and value is not None and key not in recipe.family.own_keys:
            raise InputError(f"model.{key} works for {', '.join(owners)}, not {model.family}")
    if data.mask_documents and (task or not recipe.family.masks_documents):
        owners = [name for name, family in FAMILIES.items() if family.masks_documents]
        raise InputError(f"data.mask_documents works in pretraining, for {', '.join(owners)}")
    if not (model.init or model.size) and (problem := recipe.family.problem(model)):
        raise InputError(problem)
    if task and (data.filters or data.languages or data.like):
        raise InputError(
            "data.like, data.filters and data.languages clean a corpus, and not a task's examples"
        )
    for name in recipe.train.benchmarks:
        if name not in ZERO_SHOT:
            raise InputError(f"train.benchmarks has {name!r}, and takes {', '.join(ZERO_SHOT)}")
    if model.reset and not (model.init or recipe.teacher):
        raise InputError("model.reset needs model.init or a teacher, whose shape it keeps")
    if recipe.tokenizer.extend and (problem := _problem_of_extending(recipe)):
        raise InputError(f"tokenizer.extend {problem}")
    if data.unlabelled and not (recipe.teacher and task):
        raise InputError("data.unlabelled needs a fine-tuned teacher=MODEL, which labels it")
    tags = recipe.objective.language_tags
    if tags and data.paths and len(tags) != len(data.paths):
        raise InputError("objective.languages must name one language for each entry of data.input")


def _problem_of_extending(recipe: Recipe) -> str | None:
    if recipe.teacher:
        return "adds pieces that the teacher does not know. Extend the teacher in a run of its own."
    if recipe.task.name:
        return "works in pretraining. Extend the model on a corpus, and then fine-tune that run."
    if recipe.data.format == "tokens":
        return "needs text. With data.format=tokens, no new piece would ever be seen."
    if not (recipe.model.init or recipe.tokenizer.path):
        return "needs model.init or tokenizer.path. A new tokenizer has tokenizer.vocab_size."
    return None


def _check_keys(tree: Tree, sections: dict[str, type[BaseModel]]) -> None:
    known = [name for name, field in Recipe.model_fields.items() if field.description]
    known += [name for name in (*SECTIONS, "objective") if name not in sections]
    keys_of = {
        name: [key for key, f in kind.model_fields.items() if f.description or not f.exclude]
        for name, kind in sections.items()
    }
    known += [f"{name}.{key}" for name, keys in keys_of.items() for key in keys]
    for key, _ in flatten(tree):
        section, _, last = key.rpartition(".")
        if key in known or (section == "objective" and section not in sections):
            continue
        elsewhere = [name for name in known if name.endswith(f".{last}")]
        hint = f" Did you mean {elsewhere[0]}?" if elsewhere else nearest(key, [*known, "extends"])
        owners = [name for name, f in FAMILIES.items() if last in f.objectives[0].model_fields]
        if key == "edition":
            hint = " Leave it out: a run that has begun goes on from its own stored recipe."
        elif owners and section == "objective":
            hint = f" It works for {', '.join(owners)}."
        elif not hint and section in sections:
            hint = f" Here {section} has {', '.join(keys_of[section]) or 'no keys'}."
        raise InputError(f"unknown key {key}.{hint}")


def validate(kind: Any, values: Tree, prefix: str) -> Any:
    spelt = dict(values)
    for key, field in kind.model_fields.items():  # a whole number may be written as `1e5`
        is_short = re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", str(values.get(key)))
        if is_short and field.annotation in (int, int | None):
            spelt[key] = f"{Decimal(values[key]):f}"
    try:
        return kind.model_validate(spelt)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not first["loc"]:
            raise InputError(message) from None
        key, message = str(first["loc"][0]), message.partition(", unable to")[0]
        given = "null" if values.get(key) is None else reprlib.repr(hidden_in(values[key]))
        raise InputError(f"{prefix}{key} cannot be {given}: it {message}") from None
