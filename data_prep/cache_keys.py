"""The keys by which stored work is known to be what a command would make again.

A key hashes JSON that names all that the work is made from. Settings at their default are left
out, so a new setting changes no key. Neither do the names of classes or the order of fields.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from data_prep.io import storage
from data_prep.objectives.base import Objective, Vocabulary
from data_prep.objectives.custom import noiser_checksum
from data_prep.readers.sources import Source
from data_prep.settings import CLEANING, READING, DataSettings, TokenizerSettings
from data_prep.streams import batched

READERS_VERSION = 3
"""Raise this when the same files and settings come to give other documents."""

Inputs = dict[str, Any]
_FILE_LISTS = ("sources", "excluded", "like")


def key_of(inputs: Inputs) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for chunk in _json(inputs):
        digest.update(chunk.encode())
    return digest.digest()[::-1].hex()


def _json(inputs: Inputs) -> Iterator[str]:
    """The chunks of `json.dumps(inputs, sort_keys=True)`. Files may be too many to hold."""
    for number, name in enumerate(sorted(inputs)):
        yield f', "{name}": ' if number else f'{{"{name}": '
        if name in _FILE_LISTS:
            rows = ([s.url, s.size, s.stamp, s.limit, s.entry, s.span] for s in inputs[name])
            yield "["
            for count, some in enumerate(batched(rows, 1024)):
                yield (", " if count else "") + json.dumps(some)[1:-1]
            yield "]"
        else:
            yield json.dumps(inputs[name], sort_keys=True)
    yield "}"


def of_tokenizer(
    settings: TokenizerSettings, objective: Objective, sources: Sequence[Source], data: DataSettings
) -> Inputs:
    """For a trained tokenizer. Its sample is not deduplicated, checked for overlap or scored."""
    ignored = ("dedup", "exclude", "like", "like_share")
    return _text(sources, data.without_models, ignored) | {
        "tokenizer": settings.model_dump(exclude_defaults=True),
        "objective": objective.name,
        "tags": objective.tags,
    }


def of_tokens(
    sources: Sequence[Source],
    excluded: Sequence[Source],
    data: DataSettings,
    languages: list[str] | None,
    seed: int,
    tokenizer_checksum: str,
) -> Inputs:
    return _text(sources, data) | {
        "excluded": excluded,
        "languages": languages,
        "seed": seed,
        "tokenizer": tokenizer_checksum,
    }


def of_shards(
    tokens_key: str,
    data: DataSettings,
    weights: list[float] | None,
    objective: Objective,
    seed: int,
    vocabulary: Vocabulary,
    withheld: dict[str, list[str]] | None = None,
) -> Inputs:
    noiser = None if objective.online else getattr(objective, "noiser", None)
    optional = {"withheld": withheld, "by_source": bool(data.source_share)}
    return {
        "tokens": tokens_key,
        "seq_len": data.seq_len,
        "holdout": data.holdout,
        "language": data.language,
        "copies": objective.stored_copies(data),
        "weights": weights,
        "objective": objective.model_dump(exclude_defaults=True) | {"name": objective.name},
        "noiser": noiser and noiser_checksum(noiser),
        "seed": seed,
        "vocabulary": {k: v for k, v in asdict(vocabulary).items() if v not in (None, ())},
    } | {name: value for name, value in optional.items() if value}


def _text(sources: Sequence[Source], data: DataSettings, ignored: Collection[str] = ()) -> Inputs:
    """All that decides which documents are read and kept."""
    names = {*READING, *CLEANING}.difference(ignored)
    changed = data.model_dump(include=names, exclude_defaults=True)
    if data.filter_files:
        changed["filter_files"] = list(map(storage.sha256, data.filter_files))
    return {
        "readers": READERS_VERSION,
        "sources": sources,
        "data": changed,
        "max_record_chars": data.max_record_chars if data.on_error == "skip" else None,
        "weights": data.weights,
    }
