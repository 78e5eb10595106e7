"""Conversations as documents of a corpus, by the chat template that its tokenizer's folder has."""

import numpy as np

from data_prep.errors import InputError
from data_prep.readers.conversations import Messages
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.chat import Chat

REFUSED = "refused_by_chat_template"
"""The reason for which such a conversation is dropped."""
NOT_TEXT = (
    "a file holds conversations, which only a decoder's data.input can have. `lacuna eval chat` "
    "scores them. To read one of their fields as plain text, set data.text_field."
)


def chat_in(folder: str, template: str) -> Chat:
    """That of a run's tokenizer, whose template knows the start token as the export names it."""
    draft = tokenizers.from_run(folder)
    draft.roles["bos"] = draft.other_roles.get("start_token", draft.roles["bos"])
    draft.chat_template = template
    return Chat(draft)


class Renderer:
    def __init__(self, folder: str) -> None:
        template = tokenizers.chat_template(folder)
        if not template:
            raise InputError(NOT_TEXT)
        self._chat, self._vocabulary = chat_in(folder, template), tokenizers.vocabulary(folder)

    def ids(self, messages: Messages) -> np.ndarray | None:
        """Without the start and end tokens, which every document gets. None if it is refused."""
        try:
            ids = self._chat.encode(messages).ids.astype(np.uint32)
        except ValueError:
            return None
        opens, closes = ids[0] == self._vocabulary.bos, ids[-1] == self._vocabulary.eos
        return ids[int(opens) : len(ids) - int(closes)]
