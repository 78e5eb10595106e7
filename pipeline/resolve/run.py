"""Resolves a recipe against its folder, once, and makes every check that needs no long work."""

from collections.abc import Callable, Sequence
from functools import cached_property

from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.secrets import hidden_in
from data_prep.objectives.custom import load_noiser
from data_prep.readers.sources import Source, files_of, find_files
from data_prep.settings import DataSettings, check_new_run
from data_prep.tasks.settings import TaskSettings
from data_prep.tokenizer import published
from pipeline import display
from pipeline.recipe import file_keys, layout, phases
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import architecture, compatibility, facts, inputs, task
from pipeline.resolve.budget import Pace
from pipeline.resolve.hardware import Hardware, of_workers
from pipeline.run import branch, outputs, resume_overrides
from pipeline.run.folder import RunFolder, RunState
from training.eval import questions
from training.eval.prompts import Prompt, read_prompts


class ResolvedRun:
    """Making one writes nothing. Without `reads_data`, the stored shards are wanted as they are."""

    neighbours: Sequence[RunFolder] = ()
    """Runs with shards, whose tokenizer, tokens or shards it copies if it would make the same."""

    def __init__(self, recipe: Recipe, reads_data: bool = True) -> None:
        self.stored = run = branch.source(recipe.out, recipe.resume)
        """The run that it goes on from: its folder, or the parent of a new branch."""
        self.is_new_branch = run.url != storage.absolute(recipe.out)
        self.folder = RunFolder.at(recipe.out) if self.is_new_branch else run
        outputs.check_place(self.folder, self.is_new_branch)
        if not run.is_run:
            check_new_run(recipe.data, recipe.tokenizer)
        self.has_trained = run.has_trained
        """As it was found. Another process may go on with the run until this one has the lease."""
        self.recipe = recipe = self._decided(recipe)

        _check_keys(recipe)
        self.override = override = resume_overrides.pending(recipe, run, self.is_new_branch)
        if self.has_trained and recipe.train.phases != run.recipe().train.phases:
            phases.check_past(recipe, run.recipe(), override.after if override else run.saved_step)
        self.is_finished = not override and run.is_finished(recipe)
        """Whether its model is exported, and nothing is asked that would change it."""
        outputs.check_stages(self.folder, recipe, self.is_finished)

        self._find_files(reads_data)
        if self.keeps_shards and not reads_data:  # the stored recipe must go on describing them
            limit = run.recipe().data.max_record_chars
            self.recipe = recipe.changed("data", max_record_chars=limit)
        self.prompts = {} if self.is_finished else _prompts(recipe)

    def _decided(self, recipe: Recipe) -> Recipe:
        """The recipe with its shape, its task's head, and as much as can be chosen for it now."""
        run = self.stored
        recipe, examples = architecture.with_shape(recipe, run, note=display.note), None
        if recipe.task.name:
            recipe, examples = task.gather(recipe, run)
        self._undecided, self.task_input = recipe, examples
        self.corpus = [] if run.has_shards or self.has_trained else inputs.corpus(recipe, run)
        # One row for each example is an estimate, since a long one may take several.
        rows = len(examples.splits.train) if examples and recipe.is_open else None
        self.pace = Pace(_hardware(recipe))
        chosen = facts.decided(recipe, run, files_of(self.corpus), rows, self.pace)
        recipe = compatibility.reconcile(chosen.recipe, run)
        for line in [*chosen.lines, *(() if run.has_shards else file_keys.warnings(recipe))]:
            display.note(line)
        return recipe

    def _find_files(self, reads_data: bool) -> None:
        """Compare the files that the run has read with today's, and find those that it has not."""
        recipe, run = self.recipe, self.stored
        self.keeps_shards = compatibility.keeps_shards(recipe, run, reads_data)
        self.text_of_phases = {} if self.is_finished else inputs.text_of_phases(recipe, run)
        if not self.keeps_shards and (recipe.data.input or not self.is_finished):
            self.corpus = self.corpus or inputs.corpus(recipe, run)
        if not (self.keeps_shards or self.has_trained):
            self._fingerprints = inputs.fingerprints(recipe, run, None, self.corpus)
            return
        unread = set(map(inputs.phase_key, self.text_of_phases))  # these may have been mended since
        read = {key: files for key, files in run.inputs.items() if key not in unread}
        is_under_way = self.keeps_shards and self.has_trained and not self.is_finished
        compatibility.check_inputs(recipe, run, read, reads_data, is_under_way)
        self._fingerprints = inputs.fingerprints(recipe, run, unread) | read

    def settle(self) -> None:
        """Make and record the choices that depend on the shards, which the run has just got."""
        run, before = self.folder, self.recipe
        chosen = facts.decided(self._undecided, run, pace=self.pace)
        self.recipe = recipe = chosen.recipe
        for line in chosen.lines:
            display.note(line)
        if before.tokenizer.may_be_smaller:
            tags = before.expected_vocabulary.size - before.tokenizer.vocab_size
            markers = len(published.config_in(run.tokenizer).get(published.MARKERS, ()))
            size = max(run.manifest.vocabulary.size - tags - markers, 300)
            self.recipe = recipe = recipe.changed("tokenizer", vocab_size=size)
        if len(reached(recipe)) > len(reached(before)):
            phases.check(recipe)
            self.text_of_phases = text = inputs.text_of_phases(recipe, run)
            added = inputs.fingerprints(recipe, run, set(map(inputs.phase_key, text)))
            self._fingerprints = added | self._fingerprints
        self.record()

    def record(self) -> None:
        recipe, given = self.recipe, hidden_in(self.recipe.given)
        state = RunState(recipe.to_yaml(), self._fingerprints, given, recipe.is_open)
        self.folder.record(state, recipe)

    @cached_property
    def phase_folders(self) -> dict[str, RunFolder]:
        """Where the phases' shards are, by their `shards_name`. It is for a run that is settled."""
        return {phase.shards_name: phase.folder(self.folder) for phase in reached(self.recipe)}


def preview(
    recipe: Recipe, note: Callable[[str], None] = lambda _: None, hardware: Hardware | None = None
) -> tuple[Recipe, RunFolder, Sequence[Source]]:
    """The recipe for a command that starts no run, with the corpus's files if it listed them."""
    run = branch.source(recipe.out, recipe.resume)
    recipe = architecture.with_shape(recipe, run, note=note, runs_code=False)
    files: Sequence[Source] = ()
    if not (run.has_shards or recipe.task.name or recipe.data.prepared):
        try:
            files = find_files(recipe.data, run.url, lambda _: None)
        except InputError:
            if recipe.train.epochs:  # a plan needs no corpus otherwise
                raise
    chosen = facts.decided(recipe, run, files, pace=Pace(hardware or _hardware(recipe)))
    for line in [*chosen.lines, *chosen.provisional]:
        note(line)
    recipe = facts.with_vocabulary(chosen.recipe)
    _check_layout(recipe)
    return recipe, run, files


def _hardware(recipe: Recipe) -> Hardware:
    """The workers', if their speed or their memory has yet to decide something."""
    decides = recipe.is_open and (recipe.train.budget_seconds or recipe.model.size)
    return of_workers(recipe.cluster) if decides else Hardware()


def _check_keys(recipe: Recipe) -> None:
    """Refuse what is wrong only with the model's shape, its task and its length known."""
    _check_layout(recipe)
    known = ("loss", *recipe.score_names)
    if recipe.train.best_by not in (None, *known):
        raise InputError(
            f"train.best_by={recipe.train.best_by} is no score of this run. "
            f"It has {', '.join(known)}."
        )
    if recipe.noiser:
        load_noiser(recipe.noiser)
    phases.check(recipe)


def _check_layout(recipe: Recipe) -> None:
    if problem := layout.problem(recipe):
        raise InputError(problem)


def _prompts(recipe: Recipe) -> dict[str, list[Prompt]]:
    if recipe.train.benchmarks and recipe.task.name:
        raise InputError("train.benchmarks scores a pretrained model, not one that does a task")
    found = {}
    keys = DataSettings.model_validate({}), TaskSettings.model_validate({})
    for name, settings in recipe.train.benchmarks.items():
        questions.check_model(name, recipe.objective)
        found[name] = read_prompts(name, settings, *keys, display.note, f"train.benchmarks.{name}")
    return found
