"""Defines the training steps that are timed: the same model, tokens and timer for this package and for each peer."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_check import figures
from gpu_check.machine import gpu_state
from megatron_pp import MegatronPPModelConfig, OptimConfig, ParallelConfig, load_recipe
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.device.accelerator import device_name, peak_memory_bytes, synchronize
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.kernels.linear.peak_flops import peak_flops
from megatron_pp.kernels.problem import Problem
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.flops import FlopCount
from megatron_pp.parallel.partition.pipeline_stages import Workload

OPTIM = OptimConfig(lr=5e-5)

# Few layers and a small vocabulary: the blocks then take most of the step, and drawing the weights takes seconds.
# The models with experts have about as many as one rank of their recipes. `lora` is the whole of Llama-3 8B.
MODELS = {
    "dense": ("llama3_8b", "model_cfg.num_layers=4", "vocab_size=32000"),
    "moe": ("qwen3_30b_a3b", "model_cfg.num_layers=2", "vocab_size=32000", "moe.num_experts=16"),
    "lora": ("llama3_8b", "lora.rank=16", "seq_len=4096", "micro_batch_size=2"),
    "qwen3_5": ("qwen3_5_35b_a3b", "model_cfg.num_layers=4", "vocab_size=32000", "moe.num_experts=32"),
    "gpt_oss": ("gpt_oss_120b", "model_cfg.num_layers=2", "vocab_size=32000", "moe.num_experts=16"),
    "deepseek_v3": (
        "deepseek_v3",
        "model_cfg.num_layers=2",
        "vocab_size=32000",
        "moe={num_experts: 16, num_dense_layers: 1}",
    ),
}
_TINY_SIZES = "vocab_size=256", "seq_len=128"
_TINY_HEADS = "num_attention_heads=4", "num_query_groups=2"
_TINY_LLAMA = "model_cfg.num_layers=2", "hidden_size=256", "model_cfg.ffn_hidden_size=512", *_TINY_HEADS
_TINY_EXPERTS = "head_dim=64", "moe.num_experts=4", "moe.top_k=2", "moe.ffn_hidden_size=128"
TINY = {
    "dense": (*MODELS["dense"], *_TINY_LLAMA, *_TINY_SIZES),
    "moe": (*MODELS["moe"], *_TINY_LLAMA, *_TINY_EXPERTS, *_TINY_SIZES),
    "lora": (*MODELS["lora"], *_TINY_LLAMA, *_TINY_SIZES),
    **{name: (f"tiny_{name}", *_TINY_SIZES) for name in ("qwen3_5", "gpt_oss", "deepseek_v3")},
}
# Blocks are compiled one by one, so these layers fill the caches. LoRA's first layer has no gradient for its input.
_LAYERS_TO_WARM = {"dense": 1, "lora": 2}

Step = Callable[[list[Tensor]], float]
"""Takes one optimizer step on micro-batches of token ids, which are on the host, and returns the loss."""


class Work(NamedTuple):
    name: str
    cfg: MegatronPPModelConfig
    workload: Workload
    steps: int
    """How many steps are timed. A run that only warms the compile caches has none."""

    def batches(self) -> list[Tensor]:
        """Returns the micro-batches of every step. Each row is one document, which is the peers' fastest case."""
        shape = self.workload.micro_batches, self.workload.micro_batch_size, self.workload.seq_len
        return list(torch.randint(self.cfg.sizes.vocab, shape, generator=torch.Generator().manual_seed(0)))

    def parameter_counts(self) -> tuple[int, int]:
        with torch.device("meta"):
            return _counts(Outline(self.cfg).stage().parameters())

    def require_same_size(self, parameters: Iterable[nn.Parameter]) -> None:
        if (found := _counts(parameters)) != (ours := self.parameter_counts()):
            sys.exit(f"error: the peer's model has {found} parameters in all and trained, and ours has {ours}")


def _counts(parameters: Iterable[nn.Parameter]) -> tuple[int, int]:
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
    return sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)


def argument_parser(description: str | None, models: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", choices=list(models))
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, for a CPU")
    parser.add_argument("--micro-batches", type=_count, help="default: 8, or 2 for lora and --tiny")
    parser.add_argument("--steps", type=_count, default=4, help="that are timed")
    parser.add_argument("--warm-up", action="store_true", help="only fills the compile caches, with fewer layers")
    return parser


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def work_of(args: argparse.Namespace, overrides: Sequence[str] = ()) -> Work:
    if args.warm_up and args.model in _LAYERS_TO_WARM:
        overrides = [f"model_cfg.num_layers={_LAYERS_TO_WARM[args.model]}", *overrides]
    work = work_named(args.model, args.tiny, overrides, args.micro_batches)
    return work._replace(steps=0 if args.warm_up else args.steps)


def work_named(name: str, is_tiny: bool, overrides: Sequence[str], micro_batches: int | None = None) -> Work:
    recipe, *sizes = (TINY if is_tiny else MODELS)[name]
    exp = load_recipe(recipe)
    exp.model_cfg = replace(exp.model_cfg, parallel=ParallelConfig())
    exp = apply_overrides(apply_overrides(exp, sizes), overrides)
    count = micro_batches or (2 if is_tiny or name == "lora" else 8)
    workload = Workload(exp.data_cfg.seq_len, count, exp.trainer_cfg.micro_batch_size)
    return Work(name, resolve_model(exp.model_cfg), workload, steps=0)


def problem_of(work: Work, device: torch.device) -> Problem:
    """Returns the shapes at which the table's kernels would be tuned for this work, in a run that compiles nothing."""
    return Problem(shapes_of(work.cfg, work.workload, Mesh.alone(device)), device, None)


def time_steps(step: Step, work: Work, device: torch.device, trainer_name: str, **details: Any) -> None:
    """Takes two steps to warm up and then the timed ones, and records a `step` figure. The loss must fall."""
    batches, losses = work.batches(), []

    def seconds_of_a_step() -> float:
        started = time.perf_counter()
        losses.append(step(batches))
        synchronize(device)
        return time.perf_counter() - started

    first_step = seconds_of_a_step()
    if not work.steps:
        return
    if device.type == "cuda":  # autotuning at start-up is not part of a step's memory
        torch.cuda.reset_peak_memory_stats(device)
    with ThreadPoolExecutor(1) as pool:  # an idle GPU's clocks say nothing, so they are read during untimed steps
        seconds_of_a_step()
        under_load = pool.submit(gpu_state)
        while device.type == "cuda" and not under_load.done():
            seconds_of_a_step()
    tokens = sum(batch.numel() for batch in batches)
    speeds = [tokens / seconds_of_a_step() for _ in range(work.steps)]
    speed, (parameters, trained) = statistics.median(speeds), work.parameter_counts()
    mfu = speed * FlopCount(work.cfg).per_token(work.workload.seq_len) / peak_flops(device, torch.bfloat16)
    peak_gib = peak_memory_bytes(device) / 2**30
    print(
        f"{trainer_name} on {device_name(device)}: {speed:,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f}), "
        f"MFU {mfu:.1%}, {peak_gib:.1f} GiB, warm-up {first_step:.0f} s, loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )
    figures.record(
        "step",
        contender=trainer_name,
        work=work.name,
        **{"fp8": False} | details,
        parameters=parameters,
        trained_parameters=trained,
        tokens_a_step=tokens,
        tokens_per_second=speed,
        slowest=min(speeds),
        fastest=max(speeds),
        mfu=mfu,
        peak_gib=peak_gib,
        reserved_gib=torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else None,
        first_step_seconds=first_step,
        first_loss=losses[0],
        last_loss=losses[-1],
        speeds=speeds,
        gpus_under_load=under_load.result()["gpus"] or [],
    )
    if not losses[-1] < losses[0]:
        sys.exit("error: the loss must fall, since every step has the same tokens")
