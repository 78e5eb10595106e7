"""A run that takes another's tokenizer, and its shards or its clean tokens.

The user names that run in `data.prepared`. A study's trials find it among their neighbours.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from data_prep.corpus.clean_tokens import Index
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.secrets import hidden_in, hidden_url
from data_prep.objectives.custom import noiser_checksum
from data_prep.settings import CLEANING, READING, DataSettings, TokenizerSettings
from data_prep.shards.manifest import FOLDER, Manifest
from data_prep.shards.withheld import Withheld
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.extend import is_extension
from pipeline import display
from pipeline.recipe.schema import Recipe
from pipeline.resolve import compatibility, conversations, inputs, jobs
from pipeline.run.folder import RunFolder
from training.data import logits


class Reuse(NamedTuple):
    """What a run can take from the one that `data.prepared` names."""

    source: RunFolder
    tokenizer: tokenizers.Draft
    manifest: Manifest | None
    """That of the source's shards, if they fit. Otherwise its clean tokens serve."""
    resplit: bool
    """Whether the sentences in those tokens were found for another language."""
    warnings: list[str]
    scored_like: str | None = None
    """The shards whose held-out text serves, since this run asks for no other."""


def check(recipe: Recipe, run: RunFolder, wants_tokens: bool = False) -> Reuse:
    """Find what can be reused, or raise. Nothing is written."""
    other = RunFolder.at(str(recipe.data.prepared))
    if other.url == run.url:
        raise InputError("data.prepared names this very run. Name another, or set it to null.")
    if not (other.has_shards or Index.find(other.tokens)):
        raise InputError(f"data.prepared={other.shown} is not a run whose data is prepared")
    if other.recipe().task.name:
        raise InputError(f"data.prepared={other.shown} holds a task's examples, and no corpus")
    origin = _origin(other)
    theirs = origin.recipe()
    _check_keys(recipe, theirs.data, other)
    warnings = _check_text(recipe.data, origin)
    draft = _tokenizer(recipe.tokenizer, other)
    if conversations.are_in(recipe, other, run):
        draft = conversations.with_markers(draft, recipe, run)
    index = Index.find(origin.tokens)
    fits = not wants_tokens and _has_same_shards(recipe, other, draft)
    if fits and _withholds(recipe.data, other, can_shard=bool(index)):
        return Reuse(other, draft, other.manifest, False, warnings)

    if not index or not tokenizers.splits_alike(draft, tokenizers.from_run(origin.tokenizer)):
        raise InputError(
            f"the shards of data.prepared={other.shown} are for another objective, noiser, length, "
            f"held-out text or seed, and {origin.shown} no longer has their tokens. Use data.input."
        )
    entries = range(len(index.paths))
    languages = [
        [each.objective.language(entry, each.data.language) for entry in entries]
        for each in (recipe, theirs)
    ]
    is_default = not recipe.objective.language_tags and recipe.data.language == "en"
    resplit = recipe.objective.uses_sentences and languages[0] != languages[1]
    resplit = resplit and not is_default
    if resplit and not tokenizers.is_lossless(origin.tokenizer):
        raise InputError(
            f"{origin.shown} has split its sentences for the language {', '.join(languages[1])}, "
            "and its tokenizer cannot give the text back. Use data.input, or that language."
        )
    asks_other = recipe.data.valid or recipe.data.holdout != other.recipe().data.holdout
    scored_like = other.shards if other.has_shards and not asks_other else None
    return Reuse(origin, draft, None, resplit, warnings, scored_like)


def _withholds(data: DataSettings, other: RunFolder, can_shard: bool) -> bool:
    """Whether the other run's shards leave out the text on which this run is scored."""
    wanted, theirs = Withheld.find(data, other.url).checksums, other.manifest.withheld
    if data.valid and wanted["valid"] != theirs.get("valid"):
        return False
    if set(wanted.get("benchmarks", [])) <= set(theirs.get("benchmarks", [])):
        return True
    return not (can_shard or compatibility.benchmark_in(other, data))


def copy_shards(manifest: Manifest, source: RunFolder, run: RunFolder) -> None:
    manifest.verify(source.shards)
    FOLDER.copy(source.shards, run.shards)


def begin_logits(recipe: Recipe, run: RunFolder, neighbours: Sequence[RunFolder]) -> None:
    """Make the folder of the teacher's logits, with what other students have for these shards."""
    job = jobs.train_job(recipe, run, run.manifest)
    logits.begin(run.logits, job)
    if run.has_trained:
        return
    named = [RunFolder.at(recipe.data.prepared)] if recipe.data.prepared else []
    for other in (*named, *neighbours):
        differences = logits.differences(other.logits, job)
        if differences is None or other.url == run.url or not other.has_shards:
            if other in named and recipe.task.name:  # it was named for nothing else
                display.note(f"Warning: data.prepared={other.shown} has no stored logits.")
            continue
        if other.manifest.digest != run.manifest.digest:
            differences.append("shards")
        if not differences:
            logits.copy_parts(other.logits, run.logits)
        if other in named:
            why = f"do not serve: they differ in their {' and '.join(differences)}"
            display.note(f"The logits of {other.shown} {why if differences else 'serve again'}.")


def twins(recipe: Recipe, run: RunFolder, others: Iterable[RunFolder]) -> Iterator[RunFolder]:
    """Those of the others whose shards are just what this run would make with its tokenizer."""

    def made_from(of: Recipe, folder: RunFolder) -> tuple[object, ...]:
        keys = of.data.model_dump(exclude={"seed", "processes", "mask_documents"})
        files = {k: v for k, v in folder.inputs.items() if k.startswith(("data.", "objective."))}
        tokenizer = tokenizers.checksum(folder.tokenizer), tokenizers.vocabulary(folder.tokenizer)
        return hidden_in(keys), of.data_seed, of.objective, files, tokenizer

    for other in others:
        if made_from(other.recipe(), other) == made_from(recipe, run):
            wanted = Withheld.find(recipe.data, run.url).checksums.get("benchmarks")
            if wanted == other.manifest.withheld.get("benchmarks"):
                yield other


def _origin(run: RunFolder) -> RunFolder:
    """The run that read the text: `data.prepared` may name one that has reused it too."""
    seen = set()
    while (earlier := run.recipe().data.prepared) and run.url not in seen:
        seen.add(run.url)
        if not storage.exists(earlier):
            break
        run = RunFolder.at(earlier)
    return run


def _check_keys(recipe: Recipe, theirs: DataSettings, other: RunFolder) -> None:
    """Refuse a key for reading or cleaning that the other run did not use."""
    ours = recipe.data
    asked = set(ours.model_dump(exclude_defaults=True))
    if not ours.model_fields_set >= {"format", "quotes", "repair"}:  # as a stored recipe has
        asked |= ours.model_fields_set
    keys = [*READING, *CLEANING, "max_documents"]
    if theirs.on_error == "skip":
        keys.append("max_record_chars")
    for key in keys:
        if key in asked and getattr(ours, key) != getattr(theirs, key):
            raise InputError(
                f"data.{key}={getattr(ours, key)} cannot hold: {other.shown} has read and cleaned "
                f"its text with {getattr(theirs, key)}. Drop that key, or data.prepared."
            )
    tags = recipe.objective.language_tags
    if tags and theirs.paths and len(tags) != len(theirs.paths):
        raise InputError(f"objective.languages must name one for each of {', '.join(theirs.paths)}")


def _check_text(data: DataSettings, origin: RunFolder) -> list[str]:
    """Warnings about text that the other run has not read. Raises if `data.input` asks for it."""
    recipe = origin.recipe()
    keys = ("data.input", "data.exclude", "data.like")
    read = {key: files for key, files in origin.inputs.items() if key in keys}
    changes = dict(inputs.changes(recipe, origin, read))

    warnings = []
    is_same = [*map(storage.public, data.paths)] == [*map(storage.public, recipe.data.paths)]
    if data.paths and not is_same:
        warnings.append(f"data.input is not read, since data.prepared={data.prepared} replaces it.")
    if changes:
        what = f"since {origin.shown} was made, {'; '.join(changes)}."
        if is_same and any(changes.values()):
            raise InputError(
                f"{what} Set data.prepared=null to read it, or data.input=null not to."
            )
        warnings.append(f"{what} This run takes the text as it was then.")
    return warnings


def _tokenizer(settings: TokenizerSettings, other: RunFolder) -> tokenizers.Draft:
    path, theirs = settings.path, tokenizers.from_run(other.tokenizer)
    ours = tokenizers.from_path(path) if path else theirs
    if settings.extend:
        if settings.extend != other.recipe().tokenizer.extend or not is_extension(theirs, ours):
            raise InputError(
                f"data.prepared={other.shown} was not made with {path}'s tokenizer and "
                f"tokenizer.extend={settings.extend}. Use data.input instead."
            )
        return theirs
    if path and not tokenizers.splits_alike(ours, theirs):
        raise InputError(
            f"data.prepared={other.shown} was tokenized with another tokenizer than {path}'s. "
            "Use data.input instead."
        )
    return ours


def _has_same_shards(recipe: Recipe, other: RunFolder, draft: tokenizers.Draft) -> bool:
    """Whether the other run's shards are what this run would make."""

    def shape(of: Recipe) -> tuple[object, ...]:
        data, copies = of.data, of.objective.stored_copies(of.data)
        rows = data.seq_len, data.holdout, data.language, bool(data.source_share)
        return of.objective, of.data_seed, rows, copies

    data, objective = recipe.data, recipe.objective
    if not other.has_shards or shape(recipe) != shape(other.recipe()):
        return False
    if other.manifest.vocabulary != tokenizers.fitted(draft, objective).vocabulary:
        return False
    entries = other.manifest.inputs
    is_same = list(map(storage.public, data.paths)) == [hidden_url(e["path"]) for e in entries]
    weights = None if data.source_share else data.weights
    if is_same and weights != ([e["weight"] for e in entries if "weight" in e] or None):
        return False
    noiser = None if objective.online else recipe.noiser
    checksums = [file.sha256 for file in other.inputs.get("objective.noiser", [])]
    return not noiser or checksums == [noiser_checksum(noiser)]
