"""Compares the step time with token files in an S3 server behind a slow link, and with the same files on disk.

python benchmarks/bench_url_data.py

The model is that of recipes/tiny.py. Every run from the URL starts with an empty cache. The server and the link are on
this machine, so they take their share of its cores. It needs the tests' S3 server: scripts/setup.sh dev.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness.common import Remote, hardware, median_and_range
from harness.short import parse_with_short_form

sys.path.insert(0, str(Path(__file__).parent.parent))

from megatron_pp import Callback, lm_trainer
from megatron_pp.config.overrides.apply import apply_overrides
from recipes.tiny import experiment
from tests import s3_server
from tests.data.test_urls import write_pair
from tests.slow_link import SlowLink

WARM_UP_STEPS = 10


class CountedLink(SlowLink):
    def facts(self) -> tuple[dict[str, str], int, int]:
        return self.environment, self.requests, self.bytes_down


class Clock(Callback):
    def __init__(self) -> None:
        self.times, self.losses = [time.perf_counter()], []

    def on_step(self, run) -> None:
        self.times.append(time.perf_counter())
        self.losses.append(run.loss)


def timed_run(path: object, args: argparse.Namespace) -> Clock:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = [f"paths={path}", f"output_dir={folder}/run", f"cache_dir={folder}/cache", "vocab_size=64"]
        settings += [f"train_iters={args.steps}", f"seq_len={args.seq_len}", f"global_batch_size={args.batch}"]
        settings += ["cpu_threads=1", "eval_interval=0", "checkpoint_cfg.interval=0"]
        lm_trainer.train(apply_overrides(experiment(), settings), callbacks=[clock := Clock()])
    return clock


def remembering_checksums(folder: Path) -> str:
    """Returns a wrapper of the tests' server that caches checksums, as a real server does.

    The tests' own works out a file's checksum for every request, so that it sees changes.
    """
    (script := folder / "server").write_text(f'#!/bin/sh\nexec "{s3_server.PROGRAM}" "$@" --dir-cache-time 1h\n')
    script.chmod(0o755)
    return str(script)


def compare(server: s3_server.S3Server, latency: float, args: argparse.Namespace) -> str:
    ratios, steps, delays = [], [], []
    with contextlib.closing(Remote(CountedLink, server.port, latency / 1000)) as link:
        os.environ.update(server.environment | link.call("facts")[0])
        for _ in range(args.rounds):
            local, remote = (timed_run(path, args) for path in (server.objects / "data", server.url("data")))
            assert remote.losses == local.losses, "the URL gave another curve"
            ours, theirs = (np.diff(clock.times[WARM_UP_STEPS:]).mean() for clock in (remote, local))
            ratios.append(ours / theirs)
            steps.append(1000 * theirs)
            delays.append((remote.times[1] - remote.times[0]) - (local.times[1] - local.times[0]))
        _, requests, size = link.call("facts")
    samples = args.rounds * args.steps * args.batch
    cells = median_and_range(steps), median_and_range(ratios, 2), median_and_range(delays, 1)
    return f"| {latency:g} | {' | '.join(cells)} | {requests / samples:.1f} | {size / samples / 1000:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--latencies", type=float, nargs="+", default=[50, 200], help="in milliseconds")
    sizes = {"shards": 8, "tokens": 25_000_000, "seq-len": 512, "batch": 8, "steps": 40, "rounds": 3}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help="of a shard" if name == "tokens" else None)
    args = parse_with_short_form(parser, latencies=[50], steps=30, rounds=2)
    if s3_server.PROGRAM is None:
        raise SystemExit("it needs rclone: put micromamba, mamba or conda on the PATH and run scripts/setup.sh dev")
    print(f"{hardware()}\n{args.shards} shards of {args.tokens:,} tokens, {args.batch} x {args.seq_len} a step\n")
    print(
        "| Latency, ms | Local step, ms | URL over local | First step later by, s | Requests a sample | kB a sample |"
    )
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(s3_server.S3Server(folder)) as server:
        for shard in range(args.shards):
            lengths = 1 + np.random.default_rng(shard).lognormal(6, 1, args.tokens // 665).astype(int)  # 665 on average
            write_pair(server.objects / "data" / f"part_{shard}", lengths, shard)
        s3_server.PROGRAM = remembering_checksums(Path(folder))
        server.start()
        timed_run(server.objects / "data", argparse.Namespace(**vars(args) | {"steps": 2}))  # to compile
        for latency in args.latencies:
            print(compare(server, latency, args), flush=True)


if __name__ == "__main__":
    main()
