"""The first two stages: the tokenizer and the shards."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from data_prep import host, seeds
from data_prep.errors import InputError
from data_prep.job import Job, Progress
from data_prep.manifest import Manifest
from data_prep.noise.base import Vocabulary
from data_prep.sources import Source, find_sources
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.train import train_draft
from pipeline.display import Display
from pipeline.recipe import Recipe
from pipeline.run_folder import RunFolder

T = TypeVar("T")


def prepare(
    recipe: Recipe, run: RunFolder, sources: list[Source], options: Sequence[str], display: Display
) -> Manifest:
    if options:
        from data_prep.beam.runner import parse_options

        parse_options(options, 1)  # a mistake in them should not wait for the tokenizer
    vocabulary = tokenizer(recipe, run, sources, display)
    job = Job(
        sources,
        recipe.data,
        recipe.objective,
        recipe.seed,
        run / "tokenizer",
        vocabulary,
        run / "shards",
    )
    with display.bar("Shards") as update:

        def show(now: Progress) -> None:
            if now.planned is None:
                update(now.parts, 2 * len(job.parts), f"{now.parts}/{len(job.parts)} parts read")
            else:
                remark = f"{now.shards}/{now.planned} written"
                update(now.planned + now.shards, 2 * now.planned, remark)

        from data_prep.beam import runner

        manifest = runner.run(job, recipe.data.processes or host.cores(), options, show)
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
    reading = recipe.data.model_dump(include={"text_field", "text_unit", "encoding"})
    made_of = settings, recipe.objective.name, recipe.objective.tags, reading, sources
    origin = f"{seeds.derive(repr(made_of)):016x}"
    found = tokenizers.describe(folder)
    if not found or (found["origin"] != origin and not run.has_learnt):
        with display.bar("Tokenizer") as update:
            if settings.path:
                draft = tokenizers.from_path(settings.path)
            else:
                update(0, None, f"training on a sample of {len(sources):,} file(s)")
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
    with suppress(InputError):  # the text need not be at hand once it is in shards
        now = find_sources(recipe.data, run.url, lambda _: None)
        if [source.size for source in now] != [source["size"] for source in manifest.sources]:
            display.note(
                "The corpus has changed since its shards were made. This run keeps to the shards; "
                "choose another out= to learn from the new text."
            )
