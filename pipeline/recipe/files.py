"""Recipe files and `KEY=VALUE` overrides, merged into one tree of strings."""

import difflib
import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.io.run_paths import RECIPE, RunPaths

Tree = dict[str, Any]

VERSION = 1
SHAPE_KEYS = (
    *("layers", "decoder_layers", "hidden", "heads", "ffn", "max_positions"),
    *("window", "global_every", "embedding", "share", "kv_heads", "head_size", "tied", "gated"),
    *("rope_base", "rope_factor", "rope_positions"),
)
"""The keys of `model` that `model.init` decides."""
_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 1 << 24, 1_000_000, 32
_HERE = Path(__file__).parent.parent
# In a wheel the recipes lie inside this package; in a clone, beside it.
SHIPPED = _HERE / "configs" if (_HERE / "configs").is_dir() else _HERE.parent / "configs"


class _Loader(yaml.SafeLoader):
    """Leaves every value but null as text, for its key's own type to read.

    YAML's guesses would make `no` (Norwegian) false, `010` eight, and `1e-3` a string.
    """

    def construct_document(self, node: Any) -> Any:
        """Refuse a huge or deep document: aliases can stand for billions of values."""
        level, left = [node], _MAX_VALUES
        for _ in range(_MAX_DEPTH):
            below = []
            for each in level:
                if isinstance(each, yaml.MappingNode):
                    below += [inner for pair in each.value for inner in pair]
                elif isinstance(each, yaml.SequenceNode):
                    below += each.value
                if len(below) > left:
                    problem = f"with its aliases written out, it has over {_MAX_VALUES:,} values"
                    raise yaml.MarkedYAMLError(None, None, problem, each.start_mark)
            level = below
            if not level:
                return super().construct_document(node)
            left -= len(level)
        problem = f"it is nested more than {_MAX_DEPTH} levels deep"
        raise yaml.MarkedYAMLError(None, None, problem, level[0].start_mark)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [entry for entry in entries if entry[0].endswith((":null", ":merge"))]
    for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def shipped() -> dict[str, str]:
    """Each shipped recipe's description: the comment on its first line."""
    files = sorted(SHIPPED.glob("*.yaml"), key=lambda file: file.stem)
    return {file.stem: file.read_text("utf-8").partition("\n")[0].lstrip("# ") for file in files}


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def read_tree(recipe: str, overrides: Sequence[str]) -> Tree:
    """Read a recipe with its parents and overrides. A run keeps the edition it began with."""
    tree = _tree(recipe, overrides, "")
    if not ({"edition", "stages"} & set(tree) and isinstance(tree["out"], str)):
        return tree
    begun = _edition_of(tree["out"])
    if "edition" not in tree:  # a chain, whose stages each bring their own
        return _tree(recipe, overrides, begun or "")
    edition = str(overridden({"edition": begun or tree["edition"]}, overrides)["edition"])
    return _tree(recipe, overrides, edition) | {"edition": edition}


def _edition_of(out: str) -> str | None:
    """That of the run in this folder, or the latest among its stages. None if there is no run."""
    url = storage.join(out, RECIPE)
    with suppress(OSError, InputError, RunError):  # who submits a job need not see its folder
        if storage.exists(url) and storage.read(url).startswith(b"version: "):
            stored = parse(url)
            runs = [stored, *stored.get("stages", {}).values()]
            return max(str(run.get("edition", "1")) for run in runs)
    return None


def _tree(recipe: str, overrides: Sequence[str], edition: str) -> Tree:
    url = _locate(recipe, "", edition)
    tree = _read(url, (), edition)
    folder, name = posixpath.split(url)
    stages = tree["stages"] if isinstance(tree.get("stages"), dict) else ()
    run = RunPaths.at(folder or ".")
    marks = [
        run.provenance,
        f"{run.tokenizer}/lacuna.json",
        *(run / f"{s}/{RECIPE}" for s in stages),
    ]
    if name == RECIPE and any(map(storage.exists, marks)):
        tree["out"] = folder or "."  # a run's own recipe means that run, wherever it is now
    tree.setdefault("out", f"runs/{posixpath.splitext(name)[0]}")
    tree = overridden(without_inherited_tuning(tree, overridden({}, overrides)), overrides)
    own = merged(parse(url))
    return without_inherited_shape(tree, overridden(own if _init_of(own) else {}, overrides))


def _init_of(tree: Tree) -> Any:
    return tree["model"].get("init") if isinstance(tree.get("model"), dict) else None


def without_inherited_shape(tree: Tree, given: Tree) -> Tree:
    """`model.init` replaces the shape in the recipes below it. Keys `given` beside it stay."""
    if not _init_of(tree):
        return tree
    inherited = set(SHAPE_KEYS) - set(given.get("model") or ())
    return tree | {"model": {k: v for k, v in tree["model"].items() if k not in inherited}}


def _section(tree: Tree, name: str) -> Tree:
    """Empty if it is missing, or is no mapping, which validation will say."""
    found = tree.get(name)
    return found if isinstance(found, dict) else {}


def without_inherited_tuning(tree: Tree, given: Tree) -> Tree:
    """A `given` masking rate or family undoes what the recipe below has tuned for its own."""
    outdated = {"train_mask"} if "mask" in _section(given, "objective") else set()
    if _section(given, "model").get("family") not in (None, _section(tree, "model").get("family")):
        outdated = {"train_mask", "pair_weight"}
    if not (outdated and isinstance(tree.get("objective"), dict)):
        return tree
    return tree | {"objective": {k: v for k, v in tree["objective"].items() if k not in outdated}}


def overridden(tree: Tree, overrides: Sequence[str]) -> Tree:
    """Set each `KEY=VALUE` in the tree, and return it."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise InputError(
                f"{override!r} is not of the form KEY=VALUE, as in train.steps=200. "
                "Put a glob, or a path with spaces, in quotes."
            )
        put(tree, key, _value(text))
    return tree


def _locate(name: str, beside: str, edition: str) -> str:
    local = "://" not in name and not name.startswith(("/", "~"))
    url = storage.join(beside, name) if beside and local else name
    if storage.kind(url) == "file":
        return url
    if name in shipped():
        return str(_shipped_file(name, edition))
    if storage.exists(storage.join(url, RECIPE)):
        return storage.join(url, RECIPE)
    hint = nearest(name.removesuffix(".yaml"), shipped()) or " `lacuna recipes` lists them."
    raise InputError(f"{url} is neither a file nor a shipped recipe.{hint}")


def _shipped_file(name: str, edition: str) -> Path:
    """The folder `edition-N` keeps each recipe that the next edition changed, as it was."""
    for earlier in sorted(SHIPPED.glob(f"edition-*/{name}.yaml")):
        if edition.isdecimal() and int(edition) <= int(earlier.parent.name.partition("-")[2]):
            return earlier
    return SHIPPED / f"{name}.yaml"


def _read(url: str, children: tuple[str, ...], edition: str) -> Tree:
    if storage.absolute(url) in children:
        raise InputError(f"{url}: `extends` goes round in a circle")
    own = parse(url)

    def parent(of: Tree) -> Tree:
        name = of.pop("extends", None)
        if name is None:
            return {}
        if not isinstance(name, str):
            raise InputError(f"{url}: `extends` must be one recipe's name or path")
        found = _locate(name, posixpath.dirname(url), edition)
        return _read(found, (*children, storage.absolute(url)), edition)

    tree = parent(own)
    stages = own.get("stages")
    if isinstance(stages, dict):  # what a stage extends is kept apart, as its `base`
        for name, stage in stages.items():
            if isinstance(stage, dict) and "extends" in stage:
                stages[name] = stage = dict(stage)
                stage["base"] = parent(stage)
    return merged(without_inherited_tuning(tree, merged(own)), own)


def merged(*trees: Tree) -> Tree:
    """Merge trees key by key. Later ones win."""
    whole: Tree = {}
    for key, value in (item for tree in trees for item in tree.items()):
        put(whole, str(key), value)
    return whole


def parse(url: str, text: str | None = None) -> Tree:
    """The keys in a YAML file, or in the `text` that stands for it."""
    try:
        if not text and (storage.size(url) or 0) > _MAX_BYTES:
            raise InputError(f"{url} is too large to be a recipe. The corpus goes in data.input=…")
        tree = yaml.load(text or storage.read(url), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ""
        if "alias" in f"{error.context} {error.problem}".split():
            hint = '. A value that starts with * needs quotes, as in input: "*.txt"'
        raise InputError(f"{url}, line {line}: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{url}, byte {error.position}: this is not UTF-8 text") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {url}: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{url} is not a recipe: it should hold keys, like `extends: bart-tiny`")
    if _spells_out_unset_text_field(tree):
        tree["data"]["text_field"] = None
    version = str(tree.pop("version", VERSION))
    storage.check_version(url, {"version": int(version) if version.isdecimal() else None}, VERSION)
    return tree


def _spells_out_unset_text_field(tree: Tree) -> bool:
    """Whether an earlier release stored this task's recipe, in which `text` meant "not given".

    Such a recipe has every key of `task` except the later `references`.
    """
    task, data = tree.get("task"), tree.get("data")
    if not ("version" in tree and isinstance(task, dict) and isinstance(data, dict)):
        return False
    is_earlier = "frozen_share" in task and "references" not in task
    return is_earlier and bool(task.get("name")) and data.get("text_field") == "text"


def _value(text: str) -> Any:
    if text in ("null", "None"):
        return None
    if re.fullmatch(r'".*"|\[.*\]|\{.*\}', text, re.DOTALL):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_int=str, parse_float=str)
        with suppress(yaml.YAMLError, RecursionError):
            return yaml.load(text, _Loader)
    return text


def put(tree: Tree, key: str, value: Any) -> None:
    """Set a dotted key. A section is merged into the one that is there."""
    head, dot, rest = key.partition(".")
    if dot:
        value = {rest: value}
    if head == "stages" and isinstance(value, dict):
        stages = tree[head] = dict(tree[head]) if isinstance(tree.get(head), dict) else {}
        for path, inner in value.items():
            name, dot, rest = str(path).partition(".")
            own, old = {rest: inner} if dot else inner, stages.get(name)
            stages[name] = (
                merged(old or {}, own)
                if isinstance(own, dict) and isinstance(old, dict | None)
                else own
            )
    elif isinstance(value, dict):
        section = tree[head] = dict(tree[head]) if isinstance(tree.get(head), dict) else {}
        keys = {str(name): inner for name, inner in value.items()}
        section.update(_merged_into_train(section, keys) if head == "train" else keys)
    elif value is not None or not isinstance(tree.get(head), dict):  # `train:` alone says nothing
        tree[head] = value


def _merged_into_train(section: Tree, keys: Tree) -> Tree:
    """A new length of training replaces the earlier one, and `benchmarks.NAME` joins the others."""
    changes: Tree = {}
    if any(keys.get(name) is not None for name in ("steps", "tokens", "epochs")):
        changes = {name: None for name in ("tokens", "epochs") if name in section}
    for key, value in keys.items():
        head, _, name = key.partition(".")
        if head == "benchmarks" and name:
            earlier = (section | changes).get(head)
            changes[head] = (earlier if isinstance(earlier, dict) else {}) | {name: value}
        else:
            changes[key] = value
    return changes
