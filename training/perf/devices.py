"""The GPUs that Lacuna knows, as their makers describe them."""

import re
from typing import NamedTuple

_GIB = 1 << 30
PCIE = 160


class Device(NamedTuple):
    name: str
    memory: int
    flops: float
    """The maker's dense peak in `precision`."""
    precision: str = "bf16"
    utilisation: float = 0.63
    """The share of that peak which a very wide model's products are assumed to reach."""
    link: float = 0
    """The Gbit/s that a collective reaches among the devices of one node."""
    has_fp8: bool = True

    @property
    def kind(self) -> str:
        return "cpu" if self.name == "cpu" else "cuda"


GPUS = {
    device.name: device
    for device in (
        Device("b200", 178 * _GIB, 2250e12, link=5600),
        Device("h200", 140 * _GIB, 989e12, link=2900),
        Device("h200-nvl", 140 * _GIB, 835e12, link=PCIE),
        Device("h100", 79 * _GIB, 989e12, link=2900),
        Device("h100-nvl", 93 * _GIB, 835e12, link=PCIE),
        Device("h100-pcie", 79 * _GIB, 756e12, link=PCIE),
        Device("a100", 79 * _GIB, 312e12, utilisation=0.78, link=1800, has_fp8=False),
        Device("a100-40", 39 * _GIB, 312e12, utilisation=0.78, link=1800, has_fp8=False),
        Device("l40s", 44 * _GIB, 362e12, link=PCIE),
        Device("rtx4090", 23 * _GIB, 165e12, link=PCIE),
        Device("l4", 22 * _GIB, 121e12, link=PCIE),
        Device("v100", 15 * _GIB, 125e12, "fp16", link=1000, has_fp8=False),
        Device("t4", 14 * _GIB, 65e12, "fp16", link=PCIE / 2, has_fp8=False),
    )
}


def known_gpu(description: str) -> Device | None:
    """The one that a driver calls so, as in `NVIDIA H100 80GB HBM3`."""
    words = set(re.findall(r"[a-z0-9]+", description.lower().replace("rtx ", "rtx")))
    names = [name for name in GPUS if words.issuperset(name.split("-"))]
    return GPUS[max(names, key=len)] if names else None
