"""A worker's local part of each global batch, as tensors, prefetched on a thread."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep.objectives.base import Row
from training.tasks.base import Inputs, Task

_PREFETCHED = 2


class LocalBatch(NamedTuple):
    micro_batches: list[Inputs]
    totals: Tensor
    """To be added up over the workers: each term's targets, the tokens, and a hash's halves."""


def make_local_batch(
    row_at: Callable[[int], Row], positions: list[range], size: int, task: Task, pin: bool
) -> LocalBatch:
    micro_batches = []
    totals = np.zeros(len(task.terms) + 3, np.int64)
    for part in positions:
        rows = [row_at(position) for position in part]
        arrays, counts, tokens = task.collate(rows, size)
        totals[:-2] += [*counts, tokens]
        for position, row in zip(part, rows, strict=True):
            totals[-2:] += _hash(position, row)
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        micro_batches.append({k: t.pin_memory() for k, t in inputs.items()} if pin else inputs)
    return LocalBatch(micro_batches, torch.from_numpy(totals))


def _hash(position: int, row: Row) -> np.ndarray:
    digest = hashlib.blake2b(str(position).encode(), digest_size=8)
    for field in sorted(row):
        digest.update(field.encode() + row[field].astype("<i8", copy=False).tobytes())
    return np.frombuffer(digest.digest(), "<u4")


def batch_hash(halves: list[int]) -> str:
    return "".join(f"{half % (1 << 32):08x}" for half in halves)


def prefetch(make: Callable[[int], LocalBatch], steps: Iterable[int]) -> Iterator[LocalBatch]:
    """Yield each step's batch, while the next ones are being made."""
    with ThreadPoolExecutor(1, "batches") as pool:
        waiting: deque[Future[LocalBatch]] = deque()
        for step in steps:
            waiting.append(pool.submit(make, step))
            if len(waiting) > _PREFETCHED:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
