"""Finds duplicates: documents that share a hash or a MinHash band with an earlier one.

Keys go from the pieces of the corpus to buckets, and verdicts back, as two shuffles through
storage: Beam's embedded runner would hold them all in one process.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from data_prep.filters import words
from data_prep.io import ranges, storage

REASONS = ("", "exact_duplicate", "near_duplicate")
SLOTS = 1024
"""Keys are filed in so many slots, of which each bucket takes a range."""
KEYS_IN_BUCKET = 1 << 19

# Texts whose word 3-grams have a Jaccard similarity s share a band with a chance of
# 1 - (1 - s^10)^20: 99.9% at 0.89, which 2% of changed words leave, and 2% at 0.5.
_SHINGLE = 3
_BANDS = 20
_ROWS = 10
_FACTORS = (words.scrambled(np.arange(_BANDS * _ROWS, dtype=np.uint64)) | 1).astype(np.uint32)
_MIXERS = words.scrambled(np.arange(_BANDS * _ROWS, dtype=np.uint64) + 999).reshape(_BANDS, -1) | 1
_PAIR = np.dtype([("key", "<u8"), ("value", "<u8")])


def text_hash(text: str, seed: int) -> int:
    """The key of exact duplicates. It decides the holdout too, so they fall on the same side."""
    return int.from_bytes(hashlib.sha256(f"{seed}\0{text}".encode()).digest()[:8], "little")


def band_keys(hashes: np.ndarray) -> np.ndarray:
    """One key for each band of the MinHash signature of a document's word hashes."""
    if not len(hashes):
        return hashes
    shingles = words.scrambled(words.shingles(hashes, _SHINGLE)).astype(np.uint32) | 1
    least = [
        np.multiply.outer(shingles[start : start + 512], _FACTORS).min(0)
        for start in range(0, len(shingles), 512)
    ]
    signature = np.min(least, axis=0).astype(np.uint64).reshape(_BANDS, _ROWS)
    return words.scrambled((signature * _MIXERS).sum(1, dtype=np.uint64))


def _store(url: str, keys: np.ndarray, values: np.ndarray, edges: np.ndarray) -> None:
    """Write the pairs sorted by key, after a table of each edge's offset among them."""
    pairs = np.empty(len(keys), _PAIR)
    order = keys.argsort(kind="stable")
    pairs["key"] = keys[order]
    pairs["value"] = values[order]
    table = np.append(pairs["key"].searchsorted(edges), len(pairs)) * _PAIR.itemsize
    storage.write(url, (table + 8 * len(table)).astype("<u8").tobytes() + pairs.tobytes())


def _gather(urls: list[str], first: int, end: int) -> np.ndarray:
    """Read the pairs between two edges from each of the files."""

    def read(url: str) -> bytes:
        table = np.frombuffer(storage.read(url, 8 * first, 8 * end + 8), "<u8")
        return storage.read(url, int(table[0]), int(table[-1]))

    return np.frombuffer(b"".join(ranges.each(read, urls, urls[0])), _PAIR)


def store_keys(url: str, exact: np.ndarray, near: Iterable[np.ndarray]) -> None:
    """Write one piece's keys, each with its document. The last bit is set in a band's key."""
    bands = list(near)
    owners = np.repeat(np.arange(len(bands)), np.array([len(keys) for keys in bands], int))
    keys = np.concatenate([exact & ~np.uint64(1), *(keys | np.uint64(1) for keys in bands)])
    values = np.append(np.arange(len(exact)), owners).astype(np.uint64)
    _store(url, keys, values, np.arange(SLOTS, dtype=np.uint64) * np.uint64(2**64 // SLOTS))


def match(keys: list[str], bucket: int, buckets: int, url: str) -> None:
    """Find the duplicates in one bucket of all pieces' `keys`, and write them to `url`."""
    first, end = SLOTS * bucket // buckets, SLOTS * (bucket + 1) // buckets
    found = list(ranges.each(lambda each: _gather([each], first, end), keys, url))
    pieces = np.repeat(np.arange(len(keys), dtype=np.uint64), [len(pairs) for pairs in found])
    pairs = np.concatenate(found)
    documents = pieces << np.uint64(32) | pairs["value"]
    order = np.lexsort((documents, pairs["key"]))
    sorted_keys = pairs["key"][order]
    documents = documents[order]
    later = (sorted_keys[1:] == sorted_keys[:-1]) & (documents[1:] != documents[:-1])
    edges = np.arange(len(keys), dtype=np.uint64) << np.uint64(32)
    _store(url, documents[1:][later], 1 + (sorted_keys[1:][later] & np.uint64(1)), edges)


def verdicts(buckets: list[str], piece: int, documents: int) -> np.ndarray:
    """For each document of a piece, its index in `REASONS`."""
    pairs = _gather(buckets, piece, piece + 1)
    found = np.zeros(documents, np.uint8)
    for reason in (2, 1):  # an exact duplicate is a near one too
        found[pairs["key"][pairs["value"] == reason] & np.uint64(2**32 - 1)] = reason
    return found
