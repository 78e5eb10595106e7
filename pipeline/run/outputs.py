"""Checks, before a command writes anything, that nothing of the user's is in its way."""

from data_prep.corpus import clean_tokens, dropped
from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.io.run_paths import RunPaths
from data_prep.shards import manifest
from data_prep.tokenizer import folder as tokenizers
from pipeline.recipe.schema import Recipe
from pipeline.run import branch, events, resume_overrides
from pipeline.run.folder import COMPARISON, SCORES, STATE, RunFolder
from training.checkpoint import checkpoints, imported
from training.data import logits
from training.eval import tasks
from training.export import huggingface
from training.trackers import metrics


def check_place(run: RunFolder, is_branch: bool = False) -> None:
    """Raise unless the folder is a run already, or can become one."""
    if run.url.startswith("memory://"):
        raise InputError(f"out={run.shown}: the workers cannot see this process's memory")
    if storage.kind(run.url) == "file":
        raise InputError(f"out={run.shown} is a file. Name a folder.")
    STATE.check(run.provenance)
    for url in (run.lease, run.checkpoints, run.tensorboard, run.superseded, run.dropped):
        if storage.kind(url) == "file":
            raise ownership.ForeignError(url)
    if run.is_run or (is_branch and branch.is_begun(run)):
        return
    if branch.is_begun(run):
        raise InputError(
            f"out={run.shown} holds a branch whose copy was cut short. Give the command that began "
            "it again, or choose another out=."
        )
    harmless = [run.lease, run.provenance, run.tensorboard, run.superseded, run.report]
    harmless += [run.scaling, run.phase_data]
    for url in run.parts:
        if url not in harmless and storage.exists(url):
            raise InputError(
                f"out={run.shown} is not a run's folder, yet holds its own {run.show(url)}, which "
                "a run would overwrite. Choose another out=."
            )


def check_preparation(run: RunPaths, copies_models: bool) -> None:
    """Raise if something of the user's is where the tokenizer, tokens and shards go."""
    tokenizers.FOLDER.check(run.tokenizer)
    clean_tokens.FOLDER.check(run.tokens)
    manifest.FOLDER.check(run.shards)
    for name in dropped.NAMES:
        dropped.FILE.check(storage.join(run.dropped, name))
    if copies_models:
        imported.FOLDER.check(run.init)
        imported.FOLDER.check(run.teacher)


def check_stages(run: RunFolder, recipe: Recipe, is_finished: bool) -> None:
    """Raise if something of the user's is where the stages that are left will write."""
    check_preparation(run, copies_models=bool(recipe.imported))
    if not (is_finished and run.results()):
        for url, kind in results(run, recipe).items():
            kind.check(url)
    if is_finished:
        return
    if recipe.stores_logits:
        logits.FOLDER.check(run.logits)
    metrics.FILE.check(run.metrics)
    events.FILE.check(run.events)
    resume_overrides.FILE.check(run.resume_overrides)
    huggingface.FOLDER.check(run.model)
    reached = metrics.last_record(run.metrics).get("step", 0)
    for step in checkpoints.steps_in(run.checkpoints):
        if step > reached:  # what the run itself wrote may be too damaged to be known
            checkpoints.check(run.checkpoints, step)


def results(run: RunFolder, recipe: Recipe) -> dict[str, ownership.File]:
    """The files in which a run keeps what it measured of its finished model."""
    files = {run.scores: SCORES, run.predictions: tasks.PREDICTIONS} if recipe.task.name else {}
    if recipe.teacher:
        files[run.comparison] = COMPARISON
    return files
