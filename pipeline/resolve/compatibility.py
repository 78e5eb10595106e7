"""Which recipes and input files may go on with a run that has begun."""

import re
from posixpath import basename
from typing import Any

from data_prep.corpus import dropped
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.readers.sources import Copies, benchmark_files, checksum
from data_prep.settings import DataSettings
from pipeline import display
from pipeline.recipe import migration
from pipeline.recipe.files import LENGTH_KEYS
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import PATH_KEYS, Recipe
from pipeline.resolve import inputs
from pipeline.run.folder import Inputs, RunFolder
from training.checkpoint import checkpoints
from training.optim.schedule import DECAY_KEYS

_FREE = ("out", "cluster.", "data.processes", "data.max_record_chars")
"""These keys, and those of `train` below, change how the work is done and not what is learnt."""
_OF_WORKERS = (
    *("micro_batch_size", "zero", "gather_within_node", "offload", "compile"),
    *("activation_checkpointing", "recomputed_layers", "deterministic"),
)
_OF_SAVING = ("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "milestones", "stop_at")
_OF_EVALUATING = ("eval_every", "keep_best", "best_by", "patience", "benchmarks", "trackers")
IN_SHARDS = ("seed", "data.", "tokenizer.", "objective.", "model.family", "task.")


def reconcile(recipe: Recipe, run: RunFolder) -> Recipe:
    """The recipe to go on with. Raises if it differs in a key that finished work rests on."""
    if not run.is_run:
        return recipe
    stored = run.recipe()
    if recipe.data.input is None:
        recipe = recipe.changed("data", input=stored.data.input)
    saved = set(stored.train.milestones) & set(checkpoints.steps_in(run.checkpoints))
    if saved - set(recipe.train.milestones):  # once saved, a milestone stays one
        recipe = recipe.changed("train", milestones=sorted({*saved, *recipe.train.milestones}))

    goes_back = recipe.resume.step is not None
    locked = ("",) if run.has_trained else IN_SHARDS if run.has_shards else ()
    old, new = stored.flat(), recipe.flat()
    changed = [
        key
        for key in old | new
        if key.startswith(locked) and _matters(key, old.get(key), new.get(key), run)
        if not (goes_back and key in ("train.steps", *DECAY_KEYS))
    ]
    if not changed:
        return recipe
    listed = "; ".join(
        f"{key} ({_shown(old.get(key))} there, {_shown(new.get(key))} here)" for key in changed
    )
    message = (
        f"{run.shown} holds a run of another recipe: {listed}. {how_to_start_anew(run)} "
        f"To go on as before, use {run.show(run.recipe_file)} as RECIPE."
    )
    if recipe.resume.run:
        message = (
            f"a branch takes another length, decay or phase, and keeps the other keys of "
            f"{run.shown}: {listed}. For those, start a new run with model.init={run.shown}."
        )
    elif {"train.steps", *DECAY_KEYS} & set(changed):
        message += (
            f" For fewer steps or another decay, branch it: `lacuna run {run.shown} resume.step=N "
            "train.steps=M out=NEW`."
        )
    if "train.lr" in changed:
        message += " To change the rate on purpose, set resume.lr."
    raise InputError(message)


def how_to_start_anew(run: RunFolder) -> str:
    """Advice for a user who wants other data or settings, and would not lose the training."""
    advice = f"Choose another out=, with model.init={run.shown} to start from this run's weights"
    if run.has_model:
        return f"{advice}."
    if run.has_trained:
        return f"{advice}, after `lacuna export {run.shown} --to {run.show(run.model)}`."
    return f"Choose another out=, or delete {run.show(run.shards)} to prepare the data anew."


def _matters(key: str, old: Any, new: Any, run: RunFolder) -> bool:
    """Whether this change of a key would have given another result."""
    if old == new:
        return False
    if key == "data.max_record_chars":  # it decides which records are skipped as too long
        # A pretraining run that has not begun to train is prepared again instead.
        is_fixed = run.has_trained or bool(run.recipe().task.name)
        return is_fixed and _skips_other_records(run, new)
    if key == "train.max_spikes":  # what it has led to is recorded
        return False
    if key == "train.steps":
        return new < old
    if key.removeprefix("train.") in (*LENGTH_KEYS, "phases"):
        return False  # a length counts as its steps, and `phases.check_past` judges the phases
    if key in (*PATH_KEYS, "objective.noiser", "data.filters") and old and new:
        return _comparable(key, old) != _comparable(key, new)
    return not is_free(key)


def is_free(key: str) -> bool:
    """Whether a key leaves what is learnt as it is."""
    of_train = key.removeprefix("train.") in (*_OF_WORKERS, *_OF_SAVING, *_OF_EVALUATING)
    return of_train or key.startswith(_FREE)


def keeps_shards(recipe: Recipe, run: RunFolder, reads_data: bool) -> bool:
    """Whether the run has shards that are still what the recipe asks for, or that must stay."""
    if not run.has_shards:
        return False
    may_prepare = reads_data and not run.has_trained
    if _has_added_benchmark(recipe, run, may_prepare):
        return False
    return not (may_prepare and _skips_other_records(run, recipe.data.max_record_chars))


def _has_added_benchmark(recipe: Recipe, run: RunFolder, may_prepare: bool) -> bool:
    """Whether the shards hold a benchmark that is named only now. Raises if they must stay."""
    added = set(recipe.data.benchmarks) - set(run.recipe().data.benchmarks)
    if not added or recipe.task.name:
        return False
    data = recipe.data.model_copy(update={"benchmarks": sorted(added)})
    folders = {phase.folder(run) for phase in reached(recipe)}
    found = {f: url for f in folders if f.has_shards and (url := benchmark_in(f, data))}
    if found and not (may_prepare and list(found) == [run]):
        raise InputError(
            f"train.benchmarks: {min(found.values())} is a part of the text that {run.shown} "
            "trains on, so its score would mislead. Leave it out, or choose another out=."
        )
    return bool(found)


def benchmark_in(run: RunFolder, data: DataSettings) -> str | None:
    """A file that a run's shards were made from, and that is one of these settings' benchmarks."""
    withheld = run.manifest.withheld.get("benchmarks", [])
    files = (file for file in benchmark_files(data, run.url) if checksum(file.url) not in withheld)
    copies = Copies((file.url, file.size) for file in files)
    sources = run.manifest.read_sources(run.shards)
    return next((s["url"] for s in sources if copies.has(s["url"], s["size"])), None)


def _skips_other_records(run: RunFolder, limit: int) -> bool:
    """Whether this limit on records would skip other ones than the run has skipped."""
    stored = run.recipe()
    if stored.data.on_error != "skip" or limit == stored.data.max_record_chars:
        return False
    if limit < stored.data.max_record_chars or stored.task.name:  # a task keeps no list of them
        return True
    url = storage.join(run.dropped, dropped.BAD_RECORDS)
    return storage.exists(url) and any(map(migration.was_too_long, storage.read_json_lines(url)))


def check_inputs(
    recipe: Recipe, run: RunFolder, before: Inputs, reads_data: bool, is_under_way: bool
) -> None:
    """Refuse a run whose files have changed since it read them, or else warn.

    A run that `is_under_way` goes on with its shards, so that its batches stay the same. It is
    refused only further steps, which would not learn from the new data.
    """
    changes = dict(inputs.changes(recipe, run, before))
    if not changes:
        return
    what = f"since {run.shown} was made, {'; '.join(changes)}."
    advice, command = how_to_start_anew(run), f"lacuna train {run.shown}"
    refused = [change for change, is_certain in changes.items() if is_certain]
    if is_under_way:
        is_longer = recipe.train.steps > run.recipe().train.steps
        refused = [change for change in refused if is_longer and change.startswith("data.")]
        command += f" train.steps={recipe.train.steps}"
        if recipe.resume.run:
            command += f" resume.step={recipe.resume.step} out={recipe.out}"
    if refused and reads_data:
        raise InputError(f"{what} {advice} `{command}` keeps to what it has stored.")
    display.note(f"Warning: {what} This run keeps to what it has stored. To train anew: {advice}")


def _comparable(key: str, value: Any) -> object:
    """Paths without their secrets, and a user's code without its folder on this machine."""
    if key == "objective.noiser":
        return re.split(r"[/.]", value.replace(".py:", ":"))[-1]
    if key == "data.filters":
        paths = ("name", "file", "model")
        return [r | {k: basename(r[k].rstrip("/")) for k in paths if k in r} for r in value]
    entries = [value] if isinstance(value, str) else value
    pairs = ((e, None) if isinstance(e, str) else (e["path"], e["weight"]) for e in entries)
    return [(storage.public(path), weight) for path, weight in pairs]


def _shown(value: Any) -> str:
    return "null" if value is None else str(value)
