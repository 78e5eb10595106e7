"""The two sides of the speed benchmark. Each is a process that takes a step when told to."""

import itertools
import os
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.alone import Alone
from data_prep.objectives.base import Vocabulary
from data_prep.shards.manifest import Manifest
from pipeline.recipe.schema import Recipe
from pipeline.resolve.settings import Training
from pipeline.run.folder import RunFolder
from training.architecture import Architecture
from training.data.order import Rows
from training.export.huggingface import config_of
from training.families import FAMILIES


class _Turns:
    """Reports the time of the step just taken, and waits for the next turn."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._began = pipe, time.perf_counter()

    def next(self, **more: Any) -> None:
        import torch

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        self._pipe.send({"seconds": time.perf_counter() - self._began, "peak": peak, **more})
        if not self._pipe.recv():
            os._exit(0)
        self._began = time.perf_counter()


def lacuna(recipe: Recipe, pipe: Connection) -> None:
    """The product's own worker, with its loop, loader and metrics."""
    import torch

    from training.worker import work

    run, turns = RunFolder.at(recipe.out), _Turns(pipe)

    def emit(event: Any, is_step: bool = False) -> None:
        if is_step:
            turns.next(record=event.record)

    context = Alone(0 if torch.cuda.is_available() else None, emit)
    work(Training.of(recipe).job(run, Manifest.load(run.shards)), context)


def _model(recipe: Recipe, arch: Architecture, vocabulary: Vocabulary) -> Any:
    import transformers as hf

    stored = config_of(recipe.family, arch, vocabulary)
    config = hf.AutoConfig.for_model(**stored)
    config.use_cache = False
    return getattr(hf, stored["architectures"][0])(config)


def _model_and_batches(recipe: Recipe) -> tuple[Any, Rows, Callable[..., Any]]:
    from benchmarks.peer import peer_batch

    manifest = Manifest.load(shards := RunFolder.at(recipe.out).shards)
    model = _model(
        recipe, Training.of(recipe).architecture(manifest.vocabulary), manifest.vocabulary
    )
    collate = partial(peer_batch, model.config.model_type, recipe.objective, manifest.vocabulary)
    return model, Rows(shards, manifest, recipe.objective, recipe.seed), collate


def plain_distillation(recipe: Recipe, pipe: Connection) -> None:
    """The same two models, batches and loss, with SDPA and fused AdamW."""
    import torch
    import transformers as hf

    from benchmarks.peer import distillation_losses

    assert recipe.imported_teacher
    train, turns, device = (
        recipe.train,
        _Turns(pipe),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    student, rows, collate = _model_and_batches(recipe)
    config = FAMILIES["bert"].config(recipe.imported_teacher)
    teacher = hf.BertForMaskedLM(hf.BertConfig(**config)).eval().requires_grad_(False).to(device)
    optimizer = torch.optim.AdamW(student.to(device).train().parameters(), 1e-5, fused=True)
    for first in itertools.count(0, train.batch_size):
        batch = collate([rows.train(first + row) for row in range(train.batch_size)])
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        with torch.autocast(device, torch.bfloat16, enabled=train.precision != "fp32"):
            soft, hard, cosine = distillation_losses(student, teacher, batch, 2)
        (5 * soft + 2 * hard + cosine).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), train.clip)
        optimizer.step()
        optimizer.zero_grad()
        turns.next()


def transformers(recipe: Recipe, pipe: Connection, has: str) -> None:
    """The same model and batches, with fused AdamW, and SDPA where the class has it."""
    import torch
    import transformers as hf

    run, train, turns = RunFolder.at(recipe.out), recipe.train, _Turns(pipe)
    model, rows, collate = _model_and_batches(recipe)
    precision = "fp32" if has == "defaults" else train.precision

    class Corpus(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return map(rows.train, range(train.steps * train.batch_size))

    class EachStep(hf.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.next()

    micro = train.micro_batch_size or train.batch_size
    arguments = hf.TrainingArguments(
        run / "trainer",
        max_steps=train.steps,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=train.batch_size // micro,
        learning_rate=train.lr,
        warmup_steps=train.warmup_steps,
        weight_decay=train.weight_decay,
        max_grad_norm=train.clip,
        optim="adamw_torch_fused",
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        torch_compile=has == "compiled",
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    hf.Trainer(model, arguments, collate, Corpus(), callbacks=[EachStep()]).train()
