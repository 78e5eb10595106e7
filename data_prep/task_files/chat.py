"""`chat`: a record holds a list of turns, or an instruction with its response."""

from typing import Any

from data_prep.readers import conversations
from data_prep.readers.conversations import ANSWERS, ASSISTANT, CONTEXTS, PROMPTS, SYSTEMS, TURNS
from data_prep.task_files.base import Reader, Values
from data_prep.task_files.fields import Fields, get, is_blank, parsed
from data_prep.tasks.base import Example, Head

_GREETING_CHARS = 12
"""Unrelated conversations may begin with the same turn, if it is no longer than this."""


class Chat(Reader):
    """An example's label is its whole conversation. Its text is what the assistant is told."""

    texts = (*TURNS, *PROMPTS, *CONTEXTS)
    labels = ANSWERS
    reads_lists = True

    @property
    def _plain(self) -> tuple[str, ...]:
        """Where no answer is needed, any text is a question."""
        return ("text",) if self.is_unlabelled else ()

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, *self._plain)

    def choose_fields(self, fields: Fields) -> None:
        fields.choose("text_field", self.given_text, TURNS, PROMPTS, CONTEXTS, self._plain)
        [text] = fields.chosen["text_field"]
        has_answers = text not in TURNS and any(map(fields.exists, ANSWERS))
        is_instruction = text in (*PROMPTS, *CONTEXTS) or has_answers or self.data.label_field
        if not is_instruction:  # the answers are among the turns
            fields.chosen["label_field"] = [text]
            return
        given = [self.data.pair_field] if self.data.pair_field else []
        fields.choose("pair_field", given, [n for n in CONTEXTS if n != text], required=False)
        fields.choose("label_field", self.data.label_field, ANSWERS)

    def example(self, place: str, values: Values, fields: Fields) -> Example | None:
        [prompt] = fields.values(values, "text_field")
        # A record may leave out a context that is empty.
        context = next((get(values, name) for name in fields.chosen.get("pair_field", ())), None)
        if (is_blank(prompt) or prompt == []) and is_blank(context):
            return None
        if "label_field" not in fields.chosen and not self.is_unlabelled:
            raise ValueError("it has no response. Set data.label_field.")
        system = next(filter(None, (get(values, name) for name in SYSTEMS)), None)
        if self.is_unlabelled:
            prompt = parsed(prompt) if fields.chosen["text_field"][0] in TURNS else prompt
            messages = _unanswered(conversations.conversation(prompt, context, "?", system))
        elif fields.chosen["label_field"] == fields.chosen["text_field"]:
            messages = conversations.conversation(parsed(prompt), system=system)
        else:
            answer = fields.values(values, "label_field")[0]
            answer = "" if answer is None else answer
            messages = conversations.conversation(prompt, context, answer, system)
        return Example(place, _opening(messages), label=messages)

    def raw_label(self, example: Example, values: Values, fields: Fields) -> Any:
        return example.label

    def shown(self, example: Example, head: Head) -> dict[str, Any]:
        answers = [message["content"] for message in example.label if message["role"] == ASSISTANT]
        return {"messages": example.label, "targets": answers}


def _opening(messages: conversations.Messages) -> str:
    """The first question. Conversations that share it lie on one side of the held-out split."""
    asked = ""
    for message in messages:
        if message["role"] == conversations.USER and len(asked) <= _GREETING_CHARS:
            asked += f"{message['content']}\n"
    return asked.strip() or messages[0]["content"]


def _unanswered(messages: conversations.Messages) -> conversations.Messages:
    """Without the assistant's turns at its end."""
    while messages and messages[-1]["role"] == ASSISTANT:
        messages = messages[:-1]
    if not messages:
        raise ValueError("it asks nothing")
    return messages
