"""Finds the keys that a user gave and that have no effect: in a recipe, or on a single file."""

from collections.abc import Iterator, Sequence

from data_prep.errors import InputError
from data_prep.settings import CLEANING, READING, DataSettings
from data_prep.tasks.base import CHAT, EMBED
from data_prep.tasks.settings import TaskSettings
from pipeline.recipe.files import flatten, overridden
from pipeline.recipe.schema import Recipe, validated
from training.eval.benchmarks import BENCHMARKS, ZERO_SHOT

_OF_ANY_FILE = (*READING, "max_record_chars", "max_documents", "seq_len")
_OF_TEXT = (*CLEANING, "root", "language", "mask_documents")
_OF_EXAMPLES = ("pair_field", "label_field", "options_field", "language")
_OF_SEARCH = ("target_len", "beams", "no_repeat")
_OF_TASK = {
    "classify": ("kind", "labels"),
    "tag": ("labels", "stride"),
    "qa": ("unanswerable", "stride", "answer_len"),
    "choice": ("answers",),
    "summarize": ("references", "languages", *_OF_SEARCH),
    "translate": ("references", "languages", *_OF_SEARCH),
}
_OF_TASKS = ("task.", "data.pair_field", "data.label_field", "data.options_field")
_OF_CORPORA = (
    *("objective.", "data.input", "data.prepared", "data.noised_copies", "data.dedup"),
    "data.source_share",
)


def file_settings(
    task: str, file: str, overrides: Sequence[str], also: Sequence[str] = ()
) -> tuple[DataSettings, TaskSettings]:
    """Those of a command that reads one file. Raises on a key that it (`also`) has no use for."""
    own = {} if task in BENCHMARKS else {"name": task}
    tree = overridden({"data": {"input": file}, "task": own}, overrides)
    if list(tree) != ["data", "task"] or not all(isinstance(each, dict) for each in tree.values()):
        raise InputError("only keys of data and task can be set here, as in data.text_field=body")
    tree["task"] |= own
    settings = validated(tree, {"data": DataSettings, "task": TaskSettings})
    of_data = {"lm": _OF_TEXT, EMBED: ()}.get(task, _OF_EXAMPLES)
    of_task = _OF_TASK.get(task, ())
    if task in ZERO_SHOT:  # it reads its file as a task does, and writes no text
        of_task = ("answers",) if ZERO_SHOT[task].read_as == "choice" else ()
    used = [f"data.{key}" for key in (*_OF_ANY_FILE, *of_data)] + [f"task.{k}" for k in of_task]
    for key, value in flatten(overridden({}, overrides)):
        if key not in (*used, *also, "data", "task") and (key, value) != ("task.name", task):
            raise InputError(f"{key} has no effect when a file is read for {task}")
    return settings["data"], settings["task"]


def _idle(recipe: Recipe) -> Iterator[tuple[tuple[str, ...], str]]:
    """The starts of the keys that do nothing in this run, with the reason."""
    train, data = recipe.train, recipe.data
    if not recipe.teacher:
        yield ("distill.",), "there is no teacher"
    if recipe.task.name:
        lends_logits = ("data.prepared",) if recipe.stores_logits else ()
        yield (
            tuple(k for k in _OF_CORPORA if k not in lends_logits),
            "a task learns from data.train",
        )
    else:
        yield _OF_TASKS, "this run has no task"
    if recipe.teacher or recipe.task.name != CHAT:
        yield ("task.unlikelihood",), "it is for chat without a teacher"
    if recipe.imported:
        yield ("train.locality_share", "train.matching_head"), "it is for a new model"
    if not recipe.model.init:
        yield ("train.head_steps",), "there is no model.init"
    if recipe.task.name or recipe.teacher:
        yield ("train.softmax_stride",), "tasks and students take the whole softmax"
    if not recipe.objective.pairs:
        yield ("train.matching_head",), "this objective has no pairs"
    if recipe.objective.online:
        yield ("data.noised_copies",), "the noise is made online"
    if (data.prepared or recipe.tokenizer.path) and not (recipe.model.init or recipe.teacher):
        sampled = () if recipe.tokenizer.extend else ("tokenizer.sample_chars",)
        yield ("tokenizer.vocab_size", "tokenizer.algorithm", *sampled), "no tokenizer is trained"
    if not data.like:
        yield ("data.like_share",), "there is no data.like"
    if data.valid:
        yield ("data.holdout",), "data.valid is what is held out"
    if train.optimizer != "muon":
        yield ("train.muon_",), f"the optimizer is {train.optimizer}"
    if train.decay != "wsd":
        yield ("train.decay_share",), f"the decay is {train.decay}"
    if not train.ramp_steps:
        yield ("train.ramp_batch_size",), "train.ramp_steps is 0"


def warnings(recipe: Recipe) -> Iterator[str]:
    """A line for each given key without effect, unless it has its default value."""
    idle = list(_idle(recipe))
    unusual = dict(flatten(recipe.model_dump(exclude_defaults=True)))
    for key in filter(recipe.was_given, unusual):
        if why := next((why for starts, why in idle if key.startswith(starts)), None):
            yield f"Warning: {key} has no effect, since {why}."
    train = recipe.train
    if recipe.was_given("train.warmup_steps") and train.warmup_steps > train.steps:
        yield f"Warning: train.warmup_steps={train.warmup_steps} outlasts the run."
