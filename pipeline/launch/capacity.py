"""What this machine can hold, and how its cores and memory are handed to workers."""

import importlib.metadata
import os
import shutil
from pathlib import Path

from cluster.settings import ClusterSettings
from data_prep import host
from data_prep.errors import InputError
from data_prep.io import storage
from data_prep.io.run_paths import RunPaths
from data_prep.objectives.base import Vocabulary
from data_prep.readers.sources import Source
from data_prep.shards import estimate
from pipeline.resolve.settings import Preparation, Training
from training.perf import memory

ALLOCATOR = {
    # Freed tensors stay in the heap; else each step takes a page fault for each page it uses.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    # Ray trains on a thread, whose own arena would map large blocks regardless.
    "MALLOC_ARENA_MAX": "1",
}


def placement(cluster: ClusterSettings) -> ClusterSettings:
    """The settings with `device: auto` decided, where that can be done without Ray."""
    if cluster.address or cluster.device == "cpu":
        return cluster
    cpu_build = importlib.metadata.version("torch").endswith("+cpu")
    if not cpu_build and (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")):
        return cluster
    if cluster.device == "gpu":
        cause = "this build of PyTorch has no CUDA" if cpu_build else "this machine has none"
        raise InputError(f"cluster.device=gpu, but {cause}. Set it to cpu or auto.")
    return cluster.model_copy(update={"device": "cpu"})


def check(training: Training, vocabulary: Vocabulary | None = None) -> None:
    """Refuse what this machine's CPU cannot do or hold. Ray answers for GPUs and clusters."""
    cluster = placement(training.cluster)
    if cluster.address or cluster.device != "cpu":
        return
    if training.train.precision == "fp16":
        raise InputError("train.precision=fp16 needs a GPU. On a CPU, use auto, fp32 or bf16.")
    workers, cores = cluster.workers, host.cores()
    if workers > (most := max(4, 2 * cores)):
        raise InputError(
            f"cluster.workers={workers} is more than this machine can hold: it has {cores} cores, "
            f"enough for {most}. Lower it, or name a cluster in cluster.address."
        )
    arch = training.architecture(vocabulary)
    teacher = memory.teacher_bytes(training.teacher, training.train.precision)
    needed = workers * (memory.PROCESS + teacher + memory.state(arch, training.train.zero, workers))
    if needed > host.memory():
        raise InputError(
            f"cluster.workers={workers} with {arch.parameters:,} parameters at ZeRO "
            f"{training.train.zero} needs {needed / 2**30:,.1f} GiB, and this machine has "
            f"{host.memory() / 2**30:,.1f}. Choose fewer workers, a smaller model, or a cluster."
        )


def check_disk(preparation: Preparation, sources: list[Source], run: RunPaths) -> None:
    """Refuse shards that cannot fit on the run's disk."""
    if not storage.is_local(run.url) or preparation.data.max_documents:
        return
    data, vocab_size = preparation.data, preparation.tokenizer.vocab_size
    rows = estimate.rows(estimate.tokens(sources), preparation.objective, data.seq_len)
    needed = rows * estimate.row_bytes(preparation.objective, data, vocab_size)
    folder = next(path for path in (Path(run.url), *Path(run.url).parents) if path.is_dir())
    room = shutil.disk_usage(folder).free + sum(storage.sizes(run.shards).values())
    if needed > 2 * room:  # the estimate can be off by half, and cleaning drops text
        raise InputError(
            f"the shards would take about {needed / 2**30:,.1f} GiB, and the disk of {run.shown} "
            f"has {room / 2**30:,.1f} free. Lower data.noised_copies, set objective.online=true, "
            "or choose another out=."
        )


def worker_environment(cluster: ClusterSettings) -> dict[str, str]:
    environment = {name: os.environ.get(name, value) for name, value in ALLOCATOR.items()}
    if not cluster.address:
        threads = str(cluster.cores or max(1, host.cores() // cluster.workers))
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", threads)
    return environment
