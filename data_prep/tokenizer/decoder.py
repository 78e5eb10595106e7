"""Token ids back to text, by a table of each id's bytes.

A corpus of ids is cleaned, held out and cut into sentences by its text, as any other corpus is.
"""

import json
import re
from typing import Self

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from data_prep.objectives.base import Vocabulary
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.published import special_tokens

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_CONTINUING = bytes(range(0x80, 0xC0))
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_FROM_LETTERS = dict(enumerate(_UNPRINTABLE, 256))
"""Byte-level BPE spells these bytes as the characters from U+0100 on, and the rest as they are."""


class Decoder:
    def __init__(self, pipeline: Tokenizer, vocabulary: Vocabulary) -> None:
        self.size = vocabulary.size
        borders = special_tokens(pipeline).keys() - {vocabulary.unk, vocabulary.mask}
        padding = vocabulary.eos if vocabulary.pad is None else vocabulary.pad  # it may be `unk`
        self.is_border = np.isin(np.arange(self.size), [vocabulary.eos, padding, *borders])
        """For each id, whether it is a start, end or padding token, and so parts documents."""
        pieces = _pieces(pipeline, self.size)
        self._pieces = pa.array(pieces, pa.large_binary())
        self._chars, self.bytes = sizes(pieces)
        """For each id, the bytes of its text. A special token has none."""
        self.bytes[list(special_tokens(pipeline))] = 0
        probe = pipeline.encode("a", add_special_tokens=False).ids
        self._adds_space = b"".join(pieces[index] for index in probe).startswith(b" ")

    @classmethod
    def load(cls, folder: str) -> Self:
        return cls(tokenizers.load_pipeline(folder), tokenizers.vocabulary(folder))

    def texts(self, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[str]:
        """The text of each of these ranges of the ids."""
        _, offsets, content = self._pieces.take(ids).buffers()
        at, view = np.frombuffer(offsets, np.int64, len(ids) + 1), memoryview(content)
        spans = zip(at[starts].tolist(), at[ends].tolist(), strict=True)
        texts = [str(view[start:end], "utf-8", "replace") for start, end in spans]
        return [text.removeprefix(" ") for text in texts] if self._adds_space else texts

    def ends(self, ids: np.ndarray, lengths: np.ndarray, texts: list[str]) -> np.ndarray:
        """The character of the joined texts at which each of their tokens ends."""
        ends = np.append(0, self._chars.take(ids).cumsum())
        surplus = ends[lengths.cumsum()] - np.cumsum([len(text) for text in texts], dtype=int)
        return ends[1:] - surplus.repeat(lengths)


def spelling(piece: str) -> bytes:
    """The bytes for which a piece of SentencePiece's stands."""
    byte = _BYTE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def sizes(pieces: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's count of characters and of bytes. A character counts at its first byte."""
    chars = [len(piece.translate(None, _CONTINUING)) for piece in pieces]
    return np.array(chars, np.int32), np.array(list(map(len, pieces)), np.int32)


def _pieces(pipeline: Tokenizer, size: int) -> list[bytes]:
    described = json.loads(pipeline.to_str())
    in_bytes = '"ByteLevel"' in json.dumps([described["pre_tokenizer"], described["decoder"]])
    model, added = described["model"], pipeline.get_added_tokens_decoder()
    inside, ending = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

    def spelt(index: int) -> bytes:
        piece = pipeline.id_to_token(index) or ""
        if index in added:
            return piece.encode()
        if inside:
            piece = piece.removeprefix(inside) if piece.startswith(inside) else f" {piece}"
        piece = piece.replace(ending, " ") if ending else piece
        if in_bytes:
            return piece.translate(_FROM_LETTERS).encode("latin-1", "replace")
        return spelling(piece)

    return list(map(spelt, range(size)))
