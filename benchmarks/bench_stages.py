"""Measures what a pipeline of two ranks gains: over one process, from the automatic partition, and from search.

The `uneven` part times the searched schedule. It has stages that whole layers cannot balance, and its baseline is a
stock schedule with the best partition into whole layers. The trainers take one optimizer step each in turn. Each rank
has one core, or one GPU.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch
from harness.common import RankGroup, hardware, median_and_range
from harness.short import parse_with_short_form

from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel, ParallelConfig
from megatron_pp.config.parallel import layers_as_text
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.device.accelerator import synchronize
from megatron_pp.kernels.linear.peak_flops import peak_flops
from megatron_pp.model.modules.described import CostSetting
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.flops import FlopCount
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory
from megatron_pp.parallel.partition.pipeline_stages import Workload, whole_layer_layout
from megatron_pp.parallel.runtime.profiler import measuring_timeline
from megatron_pp.parallel.schedule.pipeline_schedules import Timeline, idle_share

WARM_UP_STEPS = 2


class TimedModel:
    def __init__(self, cfg: MegatronPPModelConfig, workload: Workload) -> None:
        self.model, self.workload = PackedModel(cfg, OptimConfig(), workload=workload), workload

    def step(self, number: int) -> tuple[float, Timeline]:
        """Returns a step's seconds, and on rank 0 the pipeline's timeline."""
        model, workload = self.model, self.workload
        shape = workload.micro_batches, workload.micro_batch_size, workload.seq_len
        generator = torch.Generator().manual_seed(number)
        batches = list(torch.randint(model.model_cfg.sizes.vocab, shape, generator=generator))
        with measuring_timeline(model._pipeline, model.mesh) as timeline:
            started = time.perf_counter()
            model.forward_backward(batches)
            model.optimizer_step()
            synchronize(model.mesh.device)
            seconds = time.perf_counter() - started
        return seconds, timeline

    def peak(self) -> float:
        return peak_flops(self.model.mesh.device, to_dtype(self.model.model_cfg.params_dtype))

    def layers(self) -> str:
        return layers_as_text(self.model._pipeline.layout.layer_counts)


def last_over_first(timeline: Timeline) -> float:
    busy = [sum(span.end - span.start for span in row) for row in timeline]
    return busy[-1] / busy[0]


def time_in_turns(configs: dict[str, MegatronPPModelConfig], workload: Workload, steps: int) -> dict[str, list[float]]:
    groups = {name: RankGroup(cfg.parallel.pp, TimedModel, cfg, workload) for name, cfg in configs.items()}
    rounds = [{name: group.call("step", n) for name, group in groups.items()} for n in range(WARM_UP_STEPS + steps)]
    speeds, tokens = {}, workload.seq_len * workload.micro_batches
    peak = max(max(group.call("peak")) for group in groups.values())  # one moment of a shared machine may be slow
    print(f"a rank's matmul peak is {peak / 1e9:,.0f} GFLOP/s")
    print(f"{'':20}{'layers':>22}{'tokens/s, median (range)':>28}{'idle':>7}{'of peak':>9}  last rank's work / first's")
    for name, group in groups.items():
        results = [each[name] for each in rounds[WARM_UP_STEPS:]]
        speeds[name] = [tokens / max(seconds for seconds, _ in ranks) for ranks in results]
        idle = statistics.median(idle_share(ranks[0][1]) for ranks in results)
        work = statistics.median(last_over_first(ranks[0][1]) for ranks in results)
        flops = statistics.median(speeds[name]) * FlopCount(configs[name]).per_token(workload.seq_len)
        layers, share = group.call("layers")[0], flops / peak / configs[name].parallel.pp
        print(f"{name:20}{layers:>22}{median_and_range(speeds[name]):>28}{idle:>7.1%}{share:>9.0%}{work:>8.2f}")
        group.close()
    return speeds


def print_ratio(speeds: dict[str, list[float]], name: str, other: str) -> None:
    ratios = [mine / theirs for mine, theirs in zip(speeds[name], speeds[other], strict=True)]
    print(f"{name} / {other}, step by step: {median_and_range(ratios, 2)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["scaling", "split", "uneven"], help="default: all")
    for name, default in {"layers": 8, "width": 512, "seq-len": 256, "micro-batches": 8, "steps": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--vocab", type=int, help="for the split; by default the head has the weights of four layers")
    parser.add_argument("--odd-layers", type=int, default=7, help="for the uneven part")
    args = parse_with_short_form(parser, part="uneven", steps=5)
    print(f"{hardware()}\n{vars(args)}")
    sizes = {"num_layers": args.layers, "hidden_size": args.width, "num_attention_heads": args.width // 64}
    cfg, workload = MegatronPPModelConfig(**sizes, vocab_size=256), Workload(args.seq_len, args.micro_batches)

    if args.part in (None, "scaling"):
        layouts = {"one process": ParallelConfig(), "1f1b": ParallelConfig(pp=2, schedule="1f1b")}
        layouts["auto"] = ParallelConfig(pp=2)
        speeds = time_in_turns(
            {name: replace(cfg, parallel=each) for name, each in layouts.items()}, workload, args.steps
        )
        print_ratio(speeds, "1f1b", "one process")
        print_ratio(speeds, "auto", "one process")

    if args.part in (None, "uneven"):
        odd = replace(cfg, num_layers=args.odd_layers, parallel=ParallelConfig(pp=2, schedule="zbv")).resolved()
        whole = whole_layer_layout(odd, workload, Inventory(Outline(odd))).layer_counts
        layouts = {"zbv, whole layers": replace(odd.parallel, layer_split=whole), "zbv": odd.parallel}
        layouts["searched"] = ParallelConfig(pp=2, schedule="searched")
        speeds = time_in_turns(
            {name: replace(odd, parallel=each) for name, each in layouts.items()}, workload, args.steps
        )
        print_ratio(speeds, "zbv", "zbv, whole layers")
        print_ratio(speeds, "searched", "zbv, whole layers")

    if args.part in (None, "split"):
        of_layers = Outline(cfg).per_layer(CostSetting.of(cfg, seq_len=1), lambda cost: cost.multiplications)
        vocab_of_a_layer = int(sum(of_layers)) // args.layers // args.width
        cfg.vocab_size = args.vocab or 4 * vocab_of_a_layer
        print(f"vocabulary {cfg.vocab_size:,}, the weights of {cfg.vocab_size / vocab_of_a_layer:.1f} layers")
        layouts = {}
        for schedule, stages in (("1f1b", 2), ("zbv", 4)):
            layouts[f"{schedule} even"] = ParallelConfig(
                pp=2, schedule=schedule, layer_split=[args.layers // stages] * stages
            )
            layouts[f"{schedule} automatic"] = ParallelConfig(pp=2, schedule=schedule)
        speeds = time_in_turns(
            {name: replace(cfg, parallel=each) for name, each in layouts.items()}, workload, args.steps
        )
        for schedule in ("1f1b", "zbv"):
            print_ratio(speeds, f"{schedule} automatic", f"{schedule} even")


if __name__ == "__main__":
    main()
