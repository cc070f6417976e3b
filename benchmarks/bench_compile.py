"""Measures the warm-up of `torch.compile` by depth, from a cold and a warm cache, and for each compile level.

Warm-up is the first step's time above a later step's. Every model is built in a new process.
"""

import argparse
import os
import statistics
import tempfile

from bench_stages import TimedModel
from harness.common import Remote, hardware, median_and_range
from harness.short import parse_with_short_form

from megatron_pp import MegatronPPModelConfig
from megatron_pp.device.accelerator import select_device
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.parallel.partition.pipeline_stages import Workload


def build(cfg: MegatronPPModelConfig, workload: Workload) -> TimedModel:
    tune_process(select_device(0), threads=1)
    return TimedModel(cfg, workload)


def warmed(args: argparse.Namespace, layers: int, level: int, cache: str) -> tuple[Remote, float]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    sizes = {"num_layers": layers, "hidden_size": args.width, "num_attention_heads": args.width // 64}
    cfg = MegatronPPModelConfig(**sizes, vocab_size=256, default_compile_level=level)
    remote = Remote(build, cfg, Workload(args.seq_len, 2))
    first, *later = (remote.call("step", number)[0] for number in range(4))
    return remote, first - statistics.median(later)


def by_depth(args: argparse.Namespace, folder: str) -> None:
    seconds = {}
    for name, layers in (("cold", 4), ("warm", 4), ("cold", 40)):
        remote, seconds[name, layers] = warmed(args, layers, 1, f"{folder}/{layers}-layers")
        remote.close()
        print(f"{layers} layers, {name} cache: {seconds[name, layers]:.1f} s", flush=True)
    print(f"40 / 4 layers: {seconds['cold', 40] / seconds['cold', 4]:.2f}")
    print(f"warm / cold: {seconds['warm', 4] / seconds['cold', 4]:.2f}")


def by_level(args: argparse.Namespace, folder: str) -> None:
    levels = [warmed(args, 4, level, f"{folder}/level-{level}") for level in range(4)]
    rounds = [[remote.call("step", number)[0] for remote, _ in levels] for number in range(args.steps)]
    for level, (remote, warm_up) in enumerate(levels):
        speed = median_and_range([2 * args.seq_len / seconds[level] for seconds in rounds])
        ratio = median_and_range([seconds[0] / seconds[level] for seconds in rounds], 2)
        print(f"level {level}: warm-up {warm_up:.1f} s, {speed} tokens/s, {ratio} of level 0")
        remote.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["depth", "levels"], help="default: both")
    for name, default in {"width": 256, "seq-len": 512, "steps": 21}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parse_with_short_form(parser, part="depth")
    print(f"{hardware()}\n{vars(args)}")
    with tempfile.TemporaryDirectory() as folder:
        if args.part != "levels":
            by_depth(args, folder)
        if args.part != "depth":
            by_level(args, folder)


if __name__ == "__main__":
    main()
