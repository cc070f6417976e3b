"""Builds Triton kernels for GPUs that this machine does not have, and reads what each binary needs."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from gpu_compile_check.quack_calls import catching_quack

SHARED_MEMORY_BYTES = 227 << 10
"""The most that one block may have, on sm_90 and on sm_100."""


class Source(NamedTuple):
    name: str
    function: JITFunction
    signature: dict[str, str]
    constants: dict[Any, Any]
    attributes: dict[Any, Any]
    options: dict[str, Any]
    is_ours: bool

    @property
    def key(self) -> str:
        """Returns a text that is the same for kernels that differ only in name."""
        return repr((self.function.src.replace(self.name, ""), *self[2:]))


class Binary(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def build(source: Source, capability: int) -> Binary:
    tree = ASTSource(source.function, source.signature, source.constants, source.attributes)
    kernel = triton.compile(tree, target=_target(capability), options=source.options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # Triton keeps nothing on the stack but the registers that did not fit.
    registers, stack = (int(re.findall(rf"{word}:(\d+)", usage)[0]) for word in ("REG", "STACK"))
    return Binary(registers, stack, kernel.metadata.shared)


@contextlib.contextmanager
def catching_launches(
    on_launch: Callable[[Source | str, dict[str, Any]], None], builds_quack: bool = False
) -> Iterator[None]:
    """Reports each launch instead of running it: a Triton kernel's as Triton would specialise it, QuACK's by name."""
    backend = make_backend(_target(90))

    def run(function: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        bind = create_function_from_signature(function.signature, function.params, backend)
        arguments, specialization, options = bind(*args, **kwargs)
        _, signature, constants, attributes = function._pack_args(backend, kwargs, arguments, specialization, options)
        on_launch(Source(function.__name__, function, signature, constants, attributes, options, True), arguments)

    with mock.patch.object(JITFunction, "run", run), catching_quack(on_launch, builds_quack):
        yield


def _target(capability: int) -> GPUTarget:
    return GPUTarget("cuda", capability, 32)
