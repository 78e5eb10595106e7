"""What an objective is: a pure function from a window of the corpus to a row."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.random import Generator

from data_prep import seeds
from data_prep.objectives import blocks
from data_prep.settings import DataSettings, Settings
from data_prep.streams import batched

Row = dict[str, np.ndarray]
"""One example: named sequences of numbers without padding. `original` is the clean text."""

IGNORED = -100
"""A target where nothing is predicted."""

_BLOCK_WINDOWS = 128


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's size and special ids. Its field names are a stored format."""

    size: int
    special: tuple[int, ...]
    eos: int
    bos: int
    pad: int | None = None
    unk: int | None = None
    mask: int | None = None
    tags: tuple[int, ...] = ()
    """The ids of the objective's `tags`."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Vocabulary":
        tuples: dict[str, Any] = {k: tuple(v) for k, v in stored.items() if isinstance(v, list)}
        return cls(**stored | tuples)

    @property
    def decoder_start(self) -> int:
        return (*self.tags, self.eos)[0]

    @cached_property
    def is_plain(self) -> np.ndarray:
        """For each id, whether it is text and not a special token."""
        return ~np.isin(np.arange(self.size), self.special)

    @cached_property
    def plain(self) -> np.ndarray:
        return np.flatnonzero(self.is_plain)


class Window(NamedTuple):
    """Consecutive tokens of the corpus, in which an end token follows each document."""

    tokens: np.ndarray
    starts_sentence: np.ndarray
    starts_word: np.ndarray
    source: int = 0
    """Which entry of `data.input` it is from, where the objective cuts its own windows."""
    other: "Window | None" = None
    """A window of another document, where the objective asks for one."""

    def part(self, span: slice) -> "Window":
        tokens, starts_sentence, starts_word, source, _ = self
        return Window(tokens[span], starts_sentence[span], starts_word[span], source)

    def to_row(self) -> Row:
        """As it is stored for an objective that makes its noise in the loader."""
        marks = self.starts_sentence + 2 * self.starts_word
        row = {"original": self.tokens, "marks": marks, "source": np.array([self.source])}
        if self.other:
            marks = self.other.starts_sentence + 2 * self.other.starts_word
            row |= {"other": self.other.tokens, "other_marks": marks}
        return row

    @classmethod
    def from_row(cls, row: Row) -> Self:
        def marked(ids: str, marks: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            return row[ids], row[marks] & 1 > 0, row[marks] & 2 > 0

        other = cls(*marked("other", "other_marks")) if "other" in row else None
        return cls(*marked("original", "marks"), int(row["source"][0]), other)


class Spans(NamedTuple):
    """Where sentences or windows lie in a file of documents."""

    starts: np.ndarray
    ends: np.ndarray
    documents: np.ndarray
    """The number of the document in which each starts."""


class Objective(Settings):
    """An objective's recipe keys and its noise."""

    loss: ClassVar[str]
    """The name of its loss in `training/tasks/pretrain.py`."""
    needs: ClassVar[tuple[str, ...]] = ("eos",)
    """The special tokens that it uses."""
    wraps: ClassVar[bool] = False
    """Whether a sequence stands between a start and an end token."""
    closes: ClassVar[bool] = False
    """Whether it has the end token alone."""
    opens: ClassVar[bool] = False
    """Whether a document begins with a start token, if the tokenizer begins texts with one."""
    pairs: ClassVar[bool] = False
    """Whether a sequence is two segments, with a `label` to predict of them."""
    wants_other: ClassVar[bool] = False
    """Whether a row needs a second window, from another document."""
    noisy: ClassVar[bool] = True
    """Whether a row depends on the generator."""
    sentinels: ClassVar[Sequence[str]] = ()
    """Special tokens that each stand for a span of text."""

    name: str
    online: bool = False
    """Store one clean copy and make new noise in the loader, for every pass."""

    @property
    def uses_sentences(self) -> bool:
        return False

    @property
    def noises_blocks(self) -> bool:
        """Whether `block` is faster than `row` with a generator each, and so makes the shards."""
        return not self.noisy

    @property
    def predicted(self) -> float:
        """The share of tokens that are targets."""
        return 1

    @property
    def language_tags(self) -> list[str]:
        """A special token for each entry of `data.input`, or none."""
        return []

    @property
    def tags(self) -> list[str]:
        """All special tokens that it adds to the tokenizer. The first starts a decoder."""
        return self.language_tags

    def for_scoring(self) -> Self:
        """The objective whose noise held-out text gets."""
        return self

    def opening(self, vocabulary: Vocabulary) -> list[int]:
        """The tokens before each document of the stream. The last one's end token may serve."""
        return [vocabulary.bos] if self.opens and vocabulary.bos != vocabulary.eos else []

    def stored_copies(self, data: DataSettings) -> int:
        """How many copies of the corpus the shards hold."""
        return 1 if self.online else data.noised_copies

    def language(self, source: int, default: str) -> str:
        """The language in which to split the sentences of an entry of `data.input`."""
        return default

    def check(self, documents: int, sentences: int) -> None:
        """Refuse a corpus that this objective cannot learn from."""

    def window(self, seq_len: int) -> tuple[int, int]:
        """The greatest length of a window, and the distance from one to the next."""
        length = seq_len - 2 * self.wraps - self.pairs  # which leaves room for special tokens
        return length, length

    def widths(self, seq_len: int) -> dict[str, int]:
        """The greatest length of each sequence of a row."""
        return {"original": seq_len, "input": seq_len}

    def stored_widths(self, seq_len: int) -> dict[str, int]:
        if not self.online:
            return self.widths(seq_len)
        fields = ["original", "marks", *(["other", "other_marks"] if self.wants_other else [])]
        return dict.fromkeys(fields, self.window(seq_len)[0]) | {"source": 1}

    def stored_rows(
        self, numbered: Iterable[tuple[int, Window]], vocabulary: Vocabulary, *key: int | str
    ) -> Iterator[Row]:
        """A shard's rows. Noise is keyed by a window's number, or by that of a block's first."""
        for batch in batched(numbered, _BLOCK_WINDOWS):
            numbers, windows = zip(*batch, strict=True)
            if self.online:
                yield from map(Window.to_row, windows)
            elif self.noises_blocks:
                yield from self.block(windows, vocabulary, seeds.generator(*key, numbers[0]))
            else:  # generators are made in batches so that their code stays in the CPU's cache
                rngs = [seeds.generator(*key, number) for number in numbers]
                yield from map(self.row, windows, repeat(vocabulary), rngs)

    @abstractmethod
    def row(self, window: Window, vocabulary: Vocabulary, rng: Generator) -> Row: ...

    def block(self, windows: Sequence[Window], vocabulary: Vocabulary, rng: Generator) -> list[Row]:
        """The rows of several windows, from the same distribution as `row`."""
        return [self.row(window, vocabulary, rng) for window in windows]

    @abstractmethod
    def input_and_target(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        """What the model is given, and what it must produce."""

    @staticmethod
    def target_at(row: Row, positions: str) -> np.ndarray:
        """The target that has the original's tokens only at the positions in this field."""
        target = np.full(len(row["original"]), IGNORED)
        target[row[positions]] = row["original"][row[positions]]
        return target

    def decoder_start(self, row: Row, vocabulary: Vocabulary) -> tuple[int, int]:
        """A decoder's first token, and its position."""
        return vocabulary.decoder_start, 0


class CutAtSentences(Objective):
    """An objective whose windows end where sentences do, not at fixed distances."""

    wraps: ClassVar[bool] = True

    @property
    def uses_sentences(self) -> bool:
        return True

    def fill(self, max_length: int, rng: Generator) -> int:
        """The length up to which the next window takes further sentences."""
        return max_length

    def cuts(self, sentences: Spans, max_length: int, rng: Generator) -> Spans:
        """Windows of as many whole sentences as fit. Only a pair's stays within its document."""
        starts, ends, documents = _shortened(sentences, max_length)
        scopes = documents if self.pairs else np.zeros_like(documents)
        stops = np.bincount(scopes).cumsum()[scopes].data
        lows, highs, edges = starts.data, ends.data, [0]  # whose items are read as plain numbers
        while (first := edges[-1]) < len(lows):
            limit = lows[first] + self.fill(max_length, rng)
            edges.append(bisect_right(highs, limit, first + 1, stops[first]))
        firsts, lasts = np.array(edges[:-1]), np.array(edges[1:]) - 1
        kept = ends[lasts] - starts[firsts] > self.pairs  # a lone token makes no pair
        return Spans(starts[firsts[kept]], ends[lasts[kept]], documents[firsts[kept]])


def _shortened(sentences: Spans, max_length: int) -> Spans:
    """The sentences, with each one above `max_length` in even parts."""
    starts, ends, documents = sentences
    counts = -((starts - ends) // max_length)
    own, part = blocks.owners(counts), blocks.ranks(counts)
    first, length, count = starts[own], (ends - starts)[own], counts[own]
    low, high = (first + edge * length // count for edge in (part, part + 1))
    return Spans(low, high, documents[own])


def wrapped(vocabulary: Vocabulary, *parts: np.ndarray) -> np.ndarray:
    """A start token, and each part with an end token after it."""
    result = np.empty(1 + len(parts) + sum(map(len, parts)), np.int64)
    result[0] = vocabulary.bos
    end = 0
    for part in parts:
        start = end + 1
        end = start + len(part)
        result[start:end] = part
        result[end] = vocabulary.eos
    return result
