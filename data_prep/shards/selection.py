"""Which clean documents are held out, and how often training takes each of the others."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_prep import seeds
from data_prep.corpus import clean_tokens, unfiltered
from data_prep.corpus.clean_tokens import BAD, KEPT, MIX, CorpusStats, Index
from data_prep.errors import InputError
from data_prep.io import ranges
from data_prep.shards.manifest import MOST_PARTS

MAX_GROWTH = 4
"""Repeats make a mix at most this many times its corpus; past that, large sources are sampled."""
_FEW_DOCUMENTS = 100_000
_SURE_DOCUMENTS = 30
"""Where so many are expected to be held out, chance takes neither none nor far too much."""
_SPARE_SHARES = 4
"""A source can spare a whole document that is at most so many times what it should hold out."""
_WHOLE = 1 << 32


class Rules(NamedTuple):
    low: int
    high: int
    """A document is held out if its hash lies from `low` to below this."""
    instead: list[tuple[int, int, int]]
    """Each entry that chance does not suit, the hash of its held-out document, and how many of
    that document's last tokens are held out."""
    is_unfiltered: bool
    """Whether the held-out text comes from the unfiltered pieces."""
    is_apart: bool
    """Whether each entry has held-out rows of its own."""
    rates: list[float] | None = None
    """For each entry of `data.input`, how many times over its text is taken."""

    @property
    def cut_entries(self) -> list[int]:
        """Those that hold out only the end of a document."""
        return [entry for entry, _, most in self.instead if most < _WHOLE]

    def held(self, documents: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """How many of each document's last tokens are held out."""
        hashes, lengths = documents["hash"], documents["tokens"].astype(np.int64)
        exempt = np.isin(entries, [entry for entry, _, _ in self.instead])
        held = lengths * (_between(hashes, self.low, self.high) & ~exempt)
        for _, key, most in self.instead:
            held = np.maximum(held, np.minimum(lengths, most) * (hashes == np.uint64(key)))
        return held


def is_too_much(held: int, total: int, share: float) -> bool:
    """Whether so many held-out tokens leave far less to train on than `share` was meant to."""
    return held > max(0.5, (1 + share) / 2) * total


def read_piece(
    folder: str, index: Index, piece: str, is_unfiltered: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Its documents or the unfiltered ones beside it, and for each whether it is kept."""
    documents = clean_tokens.read_documents(folder, piece)
    if not is_unfiltered:
        return documents, clean_tokens.read_kept(folder, piece, index)
    others = clean_tokens.read_documents(folder, piece + unfiltered.SUFFIX)
    if not index.sifted:
        return others, np.ones(len(others), bool)
    verdicts = clean_tokens.read_verdicts(folder, piece)
    hashes, kept = documents["hash"], np.isin(verdicts, (0, clean_tokens.UNLIKE))
    return others, ~np.isin(others["hash"], np.setdiff1d(hashes, hashes[kept]))


def _kept(folder: str, index: Index, is_unfiltered: bool, entries: np.ndarray) -> np.ndarray:
    """All kept documents of some entries."""

    def of_piece(piece: str) -> np.ndarray:
        documents, kept = read_piece(folder, index, piece, is_unfiltered)
        return documents[kept & np.isin(index.entries_of(documents["file"]), entries)]

    return np.concatenate(list(ranges.each(of_piece, list(index.pieces), folder)))


def make_rules(folder: str, index: Index, share: float, weights: list[float] | None) -> Rules:
    count = len(index.paths)
    read = np.zeros((count, 2), np.int64)
    sizes: np.ndarray = np.zeros(count)
    for entry, outcome, *counts in index.accounts:
        read[entry] += counts if outcome != BAD else 0
        sizes[entry] += counts[1] if outcome == KEPT else 0
    is_apart = index.held_apart and 1 < count <= MOST_PARTS
    rules = Rules(0, int(share * 2**64), [], 0 < share <= index.unfiltered, is_apart)
    if share and is_apart:
        rules = rules._replace(instead=list(_instead(folder, index, rules, share, read)))
    if sum(index.pieces.values()) <= _FEW_DOCUMENTS:  # else every source loses the same share
        documents = _kept(folder, index, False, np.arange(count))
        if share and not is_apart:
            held = _kept(folder, index, True, np.arange(count)) if rules.is_unfiltered else None
            rules = _pooled(rules, documents, held, share, count > 1 and bool(weights))
        entries = index.entries_of(documents["file"])
        sizes = np.bincount(entries, documents["tokens"] - rules.held(documents, entries), count)
    if not weights:
        return rules
    if not sizes.all():
        raise InputError(
            f"data.input: {index.paths[int(sizes.argmin())]} has a weight, but cleaning and the "
            "holdout have left no text of it. Remove it, or add text."
        )
    shares = np.array(weights) / sum(weights)
    total = min((sizes / shares).max(), MAX_GROWTH * sizes.sum())
    return rules._replace(rates=np.round(shares * total / sizes, 9).tolist())


def _instead(
    folder: str, index: Index, rules: Rules, share: float, read: np.ndarray
) -> Iterator[tuple[int, int, int]]:
    """For each entry of which chance takes nothing or too much, its document of the lowest hash.

    This goes by the documents and tokens that were `read` of each, so that filters do not sway it.
    """
    few = np.flatnonzero(share * read[:, 0] < _SURE_DOCUMENTS)
    if not len(few):
        return
    documents = _kept(folder, index, rules.is_unfiltered, few)
    entries = index.entries_of(documents["file"])
    for entry in np.unique(entries).tolist():
        own, (count, total) = documents[entries == entry], read[entry].tolist()
        held = int(own["tokens"][_between(own["hash"], rules.low, rules.high)].sum())
        if held and not is_too_much(held, total, share):
            continue
        key = own["hash"].min()
        copies = own["tokens"][own["hash"] == key]
        size = int(copies.sum())
        can_spare = size <= _SPARE_SHARES * share * total and not is_too_much(size, total, share)
        yield entry, int(key), _WHOLE if can_spare else int(copies[0] * min(0.5, share * count))


def _pooled(
    rules: Rules, documents: np.ndarray, candidates: np.ndarray | None, share: float, repeats: bool
) -> Rules:
    """The rules for a small corpus whose entries are not told apart.

    If chance takes nothing or too much, the text's end is held out later. Where text repeats, that
    end could be trained on too, so one document is taken with its duplicates instead.
    """
    tokens = documents["tokens"].astype(np.int64)
    held = int(tokens[_between(documents["hash"], 0, rules.high)].sum())
    takes_any = held if candidates is None else _between(candidates["hash"], 0, rules.high).any()
    if takes_any and not is_too_much(held, tokens.sum(), share):
        return rules
    rules = rules._replace(is_unfiltered=False)
    hashes, text_of = np.unique(documents["hash"], return_inverse=True)
    if repeats or len(hashes) < len(documents):
        sizes = np.bincount(text_of, tokens)
        best = np.abs(sizes - max(share * tokens.sum(), 8)).argmin()
        if not is_too_much(sizes[best], tokens.sum(), share):
            return rules._replace(low=int(hashes[best]), high=int(hashes[best]) + 1)
    return rules


def _between(hashes: np.ndarray, low: int, high: int) -> np.ndarray:
    return (hashes >= low) & (hashes < high)


class Piece(NamedTuple):
    documents: np.ndarray
    kept: np.ndarray
    entries: np.ndarray
    tokens: np.ndarray


class Choice(NamedTuple):
    split: str
    starts: np.ndarray
    """Where each of its documents starts in the piece."""
    lengths: np.ndarray
    """How many tokens of each are taken."""
    entries: np.ndarray
    part: int = 0
    """The number of its entry or of its file of `data.valid`, where those are told apart."""
    times: int = 1
    is_new: bool = True
    """Whether it holds text that no other choice does."""


def held_out(piece: Piece, rules: Rules) -> Iterator[Choice]:
    documents, kept, entries, _ = piece
    held = rules.held(documents, entries) * kept
    starts = clean_tokens.starts_of(documents) + documents["tokens"] - held
    parts = entries * rules.is_apart
    for part in np.unique(parts[held > 0]).tolist():
        own = (parts == part) & (held > 0)
        yield Choice("valid", starts[own], held[own], entries[own], part)


def learnt(piece: Piece, rules: Rules, stats: CorpusStats, *key: int | str) -> Iterator[Choice]:
    """What training takes of a piece. What a mix leaves out goes into `stats`."""
    documents, kept, entries, _ = piece
    starts = clean_tokens.starts_of(documents)
    lengths = (documents["tokens"] - rules.held(documents, entries)) * kept
    for entry, rate in enumerate(rules.rates or [1]):
        chosen = np.flatnonzero((lengths > 0) & ((entries == entry) | (not rules.rates)))
        if rate >= 1:
            yield Choice(
                "train", starts[chosen], lengths[chosen], entries[chosen], entry, int(rate)
            )
        if rate % 1 or not rate:
            chosen = seeds.generator(*key, entry).permutation(chosen)
            whole = lengths[chosen]
            taken = np.clip(round(rate % 1 * whole.sum()) - whole.cumsum() + whole, 0, whole)
            some = chosen[taken > 0]
            yield Choice("train", starts[some], taken[taken > 0], entries[some], entry, 1, rate < 1)
            for at in np.flatnonzero(taken < whole) if rate < 1 else ():
                file = int(documents["file"][chosen[at]])
                stats.drop(file, MIX, int(not taken[at]), int(whole[at] - taken[at]))
