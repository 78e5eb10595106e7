"""A recipe of several `stages`, each a run of its own in a folder under `out`."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import yaml

import lacuna
from data_prep.errors import InputError, RunError
from data_prep.io import scratch, storage
from data_prep.io.secrets import hidden
from pipeline import process
from pipeline.display import Display
from pipeline.launch import preflight
from pipeline.recipe.files import STORED, VERSION, Tree, merged, nearest, overridden, put, read_tree
from pipeline.recipe.schema import with_sections
from pipeline.resolve import architecture, defaults, task
from pipeline.run.folder import RunFolder
from training.checkpoint.imported import Described

_NAME = re.compile(r"[\w][\w-]*")
_LINKS = ("teacher", "model.init", "data.prepared")
_OF_TASKS = ("task.", "data.train", "data.valid", "data.pair_", "data.label_", "data.options_")
_OF_NEW_MODELS = ("model.", "tokenizer.", "objective.")


def read(recipe: str, overrides: Sequence[str]) -> Tree | None:
    """`out`, and each stage with all that holds for it; None for a recipe without stages."""
    tree = read_tree(recipe, [word for word in overrides if word.startswith("edition=")])
    if "stages" not in tree:
        return None
    given = overridden({}, overrides)
    common, stages, own = dict(tree), tree["stages"], given.pop("stages", {})
    del common["stages"]
    out = given.pop("out", common.pop("out"))
    if not (isinstance(stages, dict) and stages and isinstance(own, dict) and isinstance(out, str)):
        raise InputError("stages should name each stage with its keys, and out one folder")
    if unknown := sorted(own.keys() - stages.keys()):
        raise InputError(f"there is no stage {unknown[0]!r}.{nearest(unknown[0], stages)}")
    if "resume" in given or "resume" in common:
        raise InputError("resume is for one stage, as in stages.NAME.resume.lr=1e-4")
    whole = {}
    for name, stage in stages.items():
        last = own.get(name, {})
        if not (_NAME.fullmatch(name) and isinstance(stage, dict) and isinstance(last, dict)):
            raise InputError(f"the stage {name!r} needs a plain name, and a recipe's keys")
        stage, base = {k: v for k, v in stage.items() if k != "base"}, stage.get("base", {})
        alone = with_sections(merged(base, stage, last))
        whole[name] = merged(base, _fitting(common, alone), stage, _fitting(given, alone), last)
        whole[name].pop("out", None)
    return {"out": out, "stages": whole}


def _fitting(common: Tree, stage: Tree) -> Tree:
    """Those of the keys for all stages that mean something for this one."""
    is_task = stage["task"].get("name")
    is_new = not (stage.get("teacher") or stage["model"].get("init"))
    kept: Tree = {}
    for section, keys in common.items():
        for name, value in keys.items() if isinstance(keys, dict) else [(None, keys)]:
            key = f"{section}.{name}" if name else section
            if key in ("data.input", "data.text_field"):
                fits = not (is_task or stage["data"].get("prepared"))
            elif key.startswith(_OF_NEW_MODELS) and key != "model.dropout":
                fits = is_new
            else:
                fits = is_task or not key.startswith(_OF_TASKS)
            if fits:
                put(kept, key, value)
    return kept


def run(chain: Tree, display: Display) -> dict[str, Any]:
    folder = RunFolder.at(chain["out"])
    taken = storage.exists(folder / STORED) and not folder.stages()
    if taken or storage.kind(folder.url) == "file":
        raise InputError(f"out={folder.shown} holds something else. Choose another.")
    trees = _checked(chain, folder, display)
    text = yaml.safe_dump({"version": VERSION, **chain}, sort_keys=False, allow_unicode=True)
    storage.write(folder / STORED, hidden(text))
    preflight.announce(display)
    results = {}
    for number, (name, tree) in enumerate(trees.items(), 1):
        display.note(f"\nStage {number} of {len(trees)}: {name}")
        results[name] = result = _run_apart(tree)
        if not result["model"]:
            break
    else:
        from pipeline.report import page

        display.note(f"\nThe report on all stages is {page.write([folder.shown], None)}.")
    return result | {"out": folder.url, "stages": results}


def _checked(chain: Tree, folder: RunFolder, display: Display) -> dict[str, Tree]:
    """Each stage as a recipe of its own. A mistake in the last should not wait for the first."""
    trees: dict[str, Tree] = {}
    planned: dict[str, Described] = {}
    for name, stage in chain["stages"].items():
        run = RunFolder.at(storage.join(folder.shown, name))
        try:
            trees[name] = tree = _linked(stage, run, {f"@{n}": t["out"] for n, t in trees.items()})
            planned[run.shown] = _plan(tree, run, planned, display)
        except InputError as error:
            raise InputError(f"stage {name}: {error}") from None
    return trees


def _linked(stage: Tree, run: RunFolder, earlier: dict[str, str]) -> Tree:
    tree: Tree = with_sections(stage) | {"out": run.shown}
    for key in _LINKS:
        section, _, name = key.rpartition(".")
        if (value := str(tree.get(section, tree).get(name))).startswith("@"):
            if value not in earlier:
                raise InputError(f"{key}={value} names no earlier stage.{nearest(value, earlier)}")
            # The folder may have moved since, and a run that has its shards has its own copies.
            before = run.recipe().flat()[key] if run.has_shards else None
            moved = before and os.path.basename(before) == value[1:]
            put(tree, key, before if moved else earlier[value])
    return {key: value for key, value in tree.items() if value != {}}


def _plan(tree: Tree, run: RunFolder, planned: dict[str, Described], display: Display) -> Described:
    """What it will make, as far as later stages need to know."""
    real = defaults.describer(run, with_head="task" in tree)

    def describe(source: str, part: str) -> Described:
        return planned[source] if source in planned and not run.has_shards else real(source, part)

    recipe = architecture.with_shape(defaults.derive(tree, describe), run, describe)
    if run.has_shards and recipe.task.name:
        recipe = task.fit(recipe, run, display)[0]
    arch = run.reconcile(recipe).architecture(recipe.expected_vocabulary)
    if recipe.task.name and not run.has_shards:
        arch = recipe.family.exporter(arch).with_head(arch, task.read(recipe, display)[0])
    return Described(recipe.model.family, arch)


def _run_apart(tree: Tree) -> dict[str, Any]:
    """In a process of its own, since an embedded Ray starts only once in each."""
    with scratch.folder() as folder:
        storage.write(file := f"{folder}/stage.yaml", yaml.safe_dump(tree, allow_unicode=True))
        command = [sys.executable, "-P", lacuna.__file__, "run", "--json", file]
        environment = os.environ | {process.PARENT: str(os.getpid()), process.STAGE: "1"}
        environment.pop(preflight.SUBMITTED, None)
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
            before = signal.signal(signal.SIGTERM, lambda *_: child.terminate())  # it then saves
            try:
                output = child.communicate()[0]
            except KeyboardInterrupt:
                child.send_signal(signal.SIGINT)
                child.wait()
                raise
            signal.signal(signal.SIGTERM, before)
    answer = json.loads(output or b"{}")
    if child.returncode:
        message = answer.get("error", f"a stage ended with status {child.returncode}")
        raise InputError(message) if child.returncode == 2 else RunError(message)
    return answer
