"""A classifier of how much a text is like some examples: naive Bayes over hashed runs of bytes.

Bytes need no words, so it takes any language. The corpus stands in for the unwanted texts, though
it holds wanted ones too. So the classifier is learnt several times, and each time more of the
passages that it scores highest join the examples.
"""

from collections.abc import Iterator, Sequence

import numpy as np

PASSAGE_CHARS = 1000
NAME = "likeness"
UNLIKE = "not_like_the_examples"

_RUNS = (2, 4, 6)
_BITS = 20
_ODD = np.uint64(0x9E3779B97F4A7C15)
_GAP = b"\n" * (max(_RUNS) - 1)
"""It stands before and after each text, so that no run reaches into another."""
_BATCH_BYTES = 1 << 16
_ROUNDS = (0.25, 0.5, 0.75, 1)
"""The part of the wanted share that has joined the examples after each."""
_NEAR_MISSES = (1.25, 3)
"""The passages that rank between these multiples of the wanted share."""
_NEAR_MISS_WEIGHT = 3
"""Theirs, over that of all unwanted ones. Else it learns only what sets off the least similar."""
_SMOOTHING = 0.15


def learn(examples: Sequence[str], sample: Sequence[str], share: float) -> np.ndarray:
    """The weights that tell `examples` from a corpus's `sample`, of which `share` is wanted."""
    given, halves = _counts(examples), (sample[::2], sample[1::2])
    totals = [_counts(half) for half in halves]
    joined, rest = [np.zeros_like(given) for _ in halves], list(totals)
    for part in _ROUNDS:
        # Each half is judged by the other, or a passage's rare runs would vouch for it.
        for own, other in ((0, 1), (1, 0)):
            found = scores(_log_ratios(given + joined[other], rest[other]), halves[own])
            ranked = [halves[own][n] for n in best(found, 1)]
            taken, low, high = (wanted(len(ranked), n * share) for n in (part, *_NEAR_MISSES))
            joined[own], near = _counts(ranked[:taken]), ranked[low:high]
            weight = _NEAR_MISS_WEIGHT * (len(ranked) - taken) / max(1, len(near))
            rest[own] = totals[own] - joined[own] + weight * _counts(near)
    return _log_ratios(given + joined[0] + joined[1], rest[0] + rest[1])


def best(found: np.ndarray, share: float) -> np.ndarray:
    """The indexes of that share of the scores, from the highest down."""
    return np.argsort(-found, kind="stable")[: wanted(len(found), share)]


def wanted(documents: int, share: float) -> int:
    return min(documents, max(1, round(share * documents)))


def scores(weights: np.ndarray, texts: Sequence[str]) -> np.ndarray:
    """Each text's evidence, over the root of its length. No other text sways it."""
    sums, lengths = np.zeros(len(texts)), np.zeros(len(texts))
    for owners, starts, runs in _batches(texts):
        found = sum(weights.take(buckets) for buckets in runs)
        np.add.at(sums, owners, np.add.reduceat(found, starts))
        np.add.at(lengths, owners, np.diff(starts, append=len(runs[0])))
    return sums / np.sqrt(lengths)


def _log_ratios(liked: np.ndarray, rest: np.ndarray) -> np.ndarray:
    totals = [max(1, counts.sum()) for counts in (liked, rest)]
    liked, rest = liked * (min(totals) / totals[0]), rest * (min(totals) / totals[1])
    return np.log((liked + _SMOOTHING) / (rest + _SMOOTHING)).astype("<f4")


def _counts(texts: Sequence[str]) -> np.ndarray:
    counts = np.zeros(1 << _BITS)
    for _, _, runs in _batches(texts):
        for buckets in runs:
            np.add.at(counts, buckets, 1.0)
    return counts


def _batches(texts: Sequence[str]) -> Iterator[tuple[list[int], np.ndarray, list[np.ndarray]]]:
    """Some texts' numbers, where each starts, and the bucket of each run, for each length.

    A batch is small enough for the processor's cache, so a long text is cut.
    """
    owners, parts, size = list[int](), list[bytes](), 0
    for number, text in enumerate(texts):
        content = text.replace("\n", " ").encode(errors="replace")
        for start in range(0, len(content) or 1, _BATCH_BYTES):
            if size >= _BATCH_BYTES:
                yield owners, *_runs(parts)
                owners, parts, size = [], [], 0
            owners.append(number)
            parts.append(content[start : start + _BATCH_BYTES])
            size += len(parts[-1])
    if parts:
        yield owners, *_runs(parts)


def _runs(parts: list[bytes]) -> tuple[np.ndarray, list[np.ndarray]]:
    *starts, size = np.cumsum([0, *(len(_GAP) + len(part) for part in parts)])
    content = _GAP.join([b"", *parts, bytes(8)])
    ahead = np.ndarray(size, "<u8", content, strides=(1,)).copy()  # the 8 bytes from each on
    runs = ((ahead & np.uint64(256**n - 1)) + np.uint64(n << 56) for n in _RUNS)
    return np.array(starts), [(run * _ODD >> np.uint64(64 - _BITS)).view(np.int64) for run in runs]
