"""`lacuna eval` on a pretrained model: its loss on a file of text, or a benchmark."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
import torch

from data_prep.errors import InputError
from data_prep.io import scratch
from data_prep.io.run_paths import RunPaths
from data_prep.job import PrepJob
from data_prep.objectives.base import Objective, Row, Vocabulary
from data_prep.objectives.masked import FullSentences
from data_prep.readers.sources import find_sources
from data_prep.settings import DataSettings
from data_prep.shards.manifest import Manifest
from data_prep.tokenizer import folder as tokenizers
from data_prep.tokenizer.decoder import Decoder
from data_prep.tokenizer.encoder import load_encoder
from training.data.order import Rows
from training.eval.benchmarks import ZERO_SHOT
from training.eval.prompts import Prompt
from training.eval.questions import check_model, count, encode, option_scores
from training.families import family_of
from training.inference import likelihood
from training.inference.load import (
    OnModel,
    Pretraining,
    Reporter,
    Spread,
    batch_size,
    check_length,
    load_language_model,
)
from training.model.stack import Transformer
from training.tasks.base import Arrays, Task, tensors
from training.tasks.pretrain import LOSSES

_BATCH_TOKENS = 4096
_Sums = Iterator[tuple[float, int]]
"""Summed losses, each with its number of targets."""


@torch.no_grad()
def score_benchmark(
    benchmark: str,
    name: str,
    prompts: list[Prompt],
    seq_len: int | None,
    reporter: Reporter,
    pretraining: Pretraining | None = None,
    spread: Spread = map,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The scores of the model that has this `name`, and its prediction for each prompt."""
    model, draft, _, (objective, *_) = load_language_model(name, pretraining)
    check_model(benchmark, objective)
    positions = seq_len or model.arch.length
    check_length(positions, model.arch)
    with scratch.folder() as folder:
        vocabulary = _save_tokenizer(name, model, draft, objective, folder)
        start = draft.pipeline.token_to_id(draft.roles["bos"]) if "bos" in draft.roles else None
        questions, cut = encode(prompts, folder, objective, positions, start)
    context, answer = prompts[0].pairs[prompts[0].answer]
    shown = context if len(context) <= 600 else f"{context[:200]} … {context[-400:]}"
    reporter.note(f"The first is posed as {shown!r}, and then {answer[:200]!r}.")

    texts = [option for question in questions for option in question.options]
    done = np.zeros(len(texts), bool)
    with reporter.bar("Scoring") as update:
        tokens = batch_size(likelihood.BATCH_TOKENS)
        made = likelihood.batches(texts, vocabulary, objective.loss, model.arch, tokens)
        batches, sent = tee(made)
        results = spread(OnModel(model, _scored), sent)

        def run(batch: Arrays) -> torch.Tensor:
            found = torch.tensor(next(results))
            done[batch["owners"]] = True
            update(int(done.sum()), len(done), f"{done.sum():,}/{len(done):,} texts")
            return found

        found = option_scores(questions, batches, run)
    scores = ZERO_SHOT[benchmark].scores(count(questions, found))
    predictions = [
        {"prediction": int(each[:, 0].argmax()), "log_probabilities": each[:, 0].tolist()}
        for each in found
    ]
    return {"examples": len(questions), "cut": cut} | scores, predictions


def _scored(model: Transformer, batch: Arrays) -> np.ndarray:
    return likelihood.score(model, tensors(batch, model.device)).double().cpu().numpy()


def _save_tokenizer(
    name: str, model: Transformer, draft: tokenizers.Draft, objective: Objective, folder: str
) -> Vocabulary:
    tokenizers.save(draft, objective, folder, name)
    vocabulary = tokenizers.vocabulary(folder)
    if vocabulary.size > model.arch.vocab_size:
        raise InputError(f"{name}'s tokenizer lacks special tokens that its objective needs")
    return vocabulary


@torch.no_grad()
def score_text(
    name: str,
    data: DataSettings,
    reporter: Reporter,
    trained: Pretraining | None = None,
    spread: Spread = map,
) -> dict[str, Any]:
    """The loss of the model that has this `name` on `data.input`."""
    if data.valid:
        raise InputError("data.valid has no effect: `eval lm` scores all of FILE")
    with scratch.folder() as work:
        run = RunPaths.at(work)
        reads_ids = data.format == "tokens"
        sources = [] if reads_ids else find_sources(data, run.url, reporter.note)
        model, draft, family, trained = load_language_model(name, trained)
        objective = trained.objective.for_scoring()
        if objective.pairs:  # that task needs a whole corpus, so only the masked tokens are scored
            keys = objective.model_dump(exclude={"name", "short", "pair_weight"})
            objective = FullSentences(**keys)
        seq_len = data.given_seq_len or trained.seq_len
        check_length(seq_len, model.arch)
        if "mask_documents" not in data.model_fields_set:
            data = data.model_copy(update={"mask_documents": trained.mask_documents})
        if data.mask_documents and not family_of(family).masks_documents:
            raise InputError("data.mask_documents works for the causal families and ModernBERT")
        data = data.model_copy(update={"seq_len": seq_len, "holdout": 0, "noised_copies": 1})
        _save_tokenizer(name, model, draft, objective, run.tokenizer)

        decoder = Decoder.load(run.tokenizer) if reads_ids else None
        sources = sources or find_sources(data, run.url, reporter.note, decoder)
        job = PrepJob(sources, data, objective, 0, run)
        losses = _left_to_right if objective.loss == "permutation_lm" else _as_in_training
        total, targets = 0.0, 0
        with reporter.bar("Scoring") as update:
            for loss, size in losses(model, job, spread):
                total += loss
                targets += size
                update(targets, None, f"{targets:,} targets")
        sizes = [len(text.encode()) for each in sources for text in each.documents(data, decoder)]
        is_whole = _scores_every_byte(job, len(sizes))
    if not targets:
        raise InputError(f"{data.input} is too short to give a target")
    loss = total / targets
    scores = {"loss": loss, "perplexity": math.exp(loss)}
    if is_whole:
        scores["bits_per_byte"] = total / math.log(2) / sum(sizes)
    return {"examples": len(sizes), "targets": targets} | scores


def _scores_every_byte(job: PrepJob, documents: int) -> bool:
    """Whether the model has predicted the text as it was read, once and from left to right."""
    if job.objective.loss != "causal_lm":
        return job.objective.loss == "permutation_lm"
    kept = Manifest.load(job.run.shards).documents
    return kept == documents and not (job.data.repair or job.data.filters or job.data.weights)


def _as_in_training(model: Transformer, job: PrepJob, spread: Spread) -> _Sums:
    rows = Rows(job.run.shards, job.run_here(), job.objective, 0)
    data, loss = job.data, LOSSES[job.objective.loss]
    task = loss(job.objective, job.vocabulary, data.seq_len, mask_documents=data.mask_documents)
    size = max(1, batch_size(_BATCH_TOKENS) // data.seq_len)
    batches = (
        list(map(rows.train, range(start, min(start + size, rows.per_pass))))
        for start in range(0, rows.per_pass, size)
    )
    return spread(OnModel(model, partial(batch_loss, task)), batches)


def batch_loss(task: Task, model: Transformer, rows: list[Row]) -> tuple[float, int]:
    arrays, counts, _ = task.collate(rows, len(rows))
    return float(task.losses(model, tensors(arrays, model.device))[0]), counts[0]


def _left_to_right(model: Transformer, job: PrepJob, spread: Spread) -> _Sums:
    """XLNet predicts each token of a document after an end token, and carries its memory along."""
    objective: Any = job.objective
    length = objective.segment_length(job.data.seq_len)
    encoder = load_encoder(job.run.tokenizer)
    decoder = Decoder.load(job.run.tokenizer) if job.data.format == "tokens" else None
    texts = (text for source in job.sources for text in source.documents(job.data, decoder))
    documents = ([job.vocabulary.eos, *encoder.encode(text).tolist()] for text in texts)
    loss = partial(_document_loss, length, objective.memory or length)
    return spread(OnModel(model, loss), documents)


def _document_loss(length: int, keep: int, model: Transformer, ids: list[int]) -> tuple[float, int]:
    total, memory = 0.0, None
    for segment in torch.tensor(ids, device=model.device).split(length):
        positions = torch.arange(len(segment), device=segment.device)
        wanted = positions if memory else positions[1:]
        inputs = segment[None], positions[None] + 1, torch.zeros_like(positions)[None]
        states, memory = model.permute(*inputs, wanted[None], memory, keep)
        total += float(model.token_loss(states, positions[: len(wanted)], segment[wanted]))
    return total, len(ids) - 1
