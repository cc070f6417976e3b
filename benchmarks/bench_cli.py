"""Times the commands that need no model, beside an empty Python process and one that only imports torch.

python benchmarks/bench_cli.py [--repeats 11]

Each command runs once untimed, so that its bytecode is cached. The commands then take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.short import parse_with_short_form

_OURS = ["-m", "megatron_pp"]
_COMMANDS = {
    "python -c pass": ["-c", "pass"],
    'python -c "import torch"': ["-c", "import torch"],
    "megatron-pp --help": [*_OURS, "--help"],
    "megatron-pp train --help": [*_OURS, "train", "--help"],
    "megatron-pp report": [*_OURS, "report", "."],
    "megatron-pp preprocess": [*_OURS, "preprocess", "text.txt", "--tokenizer=bytes", "--output=tokens", "--overwrite"],
    "the launcher's --help": ["-m", "megatron_pp.launch.launcher", "--help"],
    "import of TrainerConfig": ["-c", "from megatron_pp import TrainerConfig"],
    "import of lm_trainer": ["-c", "from megatron_pp import lm_trainer"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    args = parse_with_short_form(parser, repeats=3)
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_inputs(folder)
        for arguments in _COMMANDS.values():
            _seconds(arguments, folder)
        times: dict[str, list[float]] = {label: [] for label in _COMMANDS}
        for _ in range(args.repeats):
            for label, arguments in _COMMANDS.items():
                times[label].append(_seconds(arguments, folder))
    print(f"{'command':28}median (lowest to highest), in seconds")
    for label, seconds in times.items():
        print(f"{label:28}{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})")


def _write_inputs(folder: Path) -> None:
    """Writes a line of text for `preprocess`, and the record of one start for `report`."""
    (folder / "text.txt").write_text("One line of text.\n")
    start = {
        "began": 0,
        "last_seen": 60,
        "layout": "1 rank",
        "nodes": ["node"],
        "stretches": [{"after_step": 0, "last_step": 10, "seconds": 50}],
        "seconds": {},
    }
    (folder / "starts.json").write_text(json.dumps({"version": 1, "starts": [start]}))


def _seconds(arguments: list[str], folder: Path) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
