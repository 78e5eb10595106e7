"""A replica's part of each global batch, as tensors, prefetched on a thread."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep.objectives.base import Row
from data_prep.shards.manifest import Manifest
from training.data.logits import StoredLogits
from training.data.order import Place, Rows, Sample, held_out_samples, rows_of_phase
from training.job.train_job import Phase, TrainJob
from training.parallel.split import Split
from training.tasks.base import LOGITS, Inputs, Task

_PREFETCHED = 2
_CACHED_TOKENS = 1 << 22
"""A held-out sample of more tokens for each worker is read again for each evaluation."""


class LocalBatch(NamedTuple):
    micro_batches: list[Inputs]
    totals: Tensor
    """To be added up over the workers: each term's targets, the tokens, and a hash's halves."""


class Loader:
    """Reads the batches of one phase of a run."""

    def __init__(
        self,
        job: TrainJob,
        phase: Phase,
        manifest: Manifest,
        task: Task,
        split: Split,
        logits: StoredLogits | None = None,
    ) -> None:
        self.phase, self.manifest, self.split = phase, manifest, split
        self._job, self._task, self._logits = job, task, logits
        self._rows = rows_of_phase(job, phase, manifest)
        # Each of the two is read on its own thread.
        self._valid_rows = Rows(phase.shards, manifest, job.noise, job.seed, job.data_seed)
        self.samples = held_out_samples(manifest, job.train.eval_examples)
        cached = _CACHED_TOKENS // (split.size * manifest.seq_len)
        self._held_out = lru_cache(cached)(self._read_held_out)

    def batch(self, step: int, replica: int, pin: bool) -> LocalBatch:
        """One replica's rows of a step's global batch."""
        size, stored_at = self.phase.batch_size, self._job.positions(step)
        positions = self.split.positions(size, replica)
        own = [stored_at(row) for part in positions for row in part]
        rows = map(self._rows.train, own) if len(own) == size else self._rows.train_only(own)
        rows = self._with_logits(rows, map(self._rows.train_place, own))
        return self._collate(rows, positions, self.split.size, pin)

    def held_out(self, sample: Sample, replica: int) -> Iterator[LocalBatch]:
        """One replica's part of one of the `samples`, a micro-batch at a time."""
        workers, most = self.split.workers, max(len(each.rows) for each in self.samples)
        size = Split.of(most, workers, self.split.size).size  # one shape for all samples
        count = len(sample.rows)
        for own in Split(workers, -(-count // (workers * size)), size).positions(count, replica):
            yield self._held_out(sample.rows[own.start : own.stop], size)

    def _read_held_out(self, positions: range, size: int) -> LocalBatch:
        rows = self._valid_rows
        read = map(rows.valid, positions) if self.split.workers == 1 else rows.valid_only(positions)
        read = self._with_logits(read, map(rows.valid_place, positions))
        return self._collate(read, [positions], size, False)

    def _with_logits(self, rows: Iterator[Row], places: Iterable[Place]) -> Iterator[Row]:
        if not self._logits:
            return rows
        logits = self._logits.read(list(places))
        return (row | {LOGITS: words} for row, words in zip(rows, logits, strict=True))

    def _collate(
        self, read: Iterator[Row], positions: list[range], size: int, pin: bool
    ) -> LocalBatch:
        micro_batches = []
        totals = np.zeros(len(self._task.terms) + 3, np.int64)
        for part in positions:
            rows = list(islice(read, len(part)))
            arrays, counts, tokens = self._task.collate(rows, size)
            totals[:-2] += [*counts, tokens]
            for position, row in zip(part, rows, strict=True):
                totals[-2:] += _hash(position, row)
            inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
            micro_batches.append({k: t.pin_memory() for k, t in inputs.items()} if pin else inputs)
        return LocalBatch(micro_batches, torch.from_numpy(totals))


def _hash(position: int, row: Row) -> np.ndarray:
    digest = hashlib.blake2b(str(position).encode(), digest_size=8)
    for field in sorted(row.keys() - {LOGITS}):
        digest.update(field.encode() + row[field].astype("<i8", copy=False).tobytes())
    return np.frombuffer(digest.digest(), "<u4")


def batch_hash(halves: list[int]) -> str:
    return "".join(f"{half % (1 << 32):08x}" for half in halves)


def prefetch(make: Callable[[int], LocalBatch], steps: Iterable[int]) -> Iterator[LocalBatch]:
    """Yield each step's batch, while the next ones are being made."""
    with ThreadPoolExecutor(1, "batches") as pool:
        futures = (pool.submit(make, step) for step in steps)
        waiting = deque(islice(futures, _PREFETCHED))
        while waiting:
            waiting.extend(islice(futures, 1))
            yield waiting.popleft().result()
