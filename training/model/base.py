"""What the tasks and the engine need of any model, ours or one of `transformers`."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from training.kernels import flash, vocabulary
from training.model.aids import Aids
from training.model.architecture import Architecture, Stack
from training.model.spec import Tensors, project


@dataclass
class Trace:
    """What a stack's layers compute on the way, for a student to compare with its teacher's."""

    stack: Stack
    wants_projections: bool
    states: list[Tensor] = field(default_factory=list)
    """The first layer's input and then each layer's output, as [batch, length, hidden]."""
    projections: list[Tensor] = field(default_factory=list)
    """The last layer's queries, keys and values, as [batch, length, all heads' width]."""


class Model(nn.Module):
    """Its weights start empty, and the engine fills them."""

    has_fp32_logits = False
    """Whatever its weights' type. bf16 would round a logit near 100 to a multiple of a half."""

    def __init__(self, arch: Architecture, compiled: bool) -> None:
        super().__init__()
        self.arch, self._compiled = arch, compiled
        self._aids = Aids(arch.dropout, arch.rope_base)
        self._validates = False
        self.trace: Trace | None = None
        self.labelled: Tensors | None = None
        """The batch, with its targets and its `real` tokens, if further losses are wanted."""
        self.further_losses: Tensors = {}
        """What the model has added to its task's losses in this call of `forward`."""
        self.loads: Tensor | None = None
        """In training, a mixture adds its experts' tokens to these [layers, experts] counts."""

    def forward(self, task: Callable[[Any, Any], Tensor], batch: Any, aids: Aids) -> Tensor:
        """Run a task, which calls the model's methods, while its outer weights are whole."""
        usual, self._aids = self._aids, aids
        flash.choose_version(self.training and self._may_drop_out)
        try:
            return task(self, batch)
        finally:
            self._aids, self.labelled, self.further_losses = usual, None, {}

    @property
    def weights(self) -> Tensors:
        """Those that this module holds itself."""
        return dict(self.named_parameters(recurse=False))

    def stored_weights(self) -> dict[str, nn.Parameter]:
        """Those of `arch.weights` that are trained."""
        return dict(self.named_parameters())

    def constants(self) -> Tensors:
        """Those of `arch.weights` that are stored, but not trained."""
        return {}

    def arrays(self) -> dict[str, np.ndarray]:
        """All of `arch.weights`, for a model that ZeRO has not divided."""
        tensors = self.stored_weights() | self.constants()
        return {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}

    def place(self, device: torch.device) -> Self:
        return self.to(device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def _may_drop_out(self) -> bool:
        """Of a model that is not ours, no setting tells that for sure."""
        return True

    @property
    def compiles(self) -> bool:
        """Other uses have too many shapes to repay it, and a CPU validates too few rows."""
        return self._compiled and (self.training or self._validates)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Its inputs are shaped like those of training, though it is in evaluation mode."""
        self._validates = self.device.type != "cpu"
        try:
            yield
        finally:
            self._validates = False

    def encode(self, ids: Tensor, mask: Tensor | None, *rest: Any, **options: Any) -> Tensor:
        raise NotImplementedError

    def decode(self, ids: Tensor, *rest: Any, **options: Any) -> Tensor:
        raise NotImplementedError

    def _output(self, states: Tensor) -> vocabulary.Logits:
        raise NotImplementedError

    def output(self, states: Tensor) -> vocabulary.Logits:
        logits = self._output(states)
        if not self.has_fp32_logits:
            return logits
        bias = None if logits.bias is None else logits.bias.float()
        return logits._replace(
            hidden=logits.hidden.float(), weight=logits.weight.float(), bias=bias
        )

    def token_loss(self, states: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of `targets` at rising `positions` in the flattened batch."""
        chosen = states.flatten(0, 1)
        if len(positions) < len(chosen):
            chosen = chosen.index_select(0, positions)  # [targets, hidden]
        logits, sample = self.output(chosen), self._aids.sample
        if self.training and sample:
            logits, targets = sample.of(logits), sample.columns[targets]
            return vocabulary.cross_entropy(logits, targets, self.compiles, is_sampled=True)
        return vocabulary.cross_entropy(logits, targets, self.compiles)

    def token_logits(self, states: Tensor) -> Tensor:
        return self.output(states).whole()[..., : self.arch.vocab_size]

    def projected(self, states: Tensor) -> Tensor:
        """A student's states, at its teacher's width."""
        return project(states, self.weights, "projection") if self.arch.projection else states


def states_at(x: Tensor, wanted: Tensor | None) -> Tensor:
    """Those at [batch, count] positions, or all."""
    return x if wanted is None else x.gather(1, wanted[..., None].expand(-1, -1, x.shape[2]))


@cache
def compiled_anew(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for each shape anew. Dynamic shapes would make rounding depend on earlier steps."""
    # Inductor adds this variable as it loads its first kernel. That moves the environment, while
    # its other threads start compilers, which may then find none and fail.
    os.environ.setdefault("_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "")
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    return torch.compile(function, dynamic=False)


@contextmanager
def saved_by_reference(weights: Iterable[Tensor]) -> Iterator[None]:
    """Lets ZeRO 3 free these weights between the passes: autograd saves a view as its place.

    ZeRO 3 frees a weight by swapping its data, but a view would keep the old data alive. A compiled
    block saves such views.
    """
    freed = {w.untyped_storage(): w for w in weights if not getattr(w, "ds_persist", True)}
    if not freed:
        yield
        return

    def pack(saved: Tensor) -> Any:
        weight = freed.get(saved.untyped_storage())
        if weight is None:
            return saved.detach()
        return weight, saved.size(), saved.stride(), saved.storage_offset()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        weight, *place = packed
        return weight.data.as_strided(*place)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    freed.clear()  # autograd keeps `pack`, which would keep the data
