"""Which pieces of a vocabulary start a word."""

import re

import numpy as np
from tokenizers import Tokenizer

# Chinese and Japanese have no spaces, so there each piece is a word: also one that stands for a
# character's first byte, in SentencePiece's spelling or in byte-level BPE's.
_UNSPACED = r"[\u2e80-\u9fff]|<0xE[3-9]>"
_AFTER_SPACE = re.compile(rf"▁|{_UNSPACED}")
_AFTER_SPACE_IN_BYTES = re.compile(r"Ġ|[ã-é]")


def word_starts(tokenizer: Tokenizer, size: int) -> np.ndarray:
    pieces = [tokenizer.id_to_token(index) or "" for index in range(size)]
    prefix = getattr(tokenizer.model, "continuing_subword_prefix", None)
    if prefix:
        return np.array([not piece.startswith(prefix) for piece in pieces])
    in_bytes = sum(p.startswith("Ġ") for p in pieces) > sum(p.startswith("▁") for p in pieces)
    start = _AFTER_SPACE_IN_BYTES if in_bytes else _AFTER_SPACE
    return np.array([bool(start.match(piece)) for piece in pieces])
