"""The first two stages: the tokenizer and the shards."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import TypeVar
from unittest import mock

from data_prep import host, seeds
from data_prep.job import PrepJob, Progress
from data_prep.objectives.base import Vocabulary
from data_prep.readers.sources import Source
from data_prep.settings import CLEANING, READING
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
    settings, folder = preparation.tokenizer, run.tokenizer
    reading = (
        preparation.data.model_dump(include={*READING, *CLEANING} - {"dedup", "exclude"}),
        preparation.data.weights,
    )
    made_of = settings, preparation.objective.name, preparation.objective.tags, reading, sources
    origin = f"{seeds.derive(repr(made_of)):016x}"
    found = tokenizers.describe(folder)
    if not found or (found["origin"] != origin and not run.has_trained):
        with display.bar("Tokenizer") as update:
            if settings.path:
                draft = tokenizers.from_path(settings.path)
            else:
                update(
                    0, None, f"training on a sample of {len({s.url for s in sources}):,} file(s)"
                )
                draft = _interruptibly(lambda: train_draft(sources, preparation.data, settings))
            tokenizers.save(draft, preparation.objective, folder, origin)
            update(1, 1, f"{draft.pipeline.get_vocab_size():,} pieces")
    return tokenizers.vocabulary(folder)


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
