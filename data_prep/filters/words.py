"""A text's words and runs of words, as numbers. Case and punctuation do not count."""

import re
import zlib
from collections.abc import Iterator

import numpy as np

# Where a script has no spaces, each character stands for a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# Python takes the vowel signs of India's scripts for punctuation.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]+|[\u0900-\u0963\u0966-\u0dff])+")
_ODD = np.uint64(0x9E3779B97F4A7C15)


def word_hashes(text: str) -> np.ndarray:
    words = _WORD.findall(text.lower())
    return scrambled(np.fromiter(map(zlib.crc32, map(str.encode, words)), np.uint64, len(words)))


def scrambled(values: np.ndarray) -> np.ndarray:
    values = (values + np.uint64(1)) * _ODD
    values ^= values >> np.uint64(29)
    values *= _ODD
    return values ^ values >> np.uint64(32)


def runs(words: np.ndarray, longest: int) -> Iterator[np.ndarray]:
    """A hash for each run of 1 word, then of 2, and so on, as far as the text has any."""
    hashes = words
    for length in range(1, min(longest, len(words)) + 1):
        yield hashes
        hashes = hashes[:-1] * _ODD + words[length:]


def shingles(words: np.ndarray, length: int) -> np.ndarray:
    """Of runs of `length` words; of all words together if there are fewer."""
    return [words, *runs(words, length)][-1]
