"""Short jobs that time training steps and collectives, for `lacuna scale` and `lacuna doctor`."""

import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from training.distributed.group import joined
from training.job.events import AllReduceTimed, StepTimed
from training.job.train_job import TrainJob, WorkerContext

_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
)


class CollectiveTimer:
    """Adds up how long collectives block this worker, which includes waiting for slower ones."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.synchronizes = False
        """A GPU's share can only be seen by waiting for it, which undoes the overlap."""
        self._depth = 0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if self.synchronizes:
                torch.cuda.synchronize()
            began = time.perf_counter()
            self._depth += 1
            result = function(*arguments, **options)
            self._depth -= 1
            if self.synchronizes:
                torch.cuda.synchronize()
            if not self._depth:  # one collective may call another
                self.seconds += time.perf_counter() - began
            return result

        return call


@contextmanager
def patch_torch_distributed(timer: CollectiveTimer) -> Iterator[None]:
    """Put the timer around PyTorch's collectives, and around the wait for asynchronous ones.

    DeepSpeed calls them directly, and offers no hook. Its own log of collectives waits for the
    device at each one, which would change the time of the step.
    """
    targets = [(dist.Work, "wait"), *((dist, name) for name in _COLLECTIVES if hasattr(dist, name))]
    with ExitStack() as patches:
        for owner, name in targets:
            patches.enter_context(mock.patch.object(owner, name, timer.timed(getattr(owner, name))))
        yield


def time_steps(jobs: dict[str, TrainJob], context: WorkerContext, device: torch.device) -> None:
    """Run each named job. The first worker emits its steps."""
    timer = CollectiveTimer()
    with patch_torch_distributed(timer):
        for name, job in jobs.items():
            for step in _timed_steps(name, job, context, device, timer):
                if not context.rank:
                    is_last = name == list(jobs)[-1] and step.step == job.train.steps
                    context.emit(step._replace(is_last=is_last))


def _timed_steps(
    name: str, job: TrainJob, context: WorkerContext, device: torch.device, timer: CollectiveTimer
) -> Iterator[StepTimed]:
    # DeepSpeed picks its device when it is imported, so that comes after joining the group.
    from training.checkpoint import state
    from training.data.loader import prefetch
    from training.worker.logits import store_logits
    from training.worker.trainer import Trainer

    if not store_logits(job, context, device):
        return
    trainer = Trainer(job, context, device)
    state.restore(trainer.engine, job, context)
    on_gpu = device.type == "cuda"
    steps = range(1, job.train.steps + 1)
    began = time.perf_counter()
    for step, batch in zip(steps, prefetch(trainer.local_batch, steps), strict=True):
        fetched = time.perf_counter()
        timer.seconds = 0.0
        timer.synchronizes = on_gpu and step % 2 == 0
        tokens = trainer.step(step, batch)["tokens"]
        resident_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        yield StepTimed(
            trial=name,
            step=step,
            zero=trainer.engine.stage,
            tokens=tokens,
            step_s=time.perf_counter() - began,
            data_s=fetched - began,
            communication_s=timer.seconds,
            peak_bytes=torch.cuda.max_memory_reserved() if on_gpu else resident_kib << 10,
            measures_speed=not timer.synchronizes,
            measures_shares=timer.synchronizes or not on_gpu,
        )
        began = time.perf_counter()
    timer.synchronizes = False  # DeepSpeed keeps some of the timed functions for later jobs
    trainer.engine.close()


def time_all_reduce(context: WorkerContext) -> None:
    """Time a large all-reduce. The first worker emits the result."""
    times = []
    with joined(context) as device:
        values = torch.zeros(1 << (26 if device.type == "cuda" else 22), device=device)
        for _ in range(6):
            context.report_progress()
            dist.barrier()
            began = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()  # waits for the device
            times.append(time.perf_counter() - began)
    carried = 2 * (context.world_size - 1) / context.world_size * values.nbytes
    if not context.rank:
        context.emit(AllReduceTimed(context.world_size, carried / statistics.median_high(times)))
