"""Measures the speed and memory of ZeRO-3 beside PyTorch's FSDP2, and the memory of each ZeRO level in a run."""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from bench_pipeline import Entry, Trials, competitive_precisions, time_in_turns
from harness.common import MIB, RankGroup, hardware, median_and_range
from harness.short import parse_with_short_form
from harness.trainers import PRECISIONS, Ours, PeerSetting, model_config
from peers.transformers import Fsdp

from megatron_pp import Experiment, MegatronPPModelConfig, ParallelConfig, lm_trainer
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.outline import Outline

LEVELS = ("zero=1", "zero=2", "zero=3")


def against_fsdp(args: argparse.Namespace) -> None:
    cfg = model_config(args)
    if not args.precisions:
        trials = RankGroup(1, Trials)
        args.precisions = competitive_precisions(trials, args, cfg)
        trials.close()
    ours = Entry("megatron_pp zero=3", (Ours, replace(cfg, parallel=ParallelConfig(zero=3))))
    settings = [PeerSetting(precision, compiled=True) for precision in args.precisions]
    peers = [Entry(f"FSDP2 {setting}", (Fsdp, cfg, setting)) for setting in settings]
    if dropped := time_in_turns([ours], peers, args, deadline=float("inf")):
        sys.exit("; ".join(f"{name}: {reason}" for name, reason in dropped.items()))
    print(f"{'':36}{'tokens/s, median (range)':>28}{'rank MiB':>10}{'last loss':>11}{'ours over it':>22}")
    for entry in (ours, *peers):
        ratios = median_and_range([ours.speeds[turn] / speed for turn, speed in entry.speeds.items()], 2)
        speed = median_and_range(list(entry.speeds.values()))
        print(f"{entry.name:36}{speed:>28}{entry.memory / MIB:>10,.0f}{entry.loss:>11.4f}{ratios:>22}")


class WholeRun:
    def __init__(self, exp: Experiment) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            lm_trainer.train(exp)


def levels(args: argparse.Namespace) -> None:
    """Prints each ZeRO level's peak memory, from `peak_memory_bytes` in the trainer's last line of metrics."""
    cfg = MegatronPPModelConfig(num_layers=24, hidden_size=args.width, num_attention_heads=args.width // 64)
    cfg.vocab_size = args.vocab
    outline, peaks = Outline(cfg.resolved()), {}
    count = outline.count(outline.shapes)
    run = [f"seq_len={args.seq_len}", "train_iters=2", "global_batch_size=8", "micro_batch_size=1", "eval_interval=0"]
    for level in LEVELS:
        with tempfile.TemporaryDirectory() as folder:
            RankGroup(
                4, WholeRun, apply_overrides(Experiment(model_cfg=cfg), [*run, level, f"output_dir={folder}"])
            ).close()
            peaks[level] = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_bytes"]
    print(f"4 data-parallel ranks, 24 layers, {count:,} parameters")
    for level, peak in peaks.items():
        print(f"{level}: {peak / MIB:,.0f} MiB, {(peaks[LEVELS[0]] - peak) / count:.2f} bytes a parameter below zero=1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("fsdp", "levels"))
    sizes = {"layers": 8, "width": 512, "vocab": 8000, "seq-len": 512, "micro-batch-size": 1, "micro-batches": 4}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--ranks", type=int, default=2, dest="pp", help="against FSDP2")
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each trainer")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, help="the peer's, in place of the trial")
    parser.set_defaults(threads=None, at_once=None, margin=1.15)
    args = parse_with_short_form(parser, steps=3, margin=1.0, width=256)
    sys.stdout.reconfigure(line_buffering=True)
    print(hardware())
    (against_fsdp if args.what == "fsdp" else levels)(args)


if __name__ == "__main__":
    main()
