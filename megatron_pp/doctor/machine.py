"""Checks one machine: its software versions, its C++ compiler and its GPUs."""

import importlib.metadata
import platform
import shutil
import subprocess
from collections.abc import Iterator

import torch

from megatron_pp.autotune.table.libraries import library_versions
from megatron_pp.device.accelerator import capability, device_name, require_compiler
from megatron_pp.doctor.finding import Finding
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.linear import matmul
from megatron_pp.utils.text import counted

_TORCH_RELEASES = (2, 11), (2, 14)
_PYTHON_RELEASES = "3.11", "3.12"
_BUSY_SHARE = 0.1  # a GPU with more of its memory in use is busy; this process's own context takes less


def software() -> str:
    """Returns one line with the versions of Python, torch and the libraries. It should be the same on all ranks."""
    parts = {"Python": platform.python_version(), "torch": torch.__version__}
    if torch.cuda.is_available():
        parts |= {"cuDNN": str(torch.backends.cudnn.version()), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    for distribution in importlib.metadata.distributions(name="megatron-core"):
        parts["megatron-core"] = distribution.version
    return ", ".join(f"{name} {version}" for name, version in (parts | library_versions()).items())


def versions(_device: torch.device) -> Iterator[Finding]:
    """Reports the software's versions, and any that is not supported."""
    yield Finding("ok", software())
    oldest, newest = _TORCH_RELEASES
    if not oldest <= tuple(int(part) for part in torch.__version__.split(".")[:2]) <= newest:
        yield Finding("FAILED", f"torch {torch.__version__} is not supported; install 2.{oldest[1]} to 2.{newest[1]}")
    if ".".join(platform.python_version_tuple()[:2]) not in _PYTHON_RELEASES:
        yield Finding("warning", f"this Python is not tested; use {' or '.join(_PYTHON_RELEASES)}")


def compiler(device: torch.device) -> Iterator[Finding]:
    """Checks that torch.compile will find a compiler and Python's headers."""
    try:
        yield Finding("ok", f"{require_compiler(device)}, and Python's headers")
    except ConfigError as error:
        yield Finding("FAILED", str(error))


def devices(device: torch.device) -> Iterator[Finding]:
    """Describes this rank's GPU or CPU, and reports a GPU that is too old, busy, or not used by torch."""
    if device.type == "cpu":
        has_bf16 = "with" if matmul.CPU_MULTIPLIES_BF16 else "without"
        yield Finding("ok", f"CPU {has_bf16} bf16 instructions, {counted(torch.get_num_threads(), 'thread')} a rank")
        if _driver_lists_gpus():
            fix = "unset CUDA_VISIBLE_DEVICES, or update the driver" if torch.version.cuda else "install a CUDA build"
            yield Finding("warning", f"nvidia-smi lists a GPU that torch {torch.__version__} does not use; {fix}")
        return
    free, total = torch.cuda.mem_get_info(device)
    major, minor = capability(device)
    yield Finding("ok", f"{device_name(device)}, compute capability {major}.{minor}, {total / 2**30:.0f} GiB")
    if major < 8:
        yield Finding("FAILED", "this GPU has no bf16; use an Ampere or newer, or model_cfg.params_dtype=float32")
    if total - free > _BUSY_SHARE * total:
        yield Finding(
            "warning", f"{(total - free) / 2**30:.0f} GiB are in use; end the processes that nvidia-smi lists"
        )


def _driver_lists_gpus() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30).stdout.startswith(b"GPU")
