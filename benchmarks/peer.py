"""Stored rows as the `transformers` classes take them, here and in the tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_prep.noise.base import IGNORED, Objective, Row, Vocabulary


def _padded(sequences: Sequence[Any], fill: int) -> Tensor:
    tensors = [torch.tensor(np.asarray(sequence), dtype=torch.long) for sequence in sequences]
    return pad_sequence(tensors, batch_first=True, padding_value=fill)


def peer_batch(
    kind: str, objective: Objective, vocabulary: Vocabulary, rows: Sequence[Row]
) -> dict[str, Tensor]:
    """For the class of this `model_type`. A GPT's labels are its ids, which it shifts itself."""
    inputs, targets = zip(*map(objective.input_and_target, rows), strict=True)
    ids, labels = _padded(inputs, vocabulary.pad or 0), _padded(targets, IGNORED)
    mask = _padded([np.ones_like(sequence) for sequence in inputs], 0)
    if "gpt" in kind:
        return {"input_ids": ids, "labels": ids.masked_fill(mask == 0, IGNORED)}
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if kind == "xlnet":
        return batch | permuted(batch, [row["order"].tolist() for row in rows], vocabulary)
    if objective.pairs:
        firsts = [row["original"].tolist().index(vocabulary.eos) + 1 for row in rows]
        batch["token_type_ids"] = (
            torch.arange(ids.shape[1]) >= torch.tensor(firsts)[:, None]
        ).long()
        name = "next_sentence_label" if kind == "bert" else "sentence_order_label"
        batch[name] = torch.tensor([int(row["label"][0]) for row in rows])
    return batch


def permuted(
    batch: dict[str, Tensor], orders: list[list[int]], vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """XLNet's arguments for one segment whose targets come in `orders`."""
    ids = batch["input_ids"]
    rows, length = ids.shape
    hidden = torch.zeros(rows, length, length)
    mapping = torch.zeros(rows, max(1, *map(len, orders)), length)
    labels = torch.full(mapping.shape[:2], IGNORED)
    for row, order in enumerate(orders):
        for turn, place in enumerate(order):
            hidden[row, :, place] = 1
            hidden[row, order[turn + 1 :], place] = 0
            mapping[row, turn, place], labels[row, turn] = 1, ids[row, place]
    ends = (ids == vocabulary.eos).long()
    return {
        "attention_mask": batch["attention_mask"].float(),
        "token_type_ids": ends.cumsum(1) - ends,
        "perm_mask": hidden,
        "target_mapping": mapping,
        "labels": labels,
    }
