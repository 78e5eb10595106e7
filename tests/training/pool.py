"""Workers that stay alive between tests, without Ray."""

import gc
import multiprocessing
import os
import sys
import traceback
from dataclasses import dataclass, field

import psutil

from training.distributed.group import joined
from training.job.events import Note


@dataclass
class WorkerContext:
    rank: int
    world_size: int
    local_world_size: int
    gpu: int | None
    store: str
    host: str = "127.0.0.1"
    events: list = field(default_factory=list)

    def broadcast(self, _):
        return self.store

    def emit(self, event, is_step=False):
        self.events.append(event)

    def report_progress(self):
        pass

    def must_leave(self):
        return False


def _serve(context, pipe):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    if os.access(sys.prefix, os.W_OK):  # compiled kernels last as long as the environment does
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(sys.prefix, "cache", "inductor")
    import torch

    torch.set_num_threads(1)
    with joined(context) as device:
        while call := pipe.recv():
            context.events.clear()
            try:
                pipe.send((call[0](context, device, *call[1:]), None, context.events))
            except Exception as error:
                error.add_note(traceback.format_exc())
                pipe.send((None, error, context.events))
            gc.freeze()  # ZeRO 3 collects garbage as it starts, which would take ever longer


class Pool:
    def __init__(self, workers, store, on_gpus=False):
        starter = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
        starter.set_forkserver_preload(["tests.training.preload"])
        self._pipes, self._processes, self.broken = [], [], False
        for rank in range(workers):
            ours, theirs = starter.Pipe()
            context = WorkerContext(rank, workers, workers, rank if on_gpus else None, store)
            process = starter.Process(target=_serve, args=(context, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def call(self, function, *arguments):
        """Each worker's `function(context, device, *arguments)`."""
        self.broken = True
        for pipe in self._pipes:
            pipe.send((function, *arguments))
        results, self.events = [], []
        for pipe in self._pipes:
            assert pipe.poll(300), "a worker hangs"
            result, error, events = pipe.recv()
            self.events.append(events)
            if error:
                raise error
            results.append(result)
        self.broken = False
        return results

    def is_worn(self):
        """Each process group that the workers have made has a thread that wakes every 10 ms."""
        return self.broken or psutil.Process(self._processes[0].pid).num_threads() > 24

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def run_loop(context, device, job):
    from training.worker import loop
    from training.worker.logits import store_logits
    from training.worker.trainer import Trainer

    assert store_logits(job, context, device)
    loop.run(Trainer(job, context, device))
    return [event.text for event in context.events if isinstance(event, Note)]
