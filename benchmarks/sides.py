"""The sides of the speed benchmark. Each is a process that takes a step when told to."""

import itertools
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from benchmarks import machine
from benchmarks.local_context import LocalContext
from benchmarks.peer import distillation_losses, peer_batch
from data_prep.shards.manifest import Manifest
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from pipeline.run.folder import RunFolder
from training.data.order import Rows
from training.export.huggingface import config_of
from training.families import FAMILIES
from training.trackers.metrics import Record
from training.worker.entry import work


class Turn(NamedTuple):
    """One step of one side."""

    seconds: float
    peak_bytes: int
    record: Record
    """Lacuna's line of metrics; empty for a peer."""


class Turns:
    """Reports the time of the step just taken, and waits for the next turn."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._began = time.perf_counter()

    def next(self, record: Record | None = None) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        self._pipe.send(Turn(time.perf_counter() - self._began, peak, record or {}))
        self._pipe.recv()
        self._began = time.perf_counter()


def run_worker(recipe: Recipe, on_step: Callable[[Record], None]) -> None:
    """Run the product's own worker in this process, with its loop, loader and metrics."""

    def emit(event: Any, is_step: bool = False) -> None:
        if is_step:
            on_step(event.record)

    run = RunFolder.at(recipe.out)
    context = LocalContext(gpu=0 if torch.cuda.is_available() else None, emit=emit)
    work(jobs.train_job(recipe, run, Manifest.load(run.shards)), context)


def lacuna(recipe: Recipe, pipe: Connection) -> None:
    run_worker(recipe, Turns(pipe).next)


def _model_and_batches(recipe: Recipe) -> tuple[Any, Rows, Callable[..., Any]]:
    """The recipe's model as a `transformers` class, its rows, and a function that collates them."""
    import transformers

    shards = RunFolder.at(recipe.out).shards
    manifest = Manifest.load(shards)
    arch = recipe.architecture(manifest.vocabulary)
    stored = config_of(recipe.family, arch, manifest.vocabulary)
    config = transformers.AutoConfig.for_model(**stored)
    config.use_cache = False
    model = getattr(transformers, stored["architectures"][0])(config)
    collate = partial(peer_batch, config.model_type, recipe.objective, manifest.vocabulary)
    return model, Rows(shards, manifest, recipe.objective, recipe.seed), collate


def plain_distillation(recipe: Recipe, pipe: Connection, mode: str) -> None:
    """The same two models, batches and loss, with SDPA and fused AdamW."""
    import transformers

    assert recipe.imported_teacher
    train = recipe.train
    turns = Turns(pipe)
    device = machine.device().type
    student, rows, collate = _model_and_batches(recipe)
    config = FAMILIES["bert"].config(recipe.imported_teacher)
    teacher = transformers.BertForMaskedLM(transformers.BertConfig(**config))
    teacher.eval().requires_grad_(False).to(device)
    if mode == "compiled":
        student.compile()
        teacher.compile()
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


def trainer(recipe: Recipe, pipe: Connection, mode: str) -> None:
    """The Trainer on the same model and batches, with fused AdamW, and SDPA where it has that."""
    import transformers

    train = recipe.train
    turns = Turns(pipe)
    model, rows, collate = _model_and_batches(recipe)
    precision = "fp32" if mode == "defaults" else train.precision

    class Corpus(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return map(rows.train, range(train.steps * train.batch_size))

    class EachStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.next()

    micro = train.micro_batch_size or train.batch_size
    arguments = transformers.TrainingArguments(
        RunFolder.at(recipe.out) / "trainer",
        max_steps=train.steps,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=train.batch_size // micro,
        learning_rate=train.lr,
        warmup_steps=train.warmup_steps,
        weight_decay=train.weight_decay,
        max_grad_norm=train.clip,
        optim="adamw_torch_fused",
        bf16=precision in ("bf16", "fp8"),
        fp16=precision == "fp16",
        torch_compile=mode == "compiled",
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, collate, Corpus(), callbacks=[EachStep()]).train()
