"""Makes PyTorch's `meta` device stand in for one GPU among many, whose peers do not exist.

A tensor there has a shape and no values, so a step of any size costs only the host's time. The
patches last as long as the process.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

DEVICE = torch.device("meta")
_H100 = {
    "name": "NVIDIA H100",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 1 << 16,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
}


def install(rank: int, workers: int, memory: int, on_wait: Callable[[str], None]) -> None:
    """Join a fake group with a GPU of `memory` bytes. `on_wait` hears of each wait for it."""
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), WORLD_SIZE=str(workers), LOCAL_RANK="0")
    import_module("torch.distributed._tools.fake_collectives")  # the collectives for `meta`
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=workers)
    _patch_torch(memory)
    _patch_deepspeed(on_wait)


def _patch_torch(memory: int) -> None:
    import torch.optim.adam

    from training.kernels import flash
    from training.model import block

    flash.IS_AVAILABLE = True
    cuda: Any = torch.cuda
    cuda.get_device_properties = lambda *_: SimpleNamespace(total_memory=memory, **_H100)
    cuda.get_device_capability = lambda *_: (_H100["major"], _H100["minor"])
    cuda.is_bf16_supported = lambda **_: True
    tensor: Any = Tensor
    tensor.record_stream = lambda *_: None
    tensor.pin_memory = lambda self, *_, **__: self
    adam: Any = sys.modules["torch.optim.adam"]
    adam._device_dtype_check_for_fused = lambda *_, **__: None

    # Autocast and the random generator know no `meta`.
    module: Any = torch
    is_autocast_enabled, start_autocast = torch.is_autocast_enabled, torch.autocast.__init__
    get_autocast_dtype = torch.get_autocast_dtype
    module.is_autocast_enabled = lambda *kind: is_autocast_enabled(*map(_as_cpu, kind))
    module.get_autocast_dtype = lambda kind: get_autocast_dtype(_as_cpu(kind))
    module.autocast.__init__ = lambda self, device_type, *rest, **options: start_autocast(
        self, _as_cpu(device_type), *rest, **options
    )
    recomputing: Any = block
    recomputing.checkpoint = partial(recomputing.checkpoint, preserve_rng_state=False)

    functions: Any = F
    functions.scaled_dot_product_attention = _attention
    functions.dropout = _dropout


def fuse_rms_norm() -> None:
    """For blocks that are not compiled. On `meta` it would keep two copies of its input in fp32."""
    functions: Any = F
    functions.rms_norm = lambda x, _, weight, eps: _RmsNorm.apply(x, weight)


class _RmsNorm(torch.autograd.Function):
    """It keeps what a GPU's kernel keeps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(
            x.contiguous(), weight, x.new_empty(x.shape[:-1], dtype=torch.float32)
        )
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), torch.empty_like(weight)


def _as_cpu(kind: str) -> str:
    return "cpu" if kind == "meta" else kind


def _dropout(x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if p and training else x


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **_: Any,
) -> Any:
    """The kernels that PyTorch chooses on a GPU: its flash kernel takes no mask."""
    aten, mask, p, causal = torch.ops.aten, attn_mask, dropout_p, is_causal
    if mask is None:
        return aten._scaled_dot_product_flash_attention(q, k, v, p, causal)[0]
    bias = mask.to(q.dtype).expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, p, causal)[0]


def _patch_deepspeed(on_wait: Callable[[str], None]) -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero import partitioned_param_coordinator, stage3

    class Event:
        """The host may wait for an old event, which bounds its lead but leaves the device work."""

        def __init__(self, *_: object, **__: object) -> None:
            pass

        def query(self) -> bool:
            return True

        record = wait = synchronize = __init__

    class Stream:
        """Whatever is given to it next comes after so many `layers` of the computing stream."""

        layers = 0

        def synchronize(self) -> None:
            on_wait("a stream")

        def record_event(self) -> Event:
            return Event()

        def wait_stream(self, other: "Stream") -> None:
            self.layers = max(self.layers, other.layers)

        wait_event = Event.record

    entered = [Stream()]

    @contextmanager
    def enter(_: object, stream: Stream | None) -> Iterator[None]:
        entered.append(stream or entered[-1])
        yield
        entered.pop()

    accelerator: Any = type(get_accelerator())
    accelerator.Event, accelerator.Stream = Event, Stream
    accelerator.stream = enter
    accelerator.current_stream = lambda *_: entered[-1]
    accelerator.default_stream = lambda *_: entered[0]
    accelerator.synchronize = lambda *_: on_wait("the device")
    accelerator.device_name = lambda *_: "meta"
    accelerator.current_device = accelerator.current_device_name = accelerator.device_name
    accelerator.on_accelerator = lambda _, tensor: tensor.is_meta
    accelerator.pin_memory = lambda _, tensor, *__, **___: tensor
    accelerator.available_memory = lambda *_: 1 << 50
    accelerator.is_fp16_supported = accelerator.is_bf16_supported = lambda _: True
    for name in ("is_synchronized_device", "resolves_data_dependency"):
        setattr(accelerator, name, lambda _: False)
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda *_: None
    stage3.defragment = _defragment


def _defragment(tensors: list[Tensor]) -> Tensor:
    """DeepSpeed's own moves the values through the host."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    for tensor, part in zip(tensors, flat.split(sizes), strict=True):
        tensor.data = part
    return flat
