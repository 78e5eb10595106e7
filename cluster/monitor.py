"""The actor that passes workers' events and heartbeats to the driver, and its request to stop."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

Event = Any
_HEARTBEATS_PER_S = 250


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
