"""Gets the most from ten minutes on a machine with a GPU, and leaves a report, logs and profiles in a folder.

Start it through gpu_check.sh. Options that are not listed here go to benchmarks/bench_pipeline.py.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

CANNOT_RUN_HERE = 3  # as in profile_step.py
LEAST_USEFUL_SECONDS = 15
TAIL_LINES = 45


class Part(NamedTuple):
    name: str
    seconds: float
    """The most that it may take, of ten minutes. The limits add up to more, since most parts end early."""
    arguments: list[str]
    """Of Python."""


class Result(NamedTuple):
    verdict: str
    seconds: float
    output: str

    @property
    def is_bad(self) -> bool:
        return self.verdict not in ("passed", "cannot run on this card")


def parts(folder: Path, on_cpu: bool, for_benchmark: list[str]) -> list[Part]:
    """The most valuable first."""

    def step(name: str, model: str, *overrides: str) -> Part:
        trace = ["--trace", str(folder / f"{name.lower().replace(' ', '_')}.json.gz")]
        return Part(f"{name} step", 110, ["scripts/profile_step.py", model, *overrides, *trace, *["--tiny"] * on_cpu])

    def tests(name: str, seconds: float, *files: str) -> Part:
        options = ["-q", "-ra", "--tb=short", "-p", "no:cacheprovider", *["--rehearse-gpu"] * on_cpu]
        return Part(name, seconds, ["-m", "pytest", *options, *(f"tests/gpu/test_{file}.py" for file in files)])

    gibibytes = 0 if on_cpu else torch.cuda.get_device_properties(0).total_memory >> 30
    # Two contenders are in memory at once, at about 30 GiB each for the whole 1b model.
    sizes = ["--preset", "1b", *["--layers", str(max(4, gibibytes // 4))] * (gibibytes < 70)]
    sizes = ["--layers", "2", "--width", "128", "--pp", "1"] if on_cpu else sizes
    benchmark = ["benchmarks/bench_pipeline.py", *sizes, "--steps", "5", "--start-within", "110", *for_benchmark]
    fp8 = ["fp8=true", *["kernels.fp8_linear=torch"] * on_cpu]
    return [
        Part("doctor", 130, ["-m", "megatron_pp", "doctor"]),
        step("Dense", "dense"),
        step("MoE", "moe"),
        step("FP8", "dense", *fp8),
        tests("kernel tests", 70, "kernels", "attention", "table"),
        Part("peers", 170, benchmark),
        tests("model tests", 150, "one_card", "back_ends"),
        tests("family tests", 150, "families"),
        step("FP8 MoE", "moe", *fp8),
        step("MoE LoRA", "moe", "lora.rank=16"),
        step("Qwen3.5", "qwen3_5"),
        step("gpt-oss", "gpt_oss"),
        step("DeepSeek-V3", "deepseek_v3"),
        tests("tests on several cards", 600, "nccl"),
    ]


def run(part: Part, seconds: float) -> Result:
    """In a process of its own, so that a crash or a hang costs only this part."""
    if seconds < LEAST_USEFUL_SECONDS:
        return Result("not started, for lack of time", 0, "")
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-u", *part.arguments]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            verdict = {0: "passed", CANNOT_RUN_HERE: "cannot run on this card"}.get(process.wait(seconds), "FAILED")
            if process.returncode and "pytest" in part.arguments:
                verdict = "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "stopped at its time limit"
            os.killpg(process.pid, signal.SIGINT)  # pytest then says what has failed so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(4)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return Result(verdict, time.monotonic() - started, log.read())


def write_report(folder: Path, machine: str, results: list[tuple[Part, Result]]) -> None:
    rows = [f"| {part.name} | {result.verdict} | {result.seconds:.0f} |" for part, result in results]
    lines = [f"# GPU check: {machine}", "", "| Part | Result | Seconds |", "|---|---|---|", *rows]
    for part, result in results:
        tail = result.output.splitlines()[-TAIL_LINES:]
        lines += ["", f"## {part.name}", "", "```text", f"$ python {shlex.join(part.arguments)}", *tail, "```"]
    (folder / "report.md").write_text("\n".join(lines) + "\n")
    (folder / "log.txt").write_text("".join(f"==== {part.name}\n{result.output}\n" for part, result in results))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("gpu_report"), help="default: gpu_report")
    parser.add_argument("--minutes", type=float, default=10, help="it ends a little sooner; default: 10")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the parts with any of these words in their names")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU at tiny sizes, to check the check")
    args, for_benchmark = parser.parse_known_args()
    deadline = time.monotonic() + 60 * args.minutes - 25  # for the wheels before, and the last part's end after
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        cause = (
            "finds no card; check nvidia-smi" if torch.version.cuda else "is built without CUDA; install a CUDA build"
        )
        sys.exit(f"error: torch {torch.__version__} {cause}, or pass --rehearse")
    machine = f"{'CPU' if args.rehearse else torch.cuda.get_device_name(0)}, torch {torch.__version__}"
    folder = args.output.absolute()
    chosen = parts(folder, args.rehearse, for_benchmark)
    chosen = [part for part in chosen if any(word.lower() in part.name.lower() for word in args.only or [""])]
    if not args.rehearse and torch.cuda.device_count() == 1:
        chosen = [part for part in chosen if "several cards" not in part.name]
    if not chosen:
        parser.error(f"--only {' '.join(args.only)} matches no part that can run here")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_report(folder, machine, [])
    except OSError as error:
        parser.error(f"cannot write to {folder}: {error.strerror}; choose another --output")

    os.chdir(Path(__file__).parent.parent)
    results: list[tuple[Part, Result]] = []
    for part in chosen:
        result = run(part, min(part.seconds * max(1, args.minutes / 10), deadline - time.monotonic()))
        results.append((part, result))
        write_report(folder, machine, results)  # after each part, in case the machine is taken away
        print(f"{part.name}: {result.verdict} ({result.seconds:.0f} s)", flush=True)
    print(f"see {folder / 'report.md'}")
    sys.exit(any(result.is_bad for _, result in results))


if __name__ == "__main__":
    main()
