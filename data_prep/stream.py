"""The tokenized corpus as one stream a split, kept in files and read by position.

A file is raw little-endian uint32, with an end token after each document. The top bit marks a
token that starts a sentence, and the next one a token that starts a word.
"""

import bisect
import hashlib
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from data_prep import ranges, storage
from data_prep.noise.base import Window
from data_prep.sentences import sentence_starts
from data_prep.tokenizer.encoder import Encoder

SPLITS = ("train", "valid")
_DTYPE = np.dtype("<u4")
_SENTENCE = np.uint32(1 << 31)
_WORD = np.uint32(1 << 30)


def is_held_out(text: str, share: float, seed: int) -> bool:
    """Decided by the text alone, so that copies of a document fall on the same side."""
    digest = hashlib.sha256(f"{seed}\0{text}".encode()).digest()
    return int.from_bytes(digest[:8], "little") < share * 2**64


def encode_document(
    text: str, encoder: Encoder, word_starts: np.ndarray, language: str | None
) -> np.ndarray:
    """A document's marked tokens. Sentences are marked only if a `language` is given."""
    if language is None:
        tokens = encoder.encode(text)
        return tokens | word_starts[tokens] * _WORD
    tokens, ends = encoder.encode_with_ends(text)
    tokens |= word_starts[tokens] * _WORD
    first = np.append(0, ends.searchsorted(sentence_starts(text, language), side="right"))
    tokens[first[first < len(tokens)]] |= _SENTENCE
    return tokens


def sentence_lengths(tokens: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(tokens >= _SENTENCE), append=len(tokens))


def write_streams(
    documents: Iterable[tuple[str, np.ndarray]], eos: int, urls: dict[str, str]
) -> dict[str, dict[str, int]]:
    """Write (split, tokens) pairs to each split's file, and count what is in it."""
    counts = {split: {"documents": 0, "sentences": 0, "tokens": 0} for split in SPLITS}
    end = np.array([eos], _DTYPE).tobytes()
    with ExitStack() as stack:
        paths = {split: stack.enter_context(storage.writing(urls[split])) for split in SPLITS}
        files = {split: stack.enter_context(open(paths[split], "wb")) for split in SPLITS}
        for split, tokens in documents:
            files[split].write(tokens.astype(_DTYPE, copy=False).tobytes() + end)
            counts[split]["documents"] += 1
            counts[split]["sentences"] += int((tokens >= _SENTENCE).sum())
            counts[split]["tokens"] += len(tokens)
    return counts


class Extent(NamedTuple):
    url: str
    start: int
    length: int


class Stream:
    """Parts of files, end to end."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self.extents = [extent for extent in extents if extent.length]
        self._offsets = [0, *accumulate(extent.length for extent in self.extents)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def part(self, start: int, end: int) -> "Stream":
        first = bisect.bisect_right(self._offsets, start) - 1
        last = min(bisect.bisect_left(self._offsets, end), len(self.extents))
        extents = []
        for extent, offset in zip(self.extents[first:last], self._offsets[first:last], strict=True):
            low, high = max(start - offset, 0), min(end - offset, extent.length)
            extents.append(Extent(extent.url, extent.start + low, high - low))
        return Stream(extents)


def read_tokens(stream: Stream, start: int, end: int) -> Window:
    width = _DTYPE.itemsize
    chunks = [
        ranges.read(url, first * width, (first + length) * width)
        for url, first, length in stream.part(start, end).extents
    ]
    values = np.frombuffer(b"".join(chunks), _DTYPE)
    return Window((values % _WORD).astype(np.int32), values >= _SENTENCE, values & _WORD > 0)
