"""The files that a run is made from, and whether they have changed since it read them."""

import hashlib
import posixpath
import re
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from data_prep import cleaning
from data_prep.corpus import like
from data_prep.errors import InputError
from data_prep.filters import classifier
from data_prep.io import scratch, storage
from data_prep.io.run_paths import RunPaths
from data_prep.io.scratch import DiskList
from data_prep.io.secrets import hidden_url
from data_prep.readers.sources import Source, expand, files_of, find_sources, named_files
from data_prep.settings import DataSettings
from data_prep.shards import manifest
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.decoder import Decoder
from pipeline import display
from pipeline.recipe.phases import reached
from pipeline.recipe.schema import Recipe
from pipeline.resolve import conversations
from pipeline.run import outputs
from pipeline.run.folder import Fingerprint, Inputs, RunFolder

_HASHED_BYTES = 1 << 30
"""The local files of one key are hashed if they are no larger than this together."""
_MOST_FILES = 10_000
"""A key with more files has one fingerprint for them all."""
_OF_ALL = re.compile(r"all:(?P<files>\d+):\w+")
_TOKENIZER_FILES = (".model", "tokenizer.json", "tokenizer_config.json", "vocab.txt", "merges.txt")
_WEIGHT_FILES = (".safetensors", "config.json", ".onnx", ".onnx.data")


def corpus(recipe: Recipe, run: RunFolder) -> Sequence[Source]:
    """The parts of `data.input`, if the run reads it. The rules that clean it are checked too."""
    data = recipe.data
    if recipe.task.name or data.prepared:
        return []
    for pattern in data.exclude:
        expand(pattern, "data.exclude", None, run.url, display.note)
    like.example_files(data, run.url)
    sources = find_sources(data, run.url, display.note, decoder_of(recipe, run))
    check_cleaning(data)
    return sources


def decoder_of(recipe: Recipe, run: RunFolder | None = None) -> Decoder | None:
    """That of the tokenizer which the recipe names, if its corpus is one of ids."""
    path = recipe.tokenizer.path or recipe.teacher or recipe.model.init
    if recipe.data.format != "tokens" or not path:
        return None
    if run and run.has_shards:
        return Decoder.load(run.tokenizer)
    fitted = tokenizers.fitted(tokenizers.from_path(path), recipe.objective)
    return Decoder(fitted.pipeline, fitted.vocabulary)


def _convert_models(data: DataSettings) -> None:
    """Make an ONNX graph of each rule's model that is none, since data_prep has no torch."""
    for model in (rule.model for rule in data.rules if isinstance(rule, classifier.Classifier)):
        if not (model in classifier.CONVERTED or classifier.is_graph(model)):
            from training.inference import as_graph  # it loads torch

            with display.bar("Classifier") as update:
                update(0, None, "tracing the model")
                as_graph.write(model, folder := tempfile.mkdtemp(dir=scratch.own()))
                update(1, 1, "traced")
            classifier.CONVERTED[model] = folder


def check_cleaning(data: DataSettings) -> None:
    """Load the rules and try them, so that a missing file or library is named at once."""
    _convert_models(data)
    if data.filters or data.languages:
        cleaning.Cleaning(data)("A short text.")
    if names := cleaning.english_rules(data):
        display.note(
            f"These rules are made for English, so documents in other languages pass them: "
            f"{', '.join(names)}. Set data.languages to drop those."
        )


def text_of_phases(recipe: Recipe, run: RunFolder) -> dict[tuple[str, ...], Sequence[Source]]:
    """Check the folders of the phases that lack their shards, and find the text that they bring."""
    known, found = {tuple(recipe.data.paths)}, {}
    for phase in reached(recipe):
        folder, text = phase.folder(run), tuple(phase.data.paths)
        if phase.has_own_shards and not folder.has_shards:
            outputs.check_preparation(folder, copies_models=False)
            if text not in known:
                decoder = decoder_of(recipe, run)
                found[text] = find_sources(phase.data, run.url, display.note, decoder)
                _convert_models(phase.data)
                if run.has_shards and conversations.are_among(found[text]):
                    conversations.template_of(recipe, run)  # which its tokenizer must be fit for
        known.add(text)
    return found


def fingerprints(
    recipe: Recipe, run: RunFolder, keys: Container[str] | None, sources: Sequence[Source] = ()
) -> Inputs:
    """The files that these keys, or else all, name now, with checksums where those are cheap.

    `sources` are the parts of `data.input`, if they have been listed already.
    """
    inputs: Inputs = {}
    for key, files in _listed(recipe, run, keys, sources):
        if len(files) > _MOST_FILES:
            inputs[key] = [_of_all(files)]
        elif sum(file.size for file in files) <= _HASHED_BYTES:
            inputs[key] = [file._replace(sha256=_local_checksum(file)) for file in files]
        else:
            inputs[key] = list(files)
    return inputs


def changes(recipe: Recipe, run: RunFolder, before: Inputs) -> Iterator[tuple[str, bool]]:
    """Each change since `before`, and whether it is certain.

    A key whose files are all gone has not changed: a run keeps its own copy of what it needs.
    """
    for key, files in _listed(recipe, run, before):
        earlier = before[key]
        of_all = _OF_ALL.fullmatch(earlier[0].stamp)
        count = int(of_all["files"]) if of_all else len(earlier)
        if recipe.data.max_documents and key == "data.input":  # added files need not be reached
            files = DiskList(islice(files, count))
        if len(files) != count:
            yield f"{key} has {len(files):,} file(s), and had {count:,}", True
            continue
        if of_all:
            files = [_of_all(files)]
        verdicts = [(file, _differs(file, old)) for file, old in zip(files, earlier, strict=True)]
        changed = [file.url for file, verdict in verdicts if verdict]
        doubtful = [file.url for file, verdict in verdicts if verdict is None]
        if changed:
            yield f"{key} has changed, in {changed[0]}", True
        elif doubtful:
            yield f"{key} may have changed, since {doubtful[0]} was written again", False


def phase_key(paths: Sequence[str]) -> str:
    """The key under which the files of a phase's input are recorded."""
    return "train.phases: the input " + ", ".join(map(hidden_url, paths))


def _of_all(files: Sequence[Fingerprint]) -> Fingerprint:
    stamps = hashlib.sha256()
    for file in files:
        stamps.update(f"{file.size} {file.stamp}\n".encode())
    name = f"{files[0].url} or one of {len(files) - 1:,} more"
    stamp = f"all:{len(files)}:{stamps.hexdigest()}"
    return Fingerprint(name, sum(file.size for file in files), stamp)


def _differs(file: Fingerprint, old: Fingerprint) -> bool | None:
    """None if only its time of change differs, which copying a file also does."""
    if file.size != old.size:
        return True
    if file.stamp == old.stamp or not (old.stamp or old.sha256):  # then only its size is known
        return False
    if old.sha256 and storage.is_local(file.url):
        return _local_checksum(file) != old.sha256
    return True if file.url == hidden_url(old.url) and not storage.is_local(file.url) else None


def _local_checksum(file: Fingerprint) -> str | None:
    return storage.sha256(file.url) if storage.is_local(file.url) else None


def _listed(
    recipe: Recipe, run: RunFolder, keys: Container[str] | None, sources: Sequence[Source] = ()
) -> Iterator[tuple[str, Sequence[Fingerprint]]]:
    """Each of the keys that names files here, with its files."""
    data, noiser = recipe.data, recipe.noiser or ""
    of_ids = data if data.format == "tokens" else None  # which takes a folder's .bin files

    def matching(*patterns: str | None) -> Iterable[Source]:
        found = (expand(p, "", of_ids, run.url, lambda _: None) for p in patterns if p)
        return chain.from_iterable(found)

    def model(name: str | None, weights: bool = True) -> Iterable[Source]:
        if not name or storage.kind(name) != "directory":
            return matching(name) if name and storage.exists(name) else []
        other = RunPaths.at(name)
        if storage.exists(other.recipe_file):
            name = other.model if weights else other.tokenizer
        endings = _TOKENIZER_FILES + (_WEIGHT_FILES if weights else ())
        names = (each for each in storage.names(name) if each.endswith(endings))
        return matching(*(posixpath.join(name, each) for each in names))

    finders: dict[str, Callable[[], Iterable[Source]]] = {
        "data.train": partial(matching, data.train),
        "data.valid": partial(matching, data.valid),
        "data.unlabelled": partial(matching, data.unlabelled),
        "data.exclude": partial(matching, *data.exclude),
        "data.like": partial(like.example_files, data, run.url),
        "data.filters": lambda: chain.from_iterable(model(r.needed_file) for r in data.rules),
        "model.init": partial(model, recipe.model.init),
        "teacher": partial(model, recipe.teacher),
        "model.config": partial(model, recipe.model.config),
        "model.family": partial(matching, recipe.model.family.rpartition(":")[0]),
    }
    if data.prepared:
        shards = RunPaths.at(data.prepared).shards
        finders["data.prepared"] = partial(matching, storage.join(shards, manifest.NAME))
    elif sources and not (data.max_documents or data.valid or data.benchmarks):
        finders["data.input"] = partial(files_of, sources)
    elif not recipe.task.name:
        finders["data.input"] = partial(named_files, data, run.url, lambda _: None)
    for phase in reached(recipe):
        if phase.data.paths != data.paths:
            key = phase_key(phase.data.paths)
            finders[key] = partial(named_files, phase.data, run.url, lambda _: None)
    if not (recipe.model.init or recipe.teacher):
        finders["tokenizer.path"] = partial(model, recipe.tokenizer.path, weights=False)
    if ".py:" in noiser:
        finders["objective.noiser"] = partial(matching, noiser.rpartition(":")[0])

    for key in finders if keys is None else filter(keys.__contains__, finders):
        with suppress(InputError):
            found = (Fingerprint(storage.public(f.url), f.size, f.stamp) for f in finders[key]())
            if files := DiskList(found):
                yield key, files
