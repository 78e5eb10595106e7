"""Brings pairs with equal keys together, through storage and in about as many requests as files.

Each of N buckets reading from each of N files would take N² requests. So the files are first joined
into s² runs. Each group of s runs is then divided into s ranges of keys, and each range into s
buckets, which takes 4s³ requests. Beam's own shuffle would take none, but its embedded runner holds
all of it in one process, and a job that is started again would have to begin it anew.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_prep.io import ranges, storage
from data_prep.steps import Step, WorkDir

PAIR = np.dtype([("key", "<u8"), ("value", "<u8")])


def side_for(buckets: int) -> int:
    """The s that gives at least so many buckets."""
    return math.isqrt(max(1, buckets) - 1) + 1


def edges(buckets: int) -> np.ndarray:
    """The least key of each bucket."""
    return np.arange(buckets, dtype=np.uint64) * np.uint64((2**64 - 1) // buckets)


@dataclass(frozen=True)
class Shuffle:
    name: str
    work_dir: WorkDir
    make_plan: Callable[[], dict[str, Any]]
    """Gives the number of `inputs` and the `side`, with whatever else the buckets will need."""
    read_input: Callable[[int], np.ndarray]
    """Gives the pairs of an input, whose keys should be spread evenly over 64 bits."""

    def steps(self, title: str, work: Callable[[int, np.ndarray], Any]) -> list[Step]:
        """The steps, of which the last calls `work` with each bucket's number and pairs."""
        return [
            Step(f"{self.name}1", "runs sorted", self.work_dir, self._plan_runs, self._join),
            Step(f"{self.name}2", "runs merged", self.work_dir, self._plan_ranges, self._divide),
            Step(
                self.name,
                title,
                self.work_dir,
                lambda: {"items": list(range(self.buckets))},
                lambda bucket: work(bucket, self._bucket(bucket)),
            ),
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

    def _inputs(self, run: int) -> np.ndarray:
        own = range(run, self.plan["inputs"], self.buckets)
        return _joined(list(ranges.each(self.read_input, own, self.work_dir.folder)))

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
        storage.write(self.work_dir / f"{self.name}-{name}", sorted_with_table(pairs, least_keys))

    def _gather(self, names: list[str], part: int) -> np.ndarray:
        def read(name: str) -> np.ndarray:
            url = self.work_dir / f"{self.name}-{name}"
            start, end = np.frombuffer(storage.read(url, 8 * part, 8 * part + 16), "<u8").tolist()
            return np.frombuffer(storage.read(url, start, end), PAIR)

        return _joined(list(ranges.each(read, names, self.work_dir.folder)))


def pairs_of(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    pairs = np.empty(len(keys), PAIR)
    pairs["key"], pairs["value"] = keys, values
    return pairs


def sorted_with_table(pairs: np.ndarray, least_keys: np.ndarray) -> bytes:
    """The pairs sorted by key, after a table of where each part starts and the last one ends."""
    pairs = pairs[pairs["key"].argsort(kind="stable")]
    table = np.append(pairs["key"].searchsorted(least_keys), len(pairs)) * PAIR.itemsize
    return (table + 8 * len(table)).astype("<u8").tobytes() + pairs.tobytes()


def without_table(content: bytes) -> np.ndarray:
    return np.frombuffer(content, PAIR, offset=int.from_bytes(content[:8], "little"))


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, PAIR), *parts])
