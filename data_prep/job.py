"""The work of preparing shards, as plain functions of small descriptions.

Bulk data stays in storage. Each piece of work leaves a marker when it is done, so it may be run
again, progress can be watched from outside, and a restarted job skips it.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from data_prep import seeds, storage
from data_prep.errors import InputError, RunError
from data_prep.manifest import Manifest
from data_prep.noise import online
from data_prep.noise.base import CutAtSentences, Objective, Vocabulary
from data_prep.packing import shard_count, shard_windows
from data_prep.settings import DataSettings
from data_prep.shards import Shard, write_shard
from data_prep.sources import Source
from data_prep.stream import (
    SPLITS,
    Extent,
    Stream,
    encode_document,
    is_held_out,
    sentence_lengths,
    write_streams,
)
from data_prep.tokenizer.encoder import Encoder, load_encoder
from data_prep.tokenizer.folder import load_pipeline
from data_prep.tokenizer.words import word_starts
from data_prep.windows import Listed, Strided, Windows, write_cuts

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
def _tokenizer(folder: str, size: int, job: str) -> tuple[Encoder, np.ndarray]:
    return load_encoder(folder), word_starts(load_pipeline(folder), size)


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
        storage.remove_partials(self.folder)

    @property
    def _copies(self) -> int:
        return 1 if self.objective.online else self.data.noised_copies

    def tokenize(self, part: int) -> None:
        marker, objective = self._marker(f"part-{part}"), self.objective
        if storage.exists(marker):
            return
        outlines: dict[str, list[tuple[np.ndarray, int]]] = {split: [] for split in SPLITS}

        def documents() -> Iterator[tuple[str, np.ndarray]]:
            for split, tokens, source in self._documents(part):
                if isinstance(objective, CutAtSentences):
                    outlines[split].append((sentence_lengths(tokens), source.entry))
                yield split, tokens

        urls = {split: self._tokens(part, split) for split in SPLITS}
        counts = write_streams(documents(), self.vocabulary.eos, urls)
        if isinstance(objective, CutAtSentences):
            most, _ = objective.window(self.data.seq_len)
            for split, outline in outlines.items():
                rng = seeds.generator(self.seed, "cuts", split, part)
                cuts = objective.cuts([lengths for lengths, _ in outline], most, rng)
                counts[split]["cuts"] = write_cuts(urls[split], cuts, [e for _, e in outline])
        storage.write_json(marker, counts)

    def _documents(self, part: int) -> Iterator[tuple[str, np.ndarray, Source]]:
        encoder, words = _tokenizer(self.tokenizer, self.vocabulary.size, self._work)
        for source in self.parts[part]:
            language = None
            if self.objective.uses_sentences:
                language = self.objective.language(source.entry, self.data.language)
            for text in source.documents(self.data):
                split = "valid" if is_held_out(text, self.data.holdout, self.seed) else "train"
                if len(tokens := encode_document(text, encoder, words, language)):
                    yield split, tokens, source

    @cached_property
    def _counts(self) -> list[dict[str, dict[str, int]]]:
        return [storage.read_json(self._marker(f"part-{part}")) for part in range(len(self.parts))]

    def _total(self, name: str, *splits: str) -> int:
        return sum(counts[split][name] for counts in self._counts for split in splits or SPLITS)

    def _windows_of(self, split: str) -> Windows:
        length, stride = self.objective.window(self.data.seq_len)
        parts = [(self._tokens(part, split), c[split]) for part, c in enumerate(self._counts)]
        if isinstance(self.objective, CutAtSentences):
            return Listed(Stream(Extent(url, 0, c["cuts"]) for url, c in parts), stride)
        extents = (Extent(url, 0, c["tokens"] + c["documents"]) for url, c in parts)
        return Strided(Stream(extents), length, stride)

    @cached_property
    def _splits(self) -> tuple[dict[str, Windows], str]:
        """Each split's windows, and how validation was held out."""
        train, valid = map(self._windows_of, SPLITS)
        total, share = self._total("tokens"), self.data.holdout
        if total < 8 or not train.rows + valid.rows:
            raise InputError(f"the corpus is too small: it has {total} tokens. Add more text.")
        holdout, learnt = "documents" if share else "none", ["train"]
        too_much = self._total("tokens", "valid") > max(0.5, (1 + share) / 2) * total
        if share and (too_much or not valid.rows or not train.rows):
            # Too few documents to hold out by chance: take the end of the text.
            (train, valid), holdout, learnt = train.split_tail(valid, share), "tail", list(SPLITS)
        self.objective.check(self._total("documents", *learnt), self._total("sentences", *learnt))
        return {"train": train, "valid": valid}, holdout

    def plan(self) -> list[ShardWork]:
        """The shards to write. Every part must be tokenized."""
        windows, _ = self._splits
        works = [
            ShardWork(split, copy, number)
            for split, copies in (("train", self._copies), ("valid", 1))
            for copy in range(copies)
            for number in range(shard_count(windows[split]))
        ]
        storage.write_json(self._marker("plan"), len(works))
        return works

    def write(self, work: ShardWork) -> None:
        marker, objective = self._marker(f"shard-{work.name}"), self.objective
        if storage.exists(marker) and storage.exists(storage.join(self.folder, work.name)):
            return
        key = (self.seed, work.split, work.copy)
        windows = self._splits[0][work.split]
        numbered = shard_windows(windows, work.number, objective.wants_other, *key)
        if objective.online:
            rows = (online.to_row(window) for _, window in numbered)
            widths = online.widths(objective, self.data.seq_len)
        else:
            rows = (
                objective.row(window, self.vocabulary, seeds.generator(*key, "noise", example))
                for example, window in numbered
            )
            widths = objective.widths(self.data.seq_len)
        limit = max(self.vocabulary.size, self.data.seq_len)  # rows hold ids and places
        storage.write_json(marker, asdict(write_shard(self.folder, work.name, rows, widths, limit)))

    def run_here(self) -> Manifest:
        """All of the work in this process, for a corpus too small to be worth a runner."""
        self.begin()
        for part in range(len(self.parts)):
            self.tokenize(part)
        for work in self.plan():
            self.write(work)
        return self.finish()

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
        windows, holdout = self._splits
        copies: dict[tuple[str, int], list[Shard]] = {}
        for work in self.plan():
            shard = Shard(**storage.read_json(self._marker(f"shard-{work.name}")))
            copies.setdefault((work.split, work.copy), []).append(shard)
        documents, tokens = self._total("documents"), self._total("tokens")
        held = {name: self._total(name, "valid") for name in ("documents", "tokens")}
        if holdout == "tail":
            tail = windows["valid"]
            found = (window.tokens[: tail.stride] for window, _ in tail.read(0, tail.rows))
            held = {
                "documents": 0,
                "tokens": sum(int((t != self.vocabulary.eos).sum()) for t in found),
            }
        rest = {"documents": documents - held["documents"], "tokens": tokens - held["tokens"]}
        splits = {"train": rest, "valid": held}
        manifest = Manifest(
            documents=documents,
            tokens=tokens,
            splits={split: {**splits[split], "rows": windows[split].rows} for split in SPLITS},
            holdout=holdout,
            sources=[{"url": source.url, "size": source.size} for source in self.sources],
            seq_len=self.data.seq_len,
            vocabulary=self.vocabulary,
            train=[copies["train", copy] for copy in range(self._copies)],
            valid=copies.get(("valid", 0), []),
        )
        manifest.save(self.folder)
        storage.remove(storage.join(self.folder, _WORK))
        return manifest
