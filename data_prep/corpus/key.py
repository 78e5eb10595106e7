"""The cache key of a corpus's clean tokens."""

from collections.abc import Sequence

from data_prep import cache_keys, cache_keys_v1
from data_prep.corpus import dropped
from data_prep.corpus.clean_tokens import Index
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.readers.sources import Source
from data_prep.settings import DataSettings
from data_prep.steps import WorkDir
from data_prep.tokenizer import folder as tokenizers


def tokens_key(
    sources: Sequence[Source],
    excluded: list[Source],
    data: DataSettings,
    languages: list[str] | None,
    seed: int,
    run: RunPaths,
) -> str:
    """It is an earlier release's key if that has left the same work in the run."""
    tokenizer = storage.sha256(storage.join(run.tokenizer, tokenizers.PIPELINE))
    inputs = cache_keys.of_tokens(sources, excluded, data, languages, seed, tokenizer)
    old = cache_keys_v1.tokens_key(inputs)
    work_dir = WorkDir.within(run.tokens, old)
    has_begun = is_finished(run, old) or storage.exists(work_dir.folder)
    if has_begun and not _size_limit_may_matter(data, run, work_dir):
        return old
    return cache_keys.key_of(inputs)


def is_finished(run: RunPaths, key: str) -> bool:
    index = Index.find(run.tokens)
    return bool(index and index.key == key)


def _size_limit_may_matter(data: DataSettings, run: RunPaths, work_dir: WorkDir) -> bool:
    """Whether an earlier release's work may rest on a limit, which its key does not hold."""
    if data.on_error != "skip":
        return False
    if data.max_record_chars < DataSettings.model_fields["max_record_chars"].default:
        return True
    reports = [work_dir / n for n in storage.names(work_dir.folder) if n.startswith("bad-")]
    reports.append(storage.join(run.dropped, dropped.BAD_RECORDS))
    chunks = (chunk for url in filter(storage.exists, reports) for chunk in storage.chunks(url))
    return any(b"data.max_record_chars=" in chunk for chunk in chunks)
