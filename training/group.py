"""The workers' process group."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from training.job import Place


@contextmanager
def joined(place: Place) -> Iterator[torch.device]:
    """Join the other workers, and yield this one's device."""
    device = torch.device("cpu") if place.gpu is None else torch.device("cuda", place.gpu)
    # DeepSpeed reads its place from the environment.
    os.environ.update(
        DS_ACCELERATOR=device.type,
        RANK=str(place.rank),
        WORLD_SIZE=str(place.workers),
        LOCAL_RANK=str(place.gpu or 0),
        LOCAL_SIZE=str(place.local_workers),
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=_store(place), rank=place.rank, world_size=place.workers)
    yield device
    dist.destroy_process_group()


def _store(place: Place) -> dist.Store:
    if place.rank:
        host, port = place.broadcast(None)
        return dist.TCPStore(host, port, place.workers)
    # Left to itself, the store listens on every interface.
    family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
    listener = socket.create_server((place.host, 0), family=family)
    host, port = place.broadcast((place.host, listener.getsockname()[1]))
    return dist.TCPStore(host, port, place.workers, True, master_listen_fd=listener.detach())
