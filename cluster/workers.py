"""One group of Ray Train workers, from its start to its end."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.exceptions import (
    WorkerGroupStartupFailedError,
    WorkerGroupStartupTimeoutError,
    WorkerHealthCheckFailedError,
)
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster import context
from cluster.monitor import Heartbeat
from cluster.settings import WorkerError


class PreemptedError(WorkerError):
    """A worker's node was taken away, with notice."""


class NotPlacedError(WorkerError):
    """The resources that seemed free were not."""


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL reaches a neighbour's GPU only if it can see it

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(context.hear_sigterm)


@dataclass
class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The one keeps asking for a dashboard; the other serves Ray Data. Each starts a process.
        unused = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in unused]


def start(
    work: Callable[[], None],
    count: int,
    resources: dict[str, int],
    environment: dict[str, str],
    scratch: str,
) -> Future[None]:
    """The future's exception is what a worker raised, or a `WorkerError`."""
    finished: Future[None] = Future()

    def fit() -> None:
        try:
            _Trainer(
                work,
                backend_config=_Config(),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=count, use_gpu="GPU" in resources, resources_per_worker=resources
                ),
                run_config=ray.train.RunConfig(
                    storage_path=scratch,
                    worker_runtime_env={"env_vars": environment},
                    failure_config=ray.train.FailureConfig(
                        controller_failure_limit=0, max_preemption_failures=0
                    ),
                ),
            ).fit()
            finished.set_result(None)
        except BaseException as error:
            finished.set_exception(_cause(error))

    # On the main thread, Ray Train would answer Ctrl-C with exit status 0.
    threading.Thread(target=fit, daemon=True).start()
    return finished


def kill(worker: Heartbeat) -> None:
    """By a signal from its own node, since a frozen process takes no message."""
    there = NodeAffinitySchedulingStrategy(worker.node, soft=False)
    ray.remote(num_cpus=0, scheduling_strategy=there)(_kill).remote(worker.pid)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _cause(error: BaseException) -> BaseException:
    starting = getattr(error, "controller_failure", None)
    if isinstance(starting, WorkerGroupStartupTimeoutError):
        return NotPlacedError("the cluster's nodes are busy")
    if isinstance(starting, WorkerGroupStartupFailedError):
        return WorkerError(f"a worker did not start: {str(starting).strip().splitlines()[-1]}")
    failures = getattr(error, "worker_failures", {})
    for rank, failure in failures.items():
        if getattr(getattr(failure, "health_check_failure", None), "preempted", False):
            return PreemptedError(f"the node of worker {rank} was taken away")
    for rank, failure in failures.items():
        if isinstance(failure, WorkerHealthCheckFailedError):
            return WorkerError(f"worker {rank} died (killed, out of memory, or its node is gone)")
    first = next(iter(failures.values()), error)
    return getattr(first, "_base_exc", first)
