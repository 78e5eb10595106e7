"""`lacuna eval chat`: a model's loss on the assistant's tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data_prep.errors import InputError
from data_prep.objectives.base import Row
from data_prep.settings import DataSettings
from data_prep.tasks.base import Example
from data_prep.tasks.chat import ChatEncoder, for_chat, row_of
from data_prep.tokenizer.chat import Conversation
from training.eval.lm import batch_loss
from training.inference.load import (
    OnModel,
    Reporter,
    Spread,
    batch_size,
    check_length,
    load_language_model,
)
from training.model.stack import Transformer
from training.tasks.chat import Conversations

_BATCH_TOKENS = 2048


def score_conversations(
    name: str,
    examples: Sequence[Example],
    data: DataSettings,
    reporter: Reporter,
    spread: Spread = map,
) -> dict[str, Any]:
    """`loss` is the mean over the targets of all examples."""
    model, draft, _, trained = load_language_model(name, None)
    if trained.objective.loss != "causal_lm":
        raise InputError(f"{name} cannot chat: only a decoder can")
    seq_len = data.given_seq_len or model.arch.length
    check_length(seq_len, model.arch)
    encoder = ChatEncoder(for_chat(draft), seq_len, data.on_error != "stop")
    if encoder.draft.pipeline.get_vocab() != draft.pipeline.get_vocab():
        raise InputError(f"{name} has no chat template. `lacuna finetune chat` gives it one.")
    if not draft.chat_template:
        reporter.note(f"Warning: {name} has no chat template, and is scored with ChatML.")
    encoded = encoder.encode(examples)
    encoder.check(encoded, "FILE")
    reporter.note(encoder.describe(encoded))

    task = Conversations(trained.objective, encoder.tokenizer.vocabulary, seq_len)
    loss_of = OnModel(model, partial(_loss, task))
    counts, total, done = encoded.counts, 0.0, 0
    with reporter.bar("Scoring") as update:
        for loss, targets in spread(loss_of, _batches(encoded.conversations)):
            total, done = total + loss, done + targets
            update(done, counts["targets"], f"{done:,} targets")
    scores = {"loss": total / done, "perplexity": math.exp(total / done)}
    return {"examples": len(encoded.examples)} | counts | scores


def _batches(conversations: list[Conversation]) -> Iterator[list[Row]]:
    """Each conversation is a row of its own. A batch begins with its longest."""
    ordered, start = sorted(conversations, key=lambda each: -len(each.ids)), 0
    while start < len(ordered):
        size = max(1, batch_size(_BATCH_TOKENS) // len(ordered[start].ids))
        yield [row_of([each]) for each in ordered[start : start + size]]
        start += size


def _loss(task: Conversations, model: Transformer, rows: list[Row]) -> tuple[float, int]:
    return batch_loss(replace(task, seq_len=len(rows[0]["original"])), model, rows)
