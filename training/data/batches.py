"""A worker's share of each global batch, as tensors, made ahead of the step that needs it."""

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

_AHEAD = 2


class LocalBatch(NamedTuple):
    micro_batches: list[Inputs]
    tally: Tensor
    """To be added up over the workers: each term's targets, the tokens, and a hash's halves."""


def make_local_batch(
    row_at: Callable[[int], Row], places: list[range], size: int, task: Task, pin: bool
) -> LocalBatch:
    micro_batches = []
    tally = np.zeros(len(task.terms) + 3, np.int64)
    for part in places:
        rows = [row_at(place) for place in part]
        arrays, counts, tokens = task.collate(rows, size)
        tally[:-2] += [*counts, tokens]
        for place, row in zip(part, rows, strict=True):
            tally[-2:] += _hash(place, row)
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        micro_batches.append({k: t.pin_memory() for k, t in inputs.items()} if pin else inputs)
    return LocalBatch(micro_batches, torch.from_numpy(tally))


def _hash(place: int, row: Row) -> np.ndarray:
    digest = hashlib.blake2b(str(place).encode(), digest_size=8)
    for field in sorted(row):
        digest.update(field.encode() + row[field].astype("<i8", copy=False).tobytes())
    return np.frombuffer(digest.digest(), "<u4")


def batch_hash(halves: list[int]) -> str:
    return "".join(f"{half % (1 << 32):08x}" for half in halves)


def prefetch(make: Callable[[int], LocalBatch], steps: Iterable[int]) -> Iterator[LocalBatch]:
    with ThreadPoolExecutor(1, "batches") as pool:
        waiting: deque[Future[LocalBatch]] = deque()
        for step in steps:
            waiting.append(pool.submit(make, step))
            if len(waiting) > _AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
