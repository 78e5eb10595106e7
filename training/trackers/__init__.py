"""Trackers record each step's metrics. Only the driver calls them."""

from collections.abc import Callable

from data_prep.io.run_paths import RunPaths
from training.trackers.base import Tracker
from training.trackers.metrics import MetricsFile
from training.trackers.tensorboard import TensorBoard

TRACKERS: dict[str, Callable[[RunPaths], Tracker]] = {
    "jsonl": MetricsFile,  # always written, since reports and resuming read it
    "tensorboard": TensorBoard,
}
