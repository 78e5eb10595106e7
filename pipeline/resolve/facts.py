"""Gathers what is known of a run's corpus and first weights, and has its open keys chosen."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from data_prep.costs import estimate
from data_prep.errors import InputError
from data_prep.readers.sources import Source
from data_prep.tokenizer import folder as tokenizers
from pipeline.recipe.phases import with_steps
from pipeline.recipe.schema import Recipe
from pipeline.resolve import budget, choices, new_budget
from pipeline.resolve.budget import Pace
from pipeline.resolve.choices import Choices, Facts
from pipeline.resolve.size import sized
from pipeline.run.folder import RunFolder
from training.checkpoint import imported
from training.checkpoint.checkpoints import Checkpoint
from training.data.logits import StoredLogits

_SAMPLED_MATRICES, _SAMPLED_VALUES = 16, 1 << 14


def decided(
    recipe: Recipe,
    run: RunFolder,
    files: Iterable[Source] = (),
    rows: int | None = None,
    pace: Pace | None = None,
) -> Choices:
    """The recipe with its steps, and all that is left to choose.

    Until the run has its shards, the corpus's `files` or a task's `rows` stand in for them. The
    keys of `train` are then provisional, and the recipe stays open. So it does with a time as its
    budget, until its `pace` has been measured.
    """
    if run.has_shards:
        rows = run.manifest.splits["train"]["rows"]
    if not recipe.is_open:
        chosen = new_budget.applied(recipe, run, rows)
        chosen.recipe = with_steps(budget.plain(chosen.recipe), rows)
        return chosen
    pace = pace or Pace()
    if run.has_shards:
        return _with_shards(recipe, run, Facts(rows), pace)

    chosen = Choices(_with_its_vocabulary(recipe))
    source = RunFolder.at(recipe.data.prepared) if recipe.data.prepared else None
    if source and source.has_shards:
        read = source.manifest.read_sources(source.shards)
        files = (Source(file["url"], file["size"], "") for file in read)
        # So neither model is scored on text that it has seen.
        chosen.choose({"data.holdout": source.recipe().data.holdout})
        if recipe.model.size:
            chosen.choose({"data.seq_len": source.recipe().data.seq_len})
    pieces = chosen.recipe.expected_vocabulary.size
    text_bytes = sum(estimate.text_bytes(file, pieces) for file in files)

    def rows_of(recipe: Recipe) -> int | None:
        return choices.expected_rows(recipe, text_bytes) if text_bytes else rows

    recipe = sized(chosen.recipe, rows_of, pace, text_bytes)
    if recipe.train.budget:  # the stored noise must last for its steps
        steps = budget.for_training(recipe, Facts(), pace).recipe.train.steps
        recipe = recipe.changed("train", steps=steps)
    chosen = choices.for_shards(recipe, text_bytes)
    provisional = budget.for_training(chosen.recipe, Facts(rows_of(chosen.recipe)), pace)
    chosen.recipe, chosen.provisional = provisional.recipe, provisional.lines
    return chosen


def _with_shards(recipe: Recipe, run: RunFolder, facts: Facts, pace: Pace) -> Choices:
    chosen, stored = Choices(recipe), run.recipe().flat()
    chosen.choose({key: stored[key] for key in choices.OF_SHARDS if key in stored})
    if recipe.imported and not recipe.model.reset:
        facts = Facts(facts.rows, _weight_size(run), _lacks_head(run), run.starts_from_muon)
    facts = facts._replace(held_out=run.manifest.splits["valid"]["rows"])
    if recipe.stores_logits:
        shards = (shard for copy in run.manifest.train for shard in copy)
        facts = facts._replace(taught=StoredLogits(run.logits).rows_of(shards))
    recipe = chosen.recipe.model_copy(update={"vocabulary": run.manifest.vocabulary})
    chosen = budget.for_training(sized(recipe, lambda _: facts.rows, pace), facts, pace)
    if chosen.recipe.train.budget_seconds and not pace.for_steps:
        chosen.lines, chosen.provisional = [], chosen.lines
    else:
        chosen.recipe = budget.plain(chosen.recipe).model_copy(update={"is_open": False})
    return chosen


def _with_its_vocabulary(recipe: Recipe) -> Recipe:
    """That of a tokenizer which exists already, since the size and the FLOPs depend on it."""
    if (budget.is_wanted(recipe) or recipe.data.format == "tokens") and not recipe.imported:
        with suppress(InputError):  # a later check names the cause
            return with_vocabulary(recipe)
    return recipe


def with_vocabulary(recipe: Recipe) -> Recipe:
    """The recipe with the vocabulary of the tokenizer that it names, if it names one."""
    path = recipe.tokenizer.path or recipe.data.prepared
    if recipe.vocabulary or not path:
        return recipe
    found = tokenizers.fitted(tokenizers.from_path(path), recipe.objective).vocabulary
    grown = replace(found, size=found.size + recipe.tokenizer.extend)
    return recipe.model_copy(update={"vocabulary": grown})


def _lacks_head(run: RunFolder) -> bool:
    model = imported.describe(run.init)
    if not (model and (stored := imported.names(run.init))):
        return False
    lacking = (weight for name, weight in model.arch.weights.items() if name not in stored)
    return any(weight.part == "output" and len(weight.axes) == 2 for weight in lacking)


def _weight_size(run: RunFolder) -> float:
    """The typical root mean square of the matrices in the model that it starts from, or 0."""
    for folder in (run.init, run.teacher):
        if not (model := imported.describe(folder)):
            continue
        saved = Checkpoint.open(folder, 0)
        matrices = {name for name, w in model.arch.weights.items() if w.optimizer == "matrix"}
        names = [name for name in saved.shapes if name in matrices]
        samples = [
            saved.read(f"{name}/weight", 0, min(saved.whole(name).size, _SAMPLED_VALUES))
            for name in names[:: 1 + len(names) // _SAMPLED_MATRICES]
        ]
        if samples:
            return float(np.median([np.sqrt(np.mean(values**2)) for values in samples]))
    return 0
