"""The kernels of the compiled `transformers` Trainer's step, for a recipe's model."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernel_costs import Costs
from benchmarks.meta_gpu import DEVICE
from benchmarks.peer import peer_batch
from data_prep.objectives.base import IGNORED
from data_prep.shards.manifest import Manifest
from training.data.order import Rows
from training.export.huggingface import config_of
from training.families import Family
from training.job.train_job import TrainJob
from training.model.architecture import Architecture
from training.parallel.split import Split

_MEAN = 1
_AUTOCAST = {
    (F, "linear"): torch.bfloat16,
    (torch, "addmm"): torch.bfloat16,
    (F, "scaled_dot_product_attention"): torch.bfloat16,
    (F, "layer_norm"): torch.float32,
}
"""The types to which autocast, which knows no `meta`, would bring these functions' operands."""


def peer_step(
    job: TrainJob, family: Family, split: Split, costs: Costs, in_bf16: bool
) -> Counter[Any]:
    """Its costs at two small depths, carried on to the model's own.

    The Trainer compiles a model as a whole, and keeps its weights in fp32 unless it is loaded
    `in_bf16`. It recomputes nothing here, and its attention crosses the borders of documents.
    """
    arch = job.arch
    depth, period = max(arch.stacks.values()), (arch.window and arch.global_every) or 1
    least = period + depth % period
    totals: Counter[Any] = Counter()
    repeats = (depth - least) // period
    for layers, weight in (least, 1 - repeats), (least + period, repeats):
        fewer: dict[str, Any] = {f"{stack}_layers": layers for stack in arch.stacks}
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(F, "cross_entropy", _cross_entropy))
            for (owner, name), dtype in {} if in_bf16 else _AUTOCAST.items():
                patches.enter_context(
                    mock.patch.object(owner, name, _cast_to(dtype, getattr(owner, name)))
                )
            found = _step(job, family, replace(arch, **fewer), split, costs, in_bf16)
        totals.update({key: weight * value for key, value in found.items()})
    return totals


def _cross_entropy(logits: Tensor, targets: Tensor, *_: Any, **__: Any) -> Tensor:
    """The operators that it is made of on a GPU. On `meta` it compiles without a gradient."""
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    return torch.ops.aten.nll_loss_forward(log_p, targets, None, _MEAN, IGNORED)[0]


def _cast_to(dtype: torch.dtype, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    return lambda *operands, **options: function(*map(cast, operands), **options)


def _step(
    job: TrainJob, family: Family, arch: Architecture, split: Split, costs: Costs, in_bf16: bool
) -> Counter[Any]:
    import transformers

    torch.compiler.reset()
    manifest = Manifest.load(job.shards)
    stored = config_of(family, arch, manifest.vocabulary)
    config = transformers.AutoConfig.for_model(**stored | {"use_cache": False})
    with DEVICE:
        model = getattr(transformers, stored["architectures"][0])(config).train()
    for weight in model.parameters() if in_bf16 else ():
        weight.data = weight.data.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = list(map(Rows(job.shards, manifest, job.objective, 0).train, range(split.size)))
    batch = peer_batch(config.model_type, job.objective, manifest.vocabulary, rows)
    batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
    compiled = torch.compile(model)

    def passes() -> None:
        compiled(**batch).loss.backward()

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=False)
        optimizer.step()
        optimizer.zero_grad()

    totals: Counter[Any] = Counter()
    parts = (passes, 0), (update, 0), (passes, 1), (passes, split.accumulation - 1), (update, 1)
    for part, times in parts:
        costs.kernels.clear()
        part()
        totals.update({key: times * value for key, value in costs.kernels.items()})
    return totals
