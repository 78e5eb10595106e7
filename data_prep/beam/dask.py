"""What Beam's Dask runner needs: it waits for ever on a cluster without workers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from data_prep.errors import InputError
from data_prep.io import storage

WORKERLESS_S = 45


@contextmanager
def watched(options: dict[str, Any], shared_url: str) -> Iterator[Callable[[], str | None]]:
    """Check that all workers see `shared_url`, and yield a test for what stalls the job."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("Beam's Dask runner needs Dask: pip install 'dask[distributed]'") from None
    where = {key: options[key] for key in ("address", "scheduler_file") if options.get(key)}
    if not where:  # Beam then starts a cluster of its own, which replaces its workers
        yield lambda: None
        return
    try:
        client = Client(**where, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {', '.join(where.values())}: {error}"
        ) from None
    last_had_workers = time.monotonic()

    def trouble() -> str | None:
        nonlocal last_had_workers
        if client.status != "running":
            return "the Dask scheduler is gone"
        if client.scheduler_info().get("workers"):
            last_had_workers = time.monotonic()
        idle = time.monotonic() - last_had_workers > WORKERLESS_S
        return f"the Dask cluster has had no worker for {WORKERLESS_S} s" if idle else None

    with client:
        for worker, answer in client.run(storage.exists, shared_url, on_error="return").items():
            if answer is not True:
                cause = answer or "it is not there. Use storage that they share"
                raise InputError(f"the Dask worker {worker} cannot read {shared_url}: {cause}.")
        yield trouble
