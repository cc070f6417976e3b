"""What the loop leaves behind when a store refuses it, or when it cannot quarantine suspect checkpoints."""

import errno
import os
from pathlib import Path
from unittest import mock

import pytest

from megatron_pp import lm_trainer
from megatron_pp.data.loader.prefetch import Prefetcher
from megatron_pp.errors import FaultyRankError, StoreRefusedError
from megatron_pp.storage.faults import is_transient
from tests.fault_tolerance.fault_injection import FaultyKernel
from tests.helpers import curve, run
from tests.jobs import quick_experiment, saved_steps

SHORT = "train_iters=6", "eval_interval=3", "num_layers=1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dataset):
    return run(quick_experiment(dataset, tmp_path_factory.mktemp("unbroken"), *SHORT))


@pytest.mark.parametrize(
    ("read", "step", "saved"), [("train_batch", 1, []), ("train_batch", 3, [2]), ("held_out_batches", 3, [3])]
)
def test_a_store_that_refuses_after_the_first_step_is_raised_after_a_save(
    tmp_path, dataset, unbroken, read, step, saved
):
    exp, real = quick_experiment(dataset, tmp_path / "run", *SHORT), getattr(Prefetcher, read)

    def refusing(self, asked):
        if asked == step:
            raise StoreRefusedError("the credentials have expired")
        return real(self, asked)

    with mock.patch.object(Prefetcher, read, refusing), pytest.raises(StoreRefusedError, match="have expired"):
        run(exp)
    assert saved_steps(tmp_path / "run") == saved
    assert curve(run(exp)[3:]) == curve(unbroken[3:])


def fault_with_failing_renames(exp, failures):
    """Returns the error's text, and whether it permits a restart."""
    real, left = Path.rename, iter(range(failures))

    def rename(self, target):
        if ".suspect" in str(target) and next(left, None) is not None:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(self, target)

    with mock.patch.object(Path, "rename", rename), pytest.raises(FaultyRankError) as caught:
        lm_trainer.train(exp, callbacks=[FaultyKernel(0, "linear forward", since=4)])
    return str(caught.value), is_transient(caught.value)


@pytest.mark.parametrize(("failures", "minutes", "is_quarantined"), [(2, 1, True), (10**6, 0.002, False)])
def test_a_restart_is_permitted_only_once_the_suspects_are_quarantined(
    tmp_path, dataset, ranks, failures, minutes, is_quarantined
):
    saves = "checkpoint_cfg.interval=2", f"checkpoint_cfg.retry_minutes={minutes}"
    exp = quick_experiment(dataset, tmp_path, *SHORT, "train_iters=8", "replay_interval=4", *saves)
    for message, may_restart in ranks.run(2, fault_with_failing_renames, exp, failures):
        assert may_restart == is_quarantined and ("move them away" in message) != is_quarantined
    assert saved_steps(tmp_path)[-1] == (4 if is_quarantined else 6)
