"""Has the workers' imports done on this machine, while the driver is still busy with its own."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import mkdtemp

from cluster.fork_server import ForkServer
from data_prep import host
from data_prep.io import scratch
from pipeline import process

ALLOCATOR = {
    # Freed tensors stay in the heap; else each step takes a page fault for each page it uses.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    # A thread's own arena would map large blocks regardless.
    "MALLOC_ARENA_MAX": "1",
}
_TRAINING = ("run", "distill", "finetune", "train", "forecast", "sweep", "mix")
_servers: list[ForkServer] = []


def start_for(words: list[str]) -> None:
    """Start it before a command line is even read, if that is likely to train here."""
    trains = len(words) > 1 and words[0] in _TRAINING and not {"-h", "--help"} & set(words)
    is_here = not any(word.startswith("cluster.address=") for word in words)
    # On one core, it would hold up a refusal and gain nothing.
    if trains and is_here and host.cores() > 1:
        with suppress(OSError):  # a command that needs it meets the same error, and can report it
            start()


def start() -> ForkServer:
    """Start the process from which an embedded Ray's workers are forked, unless it runs."""
    if not _servers:
        environment = ALLOCATOR | process.openmp_environment() | os.environ
        _servers.append(ForkServer(f"{__name__}:_import", environment, mkdtemp(dir=scratch.own())))
    return _servers[0]


def stop() -> None:
    while _servers:
        _servers.pop().close()


@contextmanager
def serving() -> Iterator[None]:
    try:
        start().show_output()
        yield
    finally:
        stop()


def has_nvidia_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or os.path.exists("/dev/nvidiactl")


def _import() -> None:
    import torch

    # DeepSpeed opens a GPU as it is imported, and a forked process could then use none.
    if not (torch.version.cuda and has_nvidia_driver()):
        from training.worker import entry

        os.environ["DS_ACCELERATOR"] = "cpu"
        entry.import_trainer()
