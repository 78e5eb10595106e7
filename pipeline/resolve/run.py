"""Resolves a recipe against its folder, once, and makes every check that needs no long work."""

from dataclasses import dataclass, replace

from data_prep.errors import InputError
from data_prep.objectives.custom import load_noiser
from data_prep.readers.sources import Source, expand, find_sources
from data_prep.settings import check_new_run
from data_prep.tokenizer import folder as tokenizers
from pipeline.display import Display
from pipeline.recipe.schema import Recipe
from pipeline.resolve import architecture, compatibility, inputs, task
from pipeline.resolve.settings import Preparation, Training
from pipeline.run import outputs, resume_overrides
from pipeline.run.folder import RunFolder
from pipeline.run.provenance import Provenance
from training.parallel import slices


@dataclass(frozen=True)
class ResolvedRun:
    folder: RunFolder
    preparation: Preparation
    training: Training
    keeps_shards: bool
    """Whether it has shards, and they are still what the recipe asks for."""
    sources: list[Source]
    """The corpus, if it has yet to be read."""
    task_data: task.TaskData | None
    """A task's examples, if they have yet to be stored."""
    override: resume_overrides.Override | None
    found: tuple[Provenance | None, bool]
    """What the folder recorded when this was resolved, and whether it had trained."""
    provenance: Provenance
    """What it is to record now."""
    is_finished: bool
    """Whether its model is exported, and nothing is asked that would change it."""


def resolve(recipe: Recipe, display: Display, reads_data: bool = True) -> ResolvedRun:
    """Nothing is written. Without `reads_data`, the stored shards are wanted as they are."""
    run = RunFolder.at(recipe.out)
    outputs.check_place(run)
    found = Provenance.find(run)
    if not run.is_run:
        check_new_run(recipe.data, recipe.tokenizer)
    recipe = architecture.with_shape(recipe, run, note=display.note)
    task_data = None
    if recipe.task.name:
        recipe, task_data = task.fit(recipe, run, display)
    recipe = compatibility.reconcile(recipe, run)
    _check_split(Training.of(recipe))
    noiser = getattr(recipe.objective, "noiser", None)
    if noiser:
        load_noiser(noiser)

    override = resume_overrides.pending(recipe.resume, recipe.train, run, display.note)
    is_finished = not override and run.is_finished(recipe.train.steps)
    outputs.check_preparation(run, copies_models=bool(recipe.imported))
    if not is_finished:
        outputs.check_training(run)
    for url, kind in outputs.results(run, bool(recipe.task.name), bool(recipe.teacher)).items():
        if not (is_finished and run.results()):
            kind.check(url)

    sources, fingerprints = [], found.inputs if found else {}
    keeps_shards = run.has_shards and not (
        reads_data and compatibility.must_prepare_again(recipe, run)
    )
    if keeps_shards and not reads_data:  # the stored recipe must go on describing its shards
        recipe = recipe.changed("data", max_record_chars=run.recipe().data.max_record_chars)
    if keeps_shards or run.has_trained:
        is_under_way = keeps_shards and run.has_trained and not is_finished
        _check_inputs(recipe, run, fingerprints, reads_data and not is_under_way, display)
    if not keeps_shards and (recipe.data.input or not is_finished):
        sources = _corpus(recipe, run, display)
        fingerprints = fingerprints if run.has_trained else inputs.fingerprints(recipe, run)
    return ResolvedRun(
        folder=run,
        preparation=Preparation.of(recipe),
        training=Training.of(recipe),
        keeps_shards=keeps_shards,
        sources=sources,
        task_data=task_data,
        override=override,
        found=(found, run.has_trained),
        provenance=Provenance(recipe.to_yaml(), fingerprints),
        is_finished=is_finished,
    )


def preview(recipe: Recipe) -> tuple[Preparation, Training, RunFolder]:
    """The settings for a command that estimates or times a recipe, and starts no run."""
    run = RunFolder.at(recipe.out)
    recipe = architecture.with_shape(recipe, run)
    training = Training.of(recipe)
    path = recipe.tokenizer.path or recipe.data.prepared
    if path:
        vocabulary = tokenizers.fitted(tokenizers.from_path(path), recipe.objective).vocabulary
        training = replace(training, expected_vocabulary=vocabulary)
    _check_split(training)
    return Preparation.of(recipe), training, run


def _check_split(training: Training) -> None:
    problem = slices.problem(training.architecture(), training.cluster.tensor_parallel)
    if problem:
        raise InputError(problem)


def _corpus(recipe: Recipe, run: RunFolder, display: Display) -> list[Source]:
    if recipe.task.name or recipe.data.prepared:
        return []
    for pattern in recipe.data.exclude:
        expand(pattern, "data.exclude", None, run.url, display.note)
    return find_sources(recipe.data, run.url, display.note)


def _check_inputs(
    recipe: Recipe, run: RunFolder, before: inputs.Inputs, must_be_fresh: bool, display: Display
) -> None:
    """Say what has changed since the run read it.

    A run in the middle of training goes on with its shards, so that its batches stay the same.
    """
    changes = list(inputs.changes(recipe, run, before))
    if not before and run.has_shards:  # an earlier release made it
        if recipe.task.name and task.differs_from_shards(recipe, run):
            changes.append(("data.train or data.valid has changed, or is read differently", True))
        elif not recipe.task.name and inputs.corpus_changed_in_size(recipe, run):
            changes.append(("data.input has changed", True))
    if not changes:
        return
    what = f"since {run.shown} was made, {'; '.join(text for text, _ in changes)}."
    advice = compatibility.how_to_start_anew(run)
    if must_be_fresh and any(certain for _, certain in changes):
        raise InputError(f"{what} {advice} `lacuna train {run.shown}` keeps to what it has stored.")
    display.note(f"Warning: {what} This run keeps to what it has stored. To train anew: {advice}")
