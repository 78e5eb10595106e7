"""Encodes a long text in overlapping chunks, since tokenizers take hundreds of bytes a character.

Each chunk gives the tokens that end between two seams, and sees a margin of text beyond both. So
its ids are those of the whole text, whatever the tokenizer's rules for words and spaces.
"""

from collections.abc import Callable, Iterator

import numpy as np

CHUNK_CHARS = 1 << 18
_MARGIN_CHARS = 1 << 10
_SHIFTS = 16

Encode = Callable[[str], np.ndarray]
"""Gives a row for each token: its id, then any other offsets, and last the offset of its end."""


def encode_in_chunks(encode: Encode, text: str, size: int = CHUNK_CHARS) -> Iterator[np.ndarray]:
    """The rows of `encode(text)`, from calls on at most `size` characters."""

    def tokens_of(start: int, end: int) -> np.ndarray:
        tokens = encode(text[start:end])
        tokens[:, 1:] += start
        return tokens

    start, seam = 0, -1
    tokens = tokens_of(0, size)
    while start + size < len(text):
        ends = tokens[:, -1]
        limit = start + size - _MARGIN_CHARS
        found = _seam(text, ends[(ends > start + size // 2) & (ends <= limit)])
        earlier, seam = seam, found or limit
        starts = [*range(seam - _MARGIN_CHARS, seam - _MARGIN_CHARS + _SHIFTS), seam]
        if not found and np.count_nonzero(ends > limit) > _MARGIN_CHARS:
            # The bytes of a run of unknown characters all claim its end. Such a run can be cut.
            tokens, starts = tokens_of(start, seam), [seam]
        yield tokens[(tokens[:, -1] > earlier) & (tokens[:, -1] <= seam)]
        # In a repeated pattern, the tokens depend on where the text starts. Shift it until they
        # meet the seam again, and if they never do, start at the seam itself.
        for start in starts:
            tokens = tokens_of(start, start + size)
            if not found or seam in tokens[:, -1]:
                break
    yield tokens[tokens[:, -1] > seam]


def _seam(text: str, ends: np.ndarray) -> int | None:
    """The last of these ends of tokens that also ends a word; else the last, if there is any."""
    for end in ends[::-1].tolist():
        if text[end].isspace() and not text[end - 1].isspace():
            return end
    return int(ends[-1]) if len(ends) else None
