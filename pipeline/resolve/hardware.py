"""The devices that a run is planned or sized for."""

import subprocess
from contextlib import suppress
from typing import NamedTuple

from cluster.connection import connected
from cluster.errors import ClusterError
from cluster.settings import ClusterSettings
from data_prep import host
from data_prep.errors import InputError
from data_prep.io import scratch
from training.perf.devices import GPUS, PCIE, Device, known_gpu

_GIB = 1 << 30
UNKNOWN_FLOPS = 100e12
_CORE_FLOPS = 80e9
"""Two AVX2 units at 2.5 GHz."""
_LOOPBACK = 16


class Hardware(NamedTuple):
    """The options of `lacuna plan`."""

    device: str | None = None
    network: float = 100
    gpus_per_node: int | None = None
    link: float | None = None
    memory: float | None = None
    tflops: float | None = None
    price: float | None = None

    def node(self, cluster: ClusterSettings) -> tuple[Device, int]:
        """The device that is named, or else this machine's, and how many of them a node has."""
        gib = self.memory
        name = self.device.lower() if self.device else "gpu" if gib else None
        if not name and cluster.device != "cpu":
            name, gib = _own_gpu()
        if not name and cluster.device == "gpu":
            raise InputError(f"name the GPU to plan for, with --device: {', '.join(GPUS)}")
        if not name or name == "cpu":
            in_node = cluster.tensor_parallel if cluster.address else cluster.workers
            return self._cpu(cluster), in_node
        if name not in GPUS and not gib:
            raise InputError(
                f"--device {name} is unknown, so give its --memory and --tflops. "
                f"These are known: cpu, {', '.join(GPUS)}."
            )
        gpu = GPUS.get(name) or Device(name, 0, UNKNOWN_FLOPS, link=PCIE)
        memory = int(gib * _GIB) if gib else gpu.memory
        flops = self.tflops * 1e12 if self.tflops else gpu.flops
        gpu = gpu._replace(memory=memory, flops=flops, link=self.link or gpu.link)
        return gpu, self.gpus_per_node or 8

    def _cpu(self, cluster: ClusterSettings) -> Device:
        for name in ("gpus_per_node", "memory", "tflops"):
            if getattr(self, name):
                flag = name.replace("_", "-")
                raise InputError(
                    f"--{flag} describes GPUs, and this plan is for a CPU. Set --device."
                )
        flops = _CORE_FLOPS * (
            cluster.cores or max(host.cores() / cluster.workers, bool(cluster.address))
        )
        memory = host.memory() // cluster.workers
        return Device("cpu", memory, flops, "fp32", 0.6, self.link or _LOOPBACK)


def _own_gpu() -> tuple[str | None, float | None]:
    """This machine's GPU, by its name in `GPUS` if it has one, and its GiB."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
        text = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
        name, _, mib = text.partition("\n")[0].lower().rpartition(",")
        known = known_gpu(name)
        return known.name if known else name, float(mib) / 1024
    return None, None


def of_workers(cluster: ClusterSettings) -> Hardware:
    """What a run will train on. A GPU that is not known, or not there yet, counts as an A100."""
    has_gpus, names, gib = cluster.device == "gpu", [], None
    if cluster.device != "cpu" and not cluster.address:
        own, gib = _own_gpu()
        names = [own] if own else []
    elif cluster.device != "cpu":
        from cluster.nodes import Nodes

        try:
            with scratch.folder() as folder, connected(cluster.address, 1, folder):
                nodes = Nodes.now().resources.values()
        except ClusterError as error:
            raise InputError(str(error)) from None
        resources = {name.lower() for node in nodes for name in node}
        has_gpus |= "gpu" in resources
        names = [name for name in GPUS if f"accelerator_type:{name}" in resources]
    if not (has_gpus or names):
        return Hardware("cpu")
    return Hardware(next((name for name in names if name in GPUS), "a100"), memory=gib)
