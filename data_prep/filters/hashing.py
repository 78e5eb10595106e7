"""Hashes of words and n-grams, without case and punctuation, and the keys of duplicates."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

REASONS = ("", "exact_duplicate", "near_duplicate")

# In Chinese and Japanese, each character stands for a word.
_CHARACTERS = "\u3040-\u30ff\u3400-\u9fff"
# Thai, Lao, Burmese and Khmer have no spaces either, but a word takes several letters.
_LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_UNSPACED = _CHARACTERS + _LETTERS
_PHRASE = re.compile(f"([{_LETTERS}]+)")
# Python takes the vowel signs of India's scripts for punctuation.
_WORD = re.compile(rf"[{_CHARACTERS}]|(?:[^\W{_UNSPACED}]+|[\u0900-\u0963\u0966-\u0dff])+")
_ODD = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(1)  # several filters ask for the same document's
def word_hashes(text: str) -> np.ndarray:
    parts = [text.lower()] if text.isascii() else _PHRASE.split(text.lower())
    words = _WORD.findall(parts[0])
    for phrase, rest in zip(parts[1::2], parts[2::2], strict=True):
        words += [*_by_dictionary(phrase), *_WORD.findall(rest)]
    return scrambled(np.fromiter(map(zlib.crc32, map(str.encode, words)), np.uint64, len(words)))


def _by_dictionary(phrase: str) -> list[str]:
    from icu4py.breakers import WordBreaker

    return [word for word in WordBreaker(phrase, "und") if word[0].isalnum()]


def scrambled(values: np.ndarray) -> np.ndarray:
    """Mix the bits of each 64-bit value."""
    values = (values + np.uint64(1)) * _ODD
    values ^= values >> np.uint64(29)
    values *= _ODD
    return values ^ values >> np.uint64(32)


def ngrams(words: np.ndarray, longest: int) -> Iterator[np.ndarray]:
    """The hashes of all 1-grams, then of all 2-grams, and so on, as far as the text has any."""
    hashes = words
    for length in range(1, min(longest, len(words)) + 1):
        yield hashes
        hashes = hashes[:-1] * _ODD + words[length:]


def shingles(words: np.ndarray, length: int) -> np.ndarray:
    """The hashes of the n-grams of one length, or of the whole text if it is shorter."""
    return [words, *ngrams(words, length)][-1]


# Texts whose word 3-grams have a Jaccard similarity s share a band with a chance of
# 1 - (1 - s^10)^20: 99.9% at 0.89, which 2% of changed words leave, and 2% at 0.5.
_SHINGLE = 3
BANDS = 20
_ROWS = 10
_FACTORS = (scrambled(np.arange(BANDS * _ROWS, dtype=np.uint64)) | 1).astype(np.uint32)
_MIXERS = scrambled(np.arange(BANDS * _ROWS, dtype=np.uint64) + 999).reshape(BANDS, -1) | 1


def text_hash(text: str, seed: int) -> int:
    """The key of exact duplicates. It decides the holdout too, so they fall on the same side."""
    # A file ends in a newline, and its copy in a table does not.
    content = f"{seed}\0{text.strip()}"
    return int.from_bytes(
        hashlib.sha256(content.encode(errors="surrogatepass")).digest()[:8], "little"
    )


def band_keys(hashes: np.ndarray) -> np.ndarray:
    """One key for each band of the MinHash signature of a document's word hashes."""
    if not len(hashes):
        return hashes
    runs = scrambled(shingles(hashes, _SHINGLE)).astype(np.uint32) | 1
    least = [
        np.multiply.outer(runs[start : start + 512], _FACTORS).min(0)
        for start in range(0, len(runs), 512)
    ]
    signature = np.min(least, axis=0).astype(np.uint64).reshape(BANDS, _ROWS)
    return scrambled((signature * _MIXERS).sum(1, dtype=np.uint64))
