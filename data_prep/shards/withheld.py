"""The text on which a run is scored, and which its training shards must therefore not hold.

The tokens of `data.valid` are stored beside the shards, as pieces of clean tokens. A phase, or a
run that reuses these shards, takes them from there and is scored on the same text. Passages are
found by the hashes of their runs of tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from data_prep.cleaning import Cleaning
from data_prep.corpus.build import PIECE_CHARS
from data_prep.corpus.clean_tokens import SENTENCE, WORD, read_documents, read_tokens, write_piece
from data_prep.corpus.pieces import Cleaned, Cleaner, Document, in_pieces
from data_prep.errors import InputError
from data_prep.filters.hashing import scrambled
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.readers.base import Reading, Record
from data_prep.readers.reading import records
from data_prep.readers.sources import Source, benchmark_files, checksum, valid_files
from data_prep.settings import DataSettings
from data_prep.shards.manifest import MOST_PARTS, VALID_TEXT, Manifest, part_names
from data_prep.shards.windows import Windows
from data_prep.steps import WorkDir

RUN = 50
"""So many tokens in a row are rarely the same by chance (Lee et al., 2022)."""
_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)
_MOST_COPIES = 0.75


@dataclass(frozen=True)
class Withheld:
    data: DataSettings
    valid: Sequence[Source]
    benchmarks: Sequence[Source]
    stored: str | None
    """The shards whose held-out text serves in place of `valid`."""
    checksums: dict[str, list[str]]
    """Those of the files of `valid` and of the `benchmarks`, as far as there are any."""
    names: list[str]
    """Those of the files of `valid`, unless they are too many to be scored apart."""

    @classmethod
    def find(cls, data: DataSettings, out: str, stored: str | None = None) -> Self:
        valid = [] if stored else list(valid_files(data, out))  # the workers are sent it
        benchmarks = benchmark_files(data, out)
        files = {"valid": valid, "benchmarks": benchmarks}
        checksums = {name: [checksum(file.url) for file in each] for name, each in files.items()}
        names = part_names([file.url for file in valid]) if len(valid) <= MOST_PARTS else []
        if stored:
            manifest = Manifest.load(stored)
            checksums["valid"] = manifest.withheld.get("valid", [])
            names = list(manifest.parts.get("valid", ()))
        checksums = {name: each for name, each in checksums.items() if each}
        return cls(data, valid, benchmarks, stored, checksums, names)

    def store(self, language: str, run: RunPaths, work_dir: WorkDir) -> int:
        """Write the held-out pieces beside the shards, and the hashes of all withheld passages.

        Returns the number of bad records in `data.valid`, which were skipped.
        """
        cleaner = Cleaner(Cleaning.for_valid(self.data), 0, run.tokenizer)
        for name in storage.names(self.stored) if self.stored else ():
            if name.startswith(VALID_TEXT):
                storage.copy(storage.join(str(self.stored), name), storage.join(run.shards, name))
        bad = 0

        def valid() -> Iterator[tuple[int, Record]]:
            nonlocal bad
            for number, file in enumerate(self.valid):
                for record in file.ids_or_text(self.data, cleaner.decoder):
                    bad += bool(record.problem)
                    yield number if self.names else 0, record

        languages = dict.fromkeys(range(MOST_PARTS), language)
        for number, piece in enumerate(_pieces(valid(), cleaner, languages)):
            write_piece(run.shards, f"{VALID_TEXT}{number:05d}", piece.documents, piece.tokens)
        found = [hashes(ids, documents["tokens"]) for _, documents, ids in valid_pieces(run.shards)]
        if "valid" in self.checksums and not found:
            place = self.stored or self.data.valid
            raise InputError(f"data.valid: there is no held-out text in {place}")
        defaults = DataSettings.model_validate({})
        strings = (records(Reading(f.url, defaults, everything=True)) for f in self.benchmarks)
        for piece in _pieces(((0, r) for each in strings for r in each), cleaner, None):
            found.append(hashes(piece.tokens, piece.documents["tokens"]))
        known = np.unique(np.concatenate([np.zeros(0, np.uint64), *found]))
        storage.write(work_dir / "withheld", known.astype("<u8").tobytes())
        return bad


def _pieces(
    found: Iterable[tuple[int, Record]], cleaner: Cleaner, languages: dict[int, str] | None
) -> Iterator[Cleaned]:
    good = ((file, record) for file, record in found if not record.problem)
    documents = (Document(file, 0, r.text, ids=r.ids, messages=r.messages) for file, r in good)
    pieces = (cleaner(held, languages) for held, _ in in_pieces(documents, PIECE_CHARS))
    return (piece for piece in pieces if len(piece.documents))


def valid_pieces(shards: str) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each one's name, its documents, and its tokens with the sentences marked."""
    names = {name.rpartition(".")[0] for name in storage.names(shards)}
    for name in sorted(name for name in names if name.startswith(VALID_TEXT)):
        yield name, read_documents(shards, name), read_tokens(shards, name)


@lru_cache(1)  # the folder is named by the key of all that they are made from
def load_hashes(work_dir: WorkDir) -> np.ndarray:
    return np.frombuffer(storage.read(work_dir / "withheld"), "<u8")


def hashes(tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Those of every run in documents of these lengths. A shorter document is one run."""
    return np.unique(_runs(tokens, lengths)[0])


def _runs(tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each run's hash, its start and its end."""
    lengths = lengths.astype(np.int64)
    sizes = np.minimum(lengths, RUN)
    counts = lengths - sizes + 1
    starts = np.arange(counts.sum()) + np.repeat((sizes - 1).cumsum() - (sizes - 1), counts)
    ends = starts + np.repeat(sizes, counts)
    up, down = (np.full(len(tokens), base, np.uint64).cumprod() for base in (_BASE, _INVERSE))
    sums = np.append(np.uint64(0), (scrambled((tokens % WORD).astype(np.uint64)) * up).cumsum())
    return (sums[ends] - sums[starts]) * down[starts], starts, ends


def shared(tokens: np.ndarray, lengths: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each token, whether it lies in a run that is among the sorted hashes `known`."""
    if not (len(known) and len(tokens)):
        return np.zeros(len(tokens), bool)
    found, starts, ends = _runs(tokens, lengths)
    order = found.argsort()  # the search is several times faster in order
    is_known = order[known[known.searchsorted(found[order]) % len(known)] == found[order]]
    opened, closed = (np.bincount(at[is_known], minlength=len(tokens) + 1) for at in (starts, ends))
    return (opened - closed).cumsum()[:-1] > 0


def without(
    tokens: np.ndarray, lengths: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The marked tokens without the words of the `known` runs, and each document's new length."""
    is_cut = shared(tokens, lengths, known)
    if not is_cut.any():
        return tokens, lengths
    owners = np.repeat(np.arange(len(lengths)), lengths)
    words = ((tokens & WORD > 0) | (np.diff(owners, prepend=-1) > 0)).cumsum()
    is_cut = np.isin(words, words[is_cut])
    left = np.bincount(owners[~is_cut], minlength=len(lengths))
    left[(left < lengths) & (left < RUN)] = 0  # a scrap, which may be the rest of a copy
    kept = tokens[~is_cut & (left > 0)[owners]]
    kept[(left.cumsum() - left)[left > 0]] |= tokens[0] & SENTENCE  # if sentences are marked
    return kept, left.astype(lengths.dtype)


def copies_of_tails(train: Windows, tails: list[Windows], own_rows: float) -> list[int]:
    """The training rows that share a passage with the held-out ends of texts that have `own_rows`.

    None are named if that is nearly all: a text that only repeats itself has nothing to hold out.
    """
    stretches = (ids for tail in tails if tail.rows for ids, _ in tail.stretches())
    if not (held := [hashes(ids, np.array([len(ids)])) for ids in stretches]):
        return []
    known = np.unique(np.concatenate(held))
    found = {
        row
        for ids, rows in train.stretches()
        for row in np.unique(rows[shared(ids, np.array([len(ids)]), known)]).tolist()
    }
    return sorted(found) if len(found) <= _MOST_COPIES * own_rows else []
