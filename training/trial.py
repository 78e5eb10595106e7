"""A few training steps for their timing, with a clock on the collectives."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from training.job import TrainJob, WorkerContext

_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier", "all_gather", "reduce_scatter"),
    *(
        "all_gather_into_tensor",
        "reduce_scatter_tensor",
        "all_gather_single",
        "reduce_scatter_single",
    ),
)


class _Clock:
    """How long collectives block this worker, which includes waiting for slower ones."""

    def __init__(self) -> None:
        self.seconds, self.depth = 0.0, 0
        self.synchronizes = False
        """A GPU's share can only be seen by waiting for it, which undoes the overlap."""

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if self.synchronizes:
                torch.cuda.synchronize()
            began, self.depth = time.perf_counter(), self.depth + 1
            result = function(*arguments, **options)
            if self.synchronizes:
                torch.cuda.synchronize()
            self.depth -= 1
            self.seconds += (time.perf_counter() - began) * (not self.depth)
            return result

        return call

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(dist.Work, "wait", self.timed(dist.Work.wait)))
            for name in filter(lambda name: hasattr(dist, name), _COLLECTIVES):
                stack.enter_context(mock.patch.object(dist, name, self.timed(getattr(dist, name))))
            yield


def time_steps(jobs: dict[str, TrainJob], context: WorkerContext, device: torch.device) -> None:
    """The first worker emits each job's steps as `trial`, and then that it is `done`."""
    clock, on_gpu = _Clock(), device.type == "cuda"
    with clock.running():
        from training.checkpoint import state
        from training.data.batches import prefetch
        from training.trainer import Trainer

        for name, job in jobs.items():
            trainer, steps = Trainer(job, context, device), range(1, job.train.steps + 1)
            state.restore(trainer.engine, job, context)
            began = time.perf_counter()
            for step, share in zip(steps, prefetch(trainer.share, steps), strict=True):
                fetched, clock.seconds = time.perf_counter(), 0.0
                clock.synchronizes = on_gpu and step % 2 == 0
                tokens = trainer.step(step, share)["tokens"]
                trainer.anyone(context.must_leave(), False)
                seconds = {"step_s": time.perf_counter() - began, "data_s": fetched - began}
                timing = seconds | {"communication_s": clock.seconds, "peak_bytes": _peak(on_gpu)}
                uses = {
                    "for_speed": not clock.synchronizes,
                    "for_split": clock.synchronizes == on_gpu,
                }
                if not context.rank:
                    described = {"trial": name, "number": step, "zero": trainer.engine.stage}
                    context.emit(described | timing | uses | {"tokens": tokens})
                began = time.perf_counter()
            del trainer
    if not context.rank:
        context.emit({"done": True})


def _peak(on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def time_all_reduce(context: WorkerContext, device: torch.device) -> None:
    """Emits the bus bandwidth, as NCCL's tests define it: what each link carries."""
    values, times = torch.zeros(1 << (26 if device.type == "cuda" else 22), device=device), []
    for _ in range(6):
        context.report_progress()
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - began)
    carried = 2 * (context.world_size - 1) / context.world_size * values.nbytes
    if not context.rank:
        speed = carried / sorted(times)[len(times) // 2]
        context.emit({"done": True, "workers": context.world_size, "bytes_per_s": speed})
