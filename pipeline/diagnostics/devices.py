"""The memory and speed of the devices that `lacuna plan` knows."""

import re
import subprocess
from contextlib import suppress
from typing import NamedTuple

from data_prep import host
from data_prep.errors import InputError

_GIB = 1 << 30


class Device(NamedTuple):
    name: str
    memory: int
    flops: float
    """The maker's dense peak in `precision`."""
    precision: str = "bf16"
    utilisation: float = 0.4
    """The share of that peak which training is assumed to reach. It is not measured."""

    @property
    def kind(self) -> str:
        return "cpu" if self.name == "cpu" else "cuda"


GPUS = {
    device.name: device
    for device in (
        Device("b200", 178 * _GIB, 2250e12),
        Device("h200", 140 * _GIB, 989e12),
        Device("h100", 79 * _GIB, 989e12),
        Device("a100", 79 * _GIB, 312e12),
        Device("a100-40", 39 * _GIB, 312e12),
        Device("l40s", 44 * _GIB, 362e12),
        Device("rtx4090", 23 * _GIB, 165e12),
        Device("l4", 22 * _GIB, 121e12),
        Device("v100", 15 * _GIB, 125e12, "fp16"),
        Device("t4", 14 * _GIB, 65e12, "fp16"),
    )
}
_CORE_FLOPS = 80e9
"""Two AVX2 units at 2.5 GHz."""


def find(name: str | None, workers: int, cores: int | None, wanted: str) -> Device:
    """The device of this name, or else this machine's. `wanted` is `cluster.device`."""
    if name:
        name = name.lower()
    elif wanted != "cpu":
        name = _own_gpu()
    if not name and wanted == "gpu":
        raise InputError(f"name the GPU to plan for, with --device: {', '.join(GPUS)}")
    if not name or name == "cpu":
        worker_cores = cores or host.cores() / workers
        return Device("cpu", host.memory() // workers, worker_cores * _CORE_FLOPS, "fp32", 0.6)
    if name not in GPUS:
        raise InputError(f"--device {name} is unknown. These are known: cpu, {', '.join(GPUS)}.")
    return GPUS[name]


def _own_gpu() -> str | None:
    """This machine's GPU, by its name in `GPUS` if it has one."""
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        text = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
        words = re.findall(r"[a-z0-9]+", text.lower().replace("rtx ", "rtx"))
        known = next((word for word in words if word in GPUS), text.partition("\n")[0] or None)
        return "a100-40" if known == "a100" and "40gb" in words else known
    return None
