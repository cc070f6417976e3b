"""Measures which injected faults the silent data corruption (SDC) check finds, and that it raises no false alarm.

python benchmarks/check_sdc.py [detection] [margins] [healthy]
"""

import argparse
import contextlib
import logging
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from megatron_pp.packed_model import internals_of

sys.path.insert(0, str(Path(__file__).parent.parent))

from megatron_pp import Callback, PackedModel, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.fault_tolerance.sdc import exact_matmuls
from megatron_pp.fault_tolerance.sdc.kernel_checker import KernelChecker
from megatron_pp.fault_tolerance.sdc.kernel_tests import kernel_tests
from megatron_pp.parallel.partition.pipeline_stages import Workload
from tests.families.models import MODELS
from tests.fault_tolerance.fault_injection import (
    OVERRIDES_FOR,
    TARGETS,
    FaultyKernel,
    SumsInAnyOrder,
    warnings_and_fault,
)
from tests.helpers import BF16, OPTIM, tiny_experiment
from tests.ranks import Ranks

CHECKS = 40
EXPONENT_BITS = range(8)
FAULTS = {
    "128 elements negated": {},
    "One exponent bit": {"exponent_bits": EXPONENT_BITS},
    "One exponent bit, in one call of ten": {"exponent_bits": EXPONENT_BITS, "share": 0.1},
}
SMALL = "hidden_size=64", "model_cfg.ffn_hidden_size=128", "num_layers=2"
QUIET = "compile=None", "monitor_cfg.tensorboard=false", "checkpoint_cfg.interval=0", "log_interval=1000"
HEALTHY = {
    "dp=2, bf16, unordered sums": (SumsInAnyOrder(), []),
    "pp=2, fp32, unordered sums": (SumsInAnyOrder(), ["parallel.pp=2", "params_dtype=float32"]),
    "tp=2, bf16, dropout": (Callback(), ["parallel.tp=2", "hidden_dropout=0.1"]),
    "ep=2, bf16, compiled": (Callback(), [*OVERRIDES_FOR["grouped"], "parallel.ep=2", "model_cfg.compile=true"]),
}


def model_with(*overrides: str, seq_len: int = 64) -> PackedModel:
    cfg = tiny_experiment("unread", "unwritten", *overrides).model_cfg
    return PackedModel(cfg, OPTIM, workload=Workload(seq_len=seq_len, micro_batches=1))


def checks_that_find(fault: FaultyKernel) -> int:
    """Counts the checks that name the rank, of CHECKS independent ones. Each follows a check that had no fault."""
    operation, found = TARGETS[fault.target][0], 0
    model = model_with(*SMALL, BF16, *OVERRIDES_FOR.get(operation, ()))
    with fault:
        fault.install(model)
        tests = kernel_tests({operation: internals_of(model).rank_model.kernels[operation]})
        for step in range(CHECKS):
            checker, fault.is_active = KernelChecker(tests, model.mesh), False
            if checker.find_fault(step):
                sys.exit(f"FAILED: a false alarm in {operation}")
            fault.is_active = True
            found += checker.find_fault(step) is not None
    return found


def detection() -> Iterator[str]:
    """Yields a table of the checks that name the rank, for each kernel and kind of fault, in bf16."""
    logging.getLogger("megatron_pp").setLevel(logging.ERROR)
    yield f"| Of {CHECKS} checks | {' | '.join(FAULTS)} |"
    for target, (operation, _) in TARGETS.items():
        counts = [checks_that_find(FaultyKernel(0, target, **fault)) for fault in FAULTS.values()]
        yield f"| {target} | {' | '.join(map(str, counts))} |"
        if operation in exact_matmuls.OPERATIONS and min(counts[:2]) < CHECKS:
            sys.exit("FAILED: a dense matmul that is wrong in every call must be found by every check")
    with mock.patch.object(exact_matmuls, "OPERATIONS", ()):
        counts = [checks_that_find(FaultyKernel(0, "linear forward", **fault)) for fault in FAULTS.values()]
    yield f"| linear forward, without the exact matmuls | {' | '.join(map(str, counts))} |"


def margins() -> Iterator[str]:
    """Yields the largest error of a healthy kernel in a small model of each family, as a share of its tolerance."""
    plain = {"llama": (), **MODELS}.values()
    precisions = {
        "fp32": plain,
        "bf16": [(*model, BF16) for model in plain],
        "FP8": [OVERRIDES_FOR["fp8_grouped"]],
    }
    for precision, models in precisions.items():
        kernels = (internals_of(model_with(*model, seq_len=128)).rank_model.kernels for model in models)
        tests = [test for each in kernels for test in kernel_tests(each)]
        share, name = max((test.run(seed=0).error / test.tolerance, str(test)) for test in tests)
        yield f"{precision}: the largest error in {len(tests)} tests is {share:.2g} of its tolerance, in {name}"
        if share > 1:
            sys.exit("FAILED: a healthy kernel exceeds its tolerance")


def healthy() -> Iterator[str]:
    """Trains on two healthy ranks, with a check after every step."""
    steps = "train_iters=100", "replay_interval=1", "seq_len=32", "global_batch_size=4", "eval_interval=0"
    with contextlib.closing(Ranks(timeout=1800)) as ranks:
        for name, (callback, overrides) in HEALTHY.items():
            with tempfile.TemporaryDirectory() as folder:
                exp = apply_overrides(load_recipe("tiny"), [*SMALL, *QUIET, *steps, f"output_dir={folder}", *overrides])
                for warnings, fault in ranks.run(2, warnings_and_fault, exp, callback):
                    if alarm := fault or [line for line in warnings if re.search("SDC|corruption|fault", line)]:
                        sys.exit(f"FAILED: a false alarm under {name}: {alarm[0]}")
            yield f"{name}: no alarm in 100 checks"


def main() -> None:
    cases = {case.__name__: case for case in (detection, margins, healthy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*cases, []], default=[])
    for name in parser.parse_args().cases or cases:
        for line in cases[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
