"""Examples as rows of token ids. What does not fit is cut, or spread over several rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from data_prep.errors import InputError
from data_prep.objectives.base import Row, Vocabulary
from data_prep.tasks.fields import Example
from data_prep.tasks.labels import Labels
from data_prep.tasks.layout import Joined, Layout
from data_prep.tasks.settings import TaskSettings

_BATCH = 1024
_LEAST_ROOM = 4


class Part(NamedTuple):
    """One row of an example."""

    example: int
    row: Row
    start: int = 0
    """For `qa`: where the passage starts in the row."""
    offsets: Sequence[tuple[int, int]] = ()
    """For `qa`: the characters of each of its tokens there."""


@dataclass
class Encoder:
    task: TaskSettings
    seq_len: int
    layout: Layout
    vocabulary: Vocabulary
    one_stack: bool
    """Whether a target follows its source in the same sequence."""
    reads_at_end: bool
    """Whether it is a row's last token that has seen all of it, and not its first."""
    source: Layout | None = None
    """A source encoder's own."""
    starts_target: bool = True
    """Whether a target has a start token."""
    cut: set[int] = field(default_factory=set)
    """The examples that have lost tokens."""

    @property
    def target_len(self) -> int:
        return self.task.longest_target(self.seq_len, self.one_stack)

    def null_place(self, row: Row) -> int:
        """What an answer points at when the row holds none."""
        return (len(row["original"]) - 1) * self.reads_at_end

    def parts(self, examples: Sequence[Example], labels: Labels | None) -> Iterator[Part]:
        """With `labels`, each row has its `target`."""
        self.cut.clear()
        make = getattr(self, f"_{self.task.name}")
        for first in range(0, len(examples), _BATCH):
            batch = examples[first : first + _BATCH]
            texts = (self.source or self.layout).encode([example.text for example in batch])
            seconds = self.layout.encode([example.second or "" for example in batch])
            for number, (example, text, second) in enumerate(
                zip(batch, texts, seconds, strict=True), first
            ):
                yield from make(number, example, text, second.ids, labels)

    def _room(self, texts: int, taken: int = 0) -> int:
        if (
            room := self.seq_len - taken - (self.source or self.layout).specials(texts)
        ) < _LEAST_ROOM:
            raise InputError(f"data.seq_len={self.seq_len} leaves no room for text. Raise it.")
        return room

    def _first(self, number: int, ids: list[int], most: int) -> list[int]:
        if len(ids) > most:
            self.cut.add(number)
        return ids[:most]

    def _classify(
        self,
        number: int,
        example: Example,
        text: Encoding,
        second: list[int],
        labels: Labels | None,
    ) -> Iterator[Part]:
        if example.second is None:
            texts = [self._first(number, text.ids, self._room(1))]
        else:  # the longer one is cut first
            room = self._room(2)
            half = (room + (len(text.ids) > len(second))) // 2
            first = self._first(number, text.ids, max(half, room - len(second)))
            texts = [first, self._first(number, second, room - len(first))]
        if not len((row := _row(self.layout.join(*texts)))["original"]):
            row = _row(self.layout.join([self.vocabulary.eos]))
        if labels:  # shards hold whole numbers, so a float is stored as its bits
            target = labels.of(example)
            row["target"] = target.view(np.uint32) if target.dtype == np.float32 else target
        yield Part(number, row)

    def _tag(
        self, number: int, example: Example, text: Encoding, _: list[int], labels: Labels | None
    ) -> Iterator[Part]:
        """Each word's first token carries its tag. A long sentence takes several rows."""
        ids, room = text.ids or [self.vocabulary.eos], self._room(1)
        starts = np.cumsum([0, *(len(word) + 1 for word in example.words[:-1])])
        firsts = np.minimum(_token_at(text, starts), len(ids) - 1)
        tags = labels.of(example) if labels else None
        for low in range(0, len(ids), room):
            if (inside := (firsts >= low) & (firsts < low + room)).any():
                joined = self.layout.join(ids[low : low + room])
                row = _row(joined) | {"places": firsts[inside] - low + joined.starts[0]}
                yield Part(number, row if tags is None else row | {"target": tags[inside]})

    def _qa(
        self,
        number: int,
        example: Example,
        text: Encoding,
        question: list[int],
        labels: Labels | None,
    ) -> Iterator[Part]:
        question = self._first(number, question, self._room(2) // 2)
        ids, offsets, room = text.ids, text.offsets, self._room(2) - len(question)
        answer = _answer(example, text) if labels and example.label else None
        shared = min(self.task.stride, room // 2)
        for low in range(0, max(1, len(ids) - shared), room - shared):
            joined = self.layout.join(question, ids[low : low + room])
            row, start = _row(joined), joined.starts[1]
            if answer is not None and low <= answer[0] and answer[1] < low + room:
                row["target"] = answer - low + start
            else:
                row["target"] = np.array([self.null_place(row)] * 2)
            yield Part(number, row, start, () if labels else offsets[low : low + room])

    def _choice(
        self, number: int, example: Example, text: Encoding, question: list[int], _: Labels | None
    ) -> Iterator[Part]:
        """All options see the same part of the passage."""
        asked = [f"{example.second} {o}" if example.text else o for o in example.options]
        options = [each.ids for each in self.layout.encode(asked)]
        room = self._room(2) - max(map(len, options))
        if room < (1 if example.text else len(question)):
            raise InputError(
                f"{example.place}: its question and an option are too long for "
                f"data.seq_len={self.seq_len}, and are never cut. Raise that, or shorten them."
            )
        first = self._first(number, text.ids, room) if example.text else question
        joined = [self.layout.join(first, option) for option in options]
        row = {
            "original": np.concatenate([each.ids for each in joined]),
            "segments": np.concatenate([each.segments for each in joined]),
            "lengths": np.array([len(each.ids) for each in joined]),
        }
        yield Part(number, row | {"target": np.array([example.label or 0])})

    def _summarize(
        self, number: int, example: Example, text: Encoding, _: list[int], labels: Labels | None
    ) -> Iterator[Part]:
        source = self._first(number, text.ids, self._room(1, self.target_len * self.one_stack))
        row = {"original": (self.source or self.layout).join(source).ids}
        if labels:
            start = [self.vocabulary.bos] * self.starts_target
            [target] = self.layout.encode([example.label])
            kept = self._first(number, target.ids, self.target_len - len(start) - 1)
            row["target"] = np.array([*start, *kept, self.vocabulary.eos], np.int32)
        yield Part(number, row)

    _translate = _summarize


def _row(joined: Joined) -> Row:
    return {"original": joined.ids, "segments": joined.segments}


def _token_at(text: Encoding, characters: np.ndarray, last: bool = False) -> np.ndarray:
    """The first token that holds each character, or the `last`: a rare one takes several."""
    starts, ends = np.array(text.offsets, int).reshape(-1, 2).T
    return (
        starts.searchsorted(characters, "right") - 1
        if last
        else ends.searchsorted(characters, "right")
    )


def _answer(example: Example, text: Encoding) -> np.ndarray:
    """The first and last token of its first answer, where that stands nearest to its start."""
    answer, start = example.label[0][0].strip(), example.label[0][1]
    found = [example.text.find(answer, start), example.text.rfind(answer, 0, start + len(answer))]
    if not answer or max(found) < 0:
        raise InputError(f"{example.place}: the answer {answer[:40]!r} is not in its passage")
    start = min((place for place in found if place >= 0), key=lambda place: abs(place - start))
    last = _token_at(text, np.array(start + len(answer) - 1), last=True)
    return np.array([min(_token_at(text, np.array(start)), last), last]).clip(0)
