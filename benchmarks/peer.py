"""Stored rows as the `transformers` classes take them, here and in the tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_prep.objectives.base import IGNORED, Objective, Row, Vocabulary


def _padded(sequences: Sequence[Any], fill: int) -> Tensor:
    tensors = [torch.tensor(np.asarray(sequence), dtype=torch.long) for sequence in sequences]
    return pad_sequence(tensors, batch_first=True, padding_value=fill)


def peer_batch(
    kind: str, objective: Objective, vocabulary: Vocabulary, rows: Sequence[Row]
) -> dict[str, Tensor]:
    """A batch for the class whose `model_type` is `kind`. A decoder shifts its own labels."""
    inputs, targets = zip(*map(objective.input_and_target, rows), strict=True)
    ids = _padded(inputs, vocabulary.pad or 0)
    labels = _padded(targets, IGNORED)
    mask = _padded([np.ones_like(sequence) for sequence in inputs], 0)
    if objective.loss == "causal_lm":
        return {"input_ids": ids, "labels": ids.masked_fill(mask == 0, IGNORED)}
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if kind == "xlnet":
        return batch | permuted(batch, [row["order"].tolist() for row in rows], vocabulary)
    if objective.pairs:
        firsts = [row["original"].tolist().index(vocabulary.eos) + 1 for row in rows]
        in_second = torch.arange(ids.shape[1]) >= torch.tensor(firsts)[:, None]
        batch["token_type_ids"] = in_second.long()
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
        for turn, position in enumerate(order):
            hidden[row, :, position] = 1
            hidden[row, order[turn + 1 :], position] = 0
            mapping[row, turn, position] = 1
            labels[row, turn] = ids[row, position]
    ends = (ids == vocabulary.eos).long()
    return {
        "attention_mask": batch["attention_mask"].float(),
        "token_type_ids": ends.cumsum(1) - ends,
        "perm_mask": hidden,
        "target_mapping": mapping,
        "labels": labels,
    }


def distillation_losses(
    student: Any, teacher: Any, batch: dict[str, Tensor], temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The soft, hard and cosine loss, in the plain way. `labels` stand where they are predicted."""
    inputs = dict(batch)
    labels = inputs.pop("labels")
    real = labels != IGNORED
    last = "hidden_states"
    if student.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = student.prepare_decoder_input_ids_from_labels(labels)
        last = "decoder_hidden_states"
    elif "attention_mask" in inputs:
        real = inputs["attention_mask"].bool()
    with torch.no_grad():
        theirs = teacher(**inputs, output_hidden_states=True)
    ours = student(**inputs, output_hidden_states=True)
    log_p = (ours.logits[real] / temperature).log_softmax(-1)
    q = (theirs.logits[real] / temperature).softmax(-1)
    return (
        F.kl_div(log_p, q, reduction="batchmean") * temperature**2,
        F.cross_entropy(ours.logits.flatten(0, 1), labels.flatten()),
        1 - F.cosine_similarity(ours[last][-1][real], theirs[last][-1][real]).mean(),
    )
