"""Builds the Triton kernels of fla that the delta rule and its convolution launch, with no GPU."""

import os
import time
import warnings
from unittest import mock

import torch
from triton.runtime.autotuner import Autotuner

from gpu_compile_check.binaries import Source, build, catching_launches
from megatron_pp.kernels.attention.packed_attention import Documents
from megatron_pp.kernels.delta_rule import flash_linear_attention
from megatron_pp.kernels.problem import DeltaSizes


def build_fla(sizes: DeltaSizes, lengths: list[int], target: int) -> str:
    """Returns a summary, or raises what is wrong. The library would time its settings, and here takes its first."""
    os.environ["FLA_CACHE_RESULTS"] = "0"  # the import reads it; that cache is keyed by the GPU
    warnings.filterwarnings("ignore", "Triton is not supported on current platform")
    started, meta, launched = time.monotonic(), torch.device("meta"), []
    documents = Documents.find(torch.repeat_interleave(torch.tensor(lengths))[None], meta)
    keys, values = (sizes.key_heads, sizes.key_dim), (sizes.value_heads, sizes.value_dim)
    q, k, v = (torch.empty(1, sum(lengths), *each, dtype=torch.bfloat16, device=meta) for each in (keys, keys, values))
    gate = torch.empty(v.shape[:3], device=meta)
    inputs = q, k, v, gate, gate, v.new_empty(sizes.channels, sizes.conv_width)
    untimed = mock.patch.object(Autotuner, "_bench", lambda *_, **__: [0.0])
    with untimed, catching_launches(lambda source, _: launched.append(source)):
        flash_linear_attention.backward(flash_linear_attention.forward(inputs, documents), inputs, documents)
    sources = {each.key: each for each in launched if isinstance(each, Source)}
    if not sources:
        raise RuntimeError("it launches nothing")
    for source in sources.values():
        build(source, target)
    return f"{len(sources)} Triton kernels built in {time.monotonic() - started:.0f} s"
