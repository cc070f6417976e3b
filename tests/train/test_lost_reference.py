import shutil

import pytest
import torch

from megatron_pp import lm_trainer
from megatron_pp.checkpoint.manifest import Manifest
from tests.helpers import error_of, train, weights_of
from tests.train.plug_ins import CrossEntropy, plugged_experiment
from tests.train.test_loss import reference_of


def test_a_lost_reference_is_made_again_only_from_the_weights_that_the_run_began_with(tmp_path):
    parent = lm_trainer.train(plugged_experiment(tmp_path / "parent", "exit_at_iter=1"))
    folder, init_from = tmp_path / "run" / "checkpoints" / "reference", f"init_from={tmp_path / 'parent'}"
    for last in (1, 2):
        reference = reference_of(plugged_experiment(tmp_path / "run", init_from, f"exit_at_iter={last}"))
        torch.testing.assert_close(weights_of(reference), weights_of(parent), rtol=0, atol=0)
        shutil.rmtree(folder)
    train(plugged_experiment(tmp_path / "parent"))
    for settings in ([init_from], []):
        message = error_of(reference_of, plugged_experiment(tmp_path / "run", *settings))
        assert "checkpoint_cfg.init_from no longer gives the weights that the run began with" in message
    shutil.rmtree(tmp_path / "parent")
    assert "restore that folder" in error_of(reference_of, plugged_experiment(tmp_path / "run", init_from))


def test_a_branch_takes_a_lost_reference_from_its_parent_again_unless_that_has_trained_on(tmp_path):
    def reference_in(name, *settings):
        return weights_of(reference_of(plugged_experiment(tmp_path / name, "train_iters=4", *settings)))

    expected, branch_from = reference_in("parent", "exit_at_iter=1"), f"branch_from={tmp_path / 'parent'}"
    for last in (2, 3):
        torch.testing.assert_close(reference_in("run", branch_from, f"exit_at_iter={last}"), expected, rtol=0, atol=0)
        shutil.rmtree(tmp_path / "run" / "checkpoints" / "reference")
    reference_in("parent", "exit_at_iter=2")
    message = error_of(reference_in, "run", branch_from)
    assert "checkpoint_cfg.branch_from no longer gives the weights that the run began with" in message


@pytest.mark.parametrize("is_old", [False, True])
def test_a_branch_never_takes_its_parents_trained_weights_for_a_reference_that_was_lost(tmp_path, is_old):
    reference_of(plugged_experiment(tmp_path / "parent", "exit_at_iter=1"))
    if is_old:
        manifest = Manifest.read(step := tmp_path / "parent" / "checkpoints" / "step_1")
        del manifest.extra["identity"]
        manifest.write(step)
    branch_from = f"branch_from={tmp_path / 'parent'}"
    reference_of(plugged_experiment(tmp_path / "begun", branch_from, "exit_at_iter=2"))
    for name in ("parent", "begun"):
        shutil.rmtree(tmp_path / name / "checkpoints" / "reference")
    for name in ("begun", "new"):
        message = error_of(reference_of, plugged_experiment(tmp_path / name, branch_from))
        assert f"{tmp_path}/parent/checkpoints/reference does not exist" in message


def test_a_branch_of_a_run_that_needed_no_reference_takes_the_weights_that_it_branches_from(tmp_path):
    parent = lm_trainer.train(plugged_experiment(tmp_path / "parent", "exit_at_iter=1", loss=CrossEntropy()))
    reference = reference_of(plugged_experiment(tmp_path / "run", f"branch_from={tmp_path / 'parent'}"))
    torch.testing.assert_close(weights_of(reference), weights_of(parent), rtol=0, atol=0)


def test_a_lost_reference_comes_back_from_the_mirror_once_its_starting_weights_are_gone(tmp_path):
    parent = lm_trainer.train(plugged_experiment(tmp_path / "parent", "exit_at_iter=1"))
    settings = f"init_from={tmp_path / 'parent'}", f"mirror={tmp_path / 'mirror'}"
    reference_of(plugged_experiment(tmp_path / "run", *settings, "exit_at_iter=1"))
    for lost in ("parent", "run/checkpoints/reference"):
        shutil.rmtree(tmp_path / lost)
    reference = reference_of(plugged_experiment(tmp_path / "run", *settings))
    torch.testing.assert_close(weights_of(reference), weights_of(parent), rtol=0, atol=0)
