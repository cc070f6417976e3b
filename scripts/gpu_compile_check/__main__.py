"""Generates and builds the GPU code of a training step, and counts the bytes that it moves. It needs no GPU."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import triton

from gpu_compile_check import report
from gpu_compile_check.steps import CASES, SHORT_CASES, count_case

STORED = Path(__file__).with_name("baseline_counts.json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu_compile_check.sh", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--short", action="store_true", help=f"only {', '.join(SHORT_CASES)}")
    parser.add_argument("--detail", action="store_true", help="list every launch, binary and read-back")
    parser.add_argument("--no-build", action="store_true", help="only count, which is quicker")
    parser.add_argument("--store", type=Path, metavar="FILE", help="write the blocks' counts as JSON")
    parser.add_argument("--against", type=Path, metavar="FILE", default=STORED, help="stored counts to compare with")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"{unknown[0]} is not a case; use {', '.join(CASES)}")
    try:
        before = json.loads(args.against.read_bytes())["cases"] if args.against != args.store else {}
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot read {args.against} ({error!r}); name a file that --store wrote")

    print(f"torch {torch.__version__}, Triton {triton.__version__}")
    faults, stored = [], {}
    for name in args.cases or (SHORT_CASES if args.short else CASES):
        started = time.monotonic()
        counters, tokens = count_case(name)
        built = [] if args.no_build else report.build_all(counters)
        print(f"\n{name}: {tokens:,} tokens ({time.monotonic() - started:.0f} s)")
        print(*report.describe(counters, built, before.get(name), args.detail), sep="\n", flush=True)
        faults += [f"{name}: {fault}" for fault in report.faults_of(counters, built)]
        stored[name] = report.as_stored(counters)
    if args.store:
        args.store.write_text(json.dumps({"torch": torch.__version__, "cases": stored}, indent=1) + "\n")
    print()
    for fault in faults:
        print(f"error: {fault}")
    print("the compile-only check", "failed" if faults else "passed")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
