"""Wraps every private PyTorch name that the package uses. tests/utils/test_torch_internals.py fails when one moves."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.utils._python_dispatch import TorchDispatchMode


class EffectsOfOps(TorchDispatchMode):
    """While active, notes the ops that draw random numbers, and the memory that ops write in place."""

    def __init__(self) -> None:
        super().__init__()
        self.random_ops: list[str] = []
        self.written: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        values = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        is_attention_without_dropout = "attention" in str(op) and not values.get("dropout_p")
        if torch.Tag.nondeterministic_seeded in op.tags and not is_attention_without_dropout:
            self.random_ops.append(str(op))
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write and isinstance(values.get(argument.name), Tensor):
                self.written.append(values[argument.name].untyped_storage())
        return op(*args, **(kwargs or {}))


def cpu_multiplies_bf16() -> bool:
    """Returns whether this CPU has bf16 instructions that matmuls use."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def cpu_flash_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns attention's output and log-sum-exp for [batch, heads, seq, head_dim]. It is causal without a `mask`."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, mask is None, attn_mask=mask)


def cpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, 0.0, mask is None, attn_mask=mask
    )


def _window_arguments(window: int) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def cuda_flash_forward(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor]:
    """Runs causal attention over [tokens, heads, head_dim], with a document at each of `starts`.

    Returns the output, and the log-sum-exp as [heads, tokens].
    """
    longest = max(longest, 2)  # 1 takes a path for decoding, which rearranges heads and allows no empty document
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, starts, starts, longest, longest, 0.0, True, False, **_window_arguments(window)
    )
    return out, lse


def cuda_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    dropout_state = q.new_zeros(2, dtype=torch.uint64)
    unused = q.new_empty(0)
    lengths = (starts, starts, longest, longest)
    return torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse, *lengths, 0.0, True, dropout_state, unused, **_window_arguments(window)
    )


def cudnn_attention_forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns causal attention over [batch, heads, seq, head_dim], and the log-sum-exp as [batch, heads, seq, 1]."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, is_causal=True)
    return out, lse.view(*q.shape[:3], 1)


def cudnn_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dropout_state = q.new_zeros((), dtype=torch.int64)
    lengths = (None, None, q.shape[2], q.shape[2])
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, out, lse, dropout_state, dropout_state, None, *lengths, 0.0, True
    )


def nccl_options(most_multiprocessors: int, timeout: timedelta | None) -> Any:
    """Returns the options of an NCCL group whose kernels use at most this many of the GPU's multiprocessors."""
    options = torch.distributed.ProcessGroupNCCL.Options()
    options.config.min_ctas, options.config.max_ctas = 1, most_multiprocessors
    if timeout:  # the group's own limit wins anyway, but with a warning on every rank
        options._timeout = timeout
    return options


def timeout_of(group: Any, device: torch.device) -> timedelta:
    """Returns how long a collective of a process group may take. PyTorch has only a public way to set that."""
    return group._get_backend(device).options._timeout


def set_allocator_settings(settings: str) -> None:
    """Sets the options of PyTorch's caching allocator. Those that are left out go back to their defaults."""
    torch._C._accelerator_setAllocatorSettings(settings)


def compile_graph(backend: str, mode: str, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compiles a traced graph as `torch.compile(backend=backend, mode=mode)` would, with our own settings."""
    from torch._dynamo import lookup_backend
    from torch._functorch import config
    from torch._inductor import config as inductor_config
    from torch._inductor import list_mode_options

    # On a GPU, Inductor reports each softmax whose sum it splits. A user has nothing to change.
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled", UserWarning)
    compiler: Callable[..., Any] = lookup_backend(backend)
    # Cache keys leave out the CPU's vector width, and code made for another is wrong. This table is part of each key,
    # also the backward's, which compiles later and so misses the tag below.
    keyed = {"unsafe_marked_cacheable_functions": {"megatron_pp.cpu": torch.backends.cpu.get_cpu_capability()}}
    # The parts of a concatenation are then written in place, by kernels that can fuse with their neighbours. On a GPU
    # that saves the backward of SwiGLU a whole pass. torch 2.11 lacks the second limit, and so the saving.
    limits = "max_pointwise_cat_inputs", "max_complex_pointwise_cat_inputs"
    in_place = {limit: 0 for limit in limits if hasattr(inductor_config, limit)}
    # Inductor otherwise rounds to bf16 only what it writes to memory, and a graph with a backward writes more than
    # one without. The same weights would then give other log-probabilities in training than in evaluation.
    rounding = {"emulate_precision_casts": True}
    # That setting also looks for the CUDA toolkit's math library. Triton's own serves both graphs alike.
    warnings.filterwarnings("ignore", r".*using Triton's bundled libdevice", UserWarning)
    options = {"config_patches": list_mode_options(mode) | keyed | in_place | rounding} if backend == "inductor" else {}
    compiler_config: Any = torch.compiler.config
    with (
        compiler_config.patch(cache_key_tag=compiler_config.cache_key_tag + kernels_digest()),
        config.patch(
            # Norms, activations and converted weights are cheap to make again, and are a third of what would be kept.
            ban_recompute_materialized_backward=False,
            # Our functions are pure, so a restart may reuse their traced backward.
            autograd_cache_allow_custom_autograd_functions=True,
        ),
    ):
        return compiler(graph, inputs, **options)


@functools.cache
def kernels_digest() -> str:
    """Returns a digest of the kernels' source, for the compile cache's keys.

    The cache's own keys do not see into a custom op's backward, which an upgrade may change.
    """
    package = Path(__file__).parent.parent
    sources = [*sorted((package / "kernels").rglob("*.py")), package / "distributed" / "collectives.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Marks a dimension as dynamic, so that the first compiled graph already serves every size of 2 or more."""
    torch._dynamo.mark_dynamic(tensor, dim)


def allowing_more_graphs(factor: int) -> Any:
    """Returns a context that multiplies Dynamo's recompile limit, beyond which a function runs uncompiled."""
    return torch._dynamo.config.patch(recompile_limit=factor * torch._dynamo.config.recompile_limit)


CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # torch 2.11 cannot


def swap_memory(one: Any, other: torch.UntypedStorage) -> None:
    """Swaps the memory of two storages, of which one is empty. Each tensor keeps its storage."""
    one._swap_data_ptr_(other)


def was_written(tensor: Tensor) -> bool:
    """Returns whether an operation has written to the tensor in place since it was made, even if no value changed."""
    return tensor._version > 0


def last_guard_failure(code: CodeType) -> str | None:
    """Returns the reason for which Dynamo last recompiled `code`, if it has."""
    from torch._dynamo.utils import guard_failures

    failures = guard_failures.get(code)
    return str(failures[-1]) if failures else None


def profiler_of_all_threads() -> torch.profiler.profile:
    return torch.profiler.profile(experimental_config=torch._C._profiler._ExperimentalConfig(profile_all_threads=True))


def a_profiler_records() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def host_allocations(profile: Any) -> list[tuple[int, int]]:
    """Returns the address and the bytes of each profiled allocation, in order. A free has negative bytes."""
    found = []
    events = list(profile.profiler.kineto_results.experimental_event_tree())
    while events:
        event = events.pop()
        events += event.children
        if event.tag == torch._C._profiler._EventType.Allocation:
            found.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    return [(address, size) for _, address, size in sorted(found)]


def group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def pipeline_order(class_name: str, stage_ranks: Sequence[int], micro_batches: int) -> list[list[list[Any]]]:
    """Returns each rank's order of work under one of PyTorch's pipeline schedule classes. It needs no process group.

    Each entry is a list of one action, or of an overlapped forward and backward. An action is a tuple of its kind (F,
    B, I or W), its stage and its micro-batch.
    """
    from torch.distributed import pipelining  # slow to import

    pp = max(stage_ranks) + 1
    schedule = getattr(pipelining, class_name)
    stages = [
        SimpleNamespace(stage_index=stage, num_stages=len(stage_ranks), group_size=pp, group_rank=0, submod=None)
        for stage, rank in enumerate(stage_ranks)
        if rank == 0
    ]
    order_only = type("OrderOnly", (schedule,), {"_prepare_schedule_with_comms": lambda *_: None})
    orders = order_only(stages, micro_batches).pipeline_order
    return [
        [
            [
                (part.computation_type.value, part.stage_index, part.microbatch_index)
                for part in action.sub_actions or [action]
            ]
            for action in orders[rank]
            if action is not None
        ]
        for rank in range(pp)
    ]


def checkpoint_storage_info(file: str, first_byte: int, byte_count: int) -> Any:
    """Returns the entry by which a checkpoint's index points into one of its files."""
    return _StorageInfo(file, first_byte, byte_count)


CHECKPOINT_METADATA_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "ChunkStorageMetadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
}
"""These are all the globals that a checkpoint's pickled index refers to, by module. Each is inert data."""
