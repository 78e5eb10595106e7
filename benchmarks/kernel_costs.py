"""Lists the kernels that code on the `meta` device would launch, and estimates an H100's time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from benchmarks.meta_compiler import TritonKernel, values_in
from benchmarks.meta_counts import Counts
from training.perf import timing

Kind = Literal["product", "attention", "other"]

BYTES_PER_S = 2.6e12
PRODUCT_FLOPS = 650e12
ATTENTION_FLOPS = 250e12
"""Of the pairs of a query and a key that count, however the kernel tiles them."""
_LAUNCH_S = 2e-6
"""No kernel is shorter."""
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm")
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "set_", "resize_")
_ONLY_WRITE = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_")
_GATHERS = ("embedding", "index_select", "gather", "index")


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: Kind
    source: str = ""
    triton: TritonKernel | None = field(default=None, compare=False)


class Costs(Counts):
    """While it is active, `kernels` adds up each kernel's launches, bytes, FLOPs and seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[tuple[Kernel, str]] = Counter()
        self.documents: np.ndarray | None = None
        """The lengths of those in the micro-batch, which `meta` tensors cannot tell."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def waited(self, what: str) -> None:
        """The rehearsal counts those."""

    def launched(self, triton: TritonKernel, size: int) -> None:
        self._add(Kernel(triton.name, "other", triton.source, triton), size)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = super().__torch_dispatch__(op, types, args, kwargs)
        name = op.overloadpacket.__name__
        if op.namespace != "aten" or op.is_view or name.startswith(_NO_KERNEL):
            return result
        if any(isinstance(each, FakeTensor) for each in args):  # the compiler is at work
            return result
        names = (each.name for each in op._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        read = _bytes([v for k, v in given.items() if k != "out"][name.startswith(_ONLY_WRITE) :])
        changed = [given.get(a.name) for a in op._schema.arguments if a.is_write]
        written = _bytes(changed or result)
        if name == "_fused_adamw_":  # it writes the gradients only to unscale them
            written -= _bytes(given["grads"])
        if name in _GATHERS:
            read = written
        if name in _PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            flops = 2 * left.numel() * right.shape[-1]
            speed = PRODUCT_FLOPS * (timing._FP8_SPEEDUP if left.itemsize == 1 else 1)
            self._add(Kernel(name, "product"), read + written, flops, speed)
        elif "attention" in name:
            flops = self._attention_flops(name, given)
            self._add(Kernel(name, "attention"), read + written, flops, ATTENTION_FLOPS)
        elif written:
            self._add(Kernel(name, "other"), read + written)
        return result

    def _attention_flops(self, name: str, given: dict[str, Any]) -> float:
        """Two products in the forward pass and five in the backward one, over the visible keys."""
        q, k = given["query"], given["key"]
        if name.startswith("_scaled_dot_product"):
            q, k = q.transpose(1, 2), k.transpose(1, 2)
        if q.dim() == 4:
            lengths, keys = np.full(len(q), q.shape[1]), k.shape[1]
        elif self.documents is not None:
            lengths, keys = self.documents, self.documents
        else:  # padding counts as text
            lengths, keys = np.full(len(q) // given["max_q"], given["max_q"]), given["max_k"]
        seen = (keys + 1) / 2 if given.get("is_causal") else keys
        if given.get("window_size_left") is not None:
            seen = np.minimum(seen, given["window_size_left"] + 1 + given["window_size_right"])
        products = 5 if name.endswith("backward") else 2
        return float((lengths * seen).sum()) * 2 * products * q.shape[-2] * q.shape[-1]

    def _add(self, kernel: Kernel, size: int, flops: float = 0, speed: float = 1) -> None:
        seconds = max(size / BYTES_PER_S, flops / speed, _LAUNCH_S)
        costs = {"launches": 1, "bytes": size, "flops": flops, "seconds": seconds}
        self.kernels.update({(kernel, name): value for name, value in costs.items()})


def _bytes(values: Any) -> int:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_meta)
    return sum(values_in(tensor) * tensor.itemsize for tensor in tensors)
