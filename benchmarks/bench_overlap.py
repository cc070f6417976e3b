"""Measures how much of a step's communication is not overlapped, for each kind of parallelism. It needs Linux.

Two CPU ranks run in a network namespace of their own. Its loopback is throttled, so that sending a step's bytes takes
40% of the time of an unthrottled step. The exposed share is the time that throttling adds to a step, divided by that
sending time: 1 means that nothing is overlapped, and 0 that everything is.

The exposed share includes the CPU time that the kernel spends on pacing the packets, and any drift in the machine's
speed. The last column leaves both out, since it counts only the added time in which a rank is idle.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import torch
from harness.common import RankGroup, hardware, median_and_range
from harness.short import parse_with_short_form

from megatron_pp import CompileConfig, MegatronPPModelConfig, MoEConfig, OptimConfig, PackedModel, ParallelConfig

WIRE_SHARE = 0.4
VOCAB = 2048
SIZE_FLAGS = ("width", "rows", "seq_len")


class Case(NamedTuple):
    """The sizes of one measurement. They keep the link near 100 MB/s, as pacing a faster one takes the ranks' cores."""

    layers: int
    width: int
    rows: int
    seq_len: int
    micro_batches: int
    more: dict[str, Any]


BUCKET = 200_000  # as in a large model, a layer fills several
CASES = {
    "dp": Case(8, 256, 12, 512, 1, {}),
    "zero3": Case(8, 256, 12, 512, 1, {}),
    "ep": Case(3, 256, 4, 512, 4, {"moe": MoEConfig(num_experts=8, top_k=2, ffn_hidden_size=2048)}),
    "tp": Case(3, 2048, 1, 192, 4, {}),
    "cp": Case(3, 128, 1, 8192, 4, {}),
}
LAYOUTS: dict[str, dict[str, Any]] = {"dp": {}, "zero3": {"zero": 3}} | {key: {key: 2} for key in ("ep", "tp", "cp")}
SHORT_SIZES = {
    "dp": {"rows": 6},
    "zero3": {"rows": 6},
    "ep": {"rows": 1},
    "tp": {"width": 1024},
    "cp": {"seq_len": 4096},
}


class Trainer:
    def __init__(self, parallelism: str, case: Case, args: argparse.Namespace) -> None:
        cfg = MegatronPPModelConfig(
            num_layers=case.layers,
            hidden_size=case.width,
            num_attention_heads=case.width // 64,
            vocab_size=VOCAB,
            params_dtype=args.dtype,
            compile=CompileConfig() if args.compile else None,
            parallel=ParallelConfig(grad_bucket_size=BUCKET, **LAYOUTS[parallelism]),
            **case.more,
        )
        self.model = PackedModel(cfg, OptimConfig(lr=1e-5))
        generator = torch.Generator().manual_seed(self.model.mesh.dp_rank)
        self.batches = list(torch.randint(VOCAB, (case.micro_batches, case.rows, case.seq_len), generator=generator))

    def steps(self, count: int) -> tuple[float, float, float]:
        """Returns a step's seconds, bytes sent, and idle seconds.

        An untimed short step goes first, since each step finishes transfers that the one before it began.
        """
        self._step(self.batches[:1])
        started, sent, worked = time.perf_counter(), bytes_sent(), time.process_time()
        for _ in range(count):
            self._step(self.batches)
        seconds = time.perf_counter() - started
        return seconds / count, (bytes_sent() - sent) / count, (seconds - time.process_time() + worked) / count

    def _step(self, batches: list[torch.Tensor]) -> None:
        self.model.forward_backward(batches)
        self.model.optimizer_step()


def bytes_sent() -> int:
    """Returns the bytes that both ranks have sent over this namespace's loopback."""
    with open("/proc/self/net/dev") as interfaces:
        return next(int(line.split(":")[1].split()[8]) for line in interfaces if line.split(":")[0].strip() == "lo")


def output_of(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def run_in_a_namespace() -> None:
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        sys.exit(f"{' and '.join(missing)} not found; install util-linux and iproute2, and put /usr/sbin on PATH")
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    trial = subprocess.run([*unshare, *throttling(1e8).split()], capture_output=True, text=True)
    if trial.returncode:
        sys.exit(f"cannot throttle a network namespace ({trial.stderr.strip()}); run as root, with the sch_tbf module")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    os.execvpe(unshare[0], [*unshare, sys.executable, *sys.argv, "--in-namespace"], environment)


def bring_up_loopback() -> None:
    if "UP" in json.loads(output_of("ip -json link show lo"))[0]["flags"]:  # in a new namespace it is down
        sys.exit("this loopback is in use, and will not be throttled; drop --in-namespace")
    output_of("ip link set lo up mtu 9000")


def throttling(bytes_a_second: float) -> str:
    return f"tc qdisc replace dev lo root tbf rate {8 * bytes_a_second:.0f}bit burst 20kb limit 64mb"


def measure(parallelism: str, args: argparse.Namespace) -> str:
    given = {name: size for name in SIZE_FLAGS if (size := getattr(args, name))}
    case = CASES[parallelism]._replace(**(SHORT_SIZES[parallelism] if args.short else {}) | given)
    ranks = RankGroup(2, Trainer, parallelism, case, args)
    ranks.call("steps", 1)  # to warm up

    def reading() -> tuple[float, float, float]:
        seconds, sizes, waits = zip(*ranks.call("steps", args.steps), strict=True)
        return max(seconds), max(sizes), statistics.mean(waits)

    seconds, sizes, rates, shares, waiting = [], [], [], [], []
    after = reading()
    for _ in range(args.readings):
        before, size, wait_before = after
        on_the_wire = WIRE_SHARE * before
        output_of(throttling(size / on_the_wire))
        throttled, _, wait = reading()
        output_of("tc qdisc del dev lo root")
        after = reading()  # the mean of the steps on both sides cancels a steady drift
        free, free_wait = (before + after[0]) / 2, (wait_before + after[2]) / 2
        seconds.append(free)
        sizes.append(size / 1e6)
        rates.append(size / on_the_wire / 1e6)
        shares.append((throttled - free) / on_the_wire)
        waiting.append((wait - free_wait) / on_the_wire)
    ranks.close()
    figures = f"{statistics.median(sizes):.1f} | {statistics.median(rates):.0f} | {median_and_range(shares, 2)}"
    return f"| {parallelism} | {median_and_range(seconds, 2)} | {figures} | {median_and_range(waiting, 2)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="off with --short")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    for name in SIZE_FLAGS:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="in place of each case's own")
    # A shared machine's speed drifts, so many short readings are steadier than a few long ones.
    parser.add_argument("--readings", type=int, default=15)
    parser.add_argument("--steps", type=int, default=1, help="in a reading")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parse_with_short_form(parser, compile=False, readings=3)
    if not args.in_namespace:
        run_in_a_namespace()
    bring_up_loopback()
    print(f"{hardware()}; {args.dtype}, {'compiled' if args.compile else 'not compiled'}\n")
    print("| Split | Unthrottled step, s | MB a step | Link, MB/s | Exposed share | Waiting |\n" + "|---" * 6 + "|")
    for parallelism in args.splits:
        print(measure(parallelism, args), flush=True)


if __name__ == "__main__":
    main()
