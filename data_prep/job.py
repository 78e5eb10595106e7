"""The work of preparing shards, as plain functions of small descriptions.

Bulk data stays in storage. Each piece of work leaves a marker when it is done, so it may be run
again, progress can be watched from outside, and a restarted job skips it.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from data_prep import seeds, storage
from data_prep.errors import InputError, RunError
from data_prep.manifest import Manifest
from data_prep.noise.base import Objective, Vocabulary
from data_prep.packing import Packing
from data_prep.settings import DataSettings
from data_prep.shards import Shard, write_shard
from data_prep.sources import Source
from data_prep.stream import SPLITS, Extent, Stream, encode_document, is_held_out, write_streams
from data_prep.tokenizer.encoder import Encoder, load_encoder

_PART_BYTES = 1 << 22
_WORK = ".work"


class ShardWork(NamedTuple):
    split: str
    copy: int
    number: int

    @property
    def name(self) -> str:
        return f"{self.split}-{self.copy:03d}-{self.number:06d}.tar"


class Progress(NamedTuple):
    parts: int
    shards: int
    planned: int | None
    """How many shards there will be, once all parts are tokenized."""


@lru_cache(maxsize=1)
def _encoder(folder: str, job: str) -> Encoder:
    return load_encoder(folder)


@dataclass(frozen=True)
class Job:
    sources: list[Source]
    data: DataSettings
    objective: Objective
    seed: int
    tokenizer: str
    vocabulary: Vocabulary
    folder: str

    @cached_property
    def parts(self) -> list[list[Source]]:
        """Neighbouring files, gathered until they are worth a piece of work."""
        parts: list[list[Source]] = []
        held = _PART_BYTES
        for source in self.sources:
            if held + source.size > _PART_BYTES:
                parts.append([])
                held = 0
            parts[-1].append(source)
            held += source.size
        return parts

    @cached_property
    def _work(self) -> str:
        """A folder that only a job with the same result uses."""
        tokenizer = storage.sha256(storage.join(self.tokenizer, "tokenizer.json"))
        data = self.data.model_dump(exclude={"processes", "input"})
        key = seeds.derive(repr((self.sources, data, self.objective, self.seed, tokenizer)))
        return storage.join(self.folder, _WORK, f"{key:016x}")

    def _marker(self, name: str) -> str:
        return storage.join(self._work, "done", name)

    def _tokens(self, part: int, split: str) -> str:
        return storage.join(self._work, f"{split}-{part:06d}.tokens")

    def begin(self) -> None:
        """Keep what an interrupted run of this very job left, and clear away anything else."""
        if not storage.exists(self._work):
            storage.remove(self.folder)
        storage.remove(self._marker("error"))

    def tokenize(self, part: int) -> None:
        marker = self._marker(f"part-{part}")
        if not storage.exists(marker):
            urls = {split: self._tokens(part, split) for split in SPLITS}
            counts = write_streams(self._documents(part), self.vocabulary.eos, urls)
            storage.write_json(marker, counts)

    def _documents(self, part: int) -> Iterator[tuple[str, np.ndarray]]:
        encoder = _encoder(self.tokenizer, self._work)
        language = self.data.language if self.objective.uses_sentences else None
        for source in self.parts[part]:
            for text in source.documents(self.data):
                split = "valid" if is_held_out(text, self.data.holdout, self.seed) else "train"
                yield split, encode_document(text, encoder, language)

    @cached_property
    def _counts(self) -> list[dict[str, dict[str, int]]]:
        return [storage.read_json(self._marker(f"part-{part}")) for part in range(len(self.parts))]

    @cached_property
    def _packings(self) -> tuple[dict[str, Packing], str]:
        """Each split's rows, and how validation was held out."""
        train, valid = (
            Stream(
                Extent(self._tokens(part, split), 0, sum(counts[split].values()))
                for part, counts in enumerate(self._counts)
            )
            for split in SPLITS
        )
        total, share = len(train) + len(valid), self.data.holdout
        if total < 8:
            raise InputError(f"the corpus is too small: it has {total} tokens. Add more text.")
        holdout = "documents" if share else "none"
        if share and (not valid or len(valid) > max(0.5, (1 + share) / 2) * total):
            # Too few documents to hold out by chance: take the end of the text.
            whole, holdout = Stream(train.extents + valid.extents), "tail"
            cut = max(2, total - max(round(share * total), min(self.data.seq_len, total // 4)))
            train, valid = whole.part(0, cut), whole.part(cut, total)
        window = self.objective.window(self.data.seq_len)
        return {"train": Packing(train, *window), "valid": Packing(valid, *window)}, holdout

    def plan(self) -> list[ShardWork]:
        """The shards to write. Every part must be tokenized."""
        packings, _ = self._packings
        works = [
            ShardWork(split, copy, number)
            for split, copies in (("train", self.data.noised_copies), ("valid", 1))
            for copy in range(copies)
            for number in range(packings[split].shards)
        ]
        storage.write_json(self._marker("plan"), len(works))
        return works

    def write(self, work: ShardWork) -> None:
        marker = self._marker(f"shard-{work.name}")
        if storage.exists(marker) and storage.exists(storage.join(self.folder, work.name)):
            return
        key = (self.seed, work.split, work.copy)
        rows = (
            self.objective.row(window, self.vocabulary, seeds.generator(*key, "noise", example))
            for example, window in self._packings[0][work.split].windows(work.number, *key)
        )
        widths = self.objective.widths(self.data.seq_len)
        shard = write_shard(self.folder, work.name, rows, widths, self.vocabulary.size)
        storage.write_json(marker, asdict(shard))

    def report(self, error: Exception) -> None:
        """Leave a worker's error where the driver finds it: runners mangle exceptions."""
        mine = isinstance(error, InputError)
        storage.write_json(self._marker("error"), [mine, str(error) if mine else repr(error)])

    def progress(self) -> Progress:
        """How far the job is. Raises the error that a worker reported."""
        done = storage.names(storage.join(self._work, "done"))
        if "error" in done:
            users_fault, message = storage.read_json(self._marker("error"))
            raise InputError(message) if users_fault else RunError(f"data prep failed: {message}")
        return Progress(
            parts=sum(name.startswith("part-") for name in done),
            shards=sum(name.startswith("shard-") for name in done),
            planned=storage.read_json(self._marker("plan")) if "plan" in done else None,
        )

    def finish(self) -> Manifest:
        """Write the manifest, which makes the shards count, and drop the work files."""
        packings, holdout = self._packings
        copies: dict[tuple[str, int], list[Shard]] = {}
        for work in self.plan():
            shard = Shard(**storage.read_json(self._marker(f"shard-{work.name}")))
            copies.setdefault((work.split, work.copy), []).append(shard)
        splits: dict[str, Any] = {
            split: {
                name: sum(counts[split][name] for counts in self._counts)
                for name in ("documents", "tokens")
            }
            for split in SPLITS
        }
        documents, tokens = (sum(splits[s][n] for s in SPLITS) for n in ("documents", "tokens"))
        if holdout == "tail":
            tail = packings["valid"].stream
            ends = int((tail.read(0, len(tail)).tokens == self.vocabulary.eos).sum())
            splits = {
                "train": {"documents": documents, "tokens": tokens - len(tail) + ends},
                "valid": {"documents": 0, "tokens": len(tail) - ends},
            }
        manifest = Manifest(
            documents=documents,
            tokens=tokens,
            splits={split: {**splits[split], "rows": packings[split].rows} for split in SPLITS},
            holdout=holdout,
            sources=[{"url": source.url, "size": source.size} for source in self.sources],
            seq_len=self.data.seq_len,
            vocabulary=self.vocabulary,
            train=[copies["train", copy] for copy in range(self.data.noised_copies)],
            valid=copies.get(("valid", 0), []),
        )
        manifest.save(self.folder)
        storage.remove(storage.join(self.folder, _WORK))
        return manifest
