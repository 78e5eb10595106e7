"""A chat model's answers: its template writes the prompt, and it stops at the end of its turn."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import numpy as np

from data_prep.errors import as_input_error
from data_prep.objectives.base import Row
from data_prep.readers.conversations import Messages
from data_prep.streams import batched
from data_prep.tasks.base import Example
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer import published
from data_prep.tokenizer.chat import Chat
from training.export.importing import load_quietly, read_own
from training.export.locate import located
from training.export.usage import stops_of
from training.inference import decode
from training.inference.load import OnModel, Spread, batch_size, load_model, read_search
from training.model.architecture import Architecture
from training.model.stack import Transformer
from training.tasks.labelling import Prediction

_NEW_TOKENS = 512
_BATCH_TOKENS = 1 << 14


def is_chat_model(name: str, arch: Architecture) -> bool:
    """Whether it is a plain decoder with a chat template."""
    if arch.head or arch.masked_head or arch.encoder_layers:
        return False
    template = load_quietly(name, published.load).chat_template
    return bool(template.get("default") if isinstance(template, dict) else template)


class Assistant:
    """How a chat model is asked, and how its answer is read."""

    def __init__(self, name: str) -> None:
        draft = tokenizers.from_path(located(name))
        self._chat, self._pipeline = Chat(draft), draft.pipeline
        self.search = search = read_search(name)
        self.stops = list(dict.fromkeys([*self._chat.stops, *stops_of(search.to_dict())]))
        self.new_tokens = search.max_new_tokens or _NEW_TOKENS

    def prompt(self, messages: Messages, place: str) -> list[int]:
        with as_input_error(place, ValueError):
            return self._chat.prompt(messages)

    def answer(self, written: list[int]) -> str:
        ids = list(takewhile(lambda index: index not in self.stops, written))
        return self._pipeline.decode(ids).strip()


class Answerer:
    """`lacuna predict` for a chat model: its greedy answer to each conversation."""

    def __init__(self, name: str, spread: Spread) -> None:
        family, arch = read_own(name)
        self._assistant = assistant = Assistant(name)
        self._positions, self._spread = arch.length, spread
        search = assistant.search
        search.update(do_sample=False, max_new_tokens=assistant.new_tokens)
        search.update(eos_token_id=assistant.stops, pad_token_id=assistant.stops[0])
        self._write = OnModel(load_model(name, family, arch), partial(_write, search))
        self.cut: list[int] = []
        """Which of the last examples left no room for an answer, and so lost their start."""

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        prompts = [self._assistant.prompt(each.label, each.place) for each in examples]
        self.cut = [n for n, ids in enumerate(prompts) if len(ids) >= self._positions]
        for n in self.cut:
            prompts[n] = prompts[n][-(self._positions // 2) :]

        def length(n: int) -> int:
            return len(prompts[n])

        tokens, new_tokens = batch_size(_BATCH_TOKENS), self._assistant.new_tokens
        batches = [
            batch
            for size, equally_long in groupby(sorted(range(len(prompts)), key=length), length)
            for batch in batched(equally_long, 1 + tokens // (size + new_tokens))
        ]
        rows = ([{"original": np.array(prompts[n])} for n in batch] for batch in batches)
        written: dict[int, list[int]] = {}
        for batch, found in zip(batches, self._spread(self._write, rows), strict=True):
            written |= zip(batch, found, strict=True)
        return [{"prediction": self._assistant.answer(written[n])} for n in range(len(prompts))]


def _write(search: Any, model: Transformer, rows: list[Row]) -> list[list[int]]:
    search, room = copy.deepcopy(search), model.arch.length - len(rows[0]["original"])
    search.max_new_tokens = min(search.max_new_tokens, room)
    return decode.write(search, model, rows)
