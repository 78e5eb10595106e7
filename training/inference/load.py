"""Loads a model as our own transformer, and runs it in this process or spread over workers."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from pydantic import ValidationError
from torch.nn.attention import SDPBackend, sdpa_kernel

from data_prep.errors import InputError, RunError
from data_prep.objectives.base import Objective
from data_prep.tokenizer import folder as tokenizers
from training.export.importing import load_quietly, read_architecture, read_rows, read_whole
from training.export.locate import located
from training.families import family_of, foreign
from training.kernels import machine
from training.model.architecture import Architecture
from training.model.making import with_weights
from training.model.stack import Transformer


class Pretraining(NamedTuple):
    """How a model was pretrained."""

    objective: Objective
    seq_len: int
    mask_documents: bool = False


class LanguageModel(NamedTuple):
    model: Transformer
    draft: tokenizers.Draft
    family: str
    trained: Pretraining


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def placement() -> Placement:
    """Where this process runs a model. Never in fp16, in which many models overflow."""
    # CUDA reads the variable only once, and an import may have started it before that was set.
    has_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available()
    device = torch.device("cuda" if has_gpu else "cpu")
    is_half = device.type == "cuda" and machine.has_bf16(device)
    return Placement(device, torch.bfloat16 if is_half else torch.float32)


def load_model(name: str, family: str, arch: Architecture) -> Transformer:
    """On the CPU, in fp32."""
    return with_weights(arch, read_whole(name, family_of(family), arch))


def placed(model: Transformer) -> Transformer:
    """A loaded model as this process runs it, which is within `inference`."""
    device, dtype = placement()
    if device.type == "cpu" and dtype == torch.float32:
        return model
    copy = with_weights(model.arch, model.arrays(), dtype).place(device)
    copy.has_fp32_logits = True
    for name, weight in model.stored_weights().items():
        if model.arch.weights[name].part == "task":  # in bf16, many scores and numbers would tie
            copy.weights[name].data = weight.data.to(device)
    return copy


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and a GPU's kernels that suit batches of ever new shapes.

    cuDNN's attention would build a plan for each shape. The logits' operands come from bf16, so
    TF32 multiplies them exactly.
    """
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad(), sdpa_kernel(kernels), ExitStack() as stack:
        matmul = torch.backends.cuda.matmul
        if placement().dtype == torch.bfloat16 and not matmul.allow_tf32:
            matmul.allow_tf32 = True
            stack.callback(setattr, matmul, "allow_tf32", False)
        try:
            yield
        except torch.OutOfMemoryError:
            raise RunError(
                "the GPU's memory does not hold this model at work. Set CUDA_VISIBLE_DEVICES= to "
                "nothing to run it on the CPU."
            ) from None


def batch_size(on_cpu: int) -> int:
    """A count of tokens or logits to take at once. A GPU needs more to be busy."""
    return on_cpu * (8 if placement().device.type == "cuda" else 1)


def load_language_model(name: str, pretraining: Pretraining | None) -> LanguageModel:
    """`pretraining` is what its run says, for an export that has recorded nothing itself.

    Without either, the model gets its family's own objective.
    """
    family, arch = read_architecture(name)
    objectives: Any = family_of(family).objectives
    if rows := read_rows(name):
        kinds = {kind.model_fields["name"].default: kind for kind in objectives}
        try:
            objective = kinds[rows.objective["name"]].model_validate(rows.objective)
        except (KeyError, TypeError, ValidationError):
            message = f"the config of {name} has an objective that its family lacks"
            raise InputError(message) from None
        pretraining = Pretraining(objective, rows.seq_len, rows.mask_documents)
    elif pretraining:
        arch = replace(arch, trained_len=pretraining.seq_len)
    else:
        own = objectives[arch.masked_head if family == foreign.NAME else 0]
        pretraining = Pretraining(own(), 512 if arch.relative else min(arch.length, 1024))
    objective = pretraining.objective
    if getattr(objective, "noiser", None):  # using a model runs no code that its run names
        objective = objective.model_copy(update={"noiser": None})
    model, draft = load_model(name, family, arch), tokenizers.from_path(located(name))
    return LanguageModel(model, draft, family, pretraining._replace(objective=objective))


def read_search(name: str) -> Any:
    """The model's own `GenerationConfig`."""

    def load(hf: Any, folder: str) -> Any:
        try:
            return hf.GenerationConfig.from_pretrained(folder)
        except OSError:
            return hf.GenerationConfig.from_model_config(
                hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            )

    return load_quietly(name, load)


def check_length(seq_len: int, arch: Architecture) -> None:
    if not arch.takes(seq_len):
        raise InputError(f"data.seq_len is above the model's {arch.positions} positions")


Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Applies a function to each batch, in order: `map`, or a pool of workers."""
Update = Callable[[int, int | None, str], None]
"""Takes the amount done, the total and a remark."""


class Reporter(Protocol):
    def note(self, text: str) -> None:
        """Show a message."""

    def bar(self, title: str) -> AbstractContextManager[Update]:
        """Show progress through a callback."""


def cache_no_kernels() -> None:
    """Keep this process's memory flat on a CPU. Call it before a model first runs.

    oneDNN keeps a kernel for each shape, and nearly every batch of packed texts has a new one.
    Those small blocks lie among the freed activations, whose memory then cannot be reused.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # PyTorch's cache in front of it


@dataclass(frozen=True)
class OnModel:
    """A function of a model and a batch, as a function of the batch that a worker can be sent."""

    model: Transformer
    function: Callable[[Transformer, Any], Any]

    @cached_property
    def _placed(self) -> Transformer:
        """Made at the first call, so that a driver leaves the GPU to its workers."""
        return placed(self.model)

    def __call__(self, batch: Any) -> Any:
        with inference():
            return self.function(self._placed, batch)

    def __reduce__(self) -> tuple[Any, ...]:
        """The weights travel as arrays, and go to the device that the receiver has."""
        weights = self.model.arrays()
        return _received, (self.model.arch, weights, self.function)


def _received(
    arch: Architecture, weights: dict[str, np.ndarray], function: Callable[..., Any]
) -> OnModel:
    cache_no_kernels()
    own = {name: weight.copy() for name, weight in weights.items()}  # Ray's are read-only
    return OnModel(with_weights(arch, own), function)
