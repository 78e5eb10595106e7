"""Counts what code on the `meta` device would ask of a GPU and of the network."""

import sys
import weakref
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.meta_gpu import DEVICE

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm)
_HOST = torch.device("cpu")
_SMALL = 64


class Counts(TorchDispatchMode):
    """While it is active, `totals` adds up by kind and name, and `peak` follows the memory."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: Counter[tuple[str, str]] = Counter()
        self.held = self.peak = 0
        self.phase = "model"
        """What the FLOPs are put down to."""
        self.filled = 1.0
        """The mean share of a grouped product's rows that belong to an expert."""
        self.fakes_host_memory = False
        """Whether large tensors on the host lose their values too, as an offloaded optimizer's."""
        self._sizes: dict[int, int] = {}
        """The device's bytes for each live storage. Those on the host have none."""
        self._values: dict[int, Any] = {}
        """The value of each scalar that was sent to the device."""

    def waited(self, what: str) -> None:
        frame: Any = sys._getframe(1)
        while not any(part in frame.f_code.co_filename for part in ("/deepspeed/", "/training/")):
            frame = frame.f_back
        self.totals["wait", f"for {what} in {frame.f_code.co_name}"] += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        first: Any = args[0] if args and isinstance(args[0], Tensor) else None
        self.totals["operation", ""] += 1
        if op is aten._local_scalar_dense.default and first.is_meta:
            return self._read_scalar(first)
        if op is aten.copy_.default and first.is_cpu and args[1].is_meta:
            self._count_copy(args[1], blocks=not any(args[2:]))
            return first

        if op in (aten.addmm.dtype_out, aten._scaled_mm.out):  # `meta` has no one kernel for these
            self._count(op, args, kwargs["out"])
            return kwargs["out"]

        to_host = kwargs.get("device") == _HOST
        if op is aten._to_copy.default and first.is_meta and to_host:
            self._count_copy(first, blocks=not kwargs.get("non_blocking"))
            if _are_figures(first) and not self.fakes_host_memory:
                return torch.ones(first.shape, dtype=kwargs.get("dtype") or first.dtype)
        is_faked = to_host and (self.fakes_host_memory or (first is not None and first.is_meta))
        if is_faked:
            kwargs |= {"device": DEVICE} | ({"pin_memory": False} if "pin_memory" in kwargs else {})
        # A compiled block calls this form of the FP8 product, which `meta` lacks.
        result = kwargs["out"] if op is aten._scaled_mm.out else op(*args, **kwargs)

        is_upload = first is not None and first.is_cpu and kwargs.get("device") == DEVICE
        if is_upload and not is_faked and not kwargs.get("non_blocking"):
            self.waited("a copy")
        if is_upload and first.numel() == 1:
            self._values[_key(result)] = first.item()
        if op is aten.clone.default and _key(first) in self._values:
            self._values[_key(result)] = self._values[_key(first)]
        on_host = is_faked or (
            first is not None and self._is_host(first) and "device" not in kwargs
        )
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                self._track(tensor, on_host)
        self._count(op, args, result)
        return result

    def _read_scalar(self, tensor: Tensor) -> Any:
        if not self._is_host(tensor):
            self.waited("a value")
        return self._values.get(_key(tensor), 1.0 if tensor.is_floating_point() else False)

    def _count_copy(self, source: Tensor, blocks: bool) -> None:
        if blocks and not self._is_host(source):
            self.waited("a copy")

    def _count(self, op: Any, args: Any, result: Any) -> None:
        if op.overloadpacket in _PRODUCTS:
            operands = [each for each in args if not isinstance(each, torch.dtype)]
            flops = flop_registry[op.overloadpacket](*operands, out_val=result)
            self.totals["flops", self.phase] += flops
            self.totals["flops", "fp8"] += flops if op.overloadpacket is aten._scaled_mm else 0
        elif op is aten._grouped_mm.default:
            flops = 2 * args[0].numel() * args[1].shape[-1]
            self.totals["flops", self.phase] += round(flops * self.filled)
        elif op is aten._scaled_dot_product_efficient_attention.default:
            self.totals["dense mask", ""] += 1
        elif op.namespace == "_c10d_functional" and isinstance(args[-1], str):
            name, group = op.overloadpacket.__name__, dist.distributed_c10d.GroupName(args[-1])
            workers = dist.distributed_c10d._resolve_process_group(group).size()
            size = (1 + (name == "all_reduce")) * max(args[0].nbytes, result.nbytes)
            self.totals["sent", f"{name} in layers"] += size * (workers - 1) // workers
        elif op.namespace == "c10d":
            self._count_collective(op.overloadpacket.__name__.strip("_"), args)

    def _count_collective(self, name: str, args: Any) -> None:
        """A ring sends all but its own share of the larger tensor; an all-reduce does so twice."""
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        group = next(each for each in args if isinstance(each, torch.ScriptObject))
        workers = dist.ProcessGroup.unbox(group).size()
        sent = tensors[1] if name == "alltoall_base" else max(tensors, key=Tensor.numel)
        rounds = 2 if name == "allreduce" else 1
        self.totals["sent", name] += rounds * sent.nbytes * (workers - 1) // workers
        self.totals["collective", name] += 1
        if "reduce" in name and not _are_figures(sent) and self.phase == "model":
            self.totals["summed in", str(sent.dtype).removeprefix("torch.")] += 1

    def _is_host(self, tensor: Tensor) -> bool:
        return tensor.is_meta and self._sizes.get(_key(tensor)) == -1

    def _track(self, tensor: Tensor, on_host: bool) -> None:
        key, storage = _key(tensor), tensor.untyped_storage()
        if key not in self._sizes:
            self._sizes[key] = -1 if on_host else storage.nbytes()
            self.held += max(0, self._sizes[key])
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._forget, key)

    def _forget(self, key: int) -> None:
        self.held -= max(0, self._sizes.pop(key))
        self._values.pop(key, None)


def _are_figures(tensor: Tensor) -> bool:
    """Whether it is a few values or a step's metrics, and no part of the model."""
    return tensor.numel() <= _SMALL or tensor.dtype == torch.float64


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
