"""The preparing stage of a corpus: the tokenizer, the shards, and those of the phases."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from data_prep import cache_keys, host
from data_prep.corpus import clean_tokens
from data_prep.corpus.build import Corpus
from data_prep.corpus.clean_tokens import BAD, Index
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.job import PrepJob, Progress
from data_prep.readers.sources import Source, files_of, valid_files
from data_prep.shards.manifest import Manifest, unknown_share
from data_prep.tokenizer import extend
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.folder import Draft
from data_prep.tokenizer.train import train_draft
from pipeline import display
from pipeline.launch import capacity
from pipeline.recipe.phases import ResolvedPhase, reached
from pipeline.recipe.schema import Recipe
from pipeline.report import corpus_stats
from pipeline.resolve import conversations, inputs
from pipeline.resolve.run import ResolvedRun
from pipeline.run.branch import copy_prepared
from pipeline.run.folder import RunFolder
from pipeline.stages import reuse

# For the embedded workers, whose pieces then reuse each other's memory without page faults.
_WORKER_ENVIRONMENT = capacity.ALLOCATOR | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
_NOTABLE_UNKNOWN_SHARE = 0.01


def store_tokenizer(resolved: ResolvedRun) -> reuse.Reuse | None:
    """Make or take the run's tokenizer. Returns all that it can take from `data.prepared`."""
    recipe, run = resolved.recipe, resolved.folder
    valid_files(recipe.data, run.url)  # a wrong path must be named before a tokenizer is trained
    reused = reuse.check(recipe, run) if recipe.data.prepared else None
    if reused:
        for warning in reused.warnings:
            display.note(f"Warning: {warning}")
        if not (run.has_trained and tokenizers.describe(run.tokenizer)):
            tokenizers.save(reused.tokenizer, recipe.objective, run.tokenizer, "prepared")
    else:
        make_tokenizer(recipe, run, resolved.corpus, resolved.neighbours)
    if reused and (template := tokenizers.chat_template(reused.source.tokenizer)):
        tokenizers.set_chat_template(run.tokenizer, template)
    elif conversations.are_among(resolved.corpus):
        tokenizers.set_chat_template(run.tokenizer, conversations.template_of(recipe, run))
    return reused


def make_shards(resolved: ResolvedRun, reused: reuse.Reuse | None, options: Sequence[str]) -> None:
    """Make the run's shards, or take them from `data.prepared` or a neighbour."""
    recipe, run, sources = resolved.recipe, resolved.folder, resolved.corpus
    data, objective = recipe.data, recipe.objective
    if twin := next(reuse.twins(recipe, run, resolved.neighbours), None):
        copy_prepared(twin, run)
    elif reused and reused.manifest:
        display.note(f"Taking the shards of {reused.source.shown}.")
        reuse.copy_shards(reused.manifest, reused.source, run)
        run.manifest = reused.manifest
    else:
        job = PrepJob(sources, data, objective, recipe.data_seed, RunPaths.at(run.shown))
        if reused:
            display.note(f"Taking the tokenizer and the clean tokens of {reused.source.shown}.")
            tokens, scored_like = reused.source.tokens, reused.scored_like
            job = replace(job, prepared=tokens, resplit=reused.resplit, scored_like=scored_like)
        elif resolved.neighbours:
            _take_tokens(Corpus(sources, data, objective, job.seed, run).key, resolved)
        run.manifest = _run_job(replace(job, phases=_begin_phases(recipe, run)), options)
        for note in corpus_stats.notes(run.manifest, run):
            display.note(note)
    _describe_shards(run.manifest, run)


def _begin_phases(recipe: Recipe, run: RunFolder) -> dict[int, str]:
    """The shards' folder for each phase that differs from the run's first only in its length."""
    folders = {}
    for phase in reached(recipe):
        data, folder = phase.data, phase.folder(run)
        is_same_text = (data.paths, data.weights) == (recipe.data.paths, recipe.data.weights)
        if phase.has_own_shards and is_same_text and not folder.has_shards:
            folders[data.seq_len] = folder
    for folder in folders.values():
        tokenizers.FOLDER.copy(run.tokenizer, folder.tokenizer)
    return {seq_len: folder.shards for seq_len, folder in folders.items()}


def _take_tokens(key: str, resolved: ResolvedRun) -> None:
    """Copy a neighbour's clean tokens that have this cache key, so that the text is not read."""
    for other in resolved.neighbours:
        if (index := Index.find(other.tokens)) and index.key == key:
            return clean_tokens.FOLDER.copy(other.tokens, resolved.folder.tokens)


def make_phase_shards(resolved: ResolvedRun, options: Sequence[str]) -> None:
    """Those that were not made with the run's own. Text that has its tokens is not read again."""
    run, recipe = resolved.folder, resolved.recipe
    corpus, resplit = tuple(recipe.data.paths), False
    tokens = {corpus: run.tokens}
    for phase in reached(recipe):
        folder, text = resolved.phase_folders[phase.shards_name], tuple(phase.data.paths)
        if not folder.has_shards:
            _take_phase(phase, resolved)
        if not folder.has_shards:
            if tokens.get(text) == run.tokens and recipe.data.prepared:
                reused = reuse.check(recipe, run, wants_tokens=True)
                tokens[text], resplit = reused.source.tokens, reused.resplit
            display.note(f"Preparing the phase from step {phase.from_step:,}.")
            tokenizers.FOLDER.copy(run.tokenizer, folder.tokenizer)
            sources = resolved.text_of_phases.get(text, [])
            if conversations.are_among(sources):
                template = conversations.template_of(recipe, run)
                tokenizers.set_chat_template(folder.tokenizer, template)
            job = PrepJob(
                sources,
                phase.data,
                recipe.objective,
                recipe.data_seed,
                RunPaths.at(folder.shown),
                prepared=tokens.get(text),
                resplit=resplit and text == corpus,
                scored_like=run.shards,
            )
            folder.manifest = _run_job(job, options)
            for note in () if job.prepared else corpus_stats.notes(folder.manifest, folder):
                display.note(note)
        tokens.setdefault(text, folder.tokens)


def _take_phase(phase: ResolvedPhase, resolved: ResolvedRun) -> None:
    """Copy a phase's data from a neighbour with the run's shards, if it read the same files."""
    run, key = resolved.folder, inputs.phase_key(phase.data.paths)
    folder = resolved.phase_folders[phase.shards_name]
    source = resolved.recipe.data.prepared and RunFolder.at(resolved.recipe.data.prepared)
    lenders = [n for n in resolved.neighbours if n == source and n.manifest == run.manifest]
    for twin in [*lenders, *reuse.twins(resolved.recipe, run, resolved.neighbours)]:
        if phase.folder(twin).has_shards and twin.inputs.get(key) == run.inputs.get(key):
            return copy_prepared(phase.folder(twin), folder)


def _run_job(job: PrepJob, options: Sequence[str]) -> Manifest:
    from data_prep.beam import runner  # only now, since Beam takes seconds to import

    with display.bar("Shards") as update:

        def show(now: Progress) -> None:
            done = round(1000 * (now.step + now.done / max(now.items, 1)))
            remark = f"{now.done}/{now.items} {now.title}" if now.items else "starting the workers"
            update(done, 1000 * len(job.steps), remark)

        processes = job.data.processes or host.cores()
        return runner.run(job, processes, options, show, _WORKER_ENVIRONMENT, display.note)


def _describe_shards(manifest: Manifest, run: RunFolder) -> None:
    if manifest.holdout == "file":
        valid = manifest.splits["valid"]
        bad = f", without {valid[BAD]:,} bad record(s)" if BAD in valid else ""
        display.note(
            f"The held-out text is that of data.valid: {valid['documents']:,} document(s){bad}. "
            "So data.holdout takes none of the corpus."
        )
    if manifest.holdout == "tail":
        display.note(
            "There are too few documents to hold whole ones out, so the end of the text is. "
            "If your files hold many, set data.text_unit to block or line."
        )
    share = unknown_share(manifest, run.shards)
    if share >= _NOTABLE_UNKNOWN_SHARE and manifest.vocabulary.unk is not None:
        unknown = tokenizers.load_pipeline(run.tokenizer).id_to_token(manifest.vocabulary.unk)
        display.note(
            f"Warning: {share:.0%} of the tokens are the unknown token {unknown}, so that text is "
            "lost. Use a tokenizer or model that knows this script, or train a tokenizer."
        )


def make_tokenizer(
    recipe: Recipe, run: RunFolder, sources: Sequence[Source], neighbours: Sequence[RunFolder] = ()
) -> None:
    """Train or import the run's tokenizer, unless it or a neighbour has the one that this gives."""
    data, settings, objective = recipe.data, recipe.tokenizer, recipe.objective
    found = tokenizers.describe(run.tokenizer)
    if found and run.has_trained:
        return
    inputs = cache_keys.of_tokenizer(settings, objective, sources, data)
    has_chats = conversations.are_among(sources) or conversations.are_in_a_phase(recipe, run)
    if has_chats:
        conversations.check_objective(recipe)  # before a tokenizer is trained
        inputs["conversations"] = True
    origin = cache_keys.key_of(inputs)
    stored = found["origin"] if found else None
    if settings.path:
        try:  # a name may have come to mean another tokenizer, so it is always loaded again
            draft = tokenizers.from_path(settings.path)
        except InputError:
            if storage.exists(settings.path) or stored != origin:
                raise
            return  # it is gone, and the run has a copy
        if settings.extend:
            extend.check(draft, settings.path)
            draft = _trained(recipe, sources, draft)
    elif stored == origin:
        return
    else:
        for other in neighbours:
            if (tokenizers.describe(other.tokenizer) or {}).get("origin") == origin:
                return tokenizers.FOLDER.copy(other.tokenizer, run.tokenizer)
        draft = _trained(recipe, sources)
    draft = conversations.with_markers(draft, recipe, run) if has_chats else draft
    tokenizers.save(draft, objective, run.tokenizer, origin)


def _trained(recipe: Recipe, sources: Sequence[Source], existing: Draft | None = None) -> Draft:
    with display.bar("Tokenizer") as update:
        files = sum(1 for _ in files_of(sources))
        update(0, None, f"training on a sample of {files:,} file(s)")
        # On another thread, since Python misses Ctrl-C while it waits in C++.
        given = sources, recipe.data, recipe.tokenizer, existing
        draft = ThreadPoolExecutor(1).submit(train_draft, *given).result()
        update(1, 1, f"{draft.pipeline.get_vocab_size():,} pieces")
    if existing:
        added = draft.pipeline.get_vocab_size() - existing.pipeline.get_vocab_size()
        why = ": the text repeats no others often enough" * (added < recipe.tokenizer.extend)
        display.note(f"Added {added:,} pieces to the tokenizer of {recipe.tokenizer.path}{why}.")
    return draft
