"""Measures what the silent data corruption (SDC) check of `replay_interval` costs.

python benchmarks/bench_sdc.py [--memory]

It trains on two ranks, and times the check and the per-step checksums inside the run, since a machine's speed drifts
between runs by more than they cost. With --memory, it measures one check's peak memory at a real model's widths.
"""

import argparse
import contextlib
import functools
import io
import tempfile
import time
from collections.abc import Callable

from harness.common import RankGroup, hardware, median_and_range
from harness.short import parse_with_short_form

from megatron_pp import Callback, Run, lm_trainer, load_recipe
from megatron_pp.autotune.choice import choose_kernels
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.fault_tolerance.sdc.detector import SDCDetector
from megatron_pp.fault_tolerance.sdc.kernel_tests import kernel_tests
from megatron_pp.fault_tolerance.sdc.non_finite_tracker import NonFiniteTracker
from megatron_pp.fault_tolerance.sdc.replica_checksums import ReplicaChecksums
from megatron_pp.kernels.problem import Problem
from megatron_pp.parallel.partition.pipeline_stages import Workload

MODEL = "hidden_size=256", "model_cfg.ffn_hidden_size=704", "seq_len=256", "global_batch_size=8", "micro_batch_size=1"
LAYOUTS = {"dp=2": [], "pp=2": ["parallel.pp=2"]}
WARM_UP_STEPS = 2
_IN_EVERY_STEP = (ReplicaChecksums, "record_use"), (ReplicaChecksums, "record_update"), (NonFiniteTracker, "_record")
LLAMA_3_8B = (
    *("hidden_size=4096", "model_cfg.ffn_hidden_size=14336", "num_attention_heads=32", "num_query_groups=8"),
    *("model_cfg.vocab_size=128256", "qk_norm=false"),
)


class Timed(Callback):
    """Times `interval` steps after the warm-up on one rank. They include one check."""

    def __init__(self) -> None:
        self._is_timing, self._spent = False, {"check": 0.0, "steps": 0.0}
        SDCDetector.check = self._timed(SDCDetector.check, "check")
        for owner, name in _IN_EVERY_STEP:
            setattr(owner, name, self._timed(getattr(owner, name), "steps"))

    def _timed(self, function: Callable, use: str) -> Callable:
        @functools.wraps(function)
        def timed(*args: object) -> object:
            began = time.perf_counter()
            result = function(*args)
            if self._is_timing:
                self._spent[use] += time.perf_counter() - began
            return result

        return timed

    def on_step(self, run: Run) -> None:
        self._is_timing = WARM_UP_STEPS <= run.step < run.experiment.trainer_cfg.train_iters
        self._times.append(time.perf_counter())

    def train(self, folder: str, interval: int, overrides: list[str]) -> tuple[float, float, float]:
        """Returns the seconds of all that was timed, of the check, and of what is added to the steps."""
        self._times, self._spent = [], dict.fromkeys(self._spent, 0.0)
        settings = f"train_iters={WARM_UP_STEPS + interval}", "eval_interval=0", "checkpoint_cfg.interval=0"
        exp = apply_overrides(load_recipe("tiny"), [*MODEL, *settings, f"output_dir={folder}", *overrides])
        with contextlib.redirect_stdout(io.StringIO()):
            lm_trainer.train(exp, callbacks=[self])
        return self._times[-1] - self._times[WARM_UP_STEPS - 1], self._spent["check"], self._spent["steps"]


def compare(ranks: RankGroup, layout: list[str], interval: int, rounds: int) -> list[str]:
    def run(*overrides: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            return [
                max(each) for each in zip(*ranks.call("train", folder, interval, [*layout, *overrides]), strict=True)
            ]

    rows = []
    for _ in range(rounds):
        total, check, in_steps = run(f"replay_interval={interval}")
        plain = total - check - in_steps
        step = plain / interval
        rows.append((1000 * step, check / step, 100 * in_steps / plain, 100 * (total / plain - 1)))
    columns = zip(*rows, strict=True)
    return [median_and_range(list(column), digits) for column, digits in zip(columns, (0, 2, 2, 2), strict=True)]


def print_peak_memory() -> None:
    """Runs each test once, at the widths of Llama 3 8B on one rank. It needs no weights."""
    exp = apply_overrides(load_recipe("tiny"), LLAMA_3_8B)
    cfg = resolve_model(exp.model_cfg)
    mesh = Mesh(cfg.parallel)
    problem = Problem(shapes_of(cfg, Workload(seq_len=8192, micro_batches=1), mesh), mesh.device, None)
    peaks: dict[str, int] = {}
    for test in kernel_tests(choose_kernels(cfg, exp.optim_cfg.resolved(), problem, mesh, None).kernels):
        with tensor_memory(mesh.device) as memory:
            error = test.run(seed=0).error
        peaks[test.operation] = max(memory.peak, peaks.get(test.operation, 0))
        print(f"{test}, against {test.reference}: {error / test.tolerance:.2f} of its tolerance", flush=True)
    print("peak memory:", ", ".join(f"{operation} {peak / 1e9:.2f} GB" for operation, peak in peaks.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--interval", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    args = parse_with_short_form(parser, interval=20, rounds=1)
    if args.memory:
        print_peak_memory()
        return
    print(f"{hardware()}\nreplay_interval={args.interval}\n")
    print("| Layout | Step, ms | A check, in steps | Added to each step, % | All added, % |")
    print("|---|---|---|---|---|")
    with contextlib.closing(RankGroup(2, Timed)) as ranks:
        for name, layout in LAYOUTS.items():
            print(f"| {name} | {' | '.join(compare(ranks, layout, args.interval, args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
