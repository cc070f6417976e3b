"""Tests and times the GPU code within a time limit, and writes a report, JSON, logs and profiles into a folder.

Each call goes on with the parts that the folder has no result for. Options that are not listed here go to
benchmarks/bench_pipeline.py.
"""

import argparse
import datetime
import hashlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_check import plan
from gpu_check.figures import CANNOT_RUN_HERE
from gpu_check.machine import gpu_state
from gpu_check.plan import ROOT, Part
from gpu_check.results import GOOD, OUTCOME_TEXTS, Results, UnusableFolderError
from gpu_check.runner import Ended, Process, Runner

SPARE_SECONDS = 25
"""The time that is reserved for unpacking the wheels before this program starts, and for stopping the last part."""
_WARM_UP_SHARE = 0.35
_SETTLING_SECONDS = 1.0
_PROBE_SECONDS = 180
_CODE_FOLDERS = "megatron_pp", "recipes", "scripts", "benchmarks", "tests/gpu"


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__, allow_abbrev=False)
    add, cache = parser.add_argument, Path(tempfile.gettempdir(), f"megatron_pp_gpu_check_{os.getuid()}")
    add("--output", type=Path, default=Path("gpu_report"), help="default: gpu_report")
    add("--minutes", type=float, default=10, help="it ends a little sooner; default: 10")
    add("--only", nargs="+", metavar="WORD", help="runs the parts with any of these words in their names, even if done")
    add("--items", nargs="+", type=int, choices=range(1, 8), metavar="N", help="keeps to these items, of 1 to 7")
    add("--again", action="store_true", help="also runs the parts that have a result")
    add("--list", action="store_true", help="prints the parts that it would run, and stops")
    add("--pretrained", type=_existing, metavar="DIR", help="a published model for item 2; default: SmolLM2-135M")
    add("--text", type=_existing, metavar="PATH", help="the data for the curves; default: Python's own source")
    add("--cache", type=Path, default=cache, help="keeps compiled code between calls; default: a temporary folder")
    add("--on-cpu", action="store_true", help="a dry run on the CPU at tiny sizes, which tests the check itself")
    return parser


def _existing(path: str) -> str:
    """Returns the absolute path, since the parts run in the checkout. A pair of .bin and .idx files has no suffix."""
    if not (os.path.exists(path) or os.path.exists(f"{path}.idx")):
        raise argparse.ArgumentTypeError(f"{path} does not exist")
    return os.path.abspath(path)


def require_benchmark_to_take(options: Sequence[str]) -> None:
    """Exits if the pipeline benchmark does not know these options, so that a typo fails before any part runs."""
    folder, module = Path(plan.BENCHMARK).parent, Path(plan.BENCHMARK).stem
    program = f"import sys; sys.path.insert(0, '{folder}'); import {module}; {module}.parse_arguments()"
    with Process(["-c", program, *options], dict(os.environ)) as process:
        ended = process.finish(_PROBE_SECONDS)
    if ended.status != 0:
        reason = ended.output.rstrip().rpartition("\n")[2].removeprefix("-c: error: ")
        sys.exit(f"error: the options that --help does not list go to {plan.BENCHMARK}, which says: {reason}")


def describe_machine(on_cpu: bool) -> dict[str, Any]:
    """Returns the machine's GPUs and libraries. Another process finds them, so that this one has no CUDA context."""
    options = ["--on-cpu"] if on_cpu else []
    with Process(["-m", "gpu_check.machine", *options], dict(os.environ)) as process:
        ended = process.finish(_PROBE_SECONDS)
    if ended.status != 0:
        sys.exit(ended.output.rstrip() or "error: importing torch crashed or hung; check nvidia-smi")
    return {key: value for key, value in ended.figures[0].items() if key != "kind"}


def digest_of_setup(machine: dict[str, Any]) -> str:
    """Returns a name for this code with these libraries. The machine may have no git, so it reads the files."""
    digest = hashlib.sha256(json.dumps(machine | {"cores": None}, sort_keys=True).encode())
    for folder in _CODE_FOLDERS:
        for path in sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".cpp", ".h")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def outcome_of(part: Part, ended: Ended, had_its_time: bool) -> str:
    if ended.status is None:
        return "timed_out" if had_its_time else "interrupted"
    if "pytest" not in part.arguments:
        return {0: "passed", CANNOT_RUN_HERE: "cannot_run"}.get(ended.status, "failed")
    if ended.status:
        return "failed"
    return "passed" if any(figure.get("outcome") == "passed" for figure in ended.figures) else "cannot_run"


class Call:
    """One call of the check. In each round it warms the caches of the parts that should fit, then runs each alone."""

    def __init__(self, runner: Runner, results: Results, deadline: float, stretch: float) -> None:
        self._runner, self._results, self._deadline, self._stretch = runner, results, deadline, stretch
        self.outcomes: dict[str, str] = {}
        self.warm_ups: list[dict[str, Any]] = []

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, parts: Sequence[Part]) -> None:
        while batch := self._next_batch([part for part in parts if part.name not in self.outcomes]):
            if not all(map(self._runner.is_warm, batch)):
                self._warm(batch, later=parts[parts.index(batch[-1]) + 1 :])
            for part in batch:
                if not self._may_start(part):
                    return
                self._run(part)

    def _may_start(self, part: Part) -> bool:
        """Returns whether the part should fit. The first part always starts, so that every call makes progress."""
        return not self.outcomes or self._seconds_left >= part.seconds / 2

    def _next_batch(self, parts: Sequence[Part]) -> list[Part]:
        batch: list[Part] = []
        for part in parts:
            is_warm = all(map(self._runner.is_warm, [*batch, part]))
            seconds = self._seconds_left * (1 if is_warm else 1 - _WARM_UP_SHARE)
            if sum(each.seconds / 2 for each in [*batch, part]) > seconds and (batch or self.outcomes):
                break
            batch.append(part)
        return batch

    def _warm(self, batch: Sequence[Part], later: Sequence[Part]) -> None:
        started = time.monotonic()
        print(f"warming the compile caches of: {'; '.join(part.name for part in batch)}", flush=True)
        for warm_up, ended in self._runner.warm(batch, later, _WARM_UP_SHARE * self._seconds_left):
            command = " ".join(warm_up.arguments)
            self.warm_ups.append({"command": command, "status": ended.status, "seconds": round(ended.seconds, 1)})
            self._results.log(f"warm-up {command}", ended.output)
        print(f"warm-up ended ({time.monotonic() - started:.0f} s)", flush=True)

    def _run(self, part: Part) -> None:
        before = gpu_state()
        if any(gpu["busy_percent"] for gpu in before["gpus"] or ()):  # the reading may still be of the last part
            time.sleep(_SETTLING_SECONDS)
            before = gpu_state()
        limit, left = part.seconds * self._stretch, self._seconds_left
        ended = self._runner.run(part, min(limit, left))
        # A part that a whole second call does not finish would otherwise hold up all later calls too.
        is_second_try = not self.outcomes and self._results.outcome(part.name) == "interrupted"
        outcome = self.outcomes[part.name] = outcome_of(part, ended, had_its_time=limit <= left or is_second_try)
        self._results.add(part, outcome, ended, before)
        print(f"{part.name}: {OUTCOME_TEXTS[outcome]} ({ended.seconds:.0f} s)", flush=True)


def main() -> None:
    started, parser = time.monotonic(), argument_parser()
    args, for_benchmark = parser.parse_known_args()
    if not 60 * args.minutes > SPARE_SECONDS:
        parser.error(f"--minutes {args.minutes:g} leaves no time for any part; raise it")
    if args.on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    first, machine = gpu_state(), describe_machine(args.on_cpu)
    if for_benchmark:
        require_benchmark_to_take(for_benchmark)
    for_curves = [f"--{name}={path}" for name in ("pretrained", "text") if (path := getattr(args, name))]
    everything, words = plan.parts(machine, for_curves, for_benchmark), [word.lower() for word in args.only or [""]]
    parts = [part for part in everything if args.on_cpu or part.least_gpus <= machine["gpus"]]
    wanted = [part for part in parts if part.item in (args.items or [part.item])]
    wanted = [part for part in wanted if any(word in part.name.lower() for word in words)]
    unknown = [word for word in words if not any(word in part.name.lower() for part in everything)]
    if unknown or not wanted:
        parser.error(f"--only {' '.join(unknown or words)} matches no part that can run here; see --list --again")

    now, setup = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), digest_of_setup(machine)
    record = {"started": now, "arguments": sys.argv[1:], "setup": setup, "machine": machine, "first": first}
    try:
        results = Results(args.output, parts, record)
        chosen = wanted if args.only or args.again else [part for part in results.left() if part in wanted]
        if args.list:
            print(*(f"{part.item}  {part.name} (up to {part.seconds:.0f} s)" for part in chosen), sep="\n")
            return
        runner = Runner(args.cache.absolute(), setup, machine)
        results.save()
    except UnusableFolderError as error:
        parser.error(f"{error}; choose another --output")
    except OSError as error:
        parser.error(f"cannot write to {error.filename}: {error.strerror}; choose another --output or --cache")

    seconds, stretch = 60 * args.minutes - SPARE_SECONDS, max(1, args.minutes / 10)
    if args.only:  # a part that timed out can then have a whole call, where no call may be longer
        stretch = max(stretch, seconds / sum(part.seconds for part in chosen))
    call = Call(runner, results, started + seconds, stretch)
    try:
        call.run(chosen)
    finally:
        record |= {"last": gpu_state(), "seconds": round(time.monotonic() - started, 1), "warm_ups": call.warm_ups}
        results.save()
    if late := [part.name for part in chosen if part.name not in call.outcomes]:
        print(f"not started, for lack of time: {'; '.join(late)}\nrun it again to go on")
    bad = [part.name for part in wanted if part.name not in late and results.outcome(part.name) not in GOOD]
    if bad:
        print(f"did not pass: {'; '.join(bad)}")
    print(f"see {args.output.absolute() / 'report.md'}")
    sys.exit(1 if late or bad else 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the part that is running is ended too
    main()
