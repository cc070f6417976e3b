"""Trains one dense model on several ranks with our schedules and with the peers; prints speeds and ratios.

Every trainer has the same weights, batches and cores or GPUs, and they take whole optimizer steps in turn. We run
as shipped: compiled, in bf16 with master weights. The peers get each precision that a short trial finds competitive.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import statistics
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from harness.common import MIB, RankFailure, RankGroup, hardware, median_and_range, usable_cores
from harness.short import parse_with_short_form
from harness.trainers import PRECISIONS, WARM_UP_STEPS, Ours, PeerSetting, Transformers, model_config, workload
from peers.deepspeed import DeepSpeed
from peers.megatron import MegatronCore
from peers.torchtitan import Torchtitan
from peers.transformers import Ddp, StockPipeline, pipelined

from megatron_pp import MegatronPPError, MegatronPPModelConfig
from megatron_pp.config.parallel import layers_as_text
from megatron_pp.device.accelerator import release_cached_memory, select_device
from megatron_pp.kernels.linear.peak_flops import peak_flops
from megatron_pp.parallel.cost_model.flops import FlopCount
from megatron_pp.parallel.partition.pipeline_stages import choose_layout

SIZES = ("layers", "width", "ffn", "query_groups", "vocab", "seq_len", "micro_batch_size", "micro_batches")
# The small vocabulary makes an even split a balanced one, so that the ratios compare schedules and not splits.
PRESETS = {"small": (8, 512, None, None, 1024, 256, 1, 4), "1b": (22, 2048, 5632, 4, 32000, 2048, 2, 8)}
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v", "searched")
PEERS = ("pipelining", "ddp", "deepspeed", "torchtitan", "megatron-core")
MODULES = {"deepspeed": ["transformers", "deepspeed"], "torchtitan": ["torchtitan"]}
MODULES |= {"megatron-core": ["megatron", "transformer_engine"]}
TORCHTITAN_RELEASE = "0.3."
COMPETITIVE = 1.15


@dataclass
class Entry:
    name: str
    build: tuple[Any, ...]
    """A trainer's class, and its arguments after `args`."""
    speeds: dict[tuple[int, int], float] = field(default_factory=dict)
    """The tokens per second, by session and step. A session has our trainers and the peers that fit in memory."""
    loss: float | None = None
    memory: int = 0
    group: Any = None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="small", help="the sizes below that are not given; 1b is for a GPU")
    for size in SIZES:
        add(f"--{size.replace('_', '-')}", type=int)
    add("--pp", type=int, help="ranks; 2, or 1 on a single GPU")
    add("--steps", type=int, default=7, help="timed steps of each trainer")
    add("--schedules", nargs="+", choices=SCHEDULES, default=["1f1b", "zbv", "searched"], help="ours")
    add("--peers", nargs="*", choices=[*PEERS, "pipelining-interleaved"], default=PEERS)
    add("--precisions", nargs="+", choices=PRECISIONS, help="the peers', in place of the trial")
    add("--at-once", type=int, help="peers in memory beside our trainers; all on a CPU, 1 on GPUs")
    add("--start-within", type=float, default=float("inf"), help="seconds after which no further peer starts")
    add("--margin", type=float, default=COMPETITIVE, help="how much slower than the best a precision may be and run")
    add("--json", type=Path, metavar="FILE", help="also writes the figures there, as a line of JSON for each trainer")
    args = parse_with_short_form(parser, steps=5, margin=1.0, schedules=["1f1b", "searched"], peers=["pipelining"])
    for size, value in zip(SIZES, PRESETS[args.preset], strict=True):
        if getattr(args, size) is None:
            setattr(args, size, value)
    gpus = torch.cuda.device_count()
    places, kind = (gpus, "GPU") if gpus else (len(usable_cores()), "core")
    args.pp = min(2, places) if args.pp is None else args.pp
    for name in (*SIZES, "pp", "steps", "at_once"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} {value} must be 1 or more")
    if args.pp > places:
        parser.error(f"--pp {args.pp} needs a {kind} for each rank, and there are {places}; lower it")
    args.threads = None  # each rank's group has set it
    return args


def why_not(peer: str, args: argparse.Namespace) -> str | None:
    if peer in ("torchtitan", "megatron-core") and not torch.cuda.is_available():
        return "it needs a GPU"
    if args.pp == 1 and peer.startswith(("pipelining", "deepspeed")):
        return "a pipeline needs 2 ranks"
    if peer == "ddp" and args.micro_batches % args.pp:
        return f"{args.pp} ranks cannot share {args.micro_batches} micro-batches evenly"
    for module in MODULES.get(peer, ["transformers"]):
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed"
    if peer == "torchtitan" and not (release := importlib.metadata.version(peer)).startswith(TORCHTITAN_RELEASE):
        return f"release {release} is installed, and this benchmark is written for {TORCHTITAN_RELEASE}x"
    return None


def entries_of(peer: str, args: argparse.Namespace, cfg: MegatronPPModelConfig) -> list[Entry]:
    if peer in ("torchtitan", "megatron-core"):
        trainer = Torchtitan if peer == "torchtitan" else MegatronCore
        if args.pp == 1:
            return [Entry(peer, (trainer, cfg, "1f1b"))]
        return [Entry(f"{peer} {schedule}", (trainer, cfg, schedule)) for schedule in ("1f1b", "interleaved")]
    # Name, class, whether it compiles, and a schedule. PyTorch's zero-bubble schedules refuse compiled stages.
    forms = {
        "pipelining": [
            ("pipelining 1f1b", StockPipeline, True, "1f1b"),
            ("pipelining zbv", StockPipeline, False, "zbv"),
        ],
        "pipelining-interleaved": [("pipelining interleaved", StockPipeline, True, "interleaved")],
        "ddp": [("transformers ddp" if args.pp > 1 else "transformers", Ddp, compiled) for compiled in (True, False)],
        "deepspeed": [("deepspeed", DeepSpeed, True)],
    }
    return [
        Entry(f"{name} {setting}", (trainer, cfg, setting, *schedule))
        for name, trainer, compiled, *schedule in forms[peer]
        for setting in (PeerSetting(precision, compiled) for precision in args.precisions)
    ]


class Trials:
    """Short measurements on one core or GPU."""

    def peak_flops(self) -> float:
        return peak_flops(select_device(0), torch.bfloat16)

    def speed(self, args: argparse.Namespace, cfg: MegatronPPModelConfig, precision: str) -> float:
        # Short on a CPU, where a precision that it has no instructions for can be a hundred times slower.
        layers, seq_len = (4, args.seq_len) if torch.cuda.is_available() else (1, min(args.seq_len, 128))
        short = argparse.Namespace(**vars(args) | {"micro_batches": args.micro_batches // 4 + 1, "seq_len": seq_len})
        peer = Transformers(short, replace(cfg, num_layers=layers), PeerSetting(precision))
        speed = max(peer.step(number)[0] for number in range(3))
        del peer
        release_cached_memory(select_device(0))
        return speed


def competitive_precisions(trials: RankGroup, args: argparse.Namespace, cfg: MegatronPPModelConfig) -> list[str]:
    speeds = {precision: trials.call("speed", args, cfg, precision)[0] for precision in PRECISIONS}
    print("short trial of transformers, tokens/s:", ", ".join(f"{name} {speed:,.0f}" for name, speed in speeds.items()))
    return [precision for precision, speed in speeds.items() if args.margin * speed >= max(speeds.values())]


def start(entry: Entry, args: argparse.Namespace) -> None:
    began = time.monotonic()
    entry.group = RankGroup(args.pp, entry.build[0], args, *entry.build[1:])
    for step in range(WARM_UP_STEPS):
        entry.group.call("step", step)
    print(f"{entry.name}: started and warm in {time.monotonic() - began:.0f} s")


def take_step(entry: Entry, session: int, step: int) -> None:
    speeds, losses = zip(*entry.group.call("step", WARM_UP_STEPS + step), strict=True)
    entry.speeds[session, step] = min(speeds)
    if session == next(iter(entry.speeds))[0]:  # in later sessions, ours have trained for longer than the peers
        entry.loss = next(loss for loss in losses if loss is not None)
        entry.memory = max(memory for memory, _ in entry.group.call("footprint"))


def time_in_turns(ours: list[Entry], peers: list[Entry], args: argparse.Namespace, deadline: float) -> dict[str, str]:
    """Times the trainers in sessions, and returns the reason for each peer that dropped out.

    Our trainers run in every session, beside as many peers as fit in memory.
    """
    dropped: dict[str, str] = {}

    def attempt(action: Any, entry: Entry, *arguments: Any) -> None:
        try:
            if entry.name not in dropped:
                action(entry, *arguments)
        except RankFailure as failure:
            print(f"{entry.name} failed on {failure}", file=sys.stderr)
            if entry in ours:
                raise SystemExit(1) from None
            dropped[entry.name] = f"it failed: {str(failure).splitlines()[-1]}"

    for entry in ours:
        attempt(start, entry, args)
    at_once = args.at_once or (1 if torch.cuda.is_available() else len(peers)) or 1
    for session, first in enumerate(range(0, len(peers) or 1, at_once)):
        loaded_peers = peers[first : first + at_once]
        for entry in loaded_peers:
            if time.monotonic() > deadline:
                dropped[entry.name] = f"it could not start within {args.start_within:.0f} s"
            attempt(start, entry, args)
        loaded_peers = [entry for entry in loaded_peers if entry.name not in dropped]
        for step in range(args.steps if loaded_peers or session == 0 else 0):
            for entry in ours + loaded_peers:
                attempt(take_step, entry, session, step)
        for entry in loaded_peers:
            entry.group.close()
    for entry in ours:
        entry.group.close()
    return dropped


def median_speed(entry: Entry) -> float:
    return statistics.median(entry.speeds.values())


def report(ours: list[Entry], peers: list[Entry], peak_speed: float) -> None:
    print(f"{'':44}{'tokens/s, median (range)':>30}{'MFU':>7}{'rank MiB':>10}{'last loss':>11}")
    for entry in ours + peers:
        speed, mfu = median_and_range(list(entry.speeds.values())), median_speed(entry) / peak_speed
        print(f"{entry.name:44}{speed:>30}{mfu:>7.1%}{entry.memory / MIB:>10,.0f}{entry.loss:>11.4f}")
    stock = max((entry for entry in peers if entry.build[0] is StockPipeline), key=median_speed, default=None)
    baselines = [entry for entry in ours if entry.name.endswith(" 1f1b")]
    print("\nratios, step by step: median (range)")
    for entry in ours:
        for other in baselines + peers:
            if other is not entry:
                ratios = [entry.speeds[turn] / speed for turn, speed in other.speeds.items()]
                note = ", the fastest stock pipeline" if other is stock else ""
                print(f"{entry.name} / {other.name}{note}: {median_and_range(ratios, 2)}")


def write_json(path: Path, entries: list[Entry], skipped: dict[str, str], peak_speed: float) -> None:
    lines = [
        {
            "kind": "benchmark",
            "contender": entry.name,
            "tokens_per_second": median_speed(entry),
            "mfu": median_speed(entry) / peak_speed,
            "peak_gib": entry.memory / 2**30,
            "last_loss": entry.loss,
            "speeds": list(entry.speeds.values()),
        }
        for entry in entries
    ]
    lines += [{"kind": "benchmark", "contender": name, "skipped": reason} for name, reason in skipped.items()]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def main() -> None:
    args = parse_arguments()
    deadline = time.monotonic() + args.start_within
    sys.stdout.reconfigure(line_buffering=True)
    cfg = model_config(args, ffn_hidden_size=args.ffn, num_query_groups=args.query_groups)
    sizes = " ".join(f"{size}={getattr(args, size)}" for size in ("pp", *SIZES, "steps") if getattr(args, size))
    print(f"{hardware()}\n{sizes}")
    ours = []
    for schedule in dict.fromkeys(args.schedules) if args.pp > 1 else [""]:
        ours.append(Entry(f"megatron_pp {schedule}".strip(), (Ours, pipelined(cfg, args.pp, schedule))))
        layout = choose_layout(ours[-1].build[1], workload(args))
        print(f"{ours[-1].name}: layers {layers_as_text(layout.layer_counts)}")

    skipped = {peer: reason for peer in args.peers if (reason := why_not(peer, args))}
    wanted = [peer for peer in dict.fromkeys(args.peers) if peer not in skipped]
    trials = RankGroup(1, Trials)
    peak = trials.call("peak_flops")[0]
    if not args.precisions and set(wanted) - {"torchtitan", "megatron-core"}:
        args.precisions = competitive_precisions(trials, args, cfg)

    peers = [entry for peer in wanted for entry in entries_of(peer, args, cfg)]
    skipped |= time_in_turns(ours, peers, args, deadline)
    peak = max(peak, trials.call("peak_flops")[0])  # one moment of a shared machine may be a slow one
    trials.close()
    print(f"\nMFU is a share of {peak / 1e9:,.0f} GFLOP/s a rank")
    finished = [entry for entry in peers if entry.name not in skipped]
    peak_speed = args.pp * peak / FlopCount(cfg).per_token(args.seq_len)
    report(ours, finished, peak_speed)
    if args.json:
        write_json(args.json, ours + finished, skipped, peak_speed)
    if args.pp == 1:
        skipped["our schedules"] = "a pipeline needs 2 ranks"
    for name, reason in skipped.items():
        print(f"skipped {name}: {reason}")


if __name__ == "__main__":
    try:
        main()
    except (MegatronPPError, RankFailure) as error:
        sys.exit(f"error: {error}")
