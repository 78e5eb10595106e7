"""Conversations as token ids, by a model's chat template, and which of them the assistant wrote."""

import json
import re
import uuid
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from data_prep.errors import InputError
from data_prep.readers.conversations import ASSISTANT, USER, Messages
from data_prep.tokenizer import published
from data_prep.tokenizer.folder import Draft

START, END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_REASONING = ("<think>", "</think>")
"""The assistant writes these itself, so in its turns they are the tokenizer's own tokens."""
_QUESTION = {"role": USER, "content": "?"}


class Conversation(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray
    """True for the assistant's tokens, and for the token that ends each of its turns."""


def with_template(draft: Draft) -> Draft:
    """The tokenizer as it is if it has a chat template, and else with ChatML and its two tokens."""
    if draft.chat_template:
        return draft
    pipeline = draft.plain()
    new = [token for token in (START, END) if token not in [*draft.markers, *draft.roles.values()]]
    pipeline.add_special_tokens([AddedToken(token, normalized=False) for token in new])
    template = "{{ bos_token }}" + CHATML if draft.start else CHATML
    return replace(draft, pipeline=pipeline, markers=draft.markers + new, chat_template=template)


class Chat:
    """Gives the ids of `apply_chat_template`, except that a marker typed in a message is text.

    For that, the template's own markers are renamed before the text is encoded. The new names are
    random, so that no message holds one, and they have no effect on the ids.
    """

    def __init__(self, draft: Draft) -> None:
        assert draft.chat_template
        self._template = draft.chat_template
        self._variables = {f"{role}_token": token for role, token in draft.roles.items()}
        self._variables |= draft.other_roles
        self._key = uuid.uuid4().hex
        self._blank = {"role": ASSISTANT, "content": f"{self._key}!"}
        try:
            written = self._template + self._rendered([_QUESTION, self._blank], False)
        except ValueError as error:
            raise InputError(str(error)) from None
        named = {*draft.markers, *self._variables.values()}
        markers = {
            index: token
            for index, token in draft.pipeline.get_added_tokens_decoder().items()
            if token.content.strip()
            and (token.special or token.content in named or token.content in written)
        }
        self._ids = {token.content: index for index, token in markers.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._spelling = {str(index): token.content for index, token in markers.items()}
        self._typed = re.compile(rf"{self._key}=(\d+);")
        self._closing = re.compile(rf"\s*\[{self._key}:(\d+)\]")
        self._pipeline, self._true_id = self._renaming(draft, markers)

        eos = draft.pipeline.token_to_id(draft.roles.get("eos", ""))
        self.end = self._end_of_turn(eos)
        """The id with which the assistant ends its answer."""
        self.stops = list(dict.fromkeys([self.end, self.end if eos is None else eos]))
        """The ids at which generation stops."""

    @property
    def markers_of_turns(self) -> list[int]:
        """The ids of those that the template puts around a question and its answer."""
        text = self._text([_QUESTION, self._blank])
        return sorted({self.end, *map(int, self._closing.findall(text))})

    def encode(self, messages: Messages) -> Conversation:
        """Raises `ValueError` if the template refuses the conversation."""
        text = self._text(messages)
        turns = (n for n, message in enumerate(messages) if message["role"] == ASSISTANT)
        spans = [span for turn in turns if (span := self._answer(text, messages, turn))]
        if not spans:
            raise ValueError("the chat template leaves out what the assistant says")
        start, end = spans[-1]
        if messages[-1]["role"] == ASSISTANT and not text[:end].endswith(self._name(self.end)):
            # The template ends it with words of its own, or leaves it open.
            tail, marker, rest = text[end:].partition(self._name(self.end))
            ended = text[:end] + (tail if marker else tail.rstrip()) + self._name(self.end)
            text, spans[-1] = ended + rest, (start, len(ended))
        encoding = self._pipeline.encode(text, add_special_tokens=False)
        firsts, lasts = np.array(encoding.offsets).T
        is_target = np.any([(lasts > start) & (firsts < end) for start, end in spans], 0)
        is_target[0] = False  # nothing predicts it
        return Conversation(self._true_id[encoding.ids], is_target)

    def prompt(self, messages: Messages) -> list[int]:
        """The ids after which the assistant's next answer begins."""
        encoding = self._pipeline.encode(self._text(messages, True), add_special_tokens=False)
        return self._true_id[encoding.ids].tolist()

    def _answer(self, text: str, messages: Messages, turn: int) -> tuple[int, int] | None:
        """The characters of one of the assistant's turns, with the marker that ends it.

        They are what changes with its content. So it does not matter whether the template marks
        them, trims them, or writes a turn otherwise once another follows it.
        """
        other = self._text([*messages[:turn], self._blank, *messages[turn + 1 :]])
        before, found, after = other.partition(self._blank["content"])
        if not found:
            return None
        start = _shared(text, before)
        end = len(text) - _shared(text[start:][::-1], after[::-1])
        # The model must also write what stands between its prompt and its content.
        prompt = self._text(messages[:turn], True) if turn else ""
        if prompt and text[:start].startswith(prompt):
            start = len(prompt)
        closing = self._closing.match(text, end)
        return start, closing.end() if closing else end

    def _end_of_turn(self, eos: int | None) -> int:
        """The marker after the last answer, or else that which begins the user's next turn."""
        for following, find in (([], self._closing.search), ([_QUESTION], self._closing.match)):
            text = self._text([_QUESTION, self._blank, *following])
            if closing := find(text.partition(self._blank["content"])[2]):
                return int(closing[1])
        if eos is None:
            raise InputError("the chat template ends no turn, and the tokenizer has no end token")
        return eos

    def _name(self, index: int) -> str:
        return f"[{self._key}:{index}]"

    def _text(self, messages: Messages, asks: bool = False) -> str:
        """The conversation as the template writes it, with the template's markers renamed."""
        text = self._rendered(list(map(self._escaped, messages)), asks)
        text = self._marker.sub(lambda found: self._name(self._ids[found[0]]), text)
        return self._typed.sub(lambda found: self._spelling[found[1]], text)

    def _escaped(self, message: dict[str, str]) -> dict[str, str]:
        def escape(found: re.Match[str]) -> str:
            is_own = message["role"] == ASSISTANT and found[0] in _REASONING
            return found[0] if is_own else f"{self._key}={self._ids[found[0]]};"

        return message | {"content": self._marker.sub(escape, message["content"])}

    def _rendered(self, messages: Messages, asks: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # in a sandbox

        options = {"chat_template": self._template, "add_generation_prompt": asks}
        try:
            return render_jinja_template([messages], **options, **self._variables)[0][0]
        except Exception as error:  # a template can raise any
            raise ValueError(f"the model's chat template fails: {error}") from None

    def _renaming(
        self, draft: Draft, markers: dict[int, AddedToken]
    ) -> tuple[Tokenizer, np.ndarray]:
        """A pipeline that knows the markers only by their new names, and its ids' true ones."""
        described = json.loads(draft.plain().to_str()) | {"post_processor": None}
        for token in described["added_tokens"]:
            token["special"] = token["id"] in markers
        pipeline = Tokenizer.from_str(json.dumps(described))
        published.keep_typed_as_text(pipeline)
        pipeline.encode_special_tokens = True
        pipeline.add_tokens(
            [
                AddedToken(self._name(n), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for n, t in markers.items()
            ]
        )
        known = pipeline.get_vocab()
        true_id = np.arange(max(known.values()) + 1, dtype=np.int32)
        true_id[[known[self._name(index)] for index in markers]] = list(markers)
        return pipeline, true_id


def _shared(first: str, second: str) -> int:
    """The number of characters with which both texts begin."""
    if first.startswith(second):
        return len(second)
    return len(commonprefix([first, second]))  # noqa: RUF071
