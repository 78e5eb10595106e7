"""Hashes of a text's words and word n-grams. Case and punctuation do not count."""

import re
import zlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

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
