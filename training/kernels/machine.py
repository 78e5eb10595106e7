"""What this machine is good at, from what it reports: a timing would make runs unrepeatable."""

import os
import shutil
from functools import cache
from pathlib import Path

import torch


@cache
def _cpu() -> set[str]:
    """The words of the first processor's description: its vendor and flags among them."""
    info = Path("/proc/cpuinfo")
    return set(info.read_text().partition("\n\n")[0].split()) if info.exists() else set()


def onednn_is_faster() -> bool:
    """MKL, PyTorch's default for fp32, leaves AVX-512 unused on AMD processors."""
    return {"AuthenticAMD", "avx512f"} <= _cpu() and torch.backends.mkldnn.is_available()


def kind(device: torch.device) -> str:
    """`cpu` or `cuda`. A rehearsal's `meta` device takes the GPU's path."""
    return "cpu" if device.type == "cpu" else "cuda"


def compiles_for_gpu(x: torch.Tensor) -> bool:
    """Whether an operation on this tensor is being compiled into a GPU's kernels."""
    return torch.compiler.is_compiling() and not x.is_cpu


def has_bf16(device: torch.device) -> bool:
    if kind(device) == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool({"avx512_bf16", "amx_bf16"} & _cpu())


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None
