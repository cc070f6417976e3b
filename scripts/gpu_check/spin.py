"""A kernel that holds SMs while it waits for a flag, as NCCL's do while they wait for a peer."""

import contextlib
import time
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import globaltimer, smid

# Like NCCL's largest blocks. Beside one, an SM has too few registers left for a block of cuBLAS's.
_WARPS = 16
_MOST_SECONDS = 5
"""It ends by itself after this long, so that no fault here can hang the GPU."""


@triton.jit
def _spin(flag, places, MOST_NANOSECONDS: tl.constexpr):
    tl.atomic_xchg(places + tl.program_id(0), smid())
    start = globaltimer()
    while (tl.load(flag, volatile=True) == 0) & (globaltimer() - start < MOST_NANOSECONDS):
        pass


@contextlib.contextmanager
def spinning(device: torch.device, count: int) -> Iterator[int]:
    """Keeps `count` blocks spinning on a stream of their own, and yields how many SMs they are on."""
    flag, places = (torch.full((size,), -1, dtype=torch.int32, device=device) for size in (1, count))
    flag.fill_(0)  # this also loads the kernel that will stop them
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        _spin[(count,)](flag, places, _MOST_SECONDS * 10**9, num_warps=_WARPS)
    try:
        deadline = time.monotonic() + _MOST_SECONDS
        while -1 in (found := places.tolist()) and time.monotonic() < deadline:
            time.sleep(0.001)
        yield len(set(found))
        if stream.query():
            raise RuntimeError("the spinning kernel ended before the matmuls did, so their times mean nothing")
    finally:
        flag.fill_(1)
        torch.cuda.synchronize(device)


def build_for(architecture: int) -> int:
    """Compiles the kernel with no GPU, and returns the size of its binary."""
    signature = {"flag": "*i32", "places": "*i32", "MOST_NANOSECONDS": "constexpr"}
    source = ASTSource(_spin, signature, {"MOST_NANOSECONDS": _MOST_SECONDS * 10**9})
    return len(triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": _WARPS}).asm["cubin"])
