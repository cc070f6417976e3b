"""Sizes beyond the stated limits are refused before they take memory or time."""

import contextlib
import os
import resource
from pathlib import Path

import pytest

from megatron_pp import DataPhase, Experiment, lm_trainer, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.keys import walk
from tests.helpers import error_of, tiny_experiment, train
from tests.ranks import Ranks

COST_NOTHING = {
    *("sliding_window", "attention_scalar", "original_length", "grad_bucket_size", "seed", "eval_iters"),
    *("warmup_iters", "decay_iters", "wsd_decay_iters", "warmup_tokens", "decay_tokens", "wsd_decay_tokens"),
    *("train_iters", "train_tokens", "exit_at_iter", "max_skipped_steps", "spike_steps", "max_rollbacks"),
    *("log_interval", "eval_interval", "replay_interval", "layer_stats_interval", "broadcast_interval"),
    *("interval", "keep", "keep_every", "keep_broadcasts"),
}
"""No memory and no work grows with these, so they need no limit."""
COUNTS = [
    key.name for key in walk(Experiment) if "Annotated[int" in str(key.annotation) and "list" not in str(key.annotation)
]


def resolve(*overrides):
    return apply_overrides(Experiment(), overrides).resolved()


@pytest.mark.parametrize("key", [key for key in COUNTS if key.rpartition(".")[2] not in COST_NOTHING])
def test_a_billion_of_anything_that_has_a_cost_is_refused_by_its_key(key):
    assert f"{key.rpartition('.')[2]}=1000000000" in error_of(resolve, f"{key}=1000000000")


def test_a_run_takes_a_billion_billion_of_whatever_costs_nothing(dataset):
    huge = [f"{key}={10**18}" for key in COST_NOTHING - {"exit_at_iter"} if not key.endswith("_tokens")]
    on = "lora=on", "rope_scaling=on", "decay_style=wsd", "rollback_on_spike=true", "num_layers=1"
    train(tiny_experiment(dataset, "run", *on, *huge, "exit_at_iter=1"))
    assert Experiment.from_yaml("run/config.yaml").trainer_cfg.eval_iters == 10**18


def test_a_step_and_a_list_of_phases_have_limits_too():
    assert "4,294,967,296 tokens in a step" in error_of(resolve, "seq_len=1048576", "global_batch_size=8192")
    exp = Experiment()
    exp.data_cfg.phases = [DataPhase(start_step=2, seq_len=8)] * 10_001
    assert "the limit is 10,000" in error_of(exp.resolved)


def train_under_a_memory_cap(folder, sizes):
    os.chdir(folder)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (3 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with open("stderr.txt", "w") as stderr, contextlib.redirect_stderr(stderr):
        for size in sizes:
            with contextlib.suppress(SystemExit):
                lm_trainer.main(load_recipe("tiny"), ["num_layers=1", "compile=None", size])


def test_under_a_memory_cap_a_size_beyond_the_limits_or_the_memory_ends_in_one_line():
    sizes = "seq_len=1e9", "global_batch_size=1e9", "num_layers=1e6", "seq_len=16e6"
    with contextlib.closing(Ranks()) as own_process:  # the cap stays on the process
        own_process.run(1, train_under_a_memory_cap, Path.cwd(), sizes)
    printed = Path("stderr.txt").read_text()
    errors = [line for line in printed.splitlines() if line.startswith("error: ")]
    assert len(errors) == 4, printed
    assert all("at most" in line for line in errors[:3]) and "out of memory" in errors[3]
