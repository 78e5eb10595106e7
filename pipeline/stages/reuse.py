"""`data.prepared`: a run that takes another's tokenizer, and its shards or its clean tokens."""

import json

from data_prep.corpus.clean_tokens import Index
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.objectives.base import Vocabulary
from data_prep.settings import CLEANING, READING, DataSettings
from data_prep.shards.manifest import FOLDER, Manifest
from data_prep.tokenizer import folder as tokenizers
from pipeline.display import Display
from pipeline.resolve.settings import Preparation
from pipeline.run.folder import RunFolder

_DONE_THERE = (*READING, *CLEANING, "max_documents")


def _other(preparation: Preparation) -> RunFolder:
    return RunFolder.at(str(preparation.data.prepared))


def _origin(preparation: Preparation) -> RunFolder:
    """The run that read the text: `data.prepared` may name one that has reused it too."""
    run, seen = _other(preparation), set()
    while (earlier := run.recipe().data.prepared) and run.url not in seen:
        seen.add(run.url)
        if not storage.exists(earlier):
            break
        run = RunFolder.at(earlier)
    return run


def check(preparation: Preparation, run: RunFolder) -> None:
    other = _other(preparation)
    if other.url == run.url:
        raise InputError("data.prepared names this very run. Name another, or set it to null.")
    if not (other.has_shards or Index.find(other.tokens)):
        raise InputError(f"data.prepared={other.shown} is not a run whose data is prepared")
    ours, theirs, default = (
        preparation.data,
        _origin(preparation).recipe().data,
        DataSettings.model_validate({}),
    )
    for key in _DONE_THERE:
        if getattr(ours, key) not in (getattr(default, key), getattr(theirs, key)):
            raise InputError(
                f"data.{key}={getattr(ours, key)} cannot hold: {other.shown} has read and cleaned "
                f"its text with {getattr(theirs, key)}. Drop that key, or data.prepared."
            )
    tags = preparation.objective.tags
    if tags and theirs.paths and len(tags) != len(theirs.paths):
        raise InputError(f"objective.languages must name one for each of {', '.join(theirs.paths)}")


def _splitting(draft: tokenizers.Draft) -> list[object]:
    described = json.loads(draft.pipeline.to_str())
    return [described[part] for part in ("normalizer", "pre_tokenizer", "model")]


def take_tokenizer(preparation: Preparation, run: RunFolder) -> Vocabulary:
    other = _other(preparation)
    draft = tokenizers.from_run(other.tokenizer)
    if path := preparation.tokenizer.path:
        theirs, draft = draft, tokenizers.from_path(path)
        if _splitting(draft) != _splitting(theirs):
            raise InputError(
                f"data.prepared={other.shown} was tokenized with another tokenizer than {path}'s. "
                "Use data.input instead."
            )
    tokenizers.save(draft, preparation.objective, run.tokenizer, "prepared")
    return tokenizers.vocabulary(run.tokenizer)


def take_shards(
    preparation: Preparation, run: RunFolder, vocabulary: Vocabulary, display: Display
) -> Manifest | None:
    """A copy of the other run's, if they are what this one would make."""

    def shape(of: Preparation) -> tuple[object, ...]:
        copies = 1 if of.objective.online else of.data.noised_copies
        return of.objective, of.seed, of.data.seq_len, of.data.holdout, of.data.language, copies

    other = _other(preparation)
    if not other.has_shards or shape(preparation) != shape(Preparation.of(other.recipe())):
        return None
    manifest = Manifest.load(other.shards)
    paths = [entry["path"] for entry in manifest.inputs]
    weights = [entry["weight"] for entry in manifest.inputs if "weight" in entry] or None
    names_them = list(map(storage.public, preparation.data.paths)) == paths
    if manifest.vocabulary != vocabulary or (names_them and preparation.data.weights != weights):
        return None
    display.note(f"Taking the shards of {other.shown}.")
    manifest.verify_sizes(other.shards)
    FOLDER.begin(run.shards)
    for shard in manifest.shards:
        storage.copy(storage.join(other.shards, shard.name), storage.join(run.shards, shard.name))
    manifest.save(run.shards)
    return manifest


def clean_tokens(preparation: Preparation, display: Display) -> str:
    origin = _origin(preparation)
    if not Index.find(origin.tokens):
        raise InputError(
            f"the shards of data.prepared={preparation.data.prepared} are for another objective, "
            f"length, holdout or seed, and {origin.shown} has no tokens folder. Use data.input."
        )
    display.note(f"Taking the tokenizer and the clean tokens of {origin.shown}.")
    return origin.tokens
