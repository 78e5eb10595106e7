"""`manifest.json`: the index of a finished set of shards."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.io import ownership, storage
from data_prep.objectives.base import Vocabulary
from data_prep.shards.tars import Shard, damaged, read_block
from data_prep.steps import has_work_files

VERSION = 5
NAME = "manifest.json"
SOURCES = "manifest-sources.jsonl"
VALID_TEXT = "valid-text-"
"""Starts the names of the pieces that hold the tokens of `data.valid`."""
FOLDER = ownership.Folder(
    r"manifest\.json|(train|valid)-\d{3,}-\d{6,}\.(tar|rows)|"
    rf"{VALID_TEXT}\d{{5,}}\.(tokens|documents)|"
    rf"(manifest-sources|valid-examples)\.jsonl|{ownership.WORK_FILES}",
    lambda url: ownership.is_json_with(f"{url}/{NAME}", "version", "splits") or has_work_files(url),
    NAME,
)
MOST_PARTS = 64
"""Up to so many sources, or files of `data.valid`, each have a held-out loss of their own."""
_LISTED_SOURCES = 32
_SAMPLED_BLOCKS = 32


def part_names(urls: Sequence[str]) -> list[str]:
    """Each one's last name, with as many of its folders as tell it from the others."""
    paths = [[name for name in storage.public(url).split("/") if name] for url in urls]
    names, seen = [], Counter[str]()
    for path in paths:
        depths = range(1, len(path))
        unique = (n for n in depths if all(p[-n:] != path[-n:] for p in paths if p != path))
        name = "/".join(path[-next(unique, len(path)) :])
        seen[name] += 1
        names.append(f"{name} {seen[name]}" if seen[name] > 1 else name)
    return names


def listed_or_stored(sources: Iterator[dict[str, Any]], folder: str) -> list[dict[str, Any]] | None:
    """A manifest's `sources`. If there are many, they are written to a file of their own."""
    first = list(islice(sources, _LISTED_SOURCES + 1))
    if len(first) <= _LISTED_SOURCES:
        return first
    with storage.writing(storage.join(folder, SOURCES)) as path, open(path, "w") as file:
        file.writelines(json.dumps(source) + "\n" for source in chain(first, sources))
    return None


@dataclass(frozen=True)
class Manifest:
    documents: int
    tokens: int
    splits: dict[str, dict[str, int]]
    """Each split's documents, and its tokens and rows in one copy."""
    holdout: str
    """What validation holds: `documents`, the corpus's `tail`, `data.valid`'s `file`, or `none`."""
    sources: list[dict[str, Any]] | None
    """The counts for each file. Those of many are stored apart, as every worker loads this."""
    seq_len: int
    vocabulary: Vocabulary
    train: list[list[Shard]]
    """The shards of each copy."""
    valid: list[Shard]
    inputs: list[dict[str, Any]] = field(default_factory=list)
    """The counts for each entry of `data.input`. Version 1 has none."""
    withheld: dict[str, list[str]] = field(default_factory=dict)
    """The checksums of the `valid` files and the `benchmarks` whose text is not trained on."""
    parts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For a split that keeps its sources or files apart, the rows of each, in their order."""

    @property
    def shards(self) -> list[Shard]:
        return [shard for copy in (*self.train, self.valid) for shard in copy]

    @property
    def digest(self) -> str:
        """A checksum of all shards' content."""
        return hashlib.sha256("".join(shard.sha256 for shard in self.shards).encode()).hexdigest()

    def save(self, folder: str) -> None:
        """Write the manifest, which marks the shards as finished, and delete work files."""
        storage.write_json(storage.join(folder, NAME), {"version": VERSION, **asdict(self)})
        FOLDER.finish(folder)

    def read_sources(self, folder: str) -> Iterator[dict[str, Any]]:
        """The counts for each file, unless they were stored apart and have been deleted."""
        url = storage.join(folder, SOURCES)
        if self.sources is None and storage.exists(url):
            return storage.read_json_lines(url)
        return iter(self.sources or ())

    @classmethod
    def load(cls, folder: str) -> "Manifest":
        url = storage.join(folder, NAME)
        if not storage.exists(url):
            raise InputError(f"{folder} holds no finished shards. Run `lacuna prepare` first.")
        stored = storage.read_json(url, newest=VERSION)
        del stored["version"]
        try:
            stored["vocabulary"] = Vocabulary.from_json(stored["vocabulary"])
            stored["train"] = [[Shard(**shard) for shard in copy] for copy in stored["train"]]
            stored["valid"] = [Shard(**shard) for shard in stored["valid"]]
            return cls(**stored)
        except (KeyError, TypeError) as error:
            raise InputError(f"{url} is damaged: {error!r}") from None

    def verify(self, folder: str, hashed_bytes: int = 1 << 30) -> None:
        """Check every shard's size, and its content too if they have so few bytes in all."""
        are_few = sum(shard.size for shard in self.shards) <= hashed_bytes
        sizes = storage.sizes(folder)
        for shard in self.shards:
            url = storage.join(folder, shard.name)
            if shard.name not in sizes:
                raise damaged(url, "it is missing")
            if sizes[shard.name] != shard.size:
                raise damaged(url, f"it has {sizes[shard.name]} bytes, not {shard.size}")
            if are_few and storage.sha256(url) != shard.sha256:
                raise damaged(url, "its checksum has changed")


def unknown_share(manifest: Manifest, folder: str) -> float:
    """The share of unknown tokens in the first training rows, which are a random sample."""
    vocabulary = manifest.vocabulary
    if vocabulary.unk in (None, vocabulary.eos):  # GPT-2 names one token for both
        return 0
    blocks = ((shard, block) for shard in manifest.train[0] for block in range(shard.blocks))
    rows = (row for at in islice(blocks, _SAMPLED_BLOCKS) for row in read_block(folder, *at))
    tokens = np.concatenate([row["original"] for row in rows])
    unknown = int((tokens == vocabulary.unk).sum())
    return unknown / max(1, unknown + int(vocabulary.is_plain[tokens].sum()))
