"""The commands `prepare`, `train` and `run`: each does unfinished stages under a lease."""

import errno
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from data_prep.errors import InputError, RunError
from data_prep.io import storage
from data_prep.shards.manifest import FOLDER as SHARDS
from pipeline import display, process
from pipeline.launch import capacity, preflight, ray_workers
from pipeline.recipe.phases import reached
from pipeline.resolve.run import ResolvedRun
from pipeline.run import branch, log, resume_overrides
from pipeline.run.folder import RunFolder
from pipeline.run.lease import Lease
from pipeline.stages import export, initialize, pacing, prepare_task, results, reuse
from pipeline.stages.train import train_steps, warn_of_repeats
from training import trackers
from training.trackers import metrics


def prepare(resolved: ResolvedRun, beam_options: Sequence[str]) -> dict[str, Any]:
    folder, recipe = resolved.folder, resolved.recipe
    if beam_options:
        from data_prep.beam import backends, runner

        options = runner.parse_options(beam_options, 1)  # a mistake must be found before any work
        if runner.is_remote(options):
            for phase in reached(recipe):
                backends.check_paths(
                    options.get_all_options(), phase.data, recipe.objective, folder.shown
                )
    with _opened(resolved):
        _prepare(resolved, beam_options)
    display.note(f"The shards are in {folder.show(folder.shards)}. Train on them:")
    display.note(f"  lacuna train {shlex.quote(folder.show(folder.recipe_file))}")
    counts = {key: getattr(folder.manifest, key) for key in ("documents", "tokens", "inputs")}
    return {"out": folder.url} | counts


def settle(resolved: ResolvedRun) -> None:
    """Do all that comes before the first step, so that every choice is made and stored."""
    if not resolved.is_finished:
        _check_can_train(resolved)
    with _opened(resolved):
        _prepare(resolved, (), trains=True)


def run(resolved: ResolvedRun) -> dict[str, Any]:
    """Prepare, train, export and evaluate as far as is left, and return the command's result."""
    folder, recipe = resolved.folder, resolved.recipe
    if not resolved.is_finished:
        _check_can_train(resolved)
    with _opened(resolved) as lease:
        if resolved.is_finished:
            display.note("This run is finished already.")
            last = metrics.last_record(folder.metrics).get("step", recipe.train.steps)
            return results.conclude(recipe, folder, min(last, recipe.train.steps))
        with ray_workers.keeping_workers():  # those that time a budget's steps go on to train
            _prepare(resolved, (), trains=True)
            recipe = resolved.recipe  # with all its choices
            initialize.prune_teacher(recipe, folder)
            step = train_steps(resolved, lease)
        if step == recipe.train.steps or folder.stopped_early(step):
            results.forget(recipe, folder)
            export.export_final(recipe, folder)
        return results.conclude(recipe, folder, step)


def _check_can_train(resolved: ResolvedRun) -> None:
    """Refuse what the training stage would refuse, while nothing has been changed."""
    stored, recipe = resolved.stored, resolved.recipe
    manifest = stored.manifest if stored.has_shards else None
    capacity.check(recipe, manifest.vocabulary if manifest else None)
    trackers.check(recipe.train.trackers)
    if manifest and resolved.override:
        manifest.verify(stored.shards)
    if recipe.cluster.address:
        preflight.check(recipe, resolved.folder)


@contextmanager
def _opened(resolved: ResolvedRun) -> Iterator[Lease]:
    """Take the lease, record the recipe, and keep the log."""
    folder, recipe = resolved.folder, resolved.recipe
    if not (resolved.keeps_shards or resolved.is_finished):
        if recipe.data.prepared and not (recipe.task.name and recipe.stores_logits):
            reuse.check(recipe, folder)
        capacity.check_disk(recipe, resolved.corpus, folder)
    is_new = not folder.is_run
    with _leased(folder) as lease:
        has_moved_on = resolved.stored.has_trained != resolved.has_trained
        if has_moved_on or RunFolder.at(folder.url).state != folder.state:
            raise InputError(f"another process has just changed {folder.shown}. Try again.")
        storage.remove_partials(folder.url)
        if resolved.is_new_branch:
            branch.copy(resolved.stored, folder, recipe)
        resume_overrides.apply(resolved.override, recipe.train, folder)
        if folder.has_shards and not resolved.keeps_shards:
            display.note("The recipe now leaves out other text, so the corpus is read again.")
            SHARDS.remove(folder.shards)
        resolved.record()
        preflight.announce()
        try:
            with log.kept_in(folder), ray_workers.sharing_one_connection(recipe.cluster):
                yield lease
        except BaseException as error:
            with suppress(OSError, InputError, RunError):  # the storage may be what has failed
                lease.check()
                metrics.join(folder.metrics)
            if is_new and isinstance(error, InputError):
                folder.abandon()
            raise
        lease.check()
        metrics.join(folder.metrics)


@contextmanager
def _leased(run: RunFolder) -> Iterator[Lease]:
    lease, existed = Lease(run.lease, run.shown), storage.exists(run.url)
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
        if not existed:
            storage.remove_empty_folders(run.url, [""])


def _prepare(resolved: ResolvedRun, beam_options: Sequence[str], trains: bool = False) -> None:
    """Make what training needs, and the choices that depend on the shards."""
    folder, recipe, given = resolved.folder, resolved.recipe, resolved.task_input
    rows = prepare_task.encode(given) if given else None
    if reads_corpus := not (rows or folder.has_shards):
        from pipeline.stages import prepare as corpus  # it loads Beam's side of the packages

        reused = corpus.store_tokenizer(resolved)  # the first weights have a row for each piece
    initialize.store_models(recipe, folder)
    if reads_corpus:
        corpus.make_shards(resolved, reused, beam_options)
    elif given and rows:
        prepare_task.store(recipe, folder, given, *rows)
    made = folder.manifest
    if recipe.task.name:
        display.note(prepare_task.describe(made, recipe.data.seq_len))
    else:
        display.note(f"The corpus has {made.documents:,} documents, {made.tokens:,} tokens.")
    if resolved.is_finished:
        return

    if recipe.stores_logits:
        reuse.begin_logits(recipe, folder, resolved.neighbours)
    if not (resolved.keeps_shards or resolved.has_trained):
        resolved.settle()
    if trains and resolved.recipe.is_open and resolved.recipe.train.budget_seconds:
        pacing.settle(resolved)
    if recipe.noiser:
        from pipeline.report import examples  # it is slow to import

        examples.keep(folder)
    if not all(each.has_shards for each in resolved.phase_folders.values()):
        from pipeline.stages.prepare import make_phase_shards

        make_phase_shards(resolved, beam_options)
    if not recipe.task.name:
        warn_of_repeats(resolved)
