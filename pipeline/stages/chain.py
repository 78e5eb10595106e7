"""A recipe of several `stages`, each a run of its own in a folder under `out`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import yaml

from data_prep.errors import InputError, RunError
from data_prep.io import scratch, storage
from data_prep.io.secrets import hidden_in
from data_prep.tasks.base import CHAT
from pipeline import display, process
from pipeline.launch import preflight, preload
from pipeline.recipe import layout
from pipeline.recipe.files import VERSION, Tree, flatten, merged, nearest, section_of
from pipeline.resolve import architecture, chat, compatibility, defaults, facts, task
from pipeline.run import outputs
from pipeline.run.folder import RunFolder, RunState
from training.checkpoint.imported import Described

_LINKS = ("teacher", "model.init", "data.prepared")
"""The keys that can name an earlier stage, as `@name`."""


def run(chain: Tree) -> dict[str, Any]:
    """Check every stage, then run them in order until one stops before its end."""
    preload.stop()  # each stage has workers of its own
    folder = RunFolder.at(chain["out"])
    taken = storage.exists(folder.recipe_file) and not folder.stages()
    if taken or storage.kind(folder.url) == "file":
        raise InputError(f"out={folder.shown} holds something else. Choose another.")
    from pipeline.report import page  # it is slow to import

    page.FILE.check(folder.report)
    trees: dict[str, Tree] = {}
    planned: dict[str, Described] = {}
    for name, stage in chain["stages"].items():
        run = RunFolder.at(storage.join(folder.shown, name))
        try:
            tree = _linked(stage, run, {f"@{n}": t["out"] for n, t in trees.items()})
            trees[name] = tree = _with_teachers_task(tree, trees.values())
            planned[run.shown] = _plan(tree, run, planned)
        except InputError as error:
            raise InputError(f"stage {name}: {error}") from None

    stored = hidden_in({"version": VERSION, **chain})
    folder.record(RunState(yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)))
    preflight.announce()
    results = {}
    for number, (name, tree) in enumerate(trees.items(), 1):
        display.note(f"\nStage {number} of {len(trees)}: {name}")
        results[name] = result = _run_in_child(tree)
        if not result["model"]:
            break
    else:
        display.note(f"\nThe report on all stages is {page.write([folder.shown], None)}.")
    return result | {"out": folder.url, "stages": results}


def _linked(stage: Tree, run: RunFolder, earlier: dict[str, str]) -> Tree:
    """The stage's keys, with each `@name` replaced by that stage's folder."""
    paths = {"out": run.shown}
    for key, value in flatten(stage):
        if key in _LINKS and isinstance(value, str) and value.startswith("@"):
            if value not in earlier:
                raise InputError(f"{key}={value} names no earlier stage.{nearest(value, earlier)}")
            # The folder may have moved since, and a run that has its shards has its own copies.
            before = run.recipe().flat()[key] if run.has_shards else None
            moved = before if before and os.path.basename(before) == value[1:] else None
            paths[key] = moved or earlier[value]
    return merged(stage, paths)


def _with_teachers_task(tree: Tree, earlier: Iterable[Tree]) -> Tree:
    """Only its template tells a chat model, and an earlier stage has not written that yet."""
    chats = (t["out"] for t in earlier if section_of(t, "task").get("name") == CHAT)
    is_taught = tree.get("teacher") in chats and section_of(tree, "data").get("train")
    return merged({"task": {"name": CHAT}}, tree) if is_taught else tree


def _plan(tree: Tree, run: RunFolder, planned: dict[str, Described]) -> Described:
    """Check a stage, and return the shape of the model that it will make."""
    outputs.check_place(run)
    real = defaults.describer(run, with_head=bool(tree.get("task")))

    def describe(source: str, part: str) -> Described:
        return planned[source] if source in planned and not run.has_shards else real(source, part)

    recipe = architecture.with_shape(defaults.derive(tree, describe), run, describe)
    if run.has_shards and recipe.task.name:
        recipe = task.gather(recipe, run)[0]
    recipe = facts.decided(recipe, run).recipe
    recipe = compatibility.reconcile(recipe, run)
    if problem := layout.problem(recipe):
        raise InputError(problem)
    arch = recipe.architecture()
    if recipe.task.name and not run.has_shards:
        head = task.read(recipe).head
        is_chat = head.task == CHAT
        arch = (
            chat.language_model(recipe)
            if is_chat
            else recipe.family.exporter(arch).with_head(arch, head)
        )
    return Described(recipe.model.family, arch)


def _run_in_child(tree: Tree) -> dict[str, Any]:
    """Run a stage in a child process, since an embedded Ray starts only once in each."""
    with scratch.folder() as folder:
        file = f"{folder}/stage.yaml"
        storage.write(file, yaml.safe_dump({"version": VERSION, **tree}, allow_unicode=True))
        command = [sys.executable, "-P", process.PROGRAM, "run", "--json", file]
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
