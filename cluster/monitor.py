"""The line between workers and their driver: events, heartbeats, and the request to stop.

Each worker has a `WorkerContext`, and one actor, the `WorkerMonitor`, collects what they send.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import psutil
import ray

from cluster.calls import Environment
from cluster.credentials import borrow
from cluster.errors import will_repeat

Event = Any
_HEARTBEATS_PER_S = 250
_COLLECTIVES = ("torch/distributed/", "deepspeed/comm/")
_got_sigterm = threading.Event()


def heartbeat_s(workers: int) -> float:
    """The time between a worker's heartbeats, which keeps the load on the monitor bounded."""
    return max(1, workers / _HEARTBEATS_PER_S)


@dataclass
class Heartbeat:
    """What a worker reports about itself every `heartbeat_s` seconds."""

    rank: int
    host: str
    pid: int
    node: str
    progress: int
    """How often it has called `report_progress`."""
    location: str
    """The line of code that it is at."""
    in_collective: bool
    got_sigterm: bool
    received_at: float = 0


@dataclass
class WorkerStatus:
    """New events, and each worker's latest heartbeat. Times are on the monitor's clock."""

    events: list[Event] = field(default_factory=list)
    heartbeats: dict[int, Heartbeat] = field(default_factory=dict)
    progressed_at: float = 0
    """When any worker last made progress."""
    now: float = 0
    has_stepped: bool = False

    @property
    def stalled_s(self) -> float:
        return self.now - self.progressed_at

    def is_frozen(self, worker: Heartbeat) -> bool:
        """Whether a worker has sent no heartbeat for most of the stall."""
        usual_s = heartbeat_s(len(self.heartbeats))
        return self.now - worker.received_at > max(2.5 * usual_s, self.stalled_s / 2)

    def straggler(self) -> Heartbeat:
        """The worker that the others are waiting for."""
        return min(
            self.heartbeats.values(),
            key=lambda worker: (not self.is_frozen(worker), worker.in_collective, worker.progress),
        )


class WorkerMonitor:
    """Collects the status of the newest attempt. Workers of earlier ones may live on, unheard."""

    def start_attempt(self, attempt: int) -> None:
        self._attempt = attempt
        self._status = WorkerStatus(progressed_at=time.monotonic())
        self._must_leave = False
        self._broadcasts: list[Any] = []

    def put(self, attempt: int, event: Event, is_step: bool = False) -> None:
        if attempt == self._attempt:
            self._status.events.append(event)
            self._status.has_stepped |= is_step
            self._status.progressed_at = time.monotonic()  # the next heartbeat may be late

    def heartbeat(self, attempt: int, heartbeat: Heartbeat) -> bool:
        """Record a heartbeat, and return whether the worker must save and end."""
        if attempt == self._attempt:
            heartbeat.received_at = time.monotonic()
            previous = self._status.heartbeats.get(heartbeat.rank)
            if not previous or previous.progress != heartbeat.progress:
                self._status.progressed_at = heartbeat.received_at
            self._status.heartbeats[heartbeat.rank] = heartbeat
        return self._must_leave

    def broadcast(self, attempt: int, value: Any) -> None:
        if attempt == self._attempt:
            self._broadcasts.append(value)

    def broadcasts(self, attempt: int, first: int) -> list[Any]:
        """The values that this attempt has broadcast so far, from a given one on."""
        return self._broadcasts[first:] if attempt == self._attempt else []

    def poll(self, must_leave: bool) -> WorkerStatus:
        """Hand over the status. With `must_leave`, ask the workers to save and end."""
        self._must_leave = must_leave
        status = replace(self._status, now=time.monotonic())
        self._status = replace(status, events=[], heartbeats=dict(status.heartbeats))
        return status


class Seat(NamedTuple):
    rank: int
    world_size: int
    local_world_size: int
    gpu: str
    """Its id, which is empty on a CPU."""
    node_gpus: list[str]
    """Those of all the group's workers on this node."""


class WorkerContext:
    """A worker's rank and device, and its line to the driver."""

    def __init__(self, seat: Seat, monitor: Any, attempt: int) -> None:
        self.rank, self.world_size, self.local_world_size = seat[:3]
        self.host: str = ray.util.get_node_ip_address()
        self.gpu = seat.node_gpus.index(seat.gpu) if seat.gpu else None
        self._node = ray.get_runtime_context().get_node_id()
        self._monitor, self._attempt = monitor, attempt
        self._thread = threading.get_ident()
        self._progress = self._broadcasts = 0
        self._must_leave = False

    def broadcast(self, value: Any) -> Any:
        """Return the value of rank 0."""
        if self.rank == 0:
            ray.get(self._monitor.broadcast.remote(self._attempt, value))
        ask = partial(self._monitor.broadcasts.remote, self._attempt, self._broadcasts)
        while not (new := ray.get(ask())):
            time.sleep(max(0.02, self.world_size / 500))
        self._broadcasts += 1
        return new[0]

    def emit(self, event: Event, is_step: bool = False) -> None:
        self._monitor.put.remote(self._attempt, event, is_step)

    def report_progress(self) -> None:
        self._progress += 1

    def must_leave(self) -> bool:
        return self._must_leave or _got_sigterm.is_set()

    def send_heartbeat(self) -> None:
        """Send a heartbeat, and wait until the monitor has it and all earlier events."""
        innermost = sys._current_frames().get(self._thread)
        frames = traceback.walk_stack(innermost) if innermost else ()
        stack = [(frame.f_code, line) for frame, line in frames]
        locations = (
            f"in {code.co_name} ({os.path.basename(code.co_filename)}, line {line})"
            for code, line in stack
            # Python's own waiting says nothing of the cause.
            if not code.co_filename.endswith(("threading.py", "futures/_base.py"))
        )
        heartbeat = Heartbeat(
            rank=self.rank,
            host=self.host,
            pid=os.getpid(),
            node=self._node,
            progress=self._progress,
            location=next(locations, "done"),
            in_collective=any(name in c.co_filename for c, _ in stack for name in _COLLECTIVES),
            got_sigterm=_got_sigterm.is_set(),
        )
        self._must_leave = ray.get(self._monitor.heartbeat.remote(self._attempt, heartbeat))


class TrainingWorker:
    """The actor that does one job after another. SIGTERM is its notice to save."""

    def __init__(self, environment: Environment, credentials: dict[str, str]) -> None:
        signal.signal(signal.SIGTERM, lambda *_: _got_sigterm.set())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        environment.apply()
        borrow(credentials)
        _choose_interface(ray.util.get_node_ip_address())

    def locate(self) -> tuple[str, str]:
        """Its node, and the id of its GPU."""
        return ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), "")

    def run(self, seat: Seat, function: bytes, monitor: Any, attempt: int) -> None:
        """The function comes pickled, since loading it may already open a GPU."""
        if seat.gpu:  # NCCL reaches a neighbour's GPU only if it can see it
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(seat.node_gpus)
        _call(pickle.loads(function), WorkerContext(seat, monitor, attempt))


def _call(function: Callable[[WorkerContext], None], context: WorkerContext) -> None:
    """Call the job's function, while a thread sends heartbeats."""
    finished = threading.Event()

    def send_heartbeats() -> None:
        while not finished.wait(heartbeat_s(context.world_size)):
            context.send_heartbeat()

    context.send_heartbeat()
    threading.Thread(target=send_heartbeats, daemon=True).start()
    try:
        function(context)
    except RuntimeError as error:
        if not will_repeat(error):
            time.sleep(2)  # a collective fails when a peer has, and the first to end is reported
        raise
    finally:
        finished.set()
        context.send_heartbeat()


def _choose_interface(host: str) -> None:
    """Name the interface that has this address: Gloo and NCCL often guess a wrong one."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
