"""Runs QuACK's host code on meta tensors, up to the launch. Only this file uses QuACK's private names."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from megatron_pp.kernels.cute_dsl import load_cute_dsl

_MULTIPROCESSORS = 132
_COMPILERS = {"quack.gemm": "_compile_gemm", "quack.gemm_runtime.host": "_compile_gemm_epi"}


@contextlib.contextmanager
def catching_quack(on_launch: Callable[[str, dict[str, Any]], None], builds: bool) -> Iterator[None]:
    """Reports each matmul with its operands instead of running it.

    With `builds` its kernel is compiled first, for the GPU that QUACK_ARCH and CUTE_DSL_ARCH name.
    """

    def launch(plan: Any, a: Any, b: Any, d: Any, c: Any, epilogue: Any, _scheduler: Any, rows: Any, *_: Any) -> None:
        adds = getattr(plan, "add_to_output", False)
        on_launch("quack_gemm", {"operands": [a, b, d, c, d if adds else None, epilogue, rows]})

    load_cute_dsl()
    with contextlib.ExitStack() as stack:
        for name, compiler in _COMPILERS.items():
            module = importlib.import_module(name)
            stack.enter_context(mock.patch.object(module, "launch_gemm", launch))
            stack.enter_context(mock.patch.object(module, "get_max_active_clusters", _clusters))
            if not builds:
                stack.enter_context(mock.patch.object(module, compiler, lambda *_, **__: None))
        yield


def _clusters(size: int, **_: Any) -> int:
    return _MULTIPROCESSORS // size
