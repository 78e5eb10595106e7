"""What this machine can hold, and how its cores and memory are handed to workers."""

import importlib.metadata
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from cluster.settings import ClusterSettings
from data_prep import host
from data_prep.costs import estimate
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.objectives.base import Vocabulary
from data_prep.readers.sources import Source
from pipeline import process
from pipeline.launch.preload import ALLOCATOR, has_nvidia_driver
from pipeline.recipe.schema import Recipe
from pipeline.resolve import jobs
from training.perf import memory

_ADVICE = "Lower it, or name a cluster in cluster.address."


def placement(cluster: ClusterSettings) -> ClusterSettings:
    """The settings, with `device: cpu` if the workers are to run here and there is no GPU."""
    if cluster.address or cluster.device == "cpu" or gpu_count():
        return cluster
    if cluster.device == "gpu":
        cause = "this build of PyTorch has no CUDA" if _is_cpu_build() else "this machine has none"
        raise InputError(f"cluster.device=gpu, but {cause}. Set it to cpu or auto.")
    return cluster.model_copy(update={"device": "cpu"})


def _is_cpu_build() -> bool:
    return importlib.metadata.version("torch").endswith("+cpu")


def gpu_count() -> int:
    """The GPUs that this process may use. PyTorch is loaded only if there may be some."""
    if _is_cpu_build() or not has_nvidia_driver():
        return 0
    import torch

    return torch.cuda.device_count()


def check(recipe: Recipe, vocabulary: Vocabulary | None = None) -> None:
    """Refuse what this machine cannot do or hold. `preflight.check` does so for a cluster."""
    cluster = placement(recipe.cluster)
    if cluster.device == "cpu":
        check_cpu_precision(recipe)
    if cluster.address:
        return
    check_counts(cluster)
    if cluster.device == "cpu":
        _check_memory(recipe, vocabulary)
    else:
        _check_gpus(recipe)


def check_counts(cluster: ClusterSettings) -> None:
    """Refuse more workers or cores than this machine can hold."""
    if cluster.address:
        return
    cores = host.cores()
    most = max(4, 2 * cores)
    counts = {"cores": cluster.cores or 1}
    if cluster.device == "cpu":
        counts["workers"] = cluster.workers
    for key, count in counts.items():
        if count > most:
            raise InputError(
                f"cluster.{key}={count} is more than this machine can hold: it has {cores} cores, "
                f"enough for {most}. {_ADVICE}"
            )


def check_cpu_precision(recipe: Recipe) -> None:
    """Refuse a precision that CPU workers do not have."""
    if recipe.train.precision == "fp16":
        raise InputError("train.precision=fp16 needs a GPU. On a CPU, use auto, fp32 or bf16.")


def _check_gpus(recipe: Recipe) -> None:
    cluster = recipe.cluster
    if cluster.fewest_workers > gpu_count():
        key = "min_workers" if cluster.min_workers else "workers"
        raise InputError(
            f"cluster.{key}={cluster.fewest_workers} needs a GPU for each worker, and this "
            f"machine has {gpu_count()}. {_ADVICE}"
        )
    if recipe.train.precision in ("bf16", "fp8"):
        import torch

        from training.distributed.precision import choose_precision

        choose_precision(recipe.train.precision, torch.device("cuda"))  # it refuses an older GPU


def _check_memory(recipe: Recipe, vocabulary: Vocabulary | None) -> None:
    workers = recipe.cluster.workers
    worker = jobs.worker(recipe, "cpu", "fp32", workers, vocabulary)
    needed = workers * (memory.PROCESS + max(worker.state(), worker.teacher_bytes))
    if needed > host.memory():
        raise InputError(
            f"cluster.workers={workers} with {worker.arch.parameters:,} parameters at ZeRO "
            f"{worker.stage} needs {needed / 2**30:,.1f} GiB, and this machine has "
            f"{host.memory() / 2**30:,.1f}. Choose fewer workers, a smaller model, or a cluster."
        )


def runs_in_memory(recipe: Recipe, vocabulary: Vocabulary) -> float:
    """How many such runs this machine's memory holds at once, if they run on it."""
    cluster = placement(recipe.cluster)
    if cluster.address:
        return math.inf
    worker = jobs.worker(recipe, "cpu", "fp32", cluster.workers, vocabulary)
    peak = worker.peak(worker.most_rows(host.memory() // cluster.workers), 2).total
    held = 2 * peak if cluster.device == "cpu" else 0  # the allocator holds more than the tensors
    return host.memory() // (cluster.workers * (2 * memory.PROCESS + held))


def check_disk(recipe: Recipe, sources: Sequence[Source], run: RunPaths) -> None:
    """Refuse shards that cannot fit on the run's disk."""
    if not storage.is_local(run.url) or recipe.data.max_documents:
        return
    data, vocab_size = recipe.data, recipe.tokenizer.vocab_size
    rows = estimate.rows(estimate.tokens(sources, vocab_size), recipe.objective, data.seq_len)
    needed = rows * estimate.row_bytes(recipe.objective, data, vocab_size)
    folder = next(path for path in (Path(run.url), *Path(run.url).parents) if path.is_dir())
    room = shutil.disk_usage(folder).free + sum(storage.sizes(run.shards).values())
    if needed > 2 * room:  # the estimate can be off by half, and cleaning drops text
        raise InputError(
            f"the shards would take about {needed / 2**30:,.1f} GiB, and the disk of {run.shown} "
            f"has {room / 2**30:,.1f} free. Lower data.noised_copies, set objective.online=true, "
            "or choose another out=."
        )


def worker_environment(cluster: ClusterSettings) -> dict[str, str]:
    """The workers' variables. The user's own allocator and thread settings win."""
    environment = {name: os.environ.get(name, value) for name, value in ALLOCATOR.items()}
    environment |= process.openmp_environment()
    if cluster.device == "cpu":  # Ray shows every GPU to a worker that has asked for none
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if not cluster.address:
        threads = str(cluster.cores or max(1, host.cores() // cluster.workers))
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", threads)
    return environment
