"""Builds each FlashAttention 4 candidate at every family's widths, with no GPU, and reports attention's workspace.

The library is called as a layer calls it, on fake tensors: it allocates and compiles, and skips only the launch. It
compiles for one kind of GPU in a process, so each target gets a process of its own, with an empty disk cache.

cuDNN's frontend validates the graphs of the same calls, and fla's kernels are built for linear attention.
"""

import argparse
import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch

from gpu_compile_check.attention_calls import call_flash4, validate_cudnn, workspace_by_formula
from gpu_compile_check.targets import passes_on_each
from megatron_pp import load_recipe
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.attention import packs
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.kernels.attention import cudnn_attention, flash_attention
from megatron_pp.kernels.attention.bounded_workspace import MOST_WORKSPACE_BYTES
from megatron_pp.kernels.problem import BACKWARD, FORWARD, AttentionShape, DeltaSizes, Problem

MULTIPROCESSORS = {90: 132, 100: 148}
"""The targets, which are an H100 and a B200."""
TOKENS = 8192
PACK_OF_200 = [TOKENS // 2, *[20] * 198, TOKENS // 2 - 20 * 198]

FAMILIES = {
    "llama": [AttentionShape(32, 8, 128, 128), AttentionShape(9, 3, 64, 64)],  # Llama-3 8B and SmolLM2-135M
    "mistral": [AttentionShape(32, 8, 128, 128, window=4096)],
    "mixtral": [AttentionShape(32, 8, 128, 128)],
    "qwen2": [AttentionShape(28, 4, 128, 128)],
    "qwen3": [AttentionShape(32, 8, 128, 128)],
    "qwen3_moe": [AttentionShape(32, 4, 128, 128)],
    "glm4_moe": [AttentionShape(96, 8, 128, 128)],
    "olmo2": [AttentionShape(32, 32, 128, 128)],
    "olmo3": [AttentionShape(32, 32, 128, 128, window) for window in (4096, None)],
    "deepseek_v3": [AttentionShape(128, 128, 192, 128)],
    "gpt_oss": [AttentionShape(64, 8, 64, 64, window, has_sinks=True) for window in (128, None)],
    "gemma3_text": [AttentionShape(8, 4, 256, 256, window) for window in (1024, None)],
    "qwen3_next": [AttentionShape(16, 2, 256, 256)],
    "qwen3_5_text": [AttentionShape(16, 4, 256, 256)],
    "qwen3_5_moe_text": [AttentionShape(16, 2, 256, 256)],
}
"""Each kind of attention layer in a published model of each family, on a rank that has all its heads."""
DELTA_RULE_LABEL, DELTA_RULE = "qwen3_next/qwen3_5 delta rule", DeltaSizes(16, 32, 128, 128, 4)

FORMULAS = {
    "flash2": flash_attention.flash2_workspace,
    "flash3": flash_attention.flash3_workspace,
    "cudnn": cudnn_attention.cudnn_workspace,
}
NOT_BUILT = """\
Not built: cuDNN compiles its plans only on a GPU. FlashAttention 2 comes compiled in PyTorch, and FlashAttention 3 is
compiled when it is installed. fla lists its settings by the GPU that it finds, so its kernels are built in only one."""


def has_words(label: str, words: str) -> bool:
    return all(word in label for word in words.split())


def layers(words: str = "") -> Iterator[tuple[str, AttentionShape]]:
    """Yields each distinct shape with a label, if that has all the words."""
    for shape in dict.fromkeys(shape for shapes in FAMILIES.values() for shape in shapes):
        names = "/".join(name for name, shapes in FAMILIES.items() if shape in shapes)
        label = f"{names} {shape.heads}:{shape.query_groups} heads of {shape.key_dim}/{shape.value_dim}"
        label += (f" window={shape.window}" if shape.window else "") + (" sinks" if shape.has_sinks else "")
        if has_words(label, words):
            yield label, shape


def build_flash4(name: str, shape: AttentionShape, direction: str, cache: Path) -> str:
    """Returns a summary with the workspace for the pack of 200 documents, or raises what is wrong."""
    started = time.monotonic()
    workspace = call_flash4(name, shape, direction, PACK_OF_200)
    if not (built := set(cache.rglob("*.o"))):
        raise RuntimeError("it left nothing in its disk cache")
    most = max(workspace, *(call_flash4(name, shape, direction, lengths) for lengths, _ in packs(TOKENS)))
    if set(cache.rglob("*.o")) != built:
        raise RuntimeError("a later pack made it compile again")
    if most > MOST_WORKSPACE_BYTES:
        raise RuntimeError(f"one call takes {most / 1e6:,.0f} MB of workspace")
    return f"built in {time.monotonic() - started:.0f} s, {workspace / 1e6:,.0f} MB of workspace"


def checks(problem: Problem, target: int, is_short: bool, cache: Path) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yields what the kernel table offers on that GPU, each with a function that checks it."""
    attention, shape, direction = TABLE["attention"], problem.shape, problem.direction
    with mock.patch.object(torch.cuda, "get_device_capability", lambda _: divmod(target, 10)):
        reasons = {name: attention.kernels[name].why_not(problem) for name in ("flash4", "cudnn")}
        names = [str(candidate) for candidate in attention.candidates("flash4", problem)]

    def flash4(name: str) -> str:
        if reasons["flash4"]:
            raise RuntimeError(f"it is no candidate, as {reasons['flash4']}")
        return build_flash4(name, shape, direction, cache)

    def cudnn() -> str:
        if reasons["cudnn"]:
            return f"no candidate, as {reasons['cudnn']}"
        validate_cudnn(shape, direction, PACK_OF_200, target)
        return "its graph is valid"

    yield from ((name, functools.partial(flash4, name)) for name in (names[:1] if is_short else names))
    yield "cudnn frontend", cudnn


def all_checks(target: int, words: str, is_short: bool, cache: Path) -> Iterator[tuple[str, Callable[[], str]]]:
    shapes = shapes_of(resolve_model(load_recipe("llama3_8b").model_cfg), None, Mesh.alone())
    for (label, shape), direction in itertools.product(layers(words), (FORWARD, BACKWARD)):
        problem = Problem(shapes, torch.device("cuda", 0), None, shape, direction)
        yield from ((f"{label} {direction}: {name}", check) for name, check in checks(problem, target, is_short, cache))
    if has_words(DELTA_RULE_LABEL, words):
        from gpu_compile_check.fla_builds import (
            build_fla,  # it needs Triton, which the tests that read `FAMILIES` do not have
        )

        yield f"{DELTA_RULE_LABEL}: fla", functools.partial(build_fla, DELTA_RULE, PACK_OF_200, target)


def build_for(target: int, words: str, is_short: bool, cache: Path) -> bool:
    """Prints each check's outcome, and returns whether all passed."""
    os.environ |= {
        "FLASH_ATTENTION_ARCH": f"sm_{target}",
        "CUTE_DSL_ARCH": f"sm_{target}a",
        "FLASH_ATTENTION_NUM_SMS": str(MULTIPROCESSORS[target]),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(cache),
    }
    os.environ.pop("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", None)  # our own import must turn it on
    count = failures = 0
    for title, check in all_checks(target, words, is_short, cache):
        count += 1
        try:
            outcome = check()
        except Exception as error:  # the libraries, their compiler and ptxas each raise their own
            outcome = f"error: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            failures += 1
        print(f"sm_{target} {title}: {outcome}", flush=True)
    print(f"sm_{target}: {failures} of {count} checks of attention failed")
    return count > 0 and failures == 0


def report_formulas() -> bool:
    """Prints the workspace of the libraries that allocate only on a GPU, and returns whether all of it is bounded."""
    print(f"The largest workspace of one call, in MB, for 200 documents in {TOKENS:,} tokens.")
    print("FlashAttention 4's, above, is counted from its allocations. These are formulas from each library's source:")
    sizes = []
    for label, shape in layers():
        found = {name: workspace_by_formula(formula, shape, PACK_OF_200) for name, formula in FORMULAS.items()}
        print(f"  {label}: {', '.join(f'{name} {size / 1e6:,.0f}' for name, size in found.items())}")
        sizes += found.values()
    if max(sizes) > MOST_WORKSPACE_BYTES:
        print(f"error: one call takes {max(sizes) / 1e6:,.0f} MB of workspace")
    return max(sizes) <= MOST_WORKSPACE_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="only the first candidates for gpt-oss's sliding layers")
    parser.add_argument("--only", metavar="WORDS", help="the layers with these words in their line")
    parser.add_argument("--target", type=int, choices=MULTIPROCESSORS, help="by default each in turn, then formulas")
    args = parser.parse_args()
    words = args.only or ("gpt_oss window" if args.short else "")

    def with_an_empty_cache(target: int) -> bool:
        with tempfile.TemporaryDirectory() as cache:
            return build_for(target, words, args.short, Path(cache))

    if args.target:
        sys.exit(not with_an_empty_cache(args.target))
    is_built = passes_on_each(MULTIPROCESSORS, with_an_empty_cache)
    is_bounded = report_formulas()
    print(NOT_BUILT)
    sys.exit(not (is_built and is_bounded))


if __name__ == "__main__":
    main()
