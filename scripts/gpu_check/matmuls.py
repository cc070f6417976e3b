"""Times matmuls beside a kernel that holds some SMs as NCCL's do, or at a vocabulary before and after its padding."""

import argparse
import contextlib
import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator

import torch

from gpu_check import figures
from megatron_pp.autotune.measure import seconds_of_a_call
from megatron_pp.device.accelerator import select_device

HELD_SMS = 0, 2, 4, 8, 16, 32
# (rows, outputs, inputs) of Llama-3 8B's projections at 8k tokens.
_SHAPES = {"qkv": (8192, 6144, 4096), "down": (8192, 4096, 14336)}
_VOCABULARIES = 50257, 50304
_TINY_DIVISOR = 64

Matmul = Callable[[], object]


def operands(shape: tuple[int, int, int], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    rows, outputs, inputs = shape
    x, weight = (torch.randn(count, inputs, device=device, dtype=torch.bfloat16) for count in (rows, outputs))
    return x, weight.T


def matmuls_of(shape: tuple[int, int, int], device: torch.device) -> Iterator[tuple[str, str, Matmul]]:
    """Yields a dtype, a library and a matmul. PyTorch passes a carve-out only to cuBLASLt, which FP8 always uses."""
    x, weight = operands(shape, device)
    for library in ("cublas", "cublaslt"):
        yield "bf16", library, functools.partial(torch.mm, x, weight)
    if device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9):
        one, narrow = torch.ones((), device=device), [each.to(torch.float8_e4m3fn) for each in (x, weight)]
        yield "fp8", "cublaslt", functools.partial(torch._scaled_mm, *narrow, one, one, out_dtype=torch.bfloat16)


@contextlib.contextmanager
def blas_settings(device: torch.device, library: str, carve_out: int) -> Iterator[None]:
    """Selects the BLAS library and an SM carve-out, with which cuBLAS plans its tiles for that many SMs fewer."""
    if device.type == "cpu":
        yield
        return
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(library)
    torch._C._set_sm_carveout_experimental(carve_out or None)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)
        torch.backends.cuda.preferred_blas_library(before)


def holding_sms(device: torch.device, count: int) -> contextlib.AbstractContextManager[int]:
    """Returns a context that occupies `count` SMs, and whose value is the number really occupied. A CPU has none."""
    if device.type == "cpu" or not count:
        return contextlib.nullcontext(0)
    from gpu_check.spin import spinning

    return spinning(device, count)


def contention(device: torch.device, divisor: int) -> None:
    if device.type == "cpu" and importlib.util.find_spec("triton"):
        from gpu_check.spin import build_for

        print(f"the spinning kernel builds for sm_90 and sm_100, to {build_for(90)} and {build_for(100)} bytes")
    for name, (rows, outputs, inputs) in _SHAPES.items():
        shape = rows // divisor, outputs // divisor, inputs // divisor
        for dtype, library, matmul in matmuls_of(shape, device):
            alone = 0.0
            for sms, carves in itertools.product(HELD_SMS, (False, True)):
                if carves and not (sms and library == "cublaslt"):
                    continue
                carve_out = sms if carves else 0
                with blas_settings(device, library, carve_out):
                    matmul()  # loading a new kernel would wait for the spinning one to end
                    with holding_sms(device, sms) as held:
                        seconds = seconds_of_a_call(device, matmul)
                alone = alone or seconds
                setting = {"dtype": dtype, "library": library, "sms": sms, "held_sms": held, "carve_out": carve_out}
                record(name, shape, seconds, **setting, slowdown=seconds / alone)


def vocabulary(device: torch.device, divisor: int) -> None:
    for size in _VOCABULARIES:
        shape = 8192 // divisor, size, 4096 // divisor
        x, weight = operands(shape, device)
        logits = x @ weight
        directions = {"forward": (x, weight), "backward": (logits, weight.T), "weight gradient": (logits.T, x)}
        for direction, pair in directions.items():
            record(f"head, {direction}", shape, seconds_of_a_call(device, functools.partial(torch.mm, *pair)))


def record(name: str, shape: tuple[int, int, int], seconds: float, **setting: object) -> None:
    rows, outputs, inputs = shape
    speed = {"ms": 1e3 * seconds, "tflops": 2 * rows * outputs * inputs / seconds / 1e12}
    figures.show_and_record("matmul", matmul=name, rows=rows, outputs=outputs, inputs=inputs, **setting, **speed)


def main() -> None:
    measurements = {"contention": contention, "vocabulary": vocabulary}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, for a CPU")
    args = parser.parse_args()
    measurements[args.measurement](select_device(0), _TINY_DIVISOR if args.tiny else 1)


if __name__ == "__main__":
    main()
