"""Has `torch.compile` write its H100 kernels for code that runs on the `meta` device.

Each graph is traced on `meta`, and handed to Inductor as if its tensors were on a GPU. The program
that Inductor writes then runs on `meta` again, where a kernel's launch is only reported. This needs
the CUDA build of PyTorch, but no driver. The patches last as long as the process.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.replace_random import replace_random_passes
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import IRNode
from torch._inductor.virtualized import V

from benchmarks.meta_gpu import DEVICE

_CUDA = torch.device("cuda", 0)
_CACHED_ROW = 1 << 16
"""The bytes of a row that is still in the L2 cache when its kernel comes back to it."""
_ON_META = {
    r"^(from torch\._C import _cuda_getCurrentRawStream|empty_strided_cuda =).*": "",
    r"^async_compile = .*|^del async_compile|^async_compile\.wait.*": "",
    r"torch\.cuda\._DeviceGuard\(0\)": "torch.no_grad()",
    r"torch\.cuda\.set_device\(0\)|get_raw_stream\(0\)": "None",
    r"device\(type='cuda', index=0\)": "device('meta')",
}
"""What has to change in Inductor's program."""


class Resources(NamedTuple):
    """What each thread of a kernel takes."""

    registers: int
    spilled_bytes: int


class TritonKernel:
    """Stands in for one that Inductor wrote."""

    def __init__(self, on_launch: "OnLaunch", name: str, source: str, **_: str) -> None:
        self.name, self.source, self._on_launch = name, source, on_launch
        signature, self._body = source.partition(f"def {name}(")[2].split("):\n", 1)
        self._parameters = re.findall(r"\w+", signature)

    def run(self, *arguments: Any, **_: Any) -> None:
        self._on_launch(self, self.bytes_moved(dict(zip(self._parameters, arguments))))  # noqa: B905

    def bytes_moved(self, arguments: dict[str, Any]) -> int:
        """Each value is read once and written once, but a long row is read again in each loop."""
        sizes = {name: size for name, size in arguments.items() if name.endswith("numel")}
        points = torch.Size(sizes.values()).numel()
        row = sizes.get("r0_numel", 1)
        total = 0
        for name, tensor in arguments.items():
            if not isinstance(tensor, Tensor):
                continue
            is_long = row * tensor.itemsize > _CACHED_ROW
            for part in self._body.split("for r0_offset in") if is_long else [self._body]:
                for access, times in ("load", 1), ("store", 1), ("atomic_add", 2):
                    places = re.findall(rf"tl\.{access}\({name} \+ (.*)", part)
                    reached = sum(points if "r0_" in each else points // row for each in places)
                    if name == "ws_ptr" and places:  # partial sums, under indices of their own
                        reached = points
                    total += times * min(reached, values_in(tensor)) * tensor.itemsize
        return total

    @cached_property
    def resources(self) -> Resources:
        """For sm_90. Of several candidates Inductor drops those that spill, and times the rest."""
        import triton

        tuner = getattr(PyCodeCache.load(self.source), self.name)
        found = []
        for candidate in tuner.configs:
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                file.write(tuner._precompile_config(candidate).kernel.asm["cubin"])
                file.flush()
                command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
                usage = dict(
                    re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True))
                )
            found.append(Resources(int(usage["REG"]), int(usage["STACK"])))
            if not found[-1].spilled_bytes:
                break
        return min(found, key=lambda each: each.spilled_bytes)


OnLaunch = Callable[[TritonKernel, int], None]
"""Hears of a kernel and the bytes that it moves."""


def values_in(tensor: Tensor) -> int:
    """Those that it holds in memory, where an expanded axis counts once."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return torch.Size(size for size, stride in sizes if stride).numel()


def install(on_launch: OnLaunch) -> None:
    """Call it after `meta_gpu.install`, which describes the GPU."""
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    helpers: Any = triton_helpers
    helpers.set_driver_to_gpu = lambda: None
    interface: Any = CudaInterface
    interface.is_available = lambda: True
    interface.Worker.current_device = lambda: 0
    interface.get_device_properties = torch.cuda.get_device_properties
    interface.Worker.get_device_properties = lambda *_: torch.cuda.get_device_properties(0)
    interface.get_compute_capability = lambda *_: 90
    torch.utils._triton.has_triton.cache_clear()

    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    config.shape_padding = False  # it times products on the device
    config.joint_graph_constant_folding = False  # it takes any `meta` tensor for a constant
    config.use_static_cuda_launcher, config.compile_threads = False, 1
    module: Any = compile_fx
    module.compile_fx = partial(module.compile_fx, inner_compile=partial(_lower, on_launch))


def _lower(
    on_launch: OnLaunch, graph: Any, inputs: list[Any], is_backward: bool = False, **options: Any
) -> Callable[[list[Any]], Any]:
    """The steps of Inductor's `compile_fx_inner` that need no device."""
    is_inference = options.get("is_inference", False)
    mode: Any = torch._guards.detect_fake_mode(inputs)
    for node in graph.graph.nodes:
        if node.kwargs.get("device") == DEVICE:
            node.update_kwarg("device", _CUDA)
    graph.recompile()
    with mode:
        inputs = [_on_gpu(each) for each in inputs]
    with V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx.record_original_output_strides(graph)
        replace_random_passes(graph)  # it has left out the nodes on `meta`
        compile_fx._recursive_post_grad_passes(graph, is_inference)
        lowering = GraphLowering(
            graph, inputs, mode.shape_env, is_backward=is_backward, is_inference=is_inference
        )
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            source = lowering.codegen()[0].value
    context = torch._guards.TracingContext.try_get()
    if context and context.output_strides is not None:  # the backward pass is compiled for them
        context.output_strides += map(_strides, lowering.graph_outputs)
    for pattern, replacement in _ON_META.items():
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    program: dict[str, Any] = {
        "__name__": __name__,
        "async_compile": SimpleNamespace(
            triton=partial(TritonKernel, on_launch),
            cpp_pybinding=lambda *_: lambda *_: None,  # the host draws a split model's seeds
        ),
        "empty_strided_cuda": lambda size, stride, dtype: torch.empty_strided(
            size, stride, dtype=dtype, device=DEVICE
        ),
    }
    exec(source, program)

    def call(arguments: list[Any]) -> Any:
        return program["call"](arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _strides(output: Any) -> tuple[int, ...] | None:
    if not (isinstance(output, IRNode) and output.has_tensor_output()):
        return None
    strides = output.get_layout().stride
    return (
        None
        if any(getattr(each, "free_symbols", None) for each in strides)
        else tuple(map(int, strides))
    )


def _on_gpu(value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.device == DEVICE):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_CUDA)
