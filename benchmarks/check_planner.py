"""Compares the planner with real runs on this machine, on models and layouts that are drawn from seeds.

It exits non-zero if a rank's planned memory is more than 10% from its measured peak of tensors, or below it with the
headroom. A seed that the planner was adjusted on proves nothing, so after a change, check it on new ones.
"""

import argparse
import contextlib
import ctypes
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from harness.common import RankGroup, hardware
from harness.short import parse_with_short_form

from megatron_pp import ConfigError, Experiment, PackedModel
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.device.accelerator import visible_gpus
from megatron_pp.distributed.process import current_place
from megatron_pp.parallel.cost_model.workload import workload_of
from megatron_pp.parallel.runtime.profiler import measuring_timeline
from megatron_pp.parallel.schedule.pipeline_schedules import idle_share
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware_lookup import hardware_named

TOLERANCE = 0.1
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v", "searched")
DELTA = "linear_attention={num_key_heads: 2, num_value_heads: 4, key_head_dim: 64, value_head_dim: 64}"
LATENT = "latent_attention={query_rank: 96, key_value_rank: 64, rotary_head_dim: 16, value_head_dim: 48}"
DENSE = ([], [], ["qk_norm=true"], ["family=gemma3"], ["family=olmo2"], ["family=qwen3_5", DELTA])
WITH_EXPERTS = (
    [],
    ["family=gpt_oss"],
    ["family=deepseek_v3", "num_query_groups=4", LATENT, "moe.num_shared_experts=1"],
)


def draw_model(rng: random.Random) -> list[str]:
    width = rng.choice([256, 256, 384, 512])
    sizes = [f"hidden_size={width}", f"model_cfg.num_layers={rng.choice([4, 6, 8, 12])}", "num_query_groups=2"]
    sizes += [f"vocab_size={rng.choice([256, 2000, 8192])}", f"seq_len={rng.choice([256, 512, 1024])}"]
    experts = f"moe={{num_experts: {rng.choice([4, 8])}, ffn_hidden_size: {rng.choice([128, 256])}}}"
    family = [experts, *rng.choice(WITH_EXPERTS)] if rng.random() < 0.35 else rng.choice(DENSE)
    chances = {"lora.rank=16": 0.15, "optim_cfg.name=muon": 0.15, "mtp=true": 0.1, "params_dtype=float32": 0.15}
    chances |= {"tie_embeddings=true": 0.25, "fused_loss=false": 0.15}
    return [*sizes, *family, *(setting for setting, chance in chances.items() if rng.random() < chance)]


def draw_layout(rng: random.Random, ranks: int) -> list[str]:
    parallelisms = [
        f"parallel.{key}=2" for key in ("pp", "tp", "cp", "ep") if rng.random() < (0.5 if key == "pp" else 0.25)
    ]
    schedule = rng.choice(SCHEDULES)
    zero, size = rng.choice([1, 2, 3, 3]), rng.choice([1, 1, 2])
    offload = ",".join(part for part in ("optimizer", "activations") if rng.random() < 0.3)
    return [
        *parallelisms,
        *([f"parallel.schedule={schedule}"] if "parallel.pp=2" in parallelisms else []),
        f"zero={zero}",
        *(["zero_ranks=2"] if zero > 1 and rng.random() < 0.15 else []),
        *([f"offload={offload}"] if offload else []),
        f"recompute={rng.choice(['none', 'none', 'selective', 'full'])}",
        f"micro_batch_size={size}",
        f"global_batch_size={size * ranks * rng.choice([1, 2, 4])}",
    ]


def draw_run(seed: int, most_ranks: int) -> tuple[int, list[str], Experiment]:
    rng = random.Random(seed)
    model = draw_model(rng)
    for attempt in range(1, sys.maxsize):
        ranks = rng.choice([count for count in (2, 2, 4) if count <= most_ranks])
        overrides = [*model, *draw_layout(rng, ranks)]
        with contextlib.suppress(ConfigError):
            return ranks, overrides, apply_overrides(Experiment(), overrides).resolved(ranks)
        if attempt % 50 == 0:  # the model itself is refused
            model = draw_model(rng)
    raise AssertionError


@contextlib.contextmanager
def counting_tensors_of_new_processes() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        if not visible_gpus():
            source, library = Path(__file__).parent / "harness" / "tensor_peak.cpp", f"{folder}/tensor_peak.so"
            subprocess.run(["g++", "-O2", "-std=c++17", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
            os.environ["LD_PRELOAD"] = library
        yield
        os.environ.pop("LD_PRELOAD", None)


def take_tensor_peak() -> int:
    if visible_gpus():
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    take = ctypes.CDLL(None).take_tensor_peak
    take.restype = ctypes.c_size_t
    return take()


class Run:
    def __init__(self, exp: Experiment) -> None:
        workload = workload_of(exp, exp.model_cfg.parallel.data_parallel_size(current_place().world_size))
        self.model = PackedModel(exp.model_cfg, exp.optim_cfg, workload=workload)
        shape = (workload.micro_batches, workload.micro_batch_size, workload.seq_len)
        generator = torch.Generator().manual_seed(self.model.mesh.dp_rank)
        self.batches = list(torch.randint(exp.model_cfg.sizes.vocab, shape, generator=generator))

    def _step(self) -> None:
        self.model.forward_backward(self.batches)
        self.model.optimizer_step()

    def measure(self, steps: int) -> tuple[int, int, float | None]:
        """Returns the pipeline rank, the peak memory since start-up, and on rank 0 the median idle share."""
        self._step()
        shares = []
        for _ in range(steps):
            with measuring_timeline(self.model._pipeline, self.model.mesh) as timeline:
                self._step()
            shares += [idle_share(timeline)] if timeline else []
        return self.model.mesh.pp_rank, take_tensor_peak(), statistics.median(shares) if shares else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="cpu", help="the planner's name for this machine's ranks")
    parser.add_argument("--steps", type=int, default=1, help="after the first")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=3000, help="of the first run")
    parser.add_argument("--ranks", type=int, default=4, help="the most in a run")
    args = parse_with_short_form(parser, runs=2, ranks=2)
    failures = 0
    print(f"{hardware()}\nseed | MB planned, measured for each pipeline rank | worst error | idle planned, measured")
    with counting_tensors_of_new_processes():
        for seed in range(args.seed, args.seed + args.runs):
            ranks, overrides, exp = draw_run(seed, args.ranks)
            estimate, group = Estimate(exp, ranks, hardware_named(args.gpu, ranks)), RankGroup(ranks, Run, exp)
            results = group.call("measure", args.steps)
            group.close()
            planned = [memory.total for memory in estimate.memory]
            measured = [max(peak for at, peak, _ in results if at == rank) for rank in range(len(planned))]
            pairs = list(zip(planned, measured, strict=True))
            error = max((mine / real - 1 for mine, real in pairs), key=abs)
            is_covered = all(mine + estimate.headroom.on_top_of(mine) >= real for mine, real in pairs)
            outcome = "ok" if abs(error) <= TOLERANCE and is_covered else "FAILED"
            failures += outcome != "ok"
            sizes = "; ".join(f"{mine / 1e6:.1f}, {real / 1e6:.1f}" for mine, real in pairs)
            idle = f"{estimate.speed.idle_share:.1%}, {results[0][2]:.1%}"
            print(f"{seed} | {sizes} | {error:+.1%} {outcome} | {idle} | {ranks} ranks:", *overrides, flush=True)
    sys.exit(f"{failures} runs failed" if failures else 0)


if __name__ == "__main__":
    main()
