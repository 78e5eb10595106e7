"""What runs in a worker, around the function that it was handed."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from cluster.credentials import borrow
from cluster.monitor import Event, Heartbeat

_BEAT_S = 1
_COLLECTIVES = ("torch/distributed/", "deepspeed/comm/")
_terminated = threading.Event()


def hear_sigterm() -> None:
    """Take it as notice to save. Only the main thread can arrange that."""
    signal.signal(signal.SIGTERM, lambda *_: _terminated.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


class WorkerContext:
    """What the function is told of its worker."""

    def __init__(self, mailbox: Any, attempt: int, on_gpus: bool) -> None:
        train = ray.train.get_context()
        self.rank: int = train.get_world_rank()
        self.world_size: int = train.get_world_size()
        self.local_world_size: int = train.get_local_world_size()
        self.host: str = ray.util.get_node_ip_address()
        self.gpu: int | None = None
        if on_gpus:
            visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            self.gpu = visible.index(str(ray.get_gpu_ids()[0]))
        self._node = ray.get_runtime_context().get_node_id()
        self._mailbox, self._attempt, self._thread = mailbox, attempt, threading.get_ident()
        self._pulses, self._leave = 0, False

    def broadcast(self, value: Any) -> Any:
        return broadcast_from_rank_zero(value)

    def emit(self, event: Event, is_step: bool = False) -> None:
        self._mailbox.put.remote(self._attempt, event, is_step)

    def report_progress(self) -> None:
        self._pulses += 1

    def must_leave(self) -> bool:
        return self._leave or _terminated.is_set()

    def beat(self) -> None:
        """Returns when the mailbox has all that was sent before."""
        frame = sys._current_frames().get(self._thread)
        frames = list(traceback.walk_stack(frame)) if frame else []
        files = [frame.f_code.co_filename for frame, _ in frames]
        # Python's own waiting says nothing of the cause.
        telling = (
            f"in {frame.f_code.co_name} ({os.path.basename(file)}, line {line})"
            for file, (frame, line) in zip(files, frames, strict=True)
            if not file.endswith(("threading.py", "futures/_base.py"))
        )
        waiting = any(part in file for file in files for part in _COLLECTIVES)
        who = self.rank, self.host, os.getpid(), self._node
        beat = Heartbeat(*who, self._pulses, next(telling, "done"), waiting, _terminated.is_set())
        self._leave = ray.get(self._mailbox.beat.remote(self._attempt, beat))


def work(
    function: Callable[[WorkerContext], None],
    mailbox: Any,
    attempt: int,
    on_gpus: bool,
    lent: dict[str, str],
) -> None:
    borrow(lent)
    context, done = WorkerContext(mailbox, attempt, on_gpus), threading.Event()
    if interface := _interface(context.host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")

    def keep_beating() -> None:
        while not done.wait(_BEAT_S):
            context.beat()

    context.beat()
    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        function(context)
    except RuntimeError:
        time.sleep(2)  # a collective fails when a peer has, and Ray Train reports only the first
        raise
    finally:
        done.set()
        context.beat()


def _interface(address: str) -> str | None:
    """Gloo and NCCL would guess, and often take loopback or a container bridge."""
    for name, addresses in psutil.net_if_addrs().items():
        if address in (each.address for each in addresses):
            return name
    return None
