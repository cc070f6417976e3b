"""What `replay_interval` adds to the time of training, on two ranks.

python benchmarks/bench_replay.py

Runs with and without checks take turns. A machine drifts by more than the checks cost, so their own time is also
taken, inside the runs that have them.
"""

import argparse
import contextlib
import functools
import io
import tempfile
import time
from collections.abc import Callable

from bench_common import RankGroup, hardware, median_and_range
from bench_short import parse_with_short_form

from megatron_pp import Callback, Run, lm_trainer, load_recipe
from megatron_pp.config.overrides import apply_overrides
from megatron_pp.train.replay.checks import CardChecks
from megatron_pp.train.replay.copies import Copies
from megatron_pp.train.replay.watching import PassWatch

MODEL = "hidden_size=256", "model_cfg.ffn_hidden_size=704", "seq_len=256", "global_batch_size=8", "micro_batch_size=1"
LAYOUTS = {"dp=2": [], "pp=2": ["parallel.pp=2"]}
WARM_UP_STEPS = 2


class Timed(Callback):
    """On each rank. It times `interval` steps after the warm-up, which take in one check."""

    def __init__(self) -> None:
        self._is_timing, self._spent = False, {"check": 0.0, "steps": 0.0}
        CardChecks.require_sound = self._timed(CardChecks.require_sound, "check")
        for owner, name in (Copies, "note_use"), (Copies, "note_update"), (PassWatch, "_note"):
            setattr(owner, name, self._timed(getattr(owner, name), "steps"))

    def _timed(self, function: Callable, use: str) -> Callable:
        @functools.wraps(function)
        def timed(*args: object) -> object:
            began, result = time.perf_counter(), function(*args)
            self._spent[use] += self._is_timing * (time.perf_counter() - began)
            return result

        return timed

    def on_step(self, run: Run) -> None:
        self._is_timing = WARM_UP_STEPS <= run.step < run.experiment.trainer_cfg.train_iters
        self._times.append(time.perf_counter())

    def train(self, folder: str, interval: int, overrides: list[str]) -> tuple[float, float, float]:
        """The seconds of all that was timed, of the check, and of what is added to the steps."""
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
        (whole, check, in_steps), (without, _, _) = run(f"replay_interval={interval}"), run()
        plain = whole - check - in_steps
        step = plain / interval
        rows.append((1000 * step, check / step, 100 * in_steps / plain, 100 * (whole / plain - 1), whole / without))
    columns = zip(*rows, strict=True)
    return [median_and_range(list(column), digits) for column, digits in zip(columns, (0, 2, 2, 2, 3), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--interval", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parse_with_short_form(parser, interval=20, rounds=1)
    print(f"{hardware()}\nreplay_interval={args.interval}\n")
    print("| Layout | Step, ms | A check, in steps | Added to each step, % | All added, % | Time over a run without |")
    print("|---|---|---|---|---|---|")
    with contextlib.closing(RankGroup(2, Timed)) as ranks:
        for name, layout in LAYOUTS.items():
            print(f"| {name} | {' | '.join(compare(ranks, layout, args.interval, args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
