"""Runs that an earlier release started with a kernel that has been removed since."""

import contextlib
import json
from dataclasses import replace

import pytest

from megatron_pp import Experiment, KernelsConfig, OptimConfig, PackedModel, lm_trainer
from megatron_pp.autotune.table import TABLE
from megatron_pp.migrations import kernels as kernel_migrations
from tests.autotune.planted import planted
from tests.helpers import curve, error_of, read_metrics, run, tiny_experiment, tiny_moe

DEFAULTS = {
    "linear": "torch",
    "weight_gradient": "addmm",
    "grouped_weight_gradient": "grouped_mm",
    "loss": "eager",
    "update": "torch",
}
"""The operations that had a kernel named native, and what a CPU takes for them today."""
SHORT = "num_layers=1", "train_iters=4", "model_cfg.moe={num_experts: 2, top_k: 1}"


@contextlib.contextmanager
def as_the_earlier_release():
    """Puts a kernel named native first in each of those operations. It computes what today's default does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_migrations, "REMOVED_KERNELS", set())
        for operation, default in DEFAULTS.items():
            rows = TABLE[operation].kernels
            patch.setitem(TABLE, operation, TABLE[operation]._replace(kernels={"native": rows[default], **rows}))
        yield


def resume(folder):
    """Finishes the run from its own config.yaml, and returns its kernels for those operations."""
    exp = Experiment.from_yaml(folder / "config.yaml")
    exp.trainer_cfg.exit_at_iter = None
    kernels = lm_trainer.train(exp).kernels
    return {operation: kernels[operation] for operation in DEFAULTS}


@pytest.fixture(scope="module")
def unbroken_curve(dataset, tmp_path_factory):
    return curve(run(tiny_experiment(dataset, tmp_path_factory.mktemp("unbroken"), *SHORT)))


def test_a_run_that_pinned_them_resumes_with_the_defaults(dataset, tmp_path, unbroken_curve):
    pins = (f"model_cfg.kernels.{operation}=native" for operation in DEFAULTS)
    with as_the_earlier_release():
        run(tiny_experiment(dataset, tmp_path, *SHORT, "exit_at_iter=2", *pins))
    assert (tmp_path / "config.yaml").read_text().count(": native") == len(DEFAULTS)
    assert resume(tmp_path) == DEFAULTS
    assert curve(read_metrics(tmp_path)) == unbroken_curve


def test_a_run_whose_record_has_them_as_winners_resumes_with_the_defaults(dataset, tmp_path, unbroken_curve):
    def recorded_winners():
        (record,) = tmp_path.glob("kernels/*.json")
        return {task.split()[0]: name for task, name in json.loads(record.read_text())["winners"].items()}

    with as_the_earlier_release(), planted():
        run(tiny_experiment(dataset, tmp_path, *SHORT, "exit_at_iter=2"))
    assert recorded_winners().items() >= dict.fromkeys(DEFAULTS, "native").items()
    with planted() as plot:
        assert resume(tmp_path) == DEFAULTS
    assert not plot.warnings and recorded_winners().items() >= DEFAULTS.items()
    assert curve(read_metrics(tmp_path)) == unbroken_curve


@pytest.mark.parametrize(("operation", "default"), DEFAULTS.items())
def test_a_new_pin_of_one_is_refused_with_the_kernels_that_are_left(operation, default):
    error = error_of(PackedModel, replace(tiny_moe(), kernels=KernelsConfig(**{operation: "native"})), OptimConfig())
    problem, _, advice = error.partition("; ")
    assert problem == f"model_cfg.kernels.{operation}=native names a kernel that has been removed"
    assert "drop the pin" in advice and default in advice and "native" not in advice
