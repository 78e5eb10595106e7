"""Brings what earlier releases stored of a run up to date, whenever it is opened."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import yaml

from data_prep.io import storage
from data_prep.io.run_paths import RECIPE, RunPaths
from data_prep.readers import formats
from data_prep.shards import manifest
from data_prep.shards.manifest import Manifest
from training.optim.schedule import Batches, Change, LeftOut, joined, phase_at, rows_of

_NEVER_TYPED = (b"sample_chars:", b"final_lr_share:", b"eval_examples:")
"""Keys that every stored recipe spells out."""


def recipe_from_version_1(tree: dict[str, Any]) -> None:
    """Change a recipe's keys in place, so that they mean what they meant."""
    stages = tree.get("stages")
    for run in [tree, *(stages.values() if isinstance(stages, dict) else ())]:
        if not isinstance(run, dict):
            continue
        run.pop("edition", None)
        task, data, distill = (run.get(name) for name in ("task", "data", "distill"))
        if not (isinstance(task, dict) and isinstance(data, dict) and isinstance(distill, dict)):
            continue
        if "frozen_share" not in task:
            continue  # a user wrote it
        distill.setdefault("narrower", "random")
        if task.get("name") and "references" not in task and data.get("text_field") == "text":
            data["text_field"] = None  # it stood for "not given"


def add_later_keys(stored: dict[str, Any]) -> None:
    """Set, in place, the keys that a stored recipe is older than, so that it trains as it did."""
    if isinstance(stored.get("train"), dict):
        stored["train"].setdefault("max_spikes", "0")
    if isinstance(stored.get("distill"), dict) and stored.get("teacher"):
        stored["distill"].setdefault("stored_logits", "false")


def state_of_unrecorded(run: RunPaths) -> dict[str, Any] | None:
    """Version 1 of the state of a run that has none, or None if the folder is no run.

    A recipe alone proves nothing, since users write those.
    """
    if storage.kind(run.recipe_file) != "file":
        return None
    text = storage.read(run.recipe_file)
    if not text.startswith(b"version: ") or re.search(rb"(?m)^extends:", text):
        return None
    try:
        tree = yaml.safe_load(text)
    except yaml.YAMLError:
        return None
    made = []
    if isinstance(tree.get("stages"), dict):
        made = [run / f"{name}/{RECIPE}" for name in tree["stages"]]
    elif all(key in text for key in _NEVER_TYPED):
        made = [run.log, f"{run.tokenizer}/lacuna.json", f"{run.shards}/{manifest.NAME}"]
    if not any(map(storage.exists, made)):
        return None
    without_comments = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    return {"version": 1, "recipe": without_comments, "inputs": {}}


def update_state(run: RunPaths, state: dict[str, Any]) -> None:
    """Add, in place, what an earlier version of a run's state lacks."""
    has_shards = storage.exists(storage.join(run.shards, manifest.NAME))
    if state["version"] == 1 and has_shards and not state["inputs"]:
        state["inputs"] = _inputs(run, state["recipe"])
    card = storage.join(run.model, "README.md")  # it alone said which step was exported
    if storage.exists(card) and (row := re.search(rb"\| Steps \| ([\d,]+) ", storage.read(card))):
        state["exported_step"] = int(row[1].replace(b",", b""))


def _inputs(run: RunPaths, recipe: str) -> dict[str, list[list[Any]]]:
    """The sizes of the corpus's files as they were read, and a task's files as they are now."""
    read = list(Manifest.load(run.shards).read_sources(run.shards))
    has_records = any(formats.holds_records(file["url"]) for file in read)
    # Files that only describe the data are left out today.
    kept = (file for file in read if not formats.describes_data(file["url"], has_records))
    inputs = {"data.input": [[file["url"], file["size"], ""] for file in kept]}
    data = yaml.safe_load(recipe)["data"]
    for key in ("train", "valid"):
        if (path := data.get(key)) and os.path.isfile(path):
            inputs[f"data.{key}"] = [[path, storage.size(path), "", storage.sha256(path)]]
    return {key: files for key, files in inputs.items() if files}


def was_too_long(bad_record: dict[str, Any]) -> bool:
    """A line of `bad-records.jsonl` once said so only in its message."""
    return bad_record.get("too_long", "max_record_chars=" in bad_record["problem"])


def changes_from_version_1(changes: list[Change], phases: Sequence[Batches]) -> list[Change]:
    """Find the rows that skips left out: whole batches of the phase in which each began."""
    migrated = []
    jumps: Counter[int] = Counter()  # the batches that are passed over before each step
    for change in changes:
        left_out: LeftOut = {}
        if change.key == "resume.skip":
            for first, last in reversed(change.value):
                before, jumps = jumps, Counter({first: last - first + 1})
                for step, count in before.items():
                    jumps[step if step < first else max(first, step - last + first - 1)] += count
            for step, count in sorted(jumps.items()):
                [(name, start, _)] = rows_of(left_out, phases, step, step)
                stop = start + count * phase_at(phases, step).batch_size
                left_out = joined(left_out, [(name, start, stop)])
        migrated.append(replace(change, left_out=left_out or None))
    return migrated
