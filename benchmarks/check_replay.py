"""How many checks of `replay_interval` it takes to name a faulty rank, and that sound ranks raise no alarm.

python benchmarks/check_replay.py [every_call] [some_calls] [sound]
"""

import argparse
import contextlib
import itertools
import math
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from megatron_pp import Callback, load_recipe
from megatron_pp.config.overrides import apply_overrides
from tests.ranks import Ranks
from tests.train.faulty_cards import PRODUCTS, Flipping, SumsInAnyOrder, warnings_and_fault

MOST_CHECKS = 60
KINDS = *PRODUCTS, "gradient"
SMALL = "hidden_size=64", "model_cfg.ffn_hidden_size=128", "seq_len=32", "global_batch_size=4", "eval_interval=0"
QUIET = "compile=None", "monitor_cfg.tensorboard=false", "checkpoint_cfg.interval=0", "log_interval=1000"
MOE = "model_cfg.moe={num_experts: 4, ffn_hidden_size: 32}"
SOUND = {
    "dp=2, bf16, unordered sums": (SumsInAnyOrder(), []),
    "pp=2, fp32, unordered sums": (SumsInAnyOrder(), ["parallel.pp=2", "params_dtype=float32"]),
    "tp=2, bf16, dropout": (Callback(), ["parallel.tp=2", "hidden_dropout=0.1"]),
    "ep=2, bf16, compiled": (Callback(), [MOE, "parallel.ep=2", "model_cfg.compile=true"]),
}


def train(ranks: Ranks, callback: Callback, *overrides: str) -> tuple[list[str], str | None]:
    """Rank 0's warnings about the cards, and the fault."""
    with tempfile.TemporaryDirectory() as folder:
        exp = apply_overrides(load_recipe("tiny"), [*SMALL, *QUIET, f"output_dir={folder}", *overrides])
        warnings, fault = ranks.run(2, warnings_and_fault, exp, callback)[0]
    return [line for line in warnings if re.search("rounding|fault", line)], fault and fault[0]


def checks_to_name(ranks: Ranks, fault: Flipping, *overrides: str) -> float:
    """With a check after every step; infinite if MOST_CHECKS pass. It ends the program if another rank is named."""
    _, message = train(ranks, fault, "replay_interval=1", f"train_iters={fault.since + MOST_CHECKS}", *overrides)
    if message is None:
        return math.inf
    if not (named := re.match(r"at step (\d+), rank 1 on node node1 computes wrongly", message)):
        sys.exit(f"FAILED: {fault.what}, exponent bit {fault.exponent_bit}, {' '.join(overrides)}: {message}")
    return int(named[1]) - fault.since


def every_call(ranks: Ranks) -> Iterator[str]:
    for dtype, what in itertools.product(("bfloat16", "float32"), KINDS):
        counts = [
            max(
                checks_to_name(ranks, Flipping(1, what, bit, seed=bit), f"params_dtype={dtype}", f"parallel.pp={pp}")
                for pp in (1, 2)
            )
            for bit in range(8)
        ]
        yield f"{dtype}, {what}: checks for exponent bits 0 to 7, the more of dp=2 and pp=2: {counts}"
        if what in PRODUCTS and max(counts) > 1:
            sys.exit("FAILED: a wrong product must be named at the next check")


def some_calls(ranks: Ranks) -> Iterator[str]:
    for what in KINDS:
        counts = [checks_to_name(ranks, Flipping(1, what, bit, share=0.1, seed=bit)) for bit in range(8)]
        yield f"bfloat16, {what}, in one call of ten: checks for exponent bits 0 to 7: {counts}"


def sound(ranks: Ranks) -> Iterator[str]:
    for name, (callback, overrides) in SOUND.items():
        warnings, fault = train(ranks, callback, "train_iters=2000", "replay_interval=5", *overrides)
        if warnings or fault:
            sys.exit(f"FAILED: a false alarm under {name}: {fault or warnings[0]}")
        yield f"{name}: no alarm in 2,000 steps and 400 checks"


def main() -> None:
    cases = {case.__name__: case for case in (every_call, some_calls, sound)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*cases, []], default=[])
    with contextlib.closing(Ranks(timeout=1800)) as ranks:
        for name in parser.parse_args().cases or cases:
            for line in cases[name](ranks):
                print(line, flush=True)


if __name__ == "__main__":
    main()
