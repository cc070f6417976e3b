"""Times training steps of a few real-size blocks on one device; prints tokens/s, MFU and where a step's time goes."""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from megatron_pp import ConfigError, OptimConfig, PackedModel, ParallelConfig, load_recipe
from megatron_pp.config.overrides import apply_overrides
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.kernels.device import device_name, peak_memory_bytes, synchronize
from megatron_pp.kernels.peak_flops import peak_flops
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.table import TABLE
from megatron_pp.parallel.flops import FlopCount
from megatron_pp.parallel.stage_split import Workload
from megatron_pp.train.terminal import log_to_terminal
from megatron_pp.tuning.shapes import shapes_of

# Few layers and a small vocabulary: the blocks then take most of the step, and drawing the weights takes seconds.
# The last three have about as many experts as one rank of their recipes.
MODELS = {
    "dense": ("llama3_8b", "num_layers=4", "vocab_size=32000"),
    "moe": ("qwen3_30b_a3b", "num_layers=2", "vocab_size=32000"),
    "qwen3_5": ("qwen3_5_35b_a3b", "num_layers=4", "vocab_size=32000", "moe.num_experts=32"),
    "gpt_oss": ("gpt_oss_120b", "num_layers=2", "vocab_size=32000", "moe.num_experts=16"),
    "deepseek_v3": ("deepseek_v3", "num_layers=2", "vocab_size=32000", "moe={num_experts: 16, num_dense_layers: 1}"),
}
TINY = {name: ("tiny" if name == "dense" else f"tiny_{name}", "vocab_size=256") for name in MODELS}
CANNOT_RUN_HERE = 3
"""The exit status for FP8 on a card that has none."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as fp8=true or kernels.attention=cudnn")
    parser.add_argument("--tiny", action="store_true", help="the tiny recipes instead, for a CPU")
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4, help="that are timed")
    parser.add_argument("--trace", type=Path, help="a .json.gz file for Perfetto")
    args = parser.parse_intermixed_args()
    recipe, *sizes = (TINY if args.tiny else MODELS)[args.model]
    exp = load_recipe(recipe)
    exp.model_cfg = replace(exp.model_cfg, parallel=ParallelConfig())
    try:
        exp = apply_overrides(exp, [*sizes, *args.overrides])
        workload, mesh = Workload(exp.data_cfg.seq_len, args.micro_batches), Mesh(ParallelConfig())
        problem = Problem(shapes_of(resolve_model(exp.model_cfg), workload, mesh), mesh.device, None)
        if exp.model_cfg.fp8 and (reason := TABLE["fp8_linear"].kernels["torch"].why_not(problem)):
            print(f"no FP8 here: {reason}")
            sys.exit(CANNOT_RUN_HERE)
        with log_to_terminal(rank=0):
            model = PackedModel(exp.model_cfg, OptimConfig(lr=5e-5), mesh=mesh, workload=workload)
            measure(model, workload, args.steps, args.trace)
    except ConfigError as error:
        sys.exit(f"error: {error}")


def measure(model: PackedModel, workload: Workload, steps: int, trace: Path | None) -> None:
    device, cfg = model.mesh.device, model.model_cfg
    shape, dice = (workload.micro_batches, 1, workload.seq_len), torch.Generator().manual_seed(0)
    batches, losses = list(torch.randint(cfg.sizes.vocab, shape, generator=dice)), []

    def step() -> float:
        started = time.perf_counter()
        losses.append(model.forward_backward(batches).loss)
        model.optimizer_step()
        synchronize(device)
        return time.perf_counter() - started

    warm_up, graphs = step(), model.compiled_graphs
    step()
    speeds = [workload.micro_batches * workload.seq_len / step() for _ in range(steps)]
    with torch.profiler.profile(acc_events=True) as profile:
        step()
    speed = statistics.median(speeds)
    mfu = speed * FlopCount(cfg).per_token(workload.seq_len) / peak_flops(device, torch.bfloat16)
    print(
        f"{device_name(device)}: {speed:,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f}), MFU {mfu:.1%}, "
        f"{peak_memory_bytes(device) / 2**30:.1f} GiB, warm-up {warm_up:.0f} s, "
        f"loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )
    print_costliest(profile, on_cpu=device.type == "cpu")
    if trace:
        profile.export_chrome_trace(str(trace))
    if not losses[-1] < losses[0] or model.compiled_graphs != graphs:
        sys.exit(
            f"error: the loss must fall with no new graph, and graphs went from {graphs} to {model.compiled_graphs}"
        )


def print_costliest(profile: torch.profiler.profile, on_cpu: bool) -> None:
    events = [event for event in profile.key_averages() if not event.is_user_annotation]
    if on_cpu:
        times = {event.key: (event.self_cpu_time_total, event.count) for event in events}
    else:
        kernels = (event for event in events if event.device_type == torch.autograd.DeviceType.CUDA)
        times = {event.key: (event.self_device_time_total, event.count) for event in kernels}
    total = sum(taken for taken, _ in times.values())
    print(f"the costliest of {total / 1e3:,.0f} ms of work in one step:")
    for name, (time_taken, count) in sorted(times.items(), key=lambda item: -item[1][0])[:15]:
        print(f"  {time_taken / total:6.1%} {count:6} x  {name[:100]}")


if __name__ == "__main__":
    main()
