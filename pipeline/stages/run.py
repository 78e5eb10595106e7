"""Decides which stages of a run are left, and does them under its lease."""

import errno
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.objectives.custom import load_noiser
from data_prep.readers.sources import Source, expand, find_sources
from data_prep.shards.manifest import Manifest
from pipeline import process
from pipeline.display import Display
from pipeline.launch import capacity, preflight
from pipeline.recipe.files import STORED
from pipeline.recipe.schema import Recipe
from pipeline.resolve import architecture
from pipeline.resolve import task as tasking
from pipeline.run import log, resume_overrides
from pipeline.run.folder import RunFolder
from pipeline.run.lease import Lease
from pipeline.stages import evaluate, export, initialize, reuse
from pipeline.stages import train as learning
from training.trackers.metrics import read_metrics


def prepare(recipe: Recipe, options: Sequence[str], display: Display) -> dict[str, Any]:
    with _opened(recipe, display) as (recipe, folder, sources, _):
        manifest = _shards(recipe, folder, sources, options, display)
    stored = shlex.quote(storage.join(folder.shown, STORED))
    display.note(f"The shards are in {storage.join(folder.shown, 'shards')}. Train on them:")
    display.note(f"  lacuna train {stored}")
    return {
        "out": folder.url,
        "documents": manifest.documents,
        "tokens": manifest.tokens,
        "inputs": manifest.inputs,
    }


def train(recipe: Recipe, display: Display) -> dict[str, Any]:
    if not RunFolder.at(recipe.out).has_shards:
        raise InputError(f"out={recipe.out} has no shards. Use `lacuna prepare` or `lacuna run`.")
    with _opened(recipe, display, trains=True) as (recipe, folder, _, lease):
        return _model(recipe, folder, lease, display)


def run(recipe: Recipe, display: Display) -> dict[str, Any]:
    with _opened(recipe, display, trains=True) as (recipe, folder, sources, lease):
        if not folder.has_model:
            _shards(recipe, folder, sources, (), display)
        return _model(recipe, folder, lease, display)


@contextmanager
def _opened(
    recipe: Recipe, display: Display, trains: bool = False
) -> Iterator[tuple[Recipe, RunFolder, list[Source], Lease]]:
    """Nothing is written before the checks that need no long work have passed."""
    folder = RunFolder.at(recipe.out)
    recipe, examples = architecture.with_shape(recipe, folder), None
    if recipe.task.name:
        recipe, examples = tasking.fit(recipe, folder, display)
    recipe = folder.reconcile(recipe)
    if trains and not folder.has_model:
        capacity.check(recipe)
    if noiser := getattr(recipe.objective, "noiser", None):
        load_noiser(noiser)
    finished = examples or folder.has_shards or (folder.has_model and not recipe.data.input)
    sources = []
    if not finished and recipe.data.prepared:
        reuse.check(recipe, folder)
    elif not finished:
        sources = find_sources(recipe.data, folder.url, display.note)
        for pattern in recipe.data.exclude:
            expand(pattern, "data.exclude", None, folder.url, display.note)
    if trains and recipe.cluster.address and not folder.has_model:
        preflight.check(recipe, folder)
    with _leased(folder, display) as lease:
        folder.reconcile(recipe)  # another process may have worked here meanwhile
        storage.remove_partials(folder.url)
        resume_overrides.steer(recipe, folder, display.note)
        storage.write(folder / STORED, recipe.to_yaml())
        preflight.announce(display)
        with log.kept_in(folder):
            initialize.store_weights(recipe, folder, display)
            if examples and not folder.has_shards:
                tasking.write(recipe, folder, examples)
            del examples
            yield recipe, folder, sources, lease


@contextmanager
def _leased(run: RunFolder, display: Display) -> Iterator[Lease]:
    lease = Lease(run / ".lease", run.shown)
    try:
        lease.acquire(display.note)
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = getattr(error, "strerror", None) or str(error) or "this storage is read-only"
        raise InputError(f"out={run.shown} cannot be written: {cause}") from None
    try:
        lease.keep(process.fail)
        yield lease
    finally:
        lease.release()


def _shards(
    recipe: Recipe, run: RunFolder, sources: list[Source], options: Sequence[str], display: Display
) -> Manifest:
    if recipe.task.name:
        display.note(
            tasking.describe(manifest := Manifest.load(run / "shards"), recipe.data.seq_len)
        )
        return manifest
    from pipeline.stages import prepare as preparing

    if run.has_shards:
        manifest = Manifest.load(run / "shards")
        preparing.note_changed_corpus(recipe, run, manifest, display)
    else:
        manifest = preparing.prepare(recipe, run, sources, options, display)
    display.note(f"The corpus has {manifest.documents:,} documents, {manifest.tokens:,} tokens.")
    return manifest


def _model(recipe: Recipe, run: RunFolder, lease: Lease, display: Display) -> dict[str, Any]:
    if run.has_model:
        step = recipe.train.steps
        display.note("This run is finished already.")
    elif (step := learning.train(recipe, run, lease, display)) == recipe.train.steps:
        storage.remove(run / "model")  # what an interrupted export left
        evaluate.forget(run)
        export.export(recipe, run, run.checkpoint(step), run / "model")

    records = [record for record in read_metrics(run / "metrics.jsonl") if record["step"] <= step]
    loss = records[-1]["loss"] if records else None
    held_out = next((r["valid_loss"] for r in reversed(records) if "valid_loss" in r), None)
    figures = {"loss": loss, "held-out loss": held_out}
    shown = "".join(f", {name} {value:.3f}" for name, value in figures.items() if value is not None)
    display.note(f"Step {step} of {recipe.train.steps}{shown}.")
    result = {"out": run.url, "model": None, "step": step, "loss": loss, "valid_loss": held_out}
    if not run.has_model:
        display.note("Stopped at train.stop_at. The same command with train.stop_at=null goes on.")
        return result
    result |= {"model": run / "model"} | evaluate.conclude(recipe, run, display)
    display.note(f"The model is in {storage.join(run.shown, 'model')}. Try it:")
    if task := recipe.task.name:
        display.note(f"  lacuna eval {task} {shlex.quote(run.shown)} FILE --predictions new.jsonl")
    else:
        text = "It is a <mask> of" if "mask" in recipe.objective.needs else "It is a"
        display.note(f"  lacuna generate {shlex.quote(run.shown)} {shlex.quote(text)}")
    return result
