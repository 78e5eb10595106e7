"""A run's folder: its parts, and which recipes may go on with it."""

import re
from dataclasses import dataclass
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.shards import manifest
from pipeline.recipe.files import STORED, parse
from pipeline.recipe.schema import Recipe, from_tree
from training.checkpoint import checkpoints, imported
from training.checkpoint.checkpoints import Checkpoint
from training.export.huggingface import CONFIG

_PARTS = (
    *("tokenizer", "tokens", "dropped", "shards", "init", "teacher", "checkpoints", "model"),
    *("metrics.jsonl", "events.jsonl", "steering.json"),
    *("scores.json", "predictions.jsonl", "comparison.json"),
)
# These change how the work is done, and not what is learnt.
_FREE = (
    "out",
    "cluster.",
    "data.processes",
    "data.max_record_chars",
    "train.micro_batch_size",
    "train.zero",
    "train.offload",
    "train.compile",
    "train.activation_checkpointing",
    "train.deterministic",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
    "train.milestones",
    "train.eval_every",
    "train.stop_at",
)
_IN_SHARDS = ("seed", "data.", "tokenizer.", "objective.", "model.family", "task.")
PATHS = (
    *("data.input", "data.prepared", "data.exclude", "data.train", "data.valid"),
    *("tokenizer.path", "model.init", "teacher"),
)


@dataclass(frozen=True)
class RunFolder:
    shown: str
    """As the user wrote it."""
    url: str

    @classmethod
    def at(cls, out: str) -> "RunFolder":
        return cls(out, storage.absolute(out))

    def __truediv__(self, name: str) -> str:
        return storage.join(self.url, name)

    @property
    def has_shards(self) -> bool:
        return storage.exists(self / f"shards/{manifest.NAME}")

    @property
    def has_model(self) -> bool:
        return storage.exists(self / f"model/{CONFIG}")

    @property
    def has_trained(self) -> bool:
        root = self / "checkpoints"
        steps = reversed(checkpoints.steps_in(root))
        return self.has_model or any(checkpoints.is_complete(root, step) for step in steps)

    def checkpoint(self, step: int) -> Checkpoint:
        if step not in (kept := checkpoints.steps_in(self / "checkpoints")):
            listed = ", ".join(map(str, kept)) or "none"
            raise InputError(f"{self.shown} has no checkpoint of step {step}. It has: {listed}.")
        return Checkpoint.open(self / "checkpoints", step)

    def stages(self) -> list[str]:
        """The names of its runs, if it is a chain's folder."""
        return list(parse(self / STORED).get("stages", ())) if self.is_ours() else []

    def recipe(self) -> Recipe:
        if not storage.exists(self / STORED):
            raise InputError(f"{self.shown} is not a run's folder: it has no {STORED}")
        if stages := self.stages():
            raise InputError(f"{self.shown} holds several runs. Name one: {', '.join(stages)}.")
        recipe = from_tree(parse(self / STORED))
        start = imported.describe(self / "init") if recipe.model.init or recipe.teacher else None
        teacher = imported.describe(self / "teacher") if recipe.teacher else None
        copies = {"imported": start and start.arch, "imported_teacher": teacher and teacher.arch}
        return recipe.model_copy(update=copies)

    def reconcile(self, recipe: Recipe) -> Recipe:
        """The recipe to go on with, unless it differs in a key that finished work rests on."""
        if self.url.startswith("memory://"):
            raise InputError(f"out={self.shown}: the workers cannot see this process's memory")
        if storage.kind(self.url) == "file":
            raise InputError(f"out={self.shown} is a file. Name a folder.")
        if not self.is_ours():
            if found := [name for name in (STORED, *_PARTS) if storage.exists(self / name)]:
                raise InputError(
                    f"out={self.shown} is not a run's folder, yet holds its own {found[0]}, which "
                    "a run would overwrite. Choose another."
                )
            return recipe
        stored = self.recipe()
        if recipe.data.input is None:
            data = recipe.data.model_copy(update={"input": stored.data.input})
            recipe = recipe.model_copy(update={"data": data})
        locked = ("",) if self.has_trained else _IN_SHARDS if self.has_shards else ()
        old, new = stored.flat(), recipe.flat()
        changed = [
            f"{key} ({_shown(old.get(key))} there, {_shown(new.get(key))} here)"
            for key in old | new
            if key.startswith(locked) and not key.startswith(_FREE)
            if not _same(key, old.get(key), new.get(key))
            if not (key == "train.steps" and new[key] > old[key])
        ]
        if changed:
            hint = " To change the rate on purpose, set resume.lr."
            raise InputError(
                f"{self.shown} holds a run of another recipe: {'; '.join(changed)}. "
                f"Choose another out=, or go on with {storage.join(self.shown, STORED)} as RECIPE."
                + hint
                * (old["train.lr"] != new["train.lr"] and locked == ("",))
            )
        return recipe

    def is_ours(self) -> bool:
        url = self / STORED
        return storage.exists(url) and storage.read(url).startswith(b"version: ")


def _same(key: str, old: Any, new: Any) -> bool:
    def places(value: Any) -> list[Any]:
        entries = [value] if isinstance(value, str) else value
        pairs = ((e, None) if isinstance(e, str) else (e["path"], e["weight"]) for e in entries)
        return [(storage.public(path), weight) for path, weight in pairs]

    if key == "data.encoding" and (old, new) == ("utf-8", "auto"):
        return True  # the default of runs whose shards have version 1
    if key == "objective.noiser" and old and new:  # its file may lie elsewhere on another machine
        return len({re.split(r"[/.]", name.replace(".py:", ":"))[-1] for name in (old, new)}) == 1
    return old == new or bool(key in PATHS and old and new and places(old) == places(new))


def _shown(value: Any) -> str:
    return "null" if value is None else str(value)
