"""The two sides of the speed benchmark. Each is a process that takes a step when told to."""

import os
import resource
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.alone import Alone
from data_prep.manifest import Manifest
from pipeline.learning import job_of
from pipeline.recipe import Recipe
from pipeline.run_folder import RunFolder
from training.hub.export import config_of
from training.order import Rows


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

    def emit(event: dict[str, Any]) -> None:
        if record := event.get("step"):
            turns.next(record=record)

    place = Alone(0 if torch.cuda.is_available() else None, emit)
    work(job_of(recipe, run, Manifest.load(run / "shards")), place)


def transformers(recipe: Recipe, pipe: Connection) -> None:
    """The same model and batches, with fused AdamW, and SDPA where the class has it."""
    import torch
    import transformers as hf

    from benchmarks.peer import peer_batch

    run, train, turns = RunFolder.at(recipe.out), recipe.train, _Turns(pipe)
    manifest = Manifest.load(run / "shards")
    arch = recipe.architecture(manifest.vocabulary)
    stored = config_of(recipe.family, arch, manifest.vocabulary)
    config = hf.AutoConfig.for_model(**stored)
    config.use_cache = False
    model = getattr(hf, stored["architectures"][0])(config)
    rows = Rows(run / "shards", manifest, recipe.objective, recipe.seed)
    collate = partial(peer_batch, config.model_type, recipe.objective, manifest.vocabulary)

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
        bf16=train.precision == "bf16",
        fp16=train.precision == "fp16",
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    hf.Trainer(model, arguments, collate, Corpus(), callbacks=[EachStep()]).train()
