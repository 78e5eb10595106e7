"""The work on one piece of the corpus: clean it, tokenize it, and note what was dropped."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from data_prep.cleaning import Cleaning, masked
from data_prep.corpus.clean_tokens import DOCUMENT, KEPT, WORD, CorpusStats
from data_prep.corpus.conversations import REFUSED, Renderer
from data_prep.corpus.dropped import Borderline, Entry
from data_prep.corpus.sentences import mark_sentences
from data_prep.filters import hashing
from data_prep.filters.base import Score
from data_prep.readers.conversations import Messages
from data_prep.tokenizer.decoder import Decoder
from data_prep.tokenizer.encoder import Encoded, Lossless, load_encoder, word_starts

SAMPLES_PER_REASON = 3
_SAMPLE_CHARS = 1000


class Document(NamedTuple):
    file: int
    line: int
    """Its line or row, within the part of the file that was read."""
    text: str
    url: str | None = None
    language: str | None = None
    ids: np.ndarray | None = None
    """Those that it was read as, unless its text has been edited since."""
    messages: Messages | None = None
    """Those of a conversation. The filters judge its text, and its ids come from these."""

    def with_text(self, text: str) -> "Document":
        return self if text == self.text else self._replace(text=text, ids=None)

    def as_sample(self, reason: str) -> Entry:
        return self._as_entry({"reason": reason})

    def as_scored(self, score: Score) -> Entry:
        return self._as_entry(score._asdict())

    def _as_entry(self, verdict: Entry) -> Entry:
        shown = {"text": self.text[:_SAMPLE_CHARS], "url": self.url, "language": self.language}
        return {"file": self.file, "line": self.line} | verdict | shown


def in_pieces(
    documents: Iterable[Document], most_chars: int, most_documents: float = math.inf
) -> Iterator[tuple[list[Document], bool]]:
    """Each piece, and whether it is the last. Its list is reused, so that only one is held."""
    held: list[Document] = []
    chars = 0
    for document in documents:
        if chars >= most_chars or len(held) == most_documents:
            yield held, False
            held.clear()
            chars = 0
        held.append(document)
        chars += len(document.text)
    yield held, True


class Cleaned(NamedTuple):
    documents: np.ndarray
    """Their hashes are of the texts as they were read, so that no edit moves one between splits."""
    tokens: np.ndarray
    keys: np.ndarray
    """The hash of each document as it is now, by which exact duplicates are found."""
    bands: list[np.ndarray]
    """Each document's MinHash keys, if near duplicates are looked for."""
    stats: CorpusStats
    samples: list[Entry]
    """The first few documents that were dropped for each reason, and the borderline ones."""
    texts: list[str]
    """Those of the `documents`."""


class Cleaner:
    """Repairs, filters and tokenizes the documents of one piece after another."""

    def __init__(self, clean: Cleaning, seed: int, tokenizer: str) -> None:
        self._data, self._seed, self.clean = clean.data, seed, clean
        self._tokenizer, self._encoder = tokenizer, load_encoder(tokenizer)
        self.decoder = self._decoder if clean.data.format == "tokens" else None
        starts = word_starts(tokenizer)
        self._marked_ids = np.arange(len(starts), dtype=np.uint32) | starts * WORD

    def __call__(self, documents: list[Document], languages: dict[int, str] | None) -> Cleaned:
        """Sentences are marked if each file's language is given."""
        kept, dropped, as_read = [], [], []
        borderline, scores = Borderline(), list[Score]()
        for document in documents:
            text, reason = self.clean(document.text, document.url, document.language, scores.append)
            cleaned = document.with_text(text)
            if document.messages and not reason:
                cleaned = cleaned._replace(ids=self._rendered(document.messages))
                reason = REFUSED if cleaned.ids is None else None
            if reason:
                dropped.append((reason, cleaned))
            else:
                kept.append(cleaned)
                as_read.append(document.text)
            while scores:
                borderline.add(document.with_text(masked(text, self._data)).as_scored(scores.pop()))

        stats, samples, counts = CorpusStats(), borderline.entries(), Counter[str]()
        lengths = self._encode([document for _, document in dropped]).lengths
        for (reason, document), length in zip(dropped, lengths.tolist(), strict=True):
            stats.add(document.file, reason, 1, length)
            counts[reason] += 1
            if counts[reason] <= SAMPLES_PER_REASON:
                # It is masked before it is cut, which could leave half an address.
                text = masked(document.text, self._data)
                samples.append(document._replace(text=text).as_sample(reason))

        texts = [document.text for document in kept]
        ids, lengths, ends = self._encode(kept)
        tokens = self._marked_ids.take(ids)
        if languages is not None:
            spelt = texts
            if any(document.messages for document in kept):  # their tokens say more than their text
                spelt = self._decoder.texts(ids, lengths.cumsum() - lengths, lengths.cumsum())
            elif isinstance(self._encoder, Lossless):
                ends = self._encoder.ends(ids)
            if ends is None:
                ends = self._decoder.ends(ids, lengths, spelt)
            mark_sentences(tokens, lengths, ends, spelt, [languages[d.file] for d in kept])
        rows, keys, bands = [], [], []
        for (file, line, text, *_), read, length in zip(
            kept, as_read, lengths.tolist(), strict=True
        ):
            stats.add(file, KEPT if length else "empty", 1, length)
            if length:  # a tokenizer may drop all of a text's characters
                key = hashing.text_hash(read, self._seed)
                rows.append((key, line, length, file))
                keys.append(key if text == read else hashing.text_hash(text, self._seed))
                if self._data.dedup == "near":
                    bands.append(hashing.band_keys(hashing.word_hashes(text)))
        stored, texts = np.array(rows, DOCUMENT), list(compress(texts, lengths))
        return Cleaned(stored, tokens, np.array(keys, "<u8"), bands, stats, samples, texts)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder.load(self._tokenizer)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._tokenizer)

    def _rendered(self, messages: Messages) -> np.ndarray | None:
        edited = [each | {"content": self.clean.edited(each["content"])} for each in messages]
        return self._renderer.ids(edited)

    def _encode(self, documents: list[Document]) -> Encoded:
        if all(document.ids is None for document in documents):
            return self._encoder.encode_many([document.text for document in documents])
        rows = [self._encoder.encode(d.text) if d.ids is None else d.ids for d in documents]
        return Encoded(np.concatenate(rows), np.array(list(map(len, rows))))
