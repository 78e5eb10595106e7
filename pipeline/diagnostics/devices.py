"""The memory and speed of the devices that `lacuna plan` knows."""

import re
import subprocess
from contextlib import suppress

from cluster.settings import ClusterSettings
from data_prep import host
from data_prep.errors import InputError
from training.perf.timing import Device

_GIB = 1 << 30
_PCIE = 160
GPUS = {
    device.name: device
    for device in (
        Device("b200", 178 * _GIB, 2250e12, link=5600),
        Device("h200", 140 * _GIB, 989e12, link=2900),
        Device("h100", 79 * _GIB, 989e12, link=2900),
        Device("a100", 79 * _GIB, 312e12, utilisation=0.78, link=1800),
        Device("a100-40", 39 * _GIB, 312e12, utilisation=0.78, link=1800),
        Device("l40s", 44 * _GIB, 362e12, link=_PCIE),
        Device("rtx4090", 23 * _GIB, 165e12, link=_PCIE),
        Device("l4", 22 * _GIB, 121e12, link=_PCIE),
        Device("v100", 15 * _GIB, 125e12, "fp16", link=1000),
        Device("t4", 14 * _GIB, 65e12, "fp16", link=_PCIE / 2),
    )
}
UNKNOWN_FLOPS = 100e12
_CORE_FLOPS = 80e9
"""Two AVX2 units at 2.5 GHz."""
_LOOPBACK = 16


def find(
    name: str | None, cluster: ClusterSettings, gib: float | None, tflops: float | None
) -> Device:
    """The device of this name, or else this machine's, with the memory and the peak if given."""
    name = name.lower() if name else "gpu" if gib else None
    if not name and cluster.device != "cpu":
        name, gib = _own_gpu()
    if not name and cluster.device == "gpu":
        raise InputError(f"name the GPU to plan for, with --device: {', '.join(GPUS)}")
    if not name or name == "cpu":
        cores = cluster.cores or host.cores() / cluster.workers
        memory = host.memory() // cluster.workers
        return Device("cpu", memory, cores * _CORE_FLOPS, "fp32", 0.6, _LOOPBACK)
    if name not in GPUS and not gib:
        raise InputError(
            f"--device {name} is unknown, so give its --memory and --tflops. "
            f"These are known: cpu, {', '.join(GPUS)}."
        )
    device = GPUS.get(name) or Device(name, 0, UNKNOWN_FLOPS, link=_PCIE)
    return device._replace(
        memory=int(gib * _GIB) if gib else device.memory,
        flops=tflops * 1e12 if tflops else device.flops,
    )


def _own_gpu() -> tuple[str | None, float | None]:
    """This machine's GPU, by its name in `GPUS` if it has one, and its GiB."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
        text = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
        name, _, mib = text.partition("\n")[0].lower().rpartition(",")
        words = re.findall(r"[a-z0-9]+", name.replace("rtx ", "rtx"))
        return next((word for word in words if word in GPUS), name), float(mib) / 1024
    return None, None
