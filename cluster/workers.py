"""Ray Train workers that each run a given function."""

import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from cluster.settings import ClusterError, ClusterSettings, WorkerError

Event = dict[str, Any]


@dataclass
class Place:
    """What the function is told of its worker."""

    rank: int
    workers: int
    local_workers: int
    gpu: int | None
    host: str
    broadcast: Callable[[Any], Any]
    emit: Callable[[Event], None]


class _Mailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []

    def put(self, event: Event) -> None:
        self._events.append(event)

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL reaches a neighbour's GPU only if it can see it


@dataclass
class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The one keeps asking for a dashboard; the other serves Ray Data. Each starts a process.
        unused = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in unused]


def run(
    function: Callable[[Place], None],
    settings: ClusterSettings,
    environment: dict[str, str],
    receive: Callable[[Event], None],
    shared: str,
) -> None:
    """Return when all workers have. Raises what the function raised.

    `shared` is a folder that every node sees, which Ray Train insists on.
    """
    on_gpus = _uses_gpus(settings)
    mailbox = ray.remote(num_cpus=0)(_Mailbox).remote()
    finished: Future[None] = Future()

    def fit(scratch: str) -> None:
        try:
            _Trainer(
                partial(_work, function, mailbox, on_gpus),
                backend_config=_Config(),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=settings.workers, use_gpu=on_gpus
                ),
                run_config=ray.train.RunConfig(
                    storage_path=scratch, worker_runtime_env={"env_vars": environment}
                ),
            ).fit()
            finished.set_result(None)
        except BaseException as error:
            finished.set_exception(error)

    parent = shared if settings.address else None
    with tempfile.TemporaryDirectory("", ".ray-", parent, ignore_cleanup_errors=True) as scratch:
        # On the main thread, Ray Train would answer Ctrl-C with exit status 0.
        threading.Thread(target=fit, args=[scratch], daemon=True).start()
        done = False
        while not done:
            done = bool(wait([finished], timeout=0.25).done)
            for event in ray.get(mailbox.take.remote()):
                receive(event)
    if error := finished.exception():
        raise _cause(error)


def _uses_gpus(settings: ClusterSettings) -> bool:
    resources = ray.cluster_resources()
    on_gpus = settings.device == "gpu" or (settings.device == "auto" and "GPU" in resources)
    kind = "GPU" if on_gpus else "CPU"
    if (present := int(resources.get(kind, 0))) < settings.workers:
        raise ClusterError(
            f"cluster.workers={settings.workers} needs as many {kind}s, and there are {present}. "
            f"Lower it{', or set cluster.device=cpu' * on_gpus}."
        )
    return on_gpus


def _work(function: Callable[[Place], None], mailbox: Any, on_gpus: bool) -> None:
    context = ray.train.get_context()
    gpu = None
    if on_gpus:
        gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(ray.get_gpu_ids()[0]))
    sent: list[Any] = []

    def emit(event: Event) -> None:
        sent[:] = [mailbox.put.remote(event)]

    try:
        function(
            Place(
                rank=context.get_world_rank(),
                workers=context.get_world_size(),
                local_workers=context.get_local_world_size(),
                gpu=gpu,
                host=ray.util.get_node_ip_address(),
                broadcast=broadcast_from_rank_zero,
                emit=emit,
            )
        )
    finally:
        ray.get(sent)


def _cause(error: BaseException) -> BaseException:
    failures = getattr(error, "worker_failures", {})
    raised = [failure for failure in failures.values() if hasattr(failure, "_base_exc")]
    if len(raised) < len(failures):
        rank = next(rank for rank, failure in failures.items() if failure not in raised)
        return WorkerError(f"worker {rank} died, perhaps for lack of memory")
    for failure in raised:
        failure._base_exc.add_note(str(failure))  # the worker's traceback
    return raised[0]._base_exc if raised else error
