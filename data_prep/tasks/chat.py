"""Conversations as rows: each is cut to fit, and several share a row.

A row has their tokens as `original`, says of each whether it `is_target`, and has their `starts`.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken

from data_prep.errors import InputError
from data_prep.objectives.base import Row
from data_prep.tasks.base import Example
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.chat import END, Chat, Conversation, with_template
from data_prep.tokenizer.folder import Draft, Fitted

_MOST_CHARS = 400


def for_chat(draft: Draft) -> Draft:
    """The tokenizer of a chat model. ChatML's end of turn becomes its end token, as is usual."""
    if draft.chat_template:
        return draft
    draft = with_template(draft)
    draft.pipeline.add_special_tokens([AddedToken(END, normalized=False)])
    markers = [marker for marker in draft.markers if marker != END]
    return replace(draft, roles=draft.roles | {"eos": END}, markers=markers)


class Encoded(NamedTuple):
    examples: list[Example]
    """Those that have a target within the length."""
    conversations: list[Conversation]
    cut: int
    """How many of them lost targets."""
    left_out: int
    """How many others there were."""

    @property
    def counts(self) -> dict[str, int]:
        targets = sum(int(each.is_target.sum()) for each in self.conversations)
        return {"cut": self.cut, "left_out": self.left_out, "targets": targets}


@dataclass
class ChatEncoder:
    """Fits conversations to one model."""

    draft: Draft
    seq_len: int
    skips_bad: bool = False
    """Whether a conversation that the template refuses is left out."""
    packs: bool = True
    """Whether the model can keep the conversations of one row apart."""

    def __post_init__(self) -> None:
        self.chat = Chat(self.draft)

    @property
    def tokenizer(self) -> Fitted:
        draft = self.draft
        end = draft.roles.get("eos") or str(draft.pipeline.id_to_token(self.chat.end))
        roles = dict.fromkeys(("bos", "eos"), end) | draft.roles
        fitted = tokenizers.with_roles(draft.plain(), roles, [], draft.markers)
        return fitted._replace(roles=draft.roles)

    def encode(self, examples: Sequence[Example]) -> Encoded:
        """One that is too long loses its end. An answer that is cut short gets no end of turn."""
        kept, conversations, cut = [], [], 0
        for example in examples:
            try:
                ids, is_target = self.chat.encode(example.label)
            except ValueError as error:
                if self.skips_bad:
                    continue
                raise InputError(f"{example.place}: {error}") from None
            targets = np.flatnonzero(is_target[: self.seq_len])
            if len(targets):
                length = len(ids) if len(ids) <= self.seq_len else targets[-1] + 1
                cut += bool(is_target[length:].any())
                kept.append(example)
                conversations.append(Conversation(ids[:length], is_target[:length]))
        return Encoded(kept, conversations, cut, len(examples) - len(kept))

    def check(self, encoded: Encoded, key: str) -> None:
        if not encoded.examples:
            raise InputError(
                f"{key}: no conversation has an answer within its first data.seq_len="
                f"{self.seq_len} tokens{', or suits the template' * self.skips_bad}"
            )

    def rows(self, conversations: list[Conversation]) -> list[Row]:
        groups = _packed(conversations, self.seq_len if self.packs else 0)
        return list(map(row_of, groups))

    def shown(self, conversation: Conversation) -> tuple[str, list[str]]:
        """The text that the model sees, and each stretch of its targets."""
        decode = self.draft.pipeline.decode
        stretches = groupby(zip(*conversation, strict=True), lambda token: token[1])
        targets = ([int(index) for index, _ in run] for is_target, run in stretches if is_target)
        return decode(conversation.ids.tolist(), False), [decode(ids, False) for ids in targets]

    def describe(self, encoded: Encoded) -> str:
        """The first conversation as the model sees it, and what was cut."""
        lines = []
        if encoded.examples:
            text, targets = self.shown(encoded.conversations[0])
            lines += [
                f"The model sees {encoded.examples[0].place} as {_short(text)!r}",
                f"Its targets are {_short(' … '.join(targets))!r}",
            ]
        lines.append(
            f"{encoded.cut:,} of {len(encoded.examples):,} conversations are cut to fit "
            f"data.seq_len={self.seq_len}. Left out {encoded.left_out:,} more that have no answer "
            f"within it{', or that the template refuses' * self.skips_bad}."
        )
        return "\n  ".join(lines)


def row_of(conversations: Sequence[Conversation]) -> Row:
    ids, is_target = zip(*conversations, strict=True)
    return {
        "original": np.concatenate(ids),
        "is_target": np.concatenate(is_target).astype(np.uint8),
        "starts": np.cumsum([0, *map(len, ids[:-1])]),
    }


def conversations_in(row: Row) -> list[Conversation]:
    fields = row["original"], row["is_target"].astype(bool)
    return list(map(Conversation, *(np.split(field, row["starts"][1:]) for field in fields)))


def _packed(conversations: list[Conversation], length: int) -> list[list[Conversation]]:
    """Best fit decreasing: from the longest on, each joins the fullest row that has room for it."""
    rows: list[list[Conversation]] = []
    rooms: list[tuple[int, int]] = []  # each row's free tokens and its index, in order
    for conversation in sorted(conversations, key=lambda each: -len(each.ids)):
        place = bisect.bisect_left(rooms, (len(conversation.ids), 0))
        room, index = rooms.pop(place) if place < len(rooms) else (length, len(rows))
        if index == len(rows):
            rows.append([])
        rows[index].append(conversation)
        if room > len(conversation.ids):
            bisect.insort(rooms, (room - len(conversation.ids), index))
    return rows


def _short(text: str) -> str:
    half = _MOST_CHARS // 2
    return text if len(text) <= _MOST_CHARS else f"{text[:half]} … {text[-half:]}"
