"""Counts a step's kernel launches, the bytes that each reads and writes, and the reads from device to host."""

import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gpu_compile_check.binaries import Source

Kind = Literal["matmul", "attention", "communication", "other"]

_KINDS: dict[Kind, str] = {
    "matmul": r"\b((_scaled)?(_grouped)?_?mm(_v2)?|addmm_?|bmm|mm_into_fp32)\b"
    r"|\b(_add_grouped_weight_gradient|_multiply_groups)\b|quack_gemm|all_gather_and_multiply|multiply_and_reduce_scatter",
    "attention": r"attention",
    "communication": r"^c10d\.|megatron_pp\.(all_gather|all_to_all|reduce_scatter)",
}
_UPDATED_IN_PLACE = {("_add_grouped_weight_gradient", "total"), ("_softmax_gradient", "logits")}
_UPDATED_IN_PLACE |= {("_adamw", name) for name in ("masters", "grads", "means", "squares")}
_ONLY_ALLOCATE = re.compile(r"aten\.(new_)?empty|aten\._unsafe_view")
_ONLY_WRITE = re.compile(r"aten\.(copy_|fill_|zero_)\.")
_TAKE_ONLY_A_SHAPE = re.compile(r"aten\.(new_\w+|\w+_like)\.")
_TOUCH_SOME_ROWS = re.compile(r"aten\.(embedding|index|index_select|gather|index_put_|index_add_)\.")
_SIZED_BY_VALUES = re.compile(r"aten\.(nonzero|masked_select|_?unique\w*|bincount|equal)\.")


class Launch(NamedTuple):
    name: str
    kind: Kind
    bytes: int
    maker: Literal["inductor", "library", "eager", "ours"]
    sources: tuple[Source, ...] = ()
    """The Triton kernels of its graph, or its own."""


def kind_of(operator: str) -> Kind:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, operator)), "other")


class StepCounters:
    """The launches, read-backs and graph breaks of one step. `part` names the part of the step that is running."""

    def __init__(self, value_read_at: Callable[[str], int]) -> None:
        """Starts empty. Meta tensors have no values, so `value_read_at` supplies one for each read-back's place."""
        self.part = "rest"
        self.launches: dict[str, list[Launch]] = defaultdict(list)
        self.read_backs: list[str] = []
        self.graph_breaks: list[str] = []
        self._value_read_at = value_read_at

    def add(self, *launches: Launch) -> None:
        self.launches[self.part] += launches

    def add_own_kernel(self, source: Source | str, arguments: dict[str, Any]) -> None:
        """Records a Triton kernel of ours, or a library's kernel by name. A tensor updated in place counts twice."""
        if isinstance(source, str):
            return self.add(Launch(source, kind_of(source), _bytes(list(arguments.values())), "library"))
        moved = sum(
            _bytes(value) * (1 + ((source.name, name) in _UPDATED_IN_PLACE)) for name, value in arguments.items()
        )
        self.add(Launch(source.name, kind_of(source.name), moved, "ours", (source,)))

    def run_eagerly(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(op)
        if (stand_in := self._read_back(name, args, kwargs)) is not None:
            return stand_in
        result = op(*args, **kwargs)
        if not op.is_view and not _ONLY_ALLOCATE.match(name) and (moved := _moved(name, args, kwargs, result)):
            self.add(Launch(name, kind_of(name), moved, "eager"))
        return result

    def _read_back(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a stand-in value for an operator that makes the host wait for the GPU, and None for any other."""
        if not any(tensor.is_meta for tensor in _tensors(args)):
            return None
        is_scalar = name == "aten._local_scalar_dense.default"
        is_copy = name == "aten._to_copy.default" and kwargs.get("device") == torch.device("cpu")
        is_copy_into = name == "aten.copy_.default" and args[0].is_cpu
        is_masked = name.startswith("aten.index") and any(index.dtype == torch.bool for index in _tensors(args[1:2]))
        is_repeat = name == "aten.repeat_interleave.Tensor" and kwargs.get("output_size") is None
        is_sized_by_values = is_masked or is_repeat or _SIZED_BY_VALUES.match(name)
        if not (is_scalar or is_copy or is_copy_into or is_sized_by_values):
            return None
        self.read_backs.append(place := _calling_function())
        if is_sized_by_values:
            raise ShapeFromValues(f"{name} in {place}")
        value = self._value_read_at(place)
        if is_copy:
            return torch.full(args[0].shape, value, dtype=kwargs.get("dtype") or args[0].dtype)
        return args[0].fill_(value) if is_copy_into else value


class ShapeFromValues(Exception):
    """An operator's shape depends on values on the GPU, so the step cannot go on without them."""


def _calling_function() -> str:
    """Returns `file_stem.function` for the innermost caller outside PyTorch and this check."""
    frames = (frame for frame in reversed(traceback.extract_stack()) if "/torch/" not in frame.filename)
    frame = next(frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent)
    return f"{Path(frame.filename).stem}.{frame.name}"


def _moved(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Returns the bytes that an eager operator moves, if it reads each input once and writes each result once."""
    read = list(_tensors([args, [value for key, value in kwargs.items() if key != "out"]]))
    if _TOUCH_SOME_ROWS.match(name):  # not the whole table
        if name.split(".")[1].endswith("_"):
            return _bytes(read[1:]) + 2 * _bytes(read[-1])
        return _bytes(read[1:]) + 2 * _bytes(result)
    if _ONLY_WRITE.match(name) or _TAKE_ONLY_A_SHAPE.match(name):
        read = read[1:]
    return _bytes(read) + _bytes(result)


def _bytes(value: Any) -> int:
    """Returns the bytes of the tensors that stand for the GPU's. A broadcast dimension counts once."""
    return sum(
        tensor.element_size()
        * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
        for tensor in _tensors(value)
        if tensor.is_meta
    )


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
