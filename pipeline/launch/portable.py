"""Rewrites a command for another machine: with its recipe, its modules and absolute paths."""

import glob
import importlib.util
import os
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.objectives.custom import SUBMITTED
from data_prep.settings import DataSettings
from pipeline.recipe.files import Tree, over_shipped, section_of
from pipeline.recipe.schema import PATH_KEYS, from_tree, validate
from pipeline.resolve import request
from pipeline.resolve.defaults import needs_a_model, student_tree, task_tree
from pipeline.run.folder import RunFolder
from training.eval.benchmarks import ZERO_SHOT
from training.model.foreign.code import split_name
from training.settings import TrainSettings

RECIPE = "@recipe"
"""The word in a command that stands for the recipe that is sent with it."""
_STUDIES = ("sweep", "forecast", "mix")
_WITH_RECIPE = ("run", "prepare", "train", "distill", "finetune", "plan", "scale", *_STUDIES)
_ON_WORKERS = ("run", "train", "distill", "finetune", "scale", "doctor", "eval", "predict", "embed")
_FLAGS = ("--json", "--int8", "--plain", "--help", "-h")
"""The options that take no value."""
_OUTPUTS = ("--to", "--predictions", "out")


class Command(NamedTuple):
    words: list[str]
    recipe: str
    """The YAML for which `RECIPE` stands among the words."""
    modules: list[Path]
    outputs: list[str]
    """The paths that it will write to."""


def make(words: list[str], modules: list[str]) -> Command:
    """Make a command line portable. `modules` are the user's, to be sent along with it."""
    name, *rest = words
    sent = [Path(module).expanduser().absolute() for module in modules]
    for path in sent:
        if not path.exists():
            raise InputError(f"--module {path} does not exist")
    arguments, options = _split_options(rest)
    if name in _WITH_RECIPE and not arguments:
        raise InputError(f"name a recipe, as in: lacuna submit -- {name} bart-tiny KEY=VALUE…")
    if name in (*_ON_WORKERS, *_STUDIES):
        arguments.append("cluster.address=auto")
    if name not in _WITH_RECIPE:
        return _with_absolute_paths(name, arguments, options, sent)

    tree = _tree(name, arguments[0], arguments[1:])
    tree["out"] = storage.absolute(tree["out"])
    for stage, keys in tree.get("stages", {"": tree}).items():
        _make_portable(keys, storage.join(tree["out"], stage), sent)
    outputs = [] if name == "plan" else [tree["out"]]
    if name == "finetune":  # the recipe now names the task
        name = "run"
    recipe = yaml.safe_dump(tree, allow_unicode=True)
    return Command([name, RECIPE, *options], recipe, sent, outputs)


def _split_options(words: list[str]) -> tuple[list[str], list[str]]:
    """The positional arguments; and the options, as `--name=value`, with all that follows `--`."""
    arguments, options = [], []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            options += [word, *remaining]
        elif not word.startswith("-"):
            arguments.append(word)
        elif word in _FLAGS or "=" in word:
            options.append(word)
        elif word.startswith("--"):
            options.append(f"{word}={next(remaining, '')}")
        else:  # as in `-n 3` and `-n3`
            options.append(word[:2] + (word[2:] or next(remaining, "")))
    return arguments, options


def _with_absolute_paths(
    name: str, arguments: list[str], options: list[str], sent: list[Path]
) -> Command:
    """A command without a recipe. A task's name or a prompt stays a word, whatever files exist."""
    starts_with_task = name == "eval" or (name == "inspect" and len(arguments) > 1)
    words, outputs = [name], []
    for position, word in enumerate([*arguments, *options]):
        key, equals, value = word.partition("=")
        is_text = (starts_with_task and position == 0) or (name == "generate" and position > 0)
        if is_text:
            words.append(word)
        elif equals and key in _OUTPUTS:
            outputs.append(storage.absolute(value))
            words.append(f"{key}={outputs[-1]}")
        elif key in (*PATH_KEYS, "--shots-from"):
            words.append(f"{key}={storage.absolute(value)}")
        elif os.path.exists(word) or glob.glob(word):
            words.append(storage.absolute(word))
        else:
            words.append(word)
    return Command(words, "", sent, outputs)


def _tree(command: str, first: str, overrides: list[str]) -> Tree:
    """The recipe, checked unless that needs another model, which only the cluster may see."""
    stages = request.stages(first, overrides) if command == "run" else None
    if stages:
        return stages
    read = {"distill": student_tree, "finetune": task_tree}.get(command, request.read)
    tree = read(first, overrides)
    if not needs_a_model(tree):
        from_tree(over_shipped(tree))
    return tree


def _make_portable(tree: Tree, out: str, sent: list[Path]) -> None:
    for key in PATH_KEYS:
        section, _, name = key.rpartition(".")
        keys = tree.get(section) or {} if section else tree
        value = keys.get(name)
        if value and not str(value).startswith("@"):  # which names an earlier stage
            keys[name] = _absolute(value, always=section == "data")
    train = tree.get("train") or {}
    if isinstance(train.get("benchmarks"), dict):
        train["benchmarks"] = _with_absolute_files(train["benchmarks"])
    if train.get("phases"):
        phases = validate(TrainSettings, train, "train.").model_dump()["phases"]
        train["phases"] = [each | {"input": _absolute(each["input"], True)} for each in phases]
    data = tree.get("data") or {}
    if data.get("filters"):
        rules = validate(DataSettings, {"filters": data["filters"]}, "data.").filters
        data["filters"] = [r | {"name": _send_file(r["name"], "data.filters", sent)} for r in rules]
    if named := split_name(str((tree.get("model") or {}).get("family"))):
        tree["model"]["family"] = _send_class(":".join(named), RunFolder.at(out), sent)
    noiser = (tree.get("objective") or {}).get("noiser")
    if noiser:
        tree["objective"]["noiser"] = _send_noiser(noiser, sent)


def _with_absolute_files(benchmarks: Tree) -> Tree:
    """A benchmark is a file, or has keys: nested, or as in `mmlu.shots_from`."""
    found = {}
    for key, value in benchmarks.items():
        if isinstance(value, dict):
            value = _with_absolute_files(value)
        elif str(key).rpartition(".")[2] in (*ZERO_SHOT, "file", "shots_from"):
            value = _absolute(value, True)
        found[key] = value
    return found


def _absolute(value: Any, always: bool) -> Any:
    """A key's paths, made absolute. Unless `always`, one that does not exist is a hub name."""
    if isinstance(value, list):
        return [_absolute(entry, always) for entry in value]
    if isinstance(value, dict):
        return value | {"path": _absolute(value["path"], always)}
    return storage.absolute(value) if value and (always or os.path.exists(value)) else value


def _send_file(name: str, key: str, sent: list[Path]) -> str:
    """Add the file of `FILE:NAME` to `sent`, and name it by its place in the job's folder."""
    file, _, inner = name.rpartition(":")
    if not (file and storage.is_local(file)):
        return name
    if not os.path.isfile(file):
        raise InputError(f"{key}: {file} is not a file")
    sent.append(Path(file))
    return f"{SUBMITTED}/{Path(file).name}:{inner}"


def _send_class(name: str, run: RunFolder, sent: list[Path]) -> str:
    """As `_send_file`. A run that has its shards keeps its name for the class, and has a copy."""
    stored = None
    with suppress(OSError, InputError, RunError):  # only the cluster may be able to read the run
        stored = section_of(run.stored_tree(), "model").get("family") if run.has_shards else None
    file, as_sent = name.rpartition(":")[0], f"{SUBMITTED}/{os.path.basename(name)}"
    is_kept = stored == name or (stored == as_sent and not os.path.exists(file))
    return str(stored) if is_kept else _send_file(name, "model.family", sent)


def _send_noiser(noiser: str, sent: list[Path]) -> str:
    """Add a noiser's file and the neighbours that it imports to `sent`; return its new name."""
    module, _, function = noiser.rpartition(":")
    if not module.endswith(".py"):
        return noiser
    file = Path(module).expanduser().absolute()
    if not file.is_file():
        raise InputError(f"objective.noiser: {file} does not exist")
    if importlib.util.find_spec(file.stem.partition(".")[0]) or not file.stem.isidentifier():
        raise InputError(
            f"objective.noiser: {file.name} cannot be imported by its name. Rename it."
        )
    finder = ModuleFinder([str(file.parent)])
    try:
        finder.run_script(str(file))
    except SyntaxError as error:
        raise InputError(f"objective.noiser: cannot load {noiser}: {error}") from None
    paths = (getattr(found, "__file__", None) for found in finder.modules.values())
    sent += {file.parent / Path(path).relative_to(file.parent).parts[0] for path in paths if path}
    return f"{file.stem}:{function}"
