"""The steps that find duplicates: documents that share a key with an earlier one.

One shuffle takes the keys from the corpus's pieces to buckets, and a second the verdicts back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_prep import shuffle
from data_prep.corpus import clean_tokens
from data_prep.corpus.clean_tokens import WORD
from data_prep.corpus.pieces import Document, Samples
from data_prep.corpus.stats import CorpusStats
from data_prep.filters.dedup import REASONS
from data_prep.io import storage
from data_prep.shuffle import Shuffle
from data_prep.steps import Step, WorkDir

KEYS_IN_BUCKET = 1 << 22
PIECES_IN_BUCKET = 32
_OPENING_TOKENS = 500
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


def store_keys(work_dir: WorkDir, piece: str, exact: np.ndarray, bands: list[np.ndarray]) -> None:
    """Write one piece's keys, each with its document. The last bit is set in a band's key."""
    owners = np.repeat(np.arange(len(bands)), np.array([len(keys) for keys in bands], int))
    keys = np.concatenate([exact & ~np.uint64(1), *(keys | np.uint64(1) for keys in bands)])
    pairs = shuffle.pairs_of(keys, np.append(np.arange(len(exact)), owners))
    storage.write(work_dir / f"{piece}.keys", shuffle.sorted_with_table(pairs, shuffle.edges(1)))


@dataclass(frozen=True)
class Duplicates:
    work_dir: WorkDir
    tokens: str
    """The folder of the pieces, into which their verdicts go."""
    key_counts: Callable[[], dict[str, int]]
    """Gives the number of each piece's keys, in the corpus's order."""
    decode: Callable[[list[int]], str]

    def steps(self) -> list[Step]:
        return [
            *self._keys.steps("buckets searched", self._search),
            *self._verdicts.steps("buckets deduplicated", self._judge),
        ]

    def results(self) -> dict[str, dict[str, Any]]:
        """By its name, each piece's `accounts` and `samples`."""
        buckets = self.work_dir.results("judge", range(self._verdicts.buckets))
        return {piece: result for bucket in buckets for piece, result in bucket.items()}

    @property
    def _keys(self) -> Shuffle:
        return Shuffle("search", self.work_dir, self._plan_search, self._keys_of)

    @property
    def _verdicts(self) -> Shuffle:
        return Shuffle("judge", self.work_dir, self._plan_judging, self._found_in)

    def _plan_search(self) -> dict[str, Any]:
        counts = self.key_counts()
        side = shuffle.side_for(-(-sum(counts.values()) // KEYS_IN_BUCKET))
        return {"inputs": len(counts), "side": side, "pieces": list(counts)}

    def _keys_of(self, number: int) -> np.ndarray:
        """A piece's keys, each with its document's place in the whole corpus."""
        url = self.work_dir / f"{self._keys.plan['pieces'][number]}.keys"
        pairs = shuffle.without_table(storage.read(url))
        return shuffle.pairs_of(pairs["key"], np.uint64(number) << _HALF | pairs["value"])

    @property
    def _piece_keys(self) -> np.ndarray:
        """The key under which each piece's verdicts travel."""
        return shuffle.edges(len(self._keys.plan["pieces"]))

    def _search(self, bucket: int, pairs: np.ndarray) -> int:
        """Store a verdict for each document whose key an earlier one has, and count them."""
        order = np.lexsort((pairs["value"], pairs["key"]))
        keys, places = pairs["key"][order], pairs["value"][order]
        is_later = (keys[1:] == keys[:-1]) & (places[1:] != places[:-1])
        keys, places = keys[1:][is_later], places[1:][is_later]
        reasons = np.uint64(1) + (keys & np.uint64(1))
        verdicts = reasons << _HALF | places & _LOW_HALF
        found = shuffle.pairs_of(self._piece_keys[places >> _HALF], verdicts)
        storage.write(self.work_dir / f"{bucket}.found", found.tobytes())
        return len(found)

    def _plan_judging(self) -> dict[str, Any]:
        buckets, pieces = self._keys.buckets, len(self._keys.plan["pieces"])
        found = sum(self.work_dir.results("search", range(buckets)))
        side = shuffle.side_for(max(-(-found // KEYS_IN_BUCKET), -(-pieces // PIECES_IN_BUCKET)))
        return {"inputs": buckets, "side": side}

    def _found_in(self, bucket: int) -> np.ndarray:
        return np.frombuffer(storage.read(self.work_dir / f"{bucket}.found"), shuffle.PAIR)

    def _judge(self, bucket: int, pairs: np.ndarray) -> dict[str, Any]:
        keys, names = self._piece_keys, self._keys.plan["pieces"]
        buckets = shuffle.edges(self._verdicts.buckets).searchsorted(keys, "right") - 1
        return {
            names[number]: self._sift(names[number], pairs["value"][pairs["key"] == keys[number]])
            for number in np.flatnonzero(buckets == bucket).tolist()
        }

    def _sift(self, piece: str, found: np.ndarray) -> dict[str, Any]:
        """Record which documents of a piece are duplicates, and keep a sample of them."""
        documents = clean_tokens.read_documents(self.tokens, piece)
        verdicts = np.zeros(len(documents), np.uint8)
        for kind in (2, 1):  # an exact duplicate is a near one too
            verdicts[found[found >> _HALF == kind] & _LOW_HALF] = kind
        storage.write(f"{self.tokens}/{piece}.copies", verdicts.tobytes())
        starts = clean_tokens.starts_of(documents).tolist()
        stats = CorpusStats()
        samples = Samples()
        for index in np.flatnonzero(verdicts).tolist():
            _, line, length, file = documents[index].tolist()
            reason = REASONS[verdicts[index]]
            stats.drop(file, reason, 1, length)
            if samples.wants(reason):
                opening = self._text(piece, starts[index], min(length, _OPENING_TOKENS))
                samples.add(reason, Document(file, line, opening))
        return {"accounts": list(stats.rows()), "samples": samples.found}

    def _text(self, piece: str, start: int, length: int) -> str:
        content = storage.read(f"{self.tokens}/{piece}.tokens", 4 * start, 4 * (start + length))
        return self.decode((np.frombuffer(content, clean_tokens.TOKEN) % WORD).tolist())
