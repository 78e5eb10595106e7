"""Recipe files and `KEY=VALUE` overrides, merged into one tree of strings."""

import difflib
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.run_paths import RECIPE
from pipeline import display
from pipeline.recipe import migration
from training.families import FAMILIES
from training.settings import EXPERT_KEYS

Tree = dict[str, Any]

VERSION = 2
SHAPE_KEYS = (
    *("layers", "decoder_layers", "hidden", "heads", "ffn", "max_positions"),
    *("window", "global_every", "embedding", "share", "kv_heads", "head_size", "tied", "gated"),
    *("rope_base", "rope_factor", "rope_positions", "size", *EXPERT_KEYS),
)
"""The keys of `model` that `model.init` decides."""
LENGTH_KEYS = ("steps", "tokens", "epochs", "budget")
"""The keys of `train` that each say how long a run is."""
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
    """The keys that the user gave, in files and overrides.

    A shipped recipe below them is not read. It stays as the name in `extends`.
    """
    url = locate(recipe)
    own = parse(url)
    tree = _with_parents(url, own, ())
    name = posixpath.basename(url if storage.is_local(url) else url.partition("?")[0])
    tree.setdefault("out", f"runs/{posixpath.splitext(name)[0]}")
    tree = overridden(without_inherited_tuning(tree, overridden({}, overrides)), overrides)
    has_init = section_of(merged(own), "model").get("init") and not _is_shipped(url)
    return without_inherited_shape(tree, overridden(merged(own) if has_init else {}, overrides))


def shipped_keys(name: object) -> Tree:
    """All keys of a shipped recipe, with those of its parents. None has no keys."""
    if name is None:
        return {}
    if not isinstance(name, str) or name not in shipped():
        raise InputError(f"extends={name} is no shipped recipe.{nearest(str(name), shipped())}")
    own = parse(str(SHIPPED / f"{name}.yaml"))
    return merged(shipped_keys(own.pop("extends", None)), own)


def over_shipped(given: Tree) -> Tree:
    """The given keys, over those of the shipped recipe that they extend."""
    given = dict(given)
    base = without_inherited_tuning(shipped_keys(given.pop("extends", None)), given)
    return without_inherited_shape(merged(base, given), given)


def without_inherited_shape(tree: Tree, given: Tree) -> Tree:
    """`model.init` replaces the shape in the recipes below it. Keys `given` beside it stay.

    So do the experts, since a dense model may become a mixture.
    """
    if not section_of(tree, "model").get("init"):
        return tree
    inherited = set(SHAPE_KEYS) - set(EXPERT_KEYS) - set(section_of(given, "model"))
    return tree | {"model": {k: v for k, v in tree["model"].items() if k not in inherited}}


def without_inherited_tuning(tree: Tree, given: Tree) -> Tree:
    """A `given` masking rate or family undoes what the recipe below has tuned for its own."""
    outdated = {"train_mask"} if "mask" in section_of(given, "objective") else set()
    family = section_of(given, "model").get("family")
    if family not in (None, section_of(tree, "model").get("family")):
        outdated = {"train_mask", "pair_weight"}
        own = FAMILIES[family].own_keys if family in list(FAMILIES) else ()
        model = section_of(tree, "model").items()
        tree = tree | {"model": {k: v for k, v in model if k in own or k not in EXPERT_KEYS}}
    if not (outdated and isinstance(tree.get("objective"), dict)):
        return tree
    return tree | {"objective": {k: v for k, v in tree["objective"].items() if k not in outdated}}


def section_of(tree: Tree, name: str) -> Tree:
    """Empty if it is missing, or is no mapping, which validation will say."""
    found = tree.get(name)
    return found if isinstance(found, dict) else {}


def flatten(tree: Tree) -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


def only(tree: Tree, is_kept: Callable[[str], object]) -> Tree:
    """The part of a tree whose dotted keys pass a test."""
    kept: Tree = {}
    for key, value in flatten(tree):
        section, dot, name = key.partition(".")
        if is_kept(key):
            (kept.setdefault(section, {}) if dot else kept)[name or section] = value
    return kept


def overridden(tree: Tree, overrides: Sequence[str]) -> Tree:
    """Set each `KEY=VALUE` in the tree, and return it."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise InputError(
                f"{override!r} is not of the form KEY=VALUE, as in train.steps=200. "
                "Put a glob, or a path with spaces, in quotes."
            )
        _put(tree, key, _value(text))
    return tree


def locate(name: str, beside: str = "") -> str:
    """The file of a recipe that is named as a path, a shipped recipe or a run's folder."""
    local = "://" not in name and not name.startswith(("/", "~"))
    url = storage.join(beside, name) if beside and local else name
    if storage.kind(url) == "file":
        return url
    if name in shipped():
        return str(SHIPPED / f"{name}.yaml")
    if storage.exists(storage.join(url, RECIPE)):
        return storage.join(url, RECIPE)
    hint = nearest(name.removesuffix(".yaml"), shipped()) or " `lacuna recipes` lists them."
    raise InputError(f"{url} is neither a file nor a shipped recipe.{hint}")


def _is_shipped(url: str) -> bool:
    return storage.is_local(url) and Path(storage.absolute(url)).parent == SHIPPED


def _with_parents(url: str, own: Tree, children: tuple[str, ...]) -> Tree:
    """The keys of the file at `url`, over those of the files that it extends."""
    if storage.absolute(url) in children:
        raise InputError(f"{url}: `extends` goes round in a circle")
    if _is_shipped(url) and "stages" not in own:
        return {"extends": Path(url).stem}

    def parent(of: Tree) -> Tree:
        name = of.pop("extends", None)
        if name is None:
            return {}
        if not isinstance(name, str):
            raise InputError(f"{url}: `extends` must be one recipe's name or path")
        file = locate(name, posixpath.dirname(url))
        return _with_parents(file, parse(file), (*children, storage.absolute(url)))

    tree = parent(own)
    for name, stage in section_of(own, "stages").items():
        if isinstance(stage, dict) and "extends" in stage:  # that is kept apart, as its `base`
            own["stages"][name] = stage = dict(stage)
            stage["base"] = parent(stage)
    return merged(without_inherited_tuning(tree, merged(own)), own)


def merged(*trees: Tree) -> Tree:
    """Merge trees key by key. Later ones win."""
    whole: Tree = {}
    for key, value in (item for tree in trees for item in tree.items()):
        _put(whole, str(key), value)
    return whole


def parse(url: str, text: str | None = None) -> Tree:
    """The keys in a YAML file, or in the `text` that stands for it."""
    try:
        if not text and (storage.size(url) or 0) > _MAX_BYTES:
            raise InputError(f"{url} is too large to be a recipe. The corpus goes in data.input=…")
        tree = deepcopy(_loaded(text.encode() if text else storage.read(url)))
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
    if "edition" in tree and "version" not in tree:
        _note_once(f"Warning: {url} names an edition, which has no effect. Delete that line.")
    written = str(tree.pop("version", 1))
    version = int(written) if written.isdecimal() else None
    storage.check_version(url, {"version": version}, VERSION)
    if version == 1:
        migration.recipe_from_version_1(tree)
    return tree


@cache
def _loaded(content: bytes) -> Any:
    """YAML is slow to parse, so a command parses each text once."""
    return yaml.load(content, _Loader)


@cache
def _note_once(text: str) -> None:
    display.note(text)


def _value(text: str) -> Any:
    if text in ("null", "None"):
        return None
    if re.fullmatch(r'".*"|\[.*\]|\{.*\}', text, re.DOTALL):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_int=str, parse_float=str)
        with suppress(yaml.YAMLError, RecursionError):
            return yaml.load(text, _Loader)
    return text


def _put(tree: Tree, key: str, value: Any) -> None:
    """Set a dotted key. A section is merged into the one that is there."""
    head, dot, rest = key.partition(".")
    if dot:
        value = {rest: value}
    if not isinstance(value, dict):
        if value is not None or not isinstance(tree.get(head), dict):  # `train:` alone says nothing
            tree[head] = value
        return
    section = tree[head] = dict(section_of(tree, head))
    keys = {str(name): inner for name, inner in value.items()}
    if head != "stages":
        return section.update(_merged_into_train(section, keys) if head == "train" else keys)
    for path, inner in keys.items():  # each stage is a tree of its own
        name, dot, rest = path.partition(".")
        own = {rest: inner} if dot else inner
        section[name] = merged(section_of(section, name), own) if isinstance(own, dict) else own


def _merged_into_train(section: Tree, keys: Tree) -> Tree:
    """A new length of training replaces the earlier one, and `benchmarks.NAME` joins the others."""
    changes: Tree = {}
    if any(keys.get(name) is not None for name in LENGTH_KEYS):
        changes = {name: None for name in LENGTH_KEYS[1:] if name in section}
    for key, value in keys.items():
        head, _, name = key.partition(".")
        if head == "benchmarks" and name:
            changes[head] = section_of(section | changes, head) | {name: value}
        else:
            changes[key] = value
    return changes
