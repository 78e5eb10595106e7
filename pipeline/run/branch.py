"""A branch: a new run that begins as a copy of another one at a step, and then needs it no more.

`branch.json` is written first and the run's state last. A folder with only the first is a copy that
was cut short, which the same command makes again.
"""

import hashlib
import json
from typing import Any

from data_prep.corpus import clean_tokens, dropped
from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths
from data_prep.shards import manifest
from data_prep.tokenizer import folder as tokenizers
from pipeline import display
from pipeline.recipe.phases import all_phases
from pipeline.recipe.schema import Recipe
from pipeline.run import events
from pipeline.run.folder import RunFolder
from training.checkpoint import checkpoints, imported
from training.data import logits
from training.settings import ResumeSettings
from training.trackers import metrics

VERSION = 1
FILE = ownership.File(lambda url: ownership.is_json_with(url, "version", "step", "record"))


def source(out: str, resume: ResumeSettings) -> RunFolder:
    """The run that a command goes on from: `out`, or its parent while it is yet to be copied."""
    run = RunFolder.at(out)
    if not (resume.run and resume.step) or storage.absolute(resume.run) == run.url:
        return run
    parent, made = RunFolder.at(resume.run), _origin(run)
    is_ours = made.get("step") == resume.step and (
        not parent.is_run or made["record"] == _record_digest(parent, resume.step)
    )
    if is_ours and run.is_run:
        return run
    if not is_ours and (made or run.is_run):
        raise InputError(
            f"out={run.shown} holds another run than a branch from step {resume.step} of "
            f"{parent.shown}. Name a new folder. `lacuna run {run.shown}` goes on with that run."
        )
    if any(f"{run.url}/".startswith(f"{part}/") for part in parent.parts):
        raise InputError(f"out={run.shown} is a place that {parent.shown} uses. Name a new folder.")
    parent.recipe()  # which says so if it is no run
    if not parent.has_shards:
        raise InputError(f"{parent.shown} has no shards, from which a branch takes its batches")
    return parent


def is_begun(run: RunPaths) -> bool:
    return FILE.recognises(run.branch)


def _origin(run: RunPaths) -> dict[str, Any]:
    return storage.read_json(run.branch, newest=VERSION) if is_begun(run) else {}


def _record_digest(parent: RunPaths, step: int) -> str:
    """Tells this step of this run from any other, wherever the run's folder has moved."""
    record = metrics.last_record(parent.metrics, step)
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()[:16]


def copy(parent: RunFolder, run: RunFolder, recipe: Recipe) -> None:
    """Give the branch what its parent had at `resume.step`. The parent may be training."""
    step = recipe.resume.step
    assert step
    origin = {"version": VERSION, "parent": storage.public(parent.url), "step": step}
    FILE.write_json(run.branch, origin | {"record": _record_digest(parent, step)})
    checkpoints.copy(parent.checkpoints, step, run.checkpoints)  # first, since it may be pruned
    run.checkpoint(step).verify(sizes_only=True)
    metrics.copy(parent.metrics, run.metrics)
    metrics.MetricsFile(run).start(step)
    imported.FOLDER.copy(parent.init, run.init)
    imported.FOLDER.copy(parent.teacher, run.teacher)
    logits.FOLDER.copy(parent.logits, run.logits)
    for prepared in {phase.folder(parent) for phase in all_phases(recipe)}:
        if prepared.has_shards:
            copy_prepared(prepared, RunPaths.at(run.url + prepared.url.removeprefix(parent.url)))
    text = f"Branched from step {step} of {origin['parent']}."
    display.note(text)
    events.record(run, "branch", step, text=text)


def copy_prepared(source: RunPaths, to: RunPaths) -> None:
    tokenizers.FOLDER.copy(source.tokenizer, to.tokenizer)
    clean_tokens.FOLDER.copy(source.tokens, to.tokens)
    manifest.FOLDER.copy(source.shards, to.shards)
    for name in dropped.NAMES:
        if dropped.FILE.is_ours(url := storage.join(source.dropped, name)):
            storage.copy(url, storage.join(to.dropped, name))
