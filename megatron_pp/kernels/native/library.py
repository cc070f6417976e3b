"""Builds the C++ files of this folder, once for each machine, and loads them.

They include none of PyTorch's headers, so a build takes seconds and serves every release of torch.
"""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from megatron_pp.device.strides import has_dense_rows
from megatron_pp.storage.files import hidden_temporary_path, user_cache_dir
from megatron_pp.utils.torch_internals import cpu_multiplies_bf16

logger = logging.getLogger(__name__)

_ELEMENT_BYTES = {torch.bfloat16: 2, torch.float32: 4}
_FOLDER = Path(__file__).parent
# Without contraction, every sum rounds as it is written, whichever compiler builds it.
_FLAGS = "-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off", "-fno-strict-aliasing"
_AVX2 = "-mavx2", "-mfma"
_INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")}


class Matrix(ctypes.Structure):
    """A matrix argument, as in matrix.h. It holds addresses, so the caller must keep the tensors alive."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("row_bytes", ctypes.c_int64),
        ("is_bf16", ctypes.c_int64),
        ("index", ctypes.c_void_p),
    )


def matrix_of(tensor: Tensor, index: Tensor | None = None) -> Matrix:
    """Describes the last two dimensions of `tensor` to a kernel, or with `index` only those rows of them."""
    size = _ELEMENT_BYTES.get(tensor.dtype)
    strides = tensor.stride()
    if not (size and tensor.is_cpu and (strides[-1] == 1 or has_dense_rows(tensor))):
        raise ValueError(f"a native kernel cannot take {tensor.dtype} on {tensor.device} with strides {strides}")
    rows = None if index is None else address_of(index, torch.int64)
    return Matrix(tensor.data_ptr(), strides[-2] * size, size == 2, rows)


def address_of(tensor: Tensor, dtype: torch.dtype) -> int:
    """Returns the address of a tensor's data. Raises ValueError unless it is contiguous `dtype` on the CPU."""
    if not tensor.is_cpu or tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"a native kernel needs contiguous {dtype} on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def call(name: str, arguments: ctypes.Structure) -> None:
    """Calls a C++ kernel with the address of its arguments, and the number of threads that it may use."""
    library = _library()
    if isinstance(library, str):
        raise RuntimeError(f"the native kernel {name} cannot run: {library}")
    getattr(library, name)(ctypes.byref(arguments), ctypes.c_int64(torch.get_num_threads()))


def why_unavailable() -> str | None:
    """Returns the reason why the C++ kernels cannot be used, or None. The first call builds them."""
    library = _library()
    return library if isinstance(library, str) else None


@functools.cache
def _library() -> ctypes.CDLL | str:
    """Returns the loaded library, or the reason why there is none."""
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    if sys.platform != "linux" or platform.machine() != "x86_64" or not instructions:
        return "it needs Linux on an x86 CPU with AVX2 or AVX-512"
    if not (compiler := shutil.which(os.environ.get("CXX", "g++"))):
        return "it needs a C++ compiler"
    if cpu_multiplies_bf16():
        instructions = (*instructions, "-mavx512bf16")
    try:
        return _load([compiler, *_FLAGS, *instructions])
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).splitlines()
        cause = next((line for line in lines if "error" in line), lines[0])
        logger.warning("the native CPU kernels cannot be built, so PyTorch's slower ones are used: %s", cause)
        return f"it cannot be built: {cause}"


def _load(command: list[str]) -> ctypes.CDLL:
    """Loads the library from the user's cache, and builds it first if these sources and flags are new."""
    sources = [source.read_text() for source in sorted([*_FOLDER.glob("*.h"), *_FOLDER.glob("*.cpp")])]
    name = f"{hashlib.sha256(repr((command, platform.libc_ver(), sources)).encode()).hexdigest()[:16]}.so"
    path = user_cache_dir() / "native" / name
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():  # or another rank built it meanwhile
                    _build(command, hidden_temporary_path(path)).replace(path)
        return ctypes.CDLL(str(path))
    except (OSError, NotImplementedError) as error:  # the latter from a file system without locks
        logger.warning("cannot use %s (%s), so the native CPU kernels are built at each start", path, error)
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(command, Path(folder, name))))


def _build(command: list[str], path: Path) -> Path:
    whole = "".join(f'#include "{source.name}"\n' for source in sorted(_FOLDER.glob("*.cpp")))
    arguments = ["-I", str(_FOLDER), "-x", "c++", "-", "-o", str(path)]
    subprocess.run([*command, *arguments], input=whole, capture_output=True, text=True, check=True)
    return path
