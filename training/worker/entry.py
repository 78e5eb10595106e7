"""A worker's entry point. Importing it loads no torch."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from data_prep.io import retries
from training.job.train_job import TrainJob, WorkerContext

if TYPE_CHECKING:
    import torch


@contextmanager
def _lasting_objects() -> Iterator[None]:
    """Keep the garbage collector from ever searching what is made here, which takes it seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _without_mlflow() -> Iterator[None]:
    """Hide MLflow from DeepSpeed, which would spend over a second on importing it for its tuner."""
    sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules["mlflow"] is None:
            del sys.modules["mlflow"]


def import_trainer() -> None:
    """Import all that training needs. DeepSpeed picks its device now, and for good."""
    with _lasting_objects(), _without_mlflow():
        import torch._dynamo  # noqa: F401  (else the optimizer would, more slowly)

        import training.worker.loop  # noqa: F401


@contextmanager
def _joined(context: WorkerContext, hang_timeout: float) -> Iterator["torch.device"]:
    with _lasting_objects():
        from training.distributed.group import joined

    with joined(context, hang_timeout, stays=True) as device:
        import_trainer()
        yield device
        _tidy_up()


def work(job: TrainJob, context: WorkerContext) -> None:
    retries.expect(job.checkpoints)
    with _joined(context, job.hang_timeout) as device:
        from training.worker import loop
        from training.worker.logits import store_logits
        from training.worker.trainer import Trainer

        if not store_logits(job, context, device):
            return
        trainer = Trainer(job, context, device)
        loop.run(trainer)
        trainer.engine.close()
        del trainer


def _tidy_up() -> None:
    """Leave the process as the next job would find a new one."""
    import torch

    if "torch._inductor.compile_fx" in sys.modules:
        torch.compiler.reset()  # or a model of another size would get kernels for any size
    gc.collect()
    torch.cuda.empty_cache()
    torch.use_deterministic_algorithms(False)


def time_steps(jobs: dict[str, TrainJob], context: WorkerContext) -> None:
    with _joined(context, max(job.hang_timeout for job in jobs.values())) as device:
        from training.worker import trial

        trial.time_steps(jobs, context, device)


def time_all_reduce(context: WorkerContext) -> None:
    with _lasting_objects():
        from training.worker import trial
    trial.time_all_reduce(context)
