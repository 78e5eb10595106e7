"""The actor through which workers and their driver hear of each other."""

import time
from dataclasses import dataclass, field
from typing import Any

Event = Any


@dataclass
class Heartbeat:
    """A worker's sign of life."""

    rank: int
    host: str
    pid: int
    node: str
    pulses: int
    where: str
    """The line that it is at."""
    waiting: bool
    """Whether that is in a collective."""
    terminated: bool
    """Whether it got SIGTERM."""
    heard: float = 0


@dataclass
class WorkerStatus:
    events: list[Event] = field(default_factory=list)
    beats: dict[int, Heartbeat] = field(default_factory=dict)
    moved: float = field(default_factory=time.monotonic)
    """When any worker last got on."""
    now: float = 0
    stepped: bool = False

    def laggard(self) -> tuple[Heartbeat, str]:
        """The worker that the others are waiting for, and what it is doing."""
        stalled = self.now - self.moved

        def is_frozen(beat: Heartbeat) -> bool:
            return self.now - beat.heard > max(2.5, stalled / 2)

        beat = min(self.beats.values(), key=lambda b: (not is_frozen(b), b.waiting, b.pulses))
        return beat, "its process does not respond" if is_frozen(beat) else f"it is {beat.where}"


class WorkerMonitor:
    """It hears only the newest attempt: a worker of an earlier one may still be alive."""

    def open(self, attempt: int) -> None:
        self._attempt, self._news, self._leave = attempt, WorkerStatus(), False

    def put(self, attempt: int, event: Event, is_step: bool = False) -> None:
        if attempt == self._attempt:
            self._news.events.append(event)
            self._news.stepped |= is_step
            self._news.moved = time.monotonic()  # it may come before the beat that would say so

    def beat(self, attempt: int, beat: Heartbeat) -> bool:
        """Whether the worker is to save and end."""
        if attempt == self._attempt:
            beat.heard, before = time.monotonic(), self._news.beats.get(beat.rank)
            if not before or before.pulses != beat.pulses:
                self._news.moved = beat.heard
            self._news.beats[beat.rank] = beat
        return self._leave

    def take(self, leave: bool) -> WorkerStatus:
        news, self._leave = self._news, leave
        self._news = WorkerStatus([], dict(news.beats), news.moved, stepped=news.stepped)
        news.now = time.monotonic()
        return news
