"""Prints the device and the library versions that a benchmark would run on, in one line."""

import platform
from importlib.metadata import version

import torch


def device() -> torch.device:
    """The device that the benchmarks train on."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        gpu += " without FP8"
    libraries = [f"{name} {version(name)}" for name in ("torch", "deepspeed", "transformers")]
    return ", ".join([gpu, f"Python {platform.python_version()}", *libraries])


if __name__ == "__main__":
    print(describe())
