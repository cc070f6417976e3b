"""Commands never take an older step, an untrained one or one that its run quarantined, unless the user says so."""

import shutil

import pytest
import torch

from megatron_pp import PackedModel, cli
from megatron_pp.checkpoint.manifest import Manifest
from tests.checkpoint.test_averaging import assert_is_mean_of_exports, averaged, refusal
from tests.checkpoint.test_faults import flip_a_bit
from tests.helpers import error_of, run, tiny_experiment, tiny_model, train, weights_of

SMALL = "model_cfg.num_layers=1", "global_batch_size=2", "eval_interval=0"
LAST_IS_LOST = {
    "flipped bit": lambda last: flip_a_bit(last / "__0_0.distcp"),
    "no manifest": lambda last: (last / "manifest.json").unlink(),
    "quarantined by a resume": lambda last: last.rename(f"{last}.damaged"),
    "suspect": lambda last: last.rename(f"{last}.suspect"),
}


@pytest.fixture(scope="module")
def template(tmp_path_factory, dataset):
    folder = tmp_path_factory.mktemp("template")
    saving = "checkpoint_cfg.interval=1", "checkpoint_cfg.keep=None", "rollback_on_spike=true"
    run(tiny_experiment(dataset, folder, *SMALL, "train_iters=3", *saving))
    return folder


@pytest.fixture
def steps(tmp_path, template):
    """The folder of a run's steps 0 to 3."""
    return shutil.copytree(template, tmp_path / "run") / "checkpoints"


def error_of_command(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        cli.main(list(map(str, arguments)))
    return capsys.readouterr().err


def errors_of_all_readers(source, other, dataset, tmp_path, capsys):
    out = tmp_path / "out"
    for arguments in (["export", out], ["eval"], ["generate"]):
        yield error_of_command(capsys, arguments[0], source, *arguments[1:])
    if other:
        yield refusal(capsys, out, source, other)
    yield error_of(PackedModel(tiny_model(num_layers=1)).load_checkpoint, source)
    for start in (f"{key}={scheme}{source}" for key in ("init_from", "branch_from") for scheme in ("", "file://")):
        yield error_of(train, tiny_experiment(dataset, tmp_path / "child", *SMALL, start))
    assert not out.exists() and not (tmp_path / "child" / "metrics.jsonl").exists()


@pytest.mark.parametrize("way", LAST_IS_LOST)
def test_a_run_whose_last_checkpoint_is_lost_is_an_error_that_names_the_older_step(
    steps, dataset, tmp_path, capsys, way
):
    LAST_IS_LOST[way](steps / "step_3")
    for error in errors_of_all_readers(steps.parent, steps / "step_1", dataset, tmp_path, capsys):
        assert "step_3" in error and error.rstrip().endswith(f"{steps}/step_2")


def test_an_unfinished_save_and_earlier_damage_do_not_hide_the_last_checkpoint(steps, dataset, tmp_path):
    (steps / "step_3").rename(steps / "step_3.partial")
    shutil.copytree(steps / "step_1", steps / "step_2.suspect")
    flip_a_bit(steps / "step_1" / "__0_0.distcp")
    train(tiny_experiment(dataset, tmp_path / "child", *SMALL, f"init_from=file://{steps.parent}", "train_iters=0"))
    found = []
    for source in (steps / "step_2", steps.parent, tmp_path / "child"):
        (model := PackedModel(tiny_model(num_layers=1))).load_checkpoint(source, weights_only=True)
        found.append(weights_of(model))
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


def test_a_suspect_checkpoint_is_refused_by_every_reader(steps, dataset, tmp_path, capsys):
    suspect = (steps / "step_3").rename(steps / "step_3.suspect")
    for error in errors_of_all_readers(suspect, None, dataset, tmp_path, capsys):
        assert "step_3.suspect was saved after the last good check" in error
    (tmp_path / "latest").symlink_to(suspect)
    assert "after the last good check" in error_of_command(capsys, "eval", tmp_path / "latest")


def test_the_pattern_of_all_steps_averages_only_the_trained_ones_that_the_run_kept(steps, tmp_path, capsys):
    for suffix in ("suspect", "suspect1", "damaged", "abandoned-0a1b2c3d", "partial"):
        shutil.copytree(steps / "step_3", steps / f"step_3.{suffix}")
    shutil.rmtree(steps / "step_3")
    (steps / "step_3.partial" / "manifest.json").unlink()
    (steps / "step_9" / "my_export").mkdir(parents=True)
    mean = averaged(tmp_path / "mean", *sorted(steps.glob("step_*")))
    assert capsys.readouterr().out.count("leaving out") == 7
    assert_is_mean_of_exports(mean, [steps / "step_1", steps / "step_2"], tmp_path)


def test_step_0_takes_part_only_when_asked(steps, template, tmp_path, capsys):
    first, last = steps / "step_0", steps / "step_3"
    assert "--include-step-0" in refusal(capsys, tmp_path / "no", first, last)
    assert "--include-step-0" in refusal(
        capsys, tmp_path / "no", template / "checkpoints/step_0", steps / "step_2", last
    )
    mean = averaged(tmp_path / "mean", first, last, "--include-step-0")
    assert [it["updates"] for it in Manifest.read(mean).extra["averaged"]] == [0, 3]
    assert_is_mean_of_exports(mean, [first, last], tmp_path)
