"""The context of a worker that runs without Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class LocalContext:
    gpu: int | None = None
    emit: Callable[..., None] = lambda event, is_step=False: None
    broadcast: Callable[[Any], Any] = lambda value: value
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    host: str = "127.0.0.1"

    def report_progress(self) -> None:
        pass

    def must_leave(self) -> bool:
        return False
