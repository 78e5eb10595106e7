"""The first two stages: the tokenizer and the shards."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar
from unittest import mock

from data_prep import host, seeds
from data_prep.errors import InputError
from data_prep.job import PrepJob, Progress
from data_prep.objectives.base import Vocabulary
from data_prep.readers.sources import Source, find_files
from data_prep.settings import CLEANING, READING
from data_prep.shards.manifest import Manifest
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.train import train_draft
from pipeline.display import Display
from pipeline.launch import capacity
from pipeline.recipe.schema import Recipe
from pipeline.report import corpus_stats
from pipeline.run.folder import RunFolder
from pipeline.stages import reuse

T = TypeVar("T")

# For the embedded workers, whose pieces then reuse each other's memory without page faults.
_HEAP = capacity.ALLOCATOR | {"ARROW_DEFAULT_MEMORY_POOL": "system"}


def prepare(
    recipe: Recipe, run: RunFolder, sources: list[Source], options: Sequence[str], display: Display
) -> Manifest:
    if options:
        from data_prep.beam.runner import parse_options

        parse_options(options, 1)  # a mistake in them should not wait for the tokenizer
    prepared = None
    if recipe.data.prepared:
        vocabulary = reuse.take_tokenizer(recipe, run)
        if manifest := reuse.take_shards(recipe, run, vocabulary, display):
            return manifest
        prepared = reuse.clean_tokens(recipe, display)
    else:
        vocabulary = tokenizer(recipe, run, sources, display)
    data, objective, seed = recipe.data, recipe.objective, recipe.seed
    job = PrepJob(
        sources, data, objective, seed, run / "tokenizer", vocabulary, run / "shards", prepared
    )
    with display.bar("Shards") as update:

        def show(now: Progress) -> None:
            done = round(1000 * (now.step + now.done / max(now.items, 1)))
            remark = f"{now.done}/{now.items} {now.title}" if now.items else "starting the workers"
            update(done, 1000 * len(job.steps), remark)

        from data_prep.beam import runner

        with mock.patch.dict(os.environ, _HEAP | os.environ):
            manifest = runner.run(job, data.processes or host.cores(), options, show)
    for note in corpus_stats.notes(manifest, run):
        display.note(note)
    if manifest.holdout == "tail":
        display.note(
            "There are too few documents to hold whole ones out, so the end of the text is. "
            "If your files hold many, set data.text_unit to block or line."
        )
    return manifest


def tokenizer(
    recipe: Recipe, run: RunFolder, sources: list[Source], display: Display
) -> Vocabulary:
    settings, folder = recipe.tokenizer, run / "tokenizer"
    reading = (
        recipe.data.model_dump(include={*READING, *CLEANING} - {"dedup", "exclude"}),
        recipe.data.weights,
    )
    made_of = settings, recipe.objective.name, recipe.objective.tags, reading, sources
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
                draft = _interruptibly(lambda: train_draft(sources, recipe.data, settings))
            tokenizers.save(draft, recipe.objective, folder, origin)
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


def note_changed_corpus(
    recipe: Recipe, run: RunFolder, manifest: Manifest, display: Display
) -> None:
    if recipe.data.prepared:
        return
    with suppress(InputError):  # the text need not be at hand once it is in shards
        now = [file.size for file in find_files(recipe.data, run.url, lambda _: None)]
        then = [source["size"] for source in manifest.sources]
        if now != then and not (recipe.data.max_documents and set(then) <= set(now)):
            display.note(
                "The corpus has changed since its shards were made. This run keeps to the shards; "
                "choose another out= to learn from the new text."
            )
