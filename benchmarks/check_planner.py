"""Compares the planner with real runs on this machine: peak tensor memory of each rank, and the idle share."""

import argparse
import statistics

import torch
from bench_common import RankGroup, hardware
from bench_short import parse_with_short_form

from megatron_pp import DataConfig, Experiment, MegatronPPModelConfig, PackedModel
from megatron_pp.config.overrides import apply_overrides
from megatron_pp.distributed.process import current_place, join_job
from megatron_pp.kernels.tensor_memory import tensor_memory
from megatron_pp.parallel.profiler import measuring_timeline
from megatron_pp.parallel.schedules import idle_share
from megatron_pp.parallel.stage_split import workload_of
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import hardware_named

PP2 = "model_cfg.parallel.pp=2"
ONE_F_ONE_B = [PP2, "model_cfg.parallel.schedule=1f1b"]
EXPERTS = "model_cfg.moe={num_experts: 8, ffn_hidden_size: 256}"
DELTA = "{num_key_heads: 2, num_value_heads: 4, key_head_dim: 64, value_head_dim: 64}"
LATENT = "{query_rank: 96, key_value_rank: 64, rotary_head_dim: 16, value_head_dim: 48}"
RUNS = {
    "1f1b": ONE_F_ONE_B,
    "zbv": [PP2, "model_cfg.parallel.schedule=zbv"],
    "searched, half layers": [PP2, "model_cfg.parallel.schedule=searched", "layer_split=[1.5,2,2.5,2]"],
    "gpipe, large unfused head": [
        PP2,
        "model_cfg.parallel.schedule=gpipe",
        "model_cfg.fused_loss=false",
        "model_cfg.vocab_size=4096",
    ],
    "interleaved, full recompute": [PP2, "model_cfg.parallel.schedule=interleaved", "model_cfg.recompute=full"],
    "tp=2": ["model_cfg.parallel.tp=2"],
    "dp=2, fp32, tied": [
        "model_cfg.params_dtype=float32",
        "model_cfg.tie_embeddings=true",
        "model_cfg.vocab_size=8192",
    ],
    "experts, zero_bubble": [
        PP2,
        "model_cfg.parallel.schedule=zero_bubble",
        EXPERTS,
    ],
    "qwen3_5, mtp": [*ONE_F_ONE_B, "family=qwen3_5", "mtp=true", f"linear_attention={DELTA}"],
    "gpt_oss": [*ONE_F_ONE_B, "family=gpt_oss", EXPERTS],
    "deepseek_v3": [*ONE_F_ONE_B, "family=deepseek_v3", EXPERTS, "num_query_groups=4", f"latent_attention={LATENT}"],
    "gemma3": [*ONE_F_ONE_B, "family=gemma3"],
    "olmo2": [*ONE_F_ONE_B, "family=olmo2"],
}


class Run:
    def __init__(self, exp: Experiment) -> None:
        self.exp = exp
        self.workload = workload_of(exp, exp.model_cfg.parallel.data_parallel_size(current_place().world_size))

    def _build(self) -> PackedModel:
        return PackedModel(self.exp.model_cfg, self.exp.optim_cfg, workload=self.workload)

    def _step(self, model: PackedModel) -> None:
        shape = (self.workload.micro_batches, self.exp.trainer_cfg.micro_batch_size, self.workload.seq_len)
        model.forward_backward(list(torch.randint(256, shape, generator=torch.Generator().manual_seed(0))))
        model.optimizer_step()

    def measure(self, steps: int) -> tuple[int, float | None]:
        """This rank's peak over building the model and a step, and on rank 0 the median idle share."""
        with tensor_memory(join_job()) as memory:
            model = self._build()
            self._step(model)
        shares = []
        for _ in range(steps):
            with measuring_timeline(model._pipeline, model.mesh) as timeline:
                self._step(model)
            shares += [idle_share(timeline)] if timeline else []
        return memory.peak, statistics.median(shares) if shares else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="cpu", help="the planner's name for this machine's ranks")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--runs", type=int, default=len(RUNS), help="how many of the layouts, from the first")
    parser.add_argument("--skip", type=int, default=0, help="how many of those to leave out, from the first")
    args = parse_with_short_form(parser, steps=3, runs=3)
    model = MegatronPPModelConfig(num_layers=8, hidden_size=256, num_query_groups=2, vocab_size=256)
    base = apply_overrides(Experiment(model, DataConfig(seq_len=1024)), ["trainer_cfg.global_batch_size=4"])
    print(hardware())
    print(f"{'':30}{'MB planned':>16}{'measured':>16}{'worst error':>13}{'idle planned':>14}{'measured':>10}")
    for name, overrides in list(RUNS.items())[args.skip : args.runs]:
        exp = apply_overrides(base, overrides).resolved(2)
        estimate, group = Estimate(exp, 2, hardware_named(args.gpu, 2)), RankGroup(2, Run, exp)
        (first, idle), (second, _) = group.call("measure", args.steps)
        group.close()
        planned, measured = [sum(estimate.memory[end]) for end in (0, -1)], [first, second]
        error = max((mine / real - 1 for mine, real in zip(planned, measured, strict=True)), key=abs)
        sizes = "".join(f"{pair[0] / 1e6:>10.0f},{pair[1] / 1e6:>5.0f}" for pair in (planned, measured))
        print(f"{name:30}{sizes}{error:>+13.1%}{estimate.speed.idle_share:>14.1%}{idle:>10.1%}", flush=True)


if __name__ == "__main__":
    main()
