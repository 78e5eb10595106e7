"""The first two stages: the tokenizer and the shards."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import TypeVar
from unittest import mock

from data_prep import cache_keys, cache_keys_v1, host
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.job import PrepJob, Progress
from data_prep.objectives.base import Objective, Vocabulary
from data_prep.readers.sources import Source
from data_prep.shards.manifest import Manifest
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.train import train_draft
from pipeline.display import Display
from pipeline.launch import capacity
from pipeline.report import corpus_stats
from pipeline.resolve.settings import Preparation
from pipeline.run.folder import RunFolder
from pipeline.stages import reuse

T = TypeVar("T")

# For the embedded workers, whose pieces then reuse each other's memory without page faults.
_HEAP = capacity.ALLOCATOR | {"ARROW_DEFAULT_MEMORY_POOL": "system"}


def make_shards(
    preparation: Preparation,
    run: RunFolder,
    sources: list[Source],
    options: Sequence[str],
    display: Display,
) -> Manifest:
    prepared = None
    if preparation.data.prepared:
        vocabulary = reuse.take_tokenizer(preparation, run)
        if manifest := reuse.take_shards(preparation, run, vocabulary, display):
            return manifest
        prepared = reuse.clean_tokens(preparation, display)
    else:
        vocabulary = tokenizer(preparation, run, sources, display)
    data, objective, seed = preparation.data, preparation.objective, preparation.seed
    job = PrepJob(sources, data, objective, seed, run.tokenizer, vocabulary, run.shards, prepared)
    with display.bar("Shards") as update:

        def show(now: Progress) -> None:
            done = round(1000 * (now.step + now.done / max(now.items, 1)))
            remark = f"{now.done}/{now.items} {now.title}" if now.items else "starting the workers"
            update(done, 1000 * len(job.steps), remark)

        with mock.patch.dict(os.environ, _HEAP | os.environ):
            manifest = beam_runner().run(job, data.processes or host.cores(), options, show)
    for note in corpus_stats.notes(manifest, run):
        display.note(note)
    if manifest.holdout == "tail":
        display.note(
            "There are too few documents to hold whole ones out, so the end of the text is. "
            "If your files hold many, set data.text_unit to block or line."
        )
    return manifest


def beam_runner() -> ModuleType:
    """Importing Beam takes seconds, and a run that has its shards needs none of it."""
    from data_prep.beam import runner

    return runner


def tokenizer(
    preparation: Preparation, run: RunFolder, sources: list[Source], display: Display
) -> Vocabulary:
    """Train or import the run's tokenizer, unless it has the one that this would give."""
    data, settings, objective, _ = preparation
    found = tokenizers.describe(run.tokenizer)
    if found and run.has_trained:
        return tokenizers.vocabulary(run.tokenizer)
    inputs = cache_keys.of_tokenizer(settings, objective, sources, data)
    origin = cache_keys.key_of(inputs)
    origins = [origin]
    if settings.path or data.on_error != "skip":  # the old key holds no limit on records
        origins.append(cache_keys_v1.tokenizer_key(inputs))
    has_same_origin = found is not None and found["origin"] in origins
    if settings.path:
        _import_tokenizer(settings.path, objective, run, origin, has_same_origin)
    elif not has_same_origin:
        with display.bar("Tokenizer") as update:
            update(0, None, f"training on a sample of {len({s.url for s in sources}):,} file(s)")
            draft = _interruptibly(lambda: train_draft(sources, data, settings))
            tokenizers.save(draft, objective, run.tokenizer, origin)
            update(1, 1, f"{draft.pipeline.get_vocab_size():,} pieces")
    return tokenizers.vocabulary(run.tokenizer)


def _import_tokenizer(
    path: str, objective: Objective, run: RunFolder, origin: str, has_same_origin: bool
) -> None:
    """A name may have come to mean another tokenizer, so it is always loaded again."""
    try:
        draft = tokenizers.from_path(path)
    except InputError:
        if has_same_origin and not storage.exists(path):
            return  # it is gone, and the run has its own copy
        raise
    if not (has_same_origin and tokenizers.holds(run.tokenizer, draft, objective)):
        tokenizers.save(draft, objective, run.tokenizer, origin)


def _interruptibly(work: Callable[[], T]) -> T:
    """Python hears Ctrl-C only on its main thread, and not while that is in a library's C++."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result()
