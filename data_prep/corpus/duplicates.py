"""The steps that find duplicates: documents that share a key with an earlier one.

One shuffle takes the keys from the corpus's pieces to buckets, and a second the verdicts back.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_prep.corpus.sieve import Sieve
from data_prep.filters.hashing import REASONS
from data_prep.io import ranges, storage
from data_prep.io.run_paths import RunPaths
from data_prep.steps import Step, WorkDir

PAIR = np.dtype([("key", "<u8"), ("value", "<u8")])
KEYS_IN_BUCKET = 1 << 22
PIECES_IN_BUCKET = 32
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


def side_for(buckets: float) -> int:
    """The s that gives at least so many buckets."""
    return math.isqrt(max(1, math.ceil(buckets)) - 1) + 1


def edges(buckets: int) -> np.ndarray:
    """The least key of each bucket."""
    return np.arange(buckets, dtype=np.uint64) * np.uint64((2**64 - 1) // buckets)


@dataclass(frozen=True)
class Shuffle:
    """Brings pairs with equal keys together, through storage, in about as many requests as files.

    Each of N buckets reading from each of N files would take N² requests. So the files are first
    joined into s² runs. Each group of s runs is then divided into s ranges of keys, and each range
    into s buckets, which takes 4s³ requests. Beam's own shuffle would take none, but its embedded
    runner holds all of it in one process, and a job that is started again would have to begin it
    anew.
    """

    name: str
    work_dir: WorkDir
    make_plan: Callable[[], dict[str, Any]]
    """Gives the number of `inputs` and the `side`, with whatever else the buckets will need."""
    read_input: Callable[[int], np.ndarray]
    """Gives the pairs of an input, whose keys should be spread evenly over 64 bits."""

    def steps(self, title: str, work: Callable[[int, np.ndarray], Any]) -> list[Step]:
        """The steps, of which the last calls `work` with each bucket's number and pairs."""
        name, folder = self.name, self.work_dir
        return [
            Step(f"{name}1", "runs sorted", folder, self._plan_runs, self._join),
            Step(f"{name}2", "runs merged", folder, self._plan_ranges, self._divide),
            Step(name, title, folder, self._plan_buckets, lambda n: work(n, self._bucket(n))),
        ]

    @property
    def plan(self) -> dict[str, Any]:
        return self.work_dir.plan(f"{self.name}1")

    @property
    def buckets(self) -> int:
        return self.plan["side"] ** 2

    def _plan_runs(self) -> dict[str, Any]:
        plan = self.make_plan()
        return plan | {"items": list(range(plan["side"] ** 2)) if plan["side"] > 1 else []}

    def _plan_ranges(self) -> dict[str, Any]:
        return {"items": self.plan["items"]}

    def _plan_buckets(self) -> dict[str, Any]:
        return {"items": list(range(self.buckets))}

    def _inputs(self, run: int) -> np.ndarray:
        return self._read_all(self.read_input, range(run, self.plan["inputs"], self.buckets))

    def _read_all(self, read: Callable[[Any], np.ndarray], items: Sequence[Any]) -> np.ndarray:
        return np.concatenate([np.zeros(0, PAIR), *ranges.each(read, items, self.work_dir.folder)])

    def _join(self, run: int) -> None:
        self._store(f"run-{run}", self._inputs(run), edges(self.buckets)[:: self.plan["side"]])

    def _divide(self, item: int) -> None:
        side = self.plan["side"]
        group, keys = divmod(item, side)
        pairs = self._gather([f"run-{group * side + run}" for run in range(side)], keys)
        self._store(f"range-{keys}-{group}", pairs, edges(self.buckets)[keys * side :][:side])

    def _bucket(self, bucket: int) -> np.ndarray:
        side = self.plan["side"]
        if side == 1:
            return self._inputs(0)
        keys, within = divmod(bucket, side)
        return self._gather([f"range-{keys}-{group}" for group in range(side)], within)

    def _store(self, name: str, pairs: np.ndarray, least_keys: np.ndarray) -> None:
        """Store the pairs by key, after a table of where each part starts and the last ends."""
        pairs = pairs[pairs["key"].argsort(kind="stable")]
        table = np.append(pairs["key"].searchsorted(least_keys), len(pairs)) * PAIR.itemsize
        content = (table + 8 * len(table)).astype("<u8").tobytes() + pairs.tobytes()
        storage.write(self.work_dir / f"{self.name}-{name}", content)

    def _gather(self, names: list[str], part: int) -> np.ndarray:
        def read(name: str) -> np.ndarray:
            url = self.work_dir / f"{self.name}-{name}"
            start, end = np.frombuffer(storage.read(url, 8 * part, 8 * part + 16), "<u8").tolist()
            return np.frombuffer(storage.read(url, start, end), PAIR)

        return self._read_all(read, names)


def pairs_of(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    pairs = np.empty(len(keys), PAIR)
    pairs["key"], pairs["value"] = keys, values
    return pairs


class Duplicates:
    def __init__(self, work: WorkDir, run: RunPaths, parts: Callable[[], Iterable[Any]]) -> None:
        """`parts` gives, in order, each part's `pieces`, with their counts of `keys`."""
        self._work, self._run, self._parts = work, run, parts
        self._keys = Shuffle("search", work, self._plan_search, self._keys_of)
        self._verdicts = Shuffle("judge", work, self._plan_judging, self._found_in)

    def store_keys(self, piece: str, exact: np.ndarray, bands: list[np.ndarray]) -> None:
        """Write one piece's keys, each with its document. The last bit is set in a band's key."""
        owners = np.repeat(np.arange(len(bands)), np.array([len(keys) for keys in bands], int))
        keys = np.concatenate([exact & ~np.uint64(1), *(keys | np.uint64(1) for keys in bands)])
        pairs = pairs_of(keys, np.append(np.arange(len(exact)), owners))
        storage.write(self._work / f"{piece}.keys", pairs.tobytes())

    def steps(self) -> list[Step]:
        return [
            *self._keys.steps("buckets searched", self._search),
            *self._verdicts.steps("buckets deduplicated", self._judge),
        ]

    def results(self) -> dict[str, dict[str, Any]]:
        """By its name, each piece's `accounts` and `samples`."""
        buckets = self._work.results("judge")
        return {piece: result for bucket in buckets for piece, result in bucket.items()}

    def _plan_search(self) -> dict[str, Any]:
        counts = {name: p["keys"] for part in self._parts() for name, p in part["pieces"].items()}
        side = side_for(sum(counts.values()) / KEYS_IN_BUCKET)
        return {"inputs": len(counts), "side": side, "pieces": list(counts)}

    def _keys_of(self, number: int) -> np.ndarray:
        """A piece's keys, each with its document's place in the whole corpus."""
        url = self._work / f"{self._keys.plan['pieces'][number]}.keys"
        pairs = np.frombuffer(storage.read(url), PAIR)
        return pairs_of(pairs["key"], np.uint64(number) << _HALF | pairs["value"])

    def _search(self, bucket: int, pairs: np.ndarray) -> int:
        """Store a verdict for each document whose key an earlier one has, and count them."""
        order = np.lexsort((pairs["value"], pairs["key"]))
        keys, places = pairs["key"][order], pairs["value"][order]
        is_later = (keys[1:] == keys[:-1]) & (places[1:] != places[:-1])
        keys, places = keys[1:][is_later], places[1:][is_later]
        reasons = np.uint64(1) + (keys & np.uint64(1))
        verdicts = reasons << _HALF | places & _LOW_HALF
        piece_keys = edges(self._keys.plan["inputs"])  # under which each piece's verdicts travel
        found = pairs_of(piece_keys[places >> _HALF], verdicts)
        storage.write(self._work / f"{bucket}.found", found.tobytes())
        return len(found)

    def _plan_judging(self) -> dict[str, Any]:
        found, pieces = sum(self._work.results("search")), self._keys.plan["inputs"]
        side = side_for(max(found / KEYS_IN_BUCKET, pieces / PIECES_IN_BUCKET))
        return {"inputs": self._keys.buckets, "side": side}

    def _found_in(self, bucket: int) -> np.ndarray:
        return np.frombuffer(storage.read(self._work / f"{bucket}.found"), PAIR)

    def _judge(self, bucket: int, pairs: np.ndarray) -> dict[str, Any]:
        keys, names = edges(self._keys.plan["inputs"]), self._keys.plan["pieces"]
        buckets = edges(self._verdicts.buckets).searchsorted(keys, "right") - 1
        return {
            names[number]: self._sift(names[number], pairs["value"][pairs["key"] == keys[number]])
            for number in np.flatnonzero(buckets == bucket).tolist()
        }

    def _sift(self, piece: str, found: np.ndarray) -> dict[str, Any]:
        """Record which documents of a piece are duplicates, and keep a sample of them."""
        sieve = Sieve(self._run, self._work, piece)
        verdicts = np.zeros(len(sieve.documents), np.uint8)
        for kind in (2, 1):  # an exact duplicate is a near one too
            verdicts[found[found >> _HALF == kind] & _LOW_HALF] = kind
        return sieve.store(verdicts, {kind: REASONS[kind] for kind in (1, 2)})
