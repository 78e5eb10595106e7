"""Text to token ids. A special token's name in the text is plain text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import sentencepiece

from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.chunks import encode_in_chunks
from data_prep.tokenizer.decoder import sizes, spelling
from data_prep.tokenizer.published import special_tokens

_CHUNK_CHARS = 8192
# SentencePiece's 32-bit scores stay exact over a text of this length.
_MAX_CHUNK_CHARS = 1 << 15
# No piece spans a line end or the start of a run of spaces, so a cut there changes no id.
_CUT = re.compile(r"\n|(?<=[^ ▁]) ")
# Chinese and Japanese have no spaces, so there each piece is a word: also one that stands for a
# character's first byte, in SentencePiece's spelling or in byte-level BPE's.
_UNSPACED = r"[\u2e80-\u9fff]|<0xE[3-9]>"
_AFTER_SPACE = re.compile(rf"▁|{_UNSPACED}")
_AFTER_SPACE_IN_BYTES = re.compile(r"Ġ|[ã-é]")


class Encoded(NamedTuple):
    """The tokens of several texts, end to end."""

    ids: np.ndarray
    lengths: np.ndarray
    """Each text's number of tokens."""
    ends: np.ndarray | None = None
    """The character at which each token ends, unless the ids alone tell."""


def load_encoder(folder: str) -> "Lossless | _Tokenizers":
    if tokenizers.is_lossless(folder):
        return Lossless(tokenizers.load_pieces(folder))
    return _Tokenizers(folder)


def word_starts(folder: str) -> np.ndarray:
    """For each id, whether its piece starts a word."""
    tokenizer, size = tokenizers.load_pipeline(folder), tokenizers.vocabulary(folder).size
    pieces = [tokenizer.id_to_token(index) or "" for index in range(size)]
    prefix = getattr(tokenizer.model, "continuing_subword_prefix", None)
    if prefix:
        return np.array([not piece.startswith(prefix) for piece in pieces])
    in_bytes = sum(p.startswith("Ġ") for p in pieces) > sum(p.startswith("▁") for p in pieces)
    start = _AFTER_SPACE_IN_BYTES if in_bytes else _AFTER_SPACE
    return np.array([bool(start.match(piece)) for piece in pieces])


class Lossless:
    """A SentencePiece model whose ids give the text back."""

    def __init__(self, pieces: bytes) -> None:
        self._model = sentencepiece.SentencePieceProcessor(model_proto=pieces)
        names = map(self._model.id_to_piece, range(len(self._model)))
        self._chars, self._bytes = sizes(list(map(spelling, names)))

    def encode(self, text: str) -> np.ndarray:
        parts = []
        for chunk in _chunks(text):
            if len(chunk) <= _MAX_CHUNK_CHARS:
                parts.append(self._model.encode(chunk, return_type="numpy"))
            else:  # it has no spaces to cut at
                found = encode_in_chunks(self._ids_and_ends, chunk, _MAX_CHUNK_CHARS)
                parts += [tokens[:, 0].copy() for tokens in found]
        return np.concatenate(parts, dtype=np.uint32, casting="unsafe")

    def _ids_and_ends(self, text: str) -> np.ndarray:
        ids = self._model.encode(text, return_type="numpy")
        return np.stack([ids, self.ends(ids)], axis=1)

    def encode_many(self, texts: list[str]) -> Encoded:
        """Each distinct word is encoded once: most of a text is words that came before."""
        if not any(texts):
            return Encoded(np.zeros(0, np.uint32), np.zeros(len(texts), int))
        parts = [text.replace("▁", " ").encode() for text in texts]
        content = np.frombuffer(b"".join(parts), np.uint8)
        edges = np.cumsum([0, *map(len, parts)])
        space = content == ord(" ")
        cut = np.append(content == ord("\n"), True)
        cut[1:-1] |= space[1:] > space[:-1]
        cut[edges] = True
        starts = np.flatnonzero(cut)  # [words + 1]
        words = _strings(content, starts).dictionary_encode()
        encoded = self._encode_words(words.dictionary).take(words.indices)
        offsets = _offsets(encoded) // 4
        ids = np.frombuffer(encoded.buffers()[2], np.uint32, offsets[-1])
        lengths = np.diff(offsets[starts.searchsorted(edges)])
        return Encoded(ids, lengths)

    def ends(self, ids: np.ndarray) -> np.ndarray:
        """The character at which each token ends."""
        return self._chars.take(ids).cumsum(dtype=np.int32)

    def decode_many(self, ids: np.ndarray, lengths: np.ndarray) -> list[str]:
        return [self._model.decode(part.tolist()) for part in np.split(ids, lengths.cumsum())[:-1]]

    def _encode_words(self, words: pa.Array) -> pa.Array:
        """Each word's ids as bytes. The words are encoded as one text."""
        offsets = _offsets(words)
        content = np.frombuffer(words.buffers()[2], np.uint8, offsets[-1])
        # A line end parts a word from the last one where no cut would, as at a text's start.
        first, last = content[offsets[:-1]], content[offsets[:-1] - 1]
        is_parted = (first != ord("\n")) & ((first != ord(" ")) | (last == ord(" ")))
        ids = self.encode(np.insert(content, offsets[:-1][is_parted], ord("\n")).tobytes().decode())
        added = is_parted.cumsum()
        starts = self._bytes.take(ids).cumsum().searchsorted(offsets[:-1] + added, "right")
        ids = np.delete(ids, starts[is_parted] - 1)
        return _strings(ids, 4 * np.append(starts - added, len(ids)))


def _strings(content: np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _offsets(strings: pa.Array) -> np.ndarray:
    return np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1)


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while cut := _CUT.search(text, start + _CHUNK_CHARS):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


class _Tokenizers:
    """Any pipeline of the `tokenizers` library."""

    def __init__(self, folder: str) -> None:
        vocabulary = tokenizers.vocabulary(folder)
        self._pipeline = tokenizers.load_pipeline(folder)
        self._pipeline.encode_special_tokens = True
        self._special = set(special_tokens(self._pipeline))
        if vocabulary.unk not in (None, vocabulary.eos):
            self._special.discard(vocabulary.unk)

    def encode(self, text: str) -> np.ndarray:
        return self.encode_many([text]).ids

    def encode_many(self, texts: list[str]) -> Encoded:
        parts, lengths, offset = [np.zeros((0, 2), np.int32)], [], 0
        for text in texts:
            chunks = list(encode_in_chunks(self._ids_and_ends, text))
            for tokens in chunks:
                tokens[:, 1] += offset
            parts += chunks
            lengths.append(sum(map(len, chunks)))
            offset += len(text)
        ids, ends = (np.concatenate([part[:, column] for part in parts]) for column in (0, 1))
        return Encoded(ids.view(np.uint32), np.array(lengths, int), ends)

    def _ids_and_ends(self, text: str) -> np.ndarray:
        encoding = self._pipeline.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if self._special.isdisjoint(ids):
            return np.array([ids, [end for _, end in offsets]], np.int32).T
        tokens = []
        for index, (start, end) in zip(ids, offsets, strict=True):
            if index in self._special and end - start > 1:
                # The first releases stored unigram tokenizers that offer special tokens as pieces.
                for low, high in ((start, start + 1), (start + 1, end)):
                    tokens += (self._ids_and_ends(text[low:high]) + np.array([0, low])).tolist()
            else:
                tokens.append([index, end])
        return np.array(tokens, np.int32).reshape(-1, 2)
