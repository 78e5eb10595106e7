"""Every patch of DeepSpeed's ZeRO optimizer, each with its reason.

DeepSpeed decides when weights are gathered and freed, and when gradients are reduced. Its own code
for moving them slices each tensor once for each worker in Python, which at a thousand workers takes
longer than the step. The functions here move the same values with a few operations for each tensor.

Stages 1 and 2 run on its stage-3 optimizer too, with weights that stay whole from one update to
the next. Its own optimizer for them all-reduces every gradient, which sends twice the bytes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from training.model.stack import Layer
from training.optim.matrices import padded_to
from training.parallel.mesh import Holders, Mesh

_ALIGNMENT = 16
"""A GPU's fast products, and compiled kernels, need weights at multiples of so many bytes."""

Parameter = Any
"""DeepSpeed adds attributes to each. `ds_tensor` is this worker's partition of it."""


@contextmanager
def partitioned_among_holders(mesh: Mesh) -> Iterator[None]:
    """Tell DeepSpeed the workers of each weight that is made here, since an expert has fewer."""

    def mark(module: Any, name: str, parameter: Parameter) -> None:
        if isinstance(module, Layer):
            parameter.ds_zero_partition_process_group = mesh.holders(
                module.declared[name]
            ).data.group

    with torch.nn.modules.module.register_module_parameter_registration_hook(mark):
        yield


class Gatherer:
    """Stands in for each parameter's `all_gather_coalesced`."""

    def __init__(self, holders: Mapping[Parameter, Holders]) -> None:
        self._holders = holders
        self._updated = None
        self._computing = get_accelerator().current_stream()
        self._node_copies: dict[Parameter, Tensor] = {}
        """This worker's part of a second copy of each weight, which its node holds whole.

        DeepSpeed's own (hpZ) waits for the device at each weight, and knows no tensor parallelism.
        """
        for parameter in holders:
            parameter.all_gather_coalesced = self.start

    def weights_changed(self) -> None:
        """Drop the second copy, and make later gathers wait until the device has written them."""
        self._node_copies.clear()
        if not get_accelerator().is_synchronized_device():
            self._updated = get_accelerator().current_stream().record_event()

    def start(self, parameters: list[Parameter], **_: Any) -> "_Gathers":
        """DeepSpeed calls it on a stream of its own, before the layer that precedes their use."""
        if self._updated:
            stream = get_accelerator().current_stream()
            stream.wait_event(self._updated)
            # The host waits only for gathers. Unless they wait for the layers before that one, it
            # gathers ever further ahead, while the memory of unfinished layers cannot be reused.
            if not all(parameter.ds_persist for parameter in parameters):
                stream.wait_stream(self._computing)
        by_holders: dict[Holders, list[Parameter]] = {}
        for parameter in sorted(parameters, key=lambda parameter: parameter.ds_id):
            parameter.ds_status = ZeroParamStatus.INFLIGHT
            by_holders.setdefault(self._holders[parameter], []).append(parameter)
        return _Gathers(self._start(*pair) for pair in by_holders.items())

    def _start(self, holders: Holders, parameters: list[Parameter]) -> "_Gather":
        if all(parameter in self._node_copies for parameter in parameters):
            parts = [self._node_copies[parameter] for parameter in parameters]
            return _Gather(parameters, parts, holders.node)
        parts = [parameter.ds_tensor for parameter in parameters]
        return _Gather(parameters, parts, holders.data.group, self._keep_in_node)

    def _keep_in_node(self, parameter: Parameter, padded: Tensor) -> None:
        node = self._holders[parameter].node
        if node and not parameter.ds_persist:
            self._node_copies[parameter] = padded.view(node.size(), -1)[node.rank()].clone()


class _Gather:
    """One all-gather of several weights, which is under way."""

    def __init__(
        self,
        parameters: list[Parameter],
        parts: list[Tensor],
        group: Any,
        gathered: Callable[[Parameter, Tensor], None] = lambda *_: None,
    ) -> None:
        self._work = None
        self._gathered = gathered
        if group.size() > 1:
            own = torch.cat(parts)
            rows = own.new_empty(group.size(), len(own))
            self._work = deepspeed.comm.allgather_fn(rows.view(-1), own, group, async_op=True)
            parts = list(rows.split([len(part) for part in parts], 1))
        self._waiting = list(zip(parameters, parts, strict=True))

    def wait(self, **_: Any) -> None:
        if self._work:
            self._work.wait()
        for parameter, columns in self._waiting:
            padded = _used_here(columns).flatten()
            # A lone replica's partitions lie end to end. Partitions of one value each flatten to a
            # view with gaps, which would keep all that was gathered with it in memory.
            if padded.storage_offset() * padded.itemsize % _ALIGNMENT or not padded.is_contiguous():
                padded = padded.clone()
            parameter.data = padded[: parameter.ds_numel].view(parameter.ds_shape)
            parameter.ds_status = ZeroParamStatus.AVAILABLE
            self._gathered(parameter, padded)
        self._work, self._waiting = None, []


class _Gathers(list[_Gather]):
    def wait(self, **_: Any) -> None:
        for gather in self:
            gather.wait()


class Reducer:
    """Stands in for the optimizer's reduce-scatter of a bucket of gradients. It sums in fp32."""

    def __init__(self, zero: Any, mesh: Mesh, once_a_step: bool) -> None:
        self._zero, self._mesh, self._once_a_step = zero, mesh, once_a_step
        self._sums: dict[Parameter, Tensor] = {}
        """At stage 1, the whole gradients of this step's earlier micro-batches."""
        _replace(zero, "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads", self.reduce)

    def reduce(self, parameters: list[Parameter], _: torch.dtype) -> list[Tensor]:
        """This worker's partition of each mean gradient, or none while they are still summed."""
        grads = list(map(self._take_gradient, parameters))
        group, shares = parameters[0].ds_process_group, self._mesh.data.size  # a bucket has one
        workers = group.size()
        if workers == 1:
            return grads if shares == 1 else [grad.float().div_(shares) for grad in grads]
        if self._once_a_step and not self._zero.is_gradient_accumulation_boundary():
            pairs = zip(parameters, grads, strict=True)
            self._sums |= {parameter: grad.float() for parameter, grad in pairs}
            return []
        sizes = [len(parameter.ds_tensor) for parameter in parameters]
        rows = grads[0].new_empty(workers, sum(sizes), dtype=torch.float32)
        for columns, grad in zip(rows.split(sizes, 1), grads, strict=True):
            columns.copy_(padded_to(grad, columns.numel()).view_as(columns))
        own = torch.empty_like(rows[0])
        deepspeed.comm.reduce_scatter_fn(own, rows.view(-1), group=group)
        return list(own.div_(shares).split(sizes))

    def _take_gradient(self, parameter: Parameter) -> Tensor:
        grad = _used_here(parameter.grad).reshape(-1)
        parameter.grad = None
        return self._sums.pop(parameter).add_(grad) if parameter in self._sums else grad


def _used_here(tensor: Tensor) -> Tensor:
    """Keep the stream that made a tensor from reusing its memory while this stream reads it."""
    if not tensor.is_cpu:
        tensor.record_stream(get_accelerator().current_stream())
    return tensor


def use_norm(zero: Any, norm: Callable[[], float]) -> None:
    """Have the optimizer take the scaled gradient's norm from `norm`.

    Its own waits for the device several times, and so does its search for overflow in fp16.
    A norm that is not finite makes it skip the step just as well.
    """
    _replace(zero, "_get_norm_groups", lambda: [torch.tensor(norm())])
    _replace(zero, "check_overflow", lambda: None)


def gradients(zero: Any) -> dict[Parameter, Tensor]:
    """For each parameter, a tensor on the device that has the norm of this worker's partition."""
    if zero.offload_optimizer:
        norms = zero.norm_for_param_grads
        ids = {p: zero.get_param_id(p) for group in zero.fp16_groups for p in group}
        return {p: norms[number].view(1).float() for p, number in ids.items() if number in norms}
    return {
        parameter: grad
        for number, group in enumerate(zero.fp16_groups)
        for parameter, grad in zip(group, zero.averaged_gradients[number], strict=True)
    }


def wait_on_the_device(zero: Any) -> None:
    """After each backward pass the host would wait for the reductions. Let the device wait."""
    stream = zero.reduce_and_partition_stream
    if stream:
        stream.synchronize = lambda: get_accelerator().current_stream().wait_stream(stream)


def _replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)  # a patch that has lost its target must fail, not do nothing
    setattr(owner, name, value)
