"""Text to token ids. A special token's name in the text is plain text."""

import re
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import sentencepiece

from data_prep import storage
from data_prep.noise.base import Vocabulary
from data_prep.tokenizer import folder as files

# SentencePiece's 32-bit scores stay exact over a chunk of this length.
_CHUNK_CHARS = 8192
# No piece spans a line end or the start of a run of spaces, so a cut there changes no id.
_CUT = re.compile(r"\n|(?<=[^ ▁]) ")


class Encoder(Protocol):
    def encode(self, text: str) -> np.ndarray: ...

    def encode_with_ends(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and the offset in the text at which each token ends."""


def load_encoder(folder: str) -> Encoder:
    description = files.describe(folder)
    if description and description["encoder"] == "sentencepiece":
        return _SentencePiece(storage.read(storage.join(folder, files.PIECES)))
    return _Tokenizers(folder, files.vocabulary(folder))


class _SentencePiece:
    def __init__(self, pieces: bytes) -> None:
        self._model = sentencepiece.SentencePieceProcessor(model_proto=pieces)
        self._chars = np.array([self._chars_of(index) for index in range(len(self._model))])

    def _chars_of(self, index: int) -> int:
        piece = self._model.id_to_piece(index)
        if self._model.is_byte(index):
            return int(piece[1:-1], 16) & 0xC0 != 0x80  # a character counts at its first byte
        return len(piece)

    def encode(self, text: str) -> np.ndarray:
        parts = [self._model.encode(chunk, return_type="numpy") for chunk in _chunks(text)]
        return np.concatenate(parts, dtype=np.uint32, casting="unsafe")

    def encode_with_ends(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        ids = self.encode(text)
        return ids, self._chars[ids].cumsum()


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while cut := _CUT.search(text, start + _CHUNK_CHARS):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


class _Tokenizers:
    def __init__(self, folder: str, vocabulary: Vocabulary) -> None:
        self._pipeline = files.load_pipeline(folder)
        self._pipeline.encode_special_tokens = True
        self._special = set(vocabulary.special) - ({vocabulary.unk} - {vocabulary.eos})

    def encode(self, text: str) -> np.ndarray:
        return self.encode_with_ends(text)[0]

    def encode_with_ends(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        encoding = self._pipeline.encode(text, add_special_tokens=False)
        if self._special.isdisjoint(found := encoding.ids):
            return np.array(found, np.uint32), np.array([end for _, end in encoding.offsets], int)
        tokens = list(self._tokens(text, 0))
        ids, ends = np.array(tokens, dtype=np.int64).reshape(-1, 2).T
        return ids.astype(np.uint32), ends

    def _tokens(self, text: str, offset: int) -> Iterator[tuple[int, int]]:
        encoding = self._pipeline.encode(text, add_special_tokens=False)
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index in self._special and end - start > 1:
                # A unigram vocabulary offers its special tokens as pieces: spell this one out.
                yield from self._tokens(text[start : start + 1], offset + start)
                yield from self._tokens(text[start + 1 : end], offset + start + 1)
            else:
                yield index, offset + end
