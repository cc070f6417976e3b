"""Lists the parts of the GPU check, the most valuable first."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).absolute().parent.parent.parent
ATTENTION_WIDTHS = 128, 192, 256
TILING_CASES = {
    "16x2048": ["moe.num_experts=16"],
    "128x256": ["moe.num_experts=128"],
    "rank16": ["moe.num_experts=16", "lora.rank=16"],
}
TILING_OPERATIONS = "fused_experts", "grouped", "grouped_weight_gradient"
BENCHMARK = "benchmarks/bench_pipeline.py"
FIGURES, TRACE = "{figures}", "{trace}"
"""In a part's arguments, these stand for files that the runner chooses."""

_MODEL_TESTS = "one_gpu", "back_ends"


class WarmUp(NamedTuple):
    """A command that fills the compile caches for a part, and may run beside others."""

    arguments: Sequence[str]
    gib: float
    """An estimate of the GPU memory that it takes."""


class Part(NamedTuple):
    """One program of the check. It runs alone, in a process of its own, with a time limit."""

    item: int
    """The number of its group of parts, which `--items` selects by."""
    name: str
    seconds: float
    """Its time limit, in a call of ten minutes. With warm caches it is expected to take about half."""
    arguments: Sequence[str]
    """The arguments of Python."""
    warm_ups: Sequence[WarmUp] = ()
    least_gpus: int = 1


def parts(machine: dict[str, Any], for_curves: Sequence[str] = (), for_benchmark: Sequence[str] = ()) -> list[Part]:
    """Returns the parts in order. A machine without a GPU gets them at tiny sizes."""
    on_cpu = not machine["gpus"]
    tiny = ["--tiny"] if on_cpu else []
    recipes = machine["fp8_recipes"] or ["row"]  # on a GPU without FP8, the step says so

    def program(item: int, name: str, seconds: float, gib: float, module: str, *arguments: str) -> Part:
        command = ["-m", module, *arguments, *tiny]
        return Part(item, name, seconds, command, [WarmUp([*command, "--warm-up"], gib)] if gib else [])

    def step(item: int, name: str, gib: float, *arguments: str) -> Part:
        part = program(item, name, 160, gib, "profile_step", *arguments)
        return part._replace(arguments=[*part.arguments, "--trace", TRACE])

    def peer(name: str, seconds: float, gib: float, library: str, *arguments: str) -> Part:
        return program(1, f"peers: {library}, {name}", seconds, gib, f"gpu_check.peer_{library}", *arguments)

    def fp8(recipe: str) -> list[str]:
        return ["fp8=true", f"fp8_recipe={recipe}"]

    def curve(item: int, name: str, run: str) -> Part:
        part = program(item, name, 160, 8, "gpu_check.curves", run, *for_curves)
        return part._replace(warm_ups=[WarmUp([*part.arguments, "--reference"], 0), *part.warm_ups])

    def tilings(case: str) -> Part:
        part = program(4, f"expert tilings, {case}", 120, 0, "gpu_check.tilings", case)
        warm_ups = [WarmUp([*part.arguments, "--warm-up", "--operations", each], 8) for each in TILING_OPERATIONS]
        return part._replace(warm_ups=warm_ups)

    def tests(name: str, seconds: float, files: Sequence[str], at_once: int = 1) -> Part:
        options = ["-q", "-ra", "--tb=short", "-p", "no:cacheprovider", "-p", "gpu_check.pytest_figures"]
        if (workers := min(at_once, machine["cores"] // 2)) > 1 and importlib.util.find_spec("xdist"):
            options += ["--numprocesses", str(workers)]
        if on_cpu:
            options.append("--gpu-tests-on-cpu")
        paths = [f"tests/gpu/test_{file}.py" for file in files]
        return Part(7, name, seconds, ["-m", "pytest", *options, *paths])

    # Two of the benchmark's trainers are in memory at once, at about 30 GiB each for the whole 1b model.
    gib = int(machine["memory_gib"] or 0)
    if on_cpu:
        sizes = ["--layers", "2", "--width", "128", "--pp", "1"]
    elif gib < 70:
        sizes = ["--preset", "1b", "--layers", str(max(4, gib // 4))]
    else:
        sizes = ["--preset", "1b"]
    benchmark = [BENCHMARK, *sizes, "--steps", "5", "--start-within", "110", "--json", FIGURES]
    test_files = {path.stem.removeprefix("test_") for path in ROOT.glob("tests/gpu/test_*.py")}
    kernel_tests = sorted(test_files - {*_MODEL_TESTS, "table", "families", "nccl"})
    doctor = ["-m", "megatron_pp", "doctor"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={machine['gpus'] or 2}"]
    return [
        step(1, "Dense step", 15, "dense"),
        *(step(1, f"FP8 step, {recipe}", 15, "dense", *fp8(recipe)) for recipe in recipes),
        step(1, "MoE step", 10, "moe"),
        step(1, "LoRA 8B step", 12, "lora"),
        peer("dense", 90, 9, "torchtitan", "dense"),
        peer("FP8 by tensor", 90, 9, "torchtitan", "dense", "--fp8", "tensorwise"),
        peer("FP8 by row", 90, 9, "torchtitan", "dense", "--fp8", "rowwise"),
        peer("MoE", 90, 6, "torchtitan", "moe"),
        peer("dense", 70, 8, "transformers", "dense"),
        peer("MoE", 120, 6, "transformers", "moe"),
        peer("LoRA 8B", 70, 9, "transformers", "lora"),
        curve(2, "curve of the tiny recipe", "tiny"),
        curve(2, "curve of SmolLM2", "published"),
        *(
            program(3, f"attention at width {width}", 70, 8, "gpu_check.attention", str(width))
            for width in ATTENTION_WIDTHS
        ),
        *map(tilings, TILING_CASES),
        program(5, "matmuls beside a spinning kernel", 60, 0, "gpu_check.matmuls", "contention"),
        step(6, "MoE step with dispatch, overlapped", 10, "moe", "--dispatch", "overlapped"),
        step(6, "MoE step with dispatch, in turn", 10, "moe", "--dispatch", "in-turn"),
        step(6, "offloading step", 12, "dense", "offload=optimizer,activations"),
        # fla is not pinned, since on Hopper with Triton 3.4 to 3.7.0 only its forward runs.
        step(6, "Qwen3.5 step, as tuned", 20, "qwen3_5"),
        Part(7, "doctor", 160, doctor),
        tests("kernel tests, every candidate", 300, ["table"], at_once=8),
        tests("kernel tests, other branches", 240, kernel_tests, at_once=8),
        tests("model tests", 240, _MODEL_TESTS, at_once=4),
        tests("family tests", 200, ["families"], at_once=4),
        *(step(7, f"FP8 MoE step, {recipe}", 10, "moe", *fp8(recipe)) for recipe in recipes),
        step(7, "MoE LoRA step", 6, "moe", "lora.rank=16"),
        step(7, "Qwen3.5 step without fla", 20, "qwen3_5", "kernels.delta_rule=chunked"),
        step(7, "gpt-oss step", 24, "gpt_oss"),
        step(7, "DeepSeek-V3 step", 44, "deepseek_v3"),
        curve(7, "curve across a restart", "restart"),
        program(7, "padded vocabulary", 40, 0, "gpu_check.matmuls", "vocabulary"),
        Part(7, "peers: the pipeline benchmark", 170, [*benchmark, *for_benchmark]),
        Part(7, "doctor on several GPUs", 200, [*torchrun, *doctor], least_gpus=2),
        tests("tests on several GPUs", 520, ["nccl"])._replace(least_gpus=2),
    ]
