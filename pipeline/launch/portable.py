"""A command as another machine can run it: with its recipe, its modules and absolute paths."""

import glob
import importlib.util
import os
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from data_prep.errors import InputError
from data_prep.io import storage
from pipeline.launch.job_bundle import RECIPE
from pipeline.recipe import chain as chains
from pipeline.recipe.files import Tree, nearest, read_tree
from pipeline.recipe.schema import PATH_KEYS, from_tree
from pipeline.resolve.defaults import is_derived, student_tree, task_tree

_WITH_RECIPE = ("run", "prepare", "train", "distill", "finetune", "plan", "scale")
_OTHERS = ("export", "inspect", "generate", "eval", "report", "doctor", "recipes")
_ON_WORKERS = ("run", "train", "distill", "finetune", "scale", "doctor")
_VALUED = ("--device", "--network", "--workers", "--steps")


class Command(NamedTuple):
    words: list[str]
    recipe: str
    modules: list[Path]
    written: list[str]
    """Where it will write."""


def make(words: list[str], modules: list[str]) -> Command:
    name, *rest = words[1:] if words[0] == "lacuna" and words[1:] else words
    if name not in (known := (*_WITH_RECIPE, *_OTHERS)):
        hint = nearest(name, known) or f" These can: {', '.join(known)}."
        raise InputError(f"{name!r} cannot be submitted.{hint}")
    sent = [Path(module).expanduser().absolute() for module in modules]
    if absent := [path for path in sent if not path.exists()]:
        raise InputError(f"--module {absent[0]} does not exist")
    here = ["cluster.address=auto"] * (name in _ON_WORKERS)
    if name not in _WITH_RECIPE:
        words, written = _absolute_words(name, rest)
        return Command([name, *words, *here], "", sent, written)

    end = rest.index("--") if "--" in rest else len(rest)
    valued = {place + 1 for place, word in enumerate(rest) if word in _VALUED}
    plain = [w for n, w in enumerate(rest[:end]) if not w.startswith("-") and n not in valued]
    options = [w for n, w in enumerate(rest) if w.startswith("-") or n in valued or n > end]
    if not plain:
        raise InputError(f"name a recipe, as in: lacuna submit -- {name} bart-tiny KEY=VALUE…")
    tree = _tree(name, plain[0], [*plain[1:], *here])
    tree["out"] = storage.absolute(tree["out"])
    for run in tree.get("stages", {name: tree}).values():
        _make_portable(run, sent)
    name = "run" if name == "finetune" else name
    written = [tree["out"]] * (name != "plan")
    return Command(
        [name, RECIPE, *options], yaml.safe_dump(tree, allow_unicode=True), sent, written
    )


def _tree(command: str, first: str, overrides: list[str]) -> Tree:
    """Checked as far as can be without another model, which may lie only on the cluster."""
    if command in ("distill", "finetune"):
        tree = (student_tree if command == "distill" else task_tree)(first, overrides)
    elif command == "run" and (chain := chains.read(first, overrides)):
        return chain
    else:
        tree = read_tree(first, overrides)
    if not is_derived(tree):
        from_tree(tree)
    return tree


def _make_portable(tree: Tree, sent: list[Path]) -> None:
    for key in PATH_KEYS:
        section, _, name = key.rpartition(".")
        keys = tree.get(section) or {} if section else tree
        if (value := keys.get(name)) and not str(value).startswith("@"):
            keys[name] = _absolute(value, always=section == "data")
    if noiser := (tree.get("objective") or {}).get("noiser"):
        tree["objective"]["noiser"] = _send(noiser, sent)


def _absolute(value: Any, always: bool) -> Any:
    """What is no path here may be a hub name."""
    if isinstance(value, list):
        return [_absolute(entry, always) for entry in value]
    if isinstance(value, dict):
        return value | {"path": _absolute(value["path"], always)}
    return storage.absolute(value) if value and (always or os.path.exists(value)) else value


def _absolute_words(name: str, words: list[str]) -> tuple[list[str], list[str]]:
    found: list[str] = []
    written = []
    for before, word in zip(["", *words], words, strict=False):
        key, equals, value = word.partition("=")
        if before in ("--to", "--predictions"):
            written.append(word := storage.absolute(word))
        elif equals and key in ("--to", "--predictions", "out"):
            written.append(value := storage.absolute(value))
            word = f"{key}={value}"
        elif glob.glob(word) and not (name == "generate" and found) and (found or name != "eval"):
            word = storage.absolute(word)
        found.append(word)
    return found, written


def _send(noiser: str, sent: list[Path]) -> str:
    """Add a noiser's file and the neighbours that it imports, and give its name over there."""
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
