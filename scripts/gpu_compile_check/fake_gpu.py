"""Makes meta tensors pass for tensors on an H100 or a B200, and has Inductor write that GPU's code for them.

Fake CUDA tensors have no backward without a driver. So the step runs on meta tensors, and each graph is moved to
fake CUDA tensors once autograd has split it. Every private name of PyTorch that the check needs is in this
file; they are those of the release that gpu_compile_check.sh installs.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._inductor.compile_fx as inductor
from torch import Tensor
from torch._decomp import decompositions
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.utils import counters as dynamo_counters
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import register_decomposition
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gpu_compile_check.binaries import Source
from gpu_compile_check.counters import Launch, StepCounters, kind_of
from megatron_pp.device import accelerator as device_module

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    gcnArchName="",
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)
B200 = SimpleNamespace(
    **vars(H100)
    | {
        "name": "NVIDIA B200",
        "major": 10,
        "total_memory": 180 << 30,
        "L2_cache_size": 126 << 20,
        "multi_processor_count": 148,
    }
)
_CUDA, _META = torch.device("cuda", 0), torch.device("meta")


@contextlib.contextmanager
def pretend_gpu(counters: StepCounters, gpu: SimpleNamespace = H100) -> Iterator[None]:
    """Pretends that meta tensors are on this GPU. Compiled graphs record their kernels in `counters`."""

    def properties(*_: object, **__: object) -> SimpleNamespace:
        return gpu

    replacements = [
        (Tensor, "is_cuda", property(lambda tensor: tensor.device.type != "cpu")),
        (torch.nn.functional, "rms_norm", _rms_norm_as_on_cuda),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "get_device_properties", properties),
        (torch.cuda, "get_device_capability", lambda *_: (gpu.major, gpu.minor)),
        (CudaInterface, "get_device_properties", staticmethod(properties)),
        (CudaInterface.Worker, "get_device_properties", staticmethod(properties)),
        (CudaInterface, "get_compute_capability", staticmethod(lambda *_: 10 * gpu.major + gpu.minor)),
        (torch._inductor.scheduler, "has_triton", lambda: True),
        (torch.utils._triton, "triton_hash_with_backend", lambda: gpu.name),
        (triton_helpers, "set_driver_to_gpu", lambda: None),
        (torch._dynamo, "lookup_backend", lambda _: functools.partial(_compile, counters)),
    ]
    if gpu is not H100:
        replacements.append((device_module, "META_CAPABILITY", (gpu.major, gpu.minor)))
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        # This pass would take a graph of meta tensors for one that computes nothing, and empty it.
        stack.enter_context(torch._inductor.config.patch(joint_graph_constant_folding=False))
        breaks_before = dynamo_counters["graph_break"].copy()
        yield
        counters.graph_breaks += [reason.splitlines()[0] for reason in dynamo_counters["graph_break"] - breaks_before]


# On CUDA, rms_norm is one operator each way, which Inductor decomposes. The meta device spells it out in several.
@torch.library.custom_op("compile_check::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return decompositions._fused_rms_norm(x, shape, weight, eps)


@torch.library.custom_op("compile_check::rms_norm_backward", mutates_args=())
def _rms_norm_backward(grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return decompositions._fused_rms_norm_backward(grad, x, list(weight.shape), rstd, weight, [True, True])


for _operator in (_rms_norm, _rms_norm_backward):
    _operator.register_fake(_operator._init_fn)
    register_decomposition(_operator._opoverload)(_operator._init_fn)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1], inputs[2])


def _differentiate_rms_norm(ctx: Any, grad: Tensor, _grad_rstd: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_weight = _rms_norm_backward(grad, *ctx.saved_tensors)
    return grad_x, None, grad_weight, None


_rms_norm.register_autograd(_differentiate_rms_norm, setup_context=_keep_for_backward)


def _rms_norm_as_on_cuda(x: Tensor, shape: list[int], weight: Tensor, eps: float) -> Tensor:
    return _rms_norm(x, list(shape), weight, eps)[0]


class CountingMode(TorchDispatchMode):
    """A dispatch mode that hands each eager operator to the counters."""

    def __init__(self, counters: StepCounters) -> None:
        super().__init__()
        self._counters = counters

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._counters.run_eagerly(op, args, kwargs or {})


def _compile(counters: StepCounters, *graph_and_inputs: Any, **options: Any) -> Any:
    with _disable_current_modes():
        return inductor.compile_fx(*graph_and_inputs, inner_compile=functools.partial(_stand_in, counters), **options)


def _stand_in(counters: StepCounters, graph: torch.fx.GraphModule, _inputs: Any, **options: Any) -> Callable[..., Any]:
    """Returns a stand-in for the compiled forward or backward, which has its outputs and records its kernels."""
    with _disable_current_modes():
        launches = _generate(graph, options.get("is_backward", False), options.get("is_inference", False))

    def run(inputs: list[Any]) -> Any:
        counters.add(*launches)
        with _disable_current_modes():
            return graph(*inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _generate(traced: torch.fx.GraphModule, is_backward: bool, is_inference: bool) -> list[Launch]:
    """Runs Inductor's steps after autograd (graph passes, fusion and code generation), and returns the launches."""
    graph = torch.fx.GraphModule(traced, copy.deepcopy(traced.graph))
    values = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    shape_env = next(value.fake_mode.shape_env for value in values if isinstance(value, Tensor)) or ShapeEnv()
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    for node in graph.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: _CUDA if isinstance(arg, torch.device) and arg == _META else arg
        )
    graph.recompile()
    with mode:
        inputs = [_on_gpu(value) if isinstance(value, Tensor) else value for value in values]
    context = torch._guards.TracingContext(mode)
    with torch._guards.tracing(context), V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        inductor.view_to_reshape(graph)
        inductor.fake_tensor_prop(graph, inputs)
        inductor.record_original_output_strides(graph)
        inductor._recursive_post_grad_passes(graph, is_inference=is_inference)
        lowering = GraphLowering(graph, inputs, shape_env=shape_env, is_backward=is_backward, is_inference=is_inference)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            code = lowering.codegen()[0].value
            launches = [_launch_of(node) for node in lowering.scheduler.nodes]
    sources = tuple(_sources(code))
    return [launch._replace(sources=sources) for launch in launches if launch]


def _on_gpu(tensor: Tensor) -> Tensor:
    device = _CUDA if tensor.device == _META else tensor.device
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _launch_of(node: Any) -> Launch | None:
    moved = node.get_read_write_buffers_sizes()
    if node.is_extern():
        operator = getattr(node.node, "op_overload", None)
        name = str(operator or node.node.get_kernel_name()) if moved else ""
        return Launch(name, kind_of(name), moved, "library") if moved else None
    origins = (origin for part in node.get_nodes() for origin in part.node.get_origins())
    names = (str(origin.meta.get("original_aten")).split(".") for origin in origins)
    operators = {name[1] for name in names if len(name) > 1}
    return Launch(" ".join(sorted(operators)), "other", moved, "inductor") if moved else None


def _sources(code: str) -> Iterator[Source]:
    """Yields each kernel with the first launch configuration that Inductor's heuristics give it."""
    for name, text in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL):
        kernel = getattr(PyCodeCache.load(text), name)
        facts, config = kernel.triton_meta, kernel.configs[0]
        signature = facts["signature"]
        constants = facts["constants"] | {key: value for key, value in config.kwargs.items() if key in signature}
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        yield Source(name, kernel.fn, signature, constants, facts["configs"][0], options, is_ours=False)
