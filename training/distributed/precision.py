"""What `auto` means for precision and compilation on a device."""

from collections.abc import Callable

import torch

from data_prep.errors import InputError
from training.job.train_job import TrainJob
from training.kernels import machine
from training.kernels.limits import fp8_refusal

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Compiling takes up to a minute, so a run must do this many FLOPs to win it back.
_WORTH_COMPILING = {"cpu": 1e15, "cuda": 1e17}


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted == "auto":
        return "bf16" if machine.has_bf16(device) else "fp32" if device.type == "cpu" else "fp16"
    if wanted == "bf16" and device.type == "cuda" and not machine.has_bf16(device):
        raise InputError("train.precision=bf16: this GPU has no bf16. Use fp16 or auto.")
    if wanted == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        needed = "compute capability 8.9, as in an L4 or an H100"
        raise InputError(fp8_refusal(f"this GPU has no FP8, which needs {needed}"))
    return wanted


def choose_compile(
    job: TrainJob, precision: str, device: torch.device, note: Callable[[str], None]
) -> bool:
    wanted = job.train.compile
    if wanted is False:
        return False
    if not machine.has_compiler():
        note("No C++ compiler was found, so the blocks run unfused. Installing g++ mends that.")
        return False
    if wanted is True:
        return True
    if precision == "fp8" and device.type != "cpu":
        return True  # unfused, the conversions would cost more than FP8 saves
    if device.type == "cpu" and precision == "fp32":
        return False  # nearly all of such a step is matrix multiplication
    if device.type == "cpu" and job.arch.head:
        return False  # a task's batch is largely padding, which only uncompiled blocks skip
    return job.flops > _WORTH_COMPILING[machine.kind(device)]
