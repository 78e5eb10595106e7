"""The workers' process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from data_prep.io import scratch
from training.job import Place

# The driver finds a worker that hangs. PyTorch would blame those that wait for it.
_NEVER = timedelta(days=7)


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
    with scratch.folder() as folder:
        dist.init_process_group(
            backend,
            store=_store(place, folder),
            rank=place.rank,
            world_size=place.workers,
            timeout=_NEVER,
        )
        yield device
        dist.barrier()
        dist.destroy_process_group()


def _store(place: Place, folder: str) -> dist.Store:
    if place.local_workers == place.workers:
        # A TCP store would listen on every interface, and ask DNS for each client's name.
        return dist.FileStore(place.broadcast(os.path.join(folder, "store")), place.workers)
    if place.rank:
        return dist.TCPStore(*place.broadcast(None))
    store = dist.TCPStore(place.host, 0, is_master=True, wait_for_workers=False)
    place.broadcast((place.host, store.port))
    return store
