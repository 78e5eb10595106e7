"""`eval lm`: a model's loss on a file."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from data_prep.errors import InputError
from data_prep.io import scratch
from data_prep.job import PrepJob
from data_prep.objectives.base import Objective, Vocabulary
from data_prep.objectives.masked import FullSentences
from data_prep.objectives.permutation import Permutation
from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.encoder import load_encoder
from training.data.order import Rows
from training.inference.load import Pretraining, load
from training.models.transformer import Transformer
from training.progress import Reporter
from training.tasks.base import tensors
from training.tasks.pretrain import pretraining_task

_BATCH_TOKENS = 4096
Score = tuple[float, int]
"""A summed loss, and its targets."""


def score(
    name: str, data: DataSettings, reporter: Reporter, pretraining: Pretraining | None = None
) -> dict[str, Any]:
    with scratch.folder() as work:
        sources = find_sources(data, work, reporter.note)
        loaded = load(name, pretraining)
        model, objective = loaded.model, _token_objective(loaded.objective)
        seq_len = data.seq_len if "seq_len" in data.model_fields_set else loaded.seq_len
        if seq_len > model.arch.positions:
            raise InputError(f"data.seq_len is above the model's {model.arch.positions} positions")
        data = data.model_copy(update={"seq_len": seq_len, "holdout": 0, "noised_copies": 1})
        tokenizer = f"{work}/tokenizer"
        tokenizers.save(loaded.draft, objective, tokenizer, name)
        vocabulary = tokenizers.vocabulary(tokenizer)
        if vocabulary.size > model.arch.vocab_size:
            raise InputError(f"{name}'s tokenizer lacks special tokens that its objective needs")

        if isinstance(objective, Permutation):
            encoder, length = load_encoder(tokenizer), objective.segment_length(seq_len)
            texts = (text for source in sources for text in source.documents(data))
            scores: Iterable[Score] = (
                left_to_right(model, encoder.encode(text), vocabulary, length, objective.memory)
                for text in texts
            )
        else:
            job = PrepJob(sources, data, objective, 0, tokenizer, vocabulary, f"{work}/shards")
            scores = _as_in_training(model, job)
        total, targets = 0.0, 0
        with reporter.bar("Scoring") as update:
            for loss, count in scores:
                total, targets = total + loss, targets + count
                update(targets, None, f"{targets:,} targets")
        examples = sum(1 for source in sources for _ in source.documents(data))
    if not targets:
        raise InputError(f"{data.input} is too short to give a target")
    loss = total / targets
    return {"examples": examples, "targets": targets, "loss": loss, "perplexity": math.exp(loss)}


def _token_objective(objective: Objective) -> Objective:
    """Without the parts that only a whole training corpus can serve."""
    if objective.pairs:
        return FullSentences(**objective.model_dump(exclude={"name", "short"}))
    return objective


def _as_in_training(model: Transformer, job: PrepJob) -> Iterator[Score]:
    rows = Rows(job.folder, job.run_here(), job.objective, 0)
    task = pretraining_task(model.arch, job.objective, job.vocabulary, job.data.seq_len)
    size, device = max(1, _BATCH_TOKENS // job.data.seq_len), model.weights["tokens"].device
    for start in range(0, rows.per_pass, size):
        batch = list(map(rows.train, range(start, min(start + size, rows.per_pass))))
        arrays, counts, _ = task.collate(batch, len(batch))
        with torch.no_grad():
            loss = float(task.losses(model, tensors(arrays, device))[0])
        yield loss, counts[0]


@torch.no_grad()
def left_to_right(
    model: Transformer, tokens: np.ndarray, vocabulary: Vocabulary, length: int, keep: int | None
) -> Score:
    """XLNet on each token of a document, after an end token, with its memory carried along."""
    device = model.weights["tokens"].device
    ids = torch.tensor([vocabulary.eos, *tokens.tolist()], device=device)
    total, memory = 0.0, None
    for segment in ids.split(length):
        places = torch.arange(len(segment), device=device)
        wanted = places if memory else places[1:]
        rank, same = places[None] + 1, torch.zeros_like(places)[None]
        states, memory = model.permute(
            segment[None], rank, same, wanted[None], memory, keep or length
        )
        total += float(model.token_loss(states, places[: len(wanted)], segment[wanted]))
    return total, len(tokens)
