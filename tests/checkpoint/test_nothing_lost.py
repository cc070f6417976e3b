"""A run never deletes, overwrites or drops what it was not asked to."""

import shutil

import pytest
import torch

from megatron_pp import Callback, Experiment, PackedModel, cli, lm_trainer
from megatron_pp.checkpoint.model_state import ModelState
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.parallel.zero.state_chunks import whole_chunk
from tests.checkpoint.test_faults import contents, flip_a_bit
from tests.helpers import curve, error_of, read_metrics, run, tiny_experiment, tiny_model, train
from tests.train.test_resume import saved_steps

SMALL = "num_layers=2", "global_batch_size=2", "eval_interval=0", "checkpoint_cfg.interval=1"


@pytest.mark.parametrize("way", ["copied", "copied without hidden files", "moved"])
def test_a_run_started_from_its_own_config_goes_on_where_it_is_now(tmp_path, dataset, way):
    original, copy = tmp_path / "original", tmp_path / "copy"
    run(tiny_experiment(dataset, original, *SMALL, "keep=1", "exit_at_iter=2"))
    shutil.copytree(original, copy)
    if way == "moved":
        shutil.rmtree(original)
    elif way != "copied":
        (copy / ".output_dir").unlink()
    before = contents(original)
    cli.main(["train", str(copy / "config.yaml"), "exit_at_iter=3"])
    assert saved_steps(copy) == ["step_3"] and len(read_metrics(copy)) == 3
    assert contents(original) == before and original.exists() == (way != "moved")


def test_an_output_dir_that_was_edited_is_followed(tmp_path, dataset):
    run(tiny_experiment(dataset, tmp_path / "first", *SMALL, "exit_at_iter=1"))
    config = tmp_path / "first" / "config.yaml"
    config.write_text(config.read_text().replace(f"{tmp_path}/first", f"{tmp_path}/second"))
    assert Experiment.from_yaml(config).trainer_cfg.output_dir == str(tmp_path / "second")


def test_a_lowered_keep_spares_what_earlier_jobs_kept(tmp_path, dataset):
    exp = tiny_experiment(dataset, tmp_path, *SMALL, "lora.rank=2")
    for changes in (["keep=None", "keep_broadcasts=None", "exit_at_iter=3"], ["exit_at_iter=6"], ["exit_at_iter=8"]):
        train(apply_overrides(exp, ["keep=1", "keep_broadcasts=1", *changes]))
    for kind in ("checkpoints", "adapters", "broadcasts"):
        assert sorted(int(path.name[5:]) for path in (tmp_path / kind).glob("step_*")) == [1, 2, 3, 8]


@pytest.mark.parametrize("during_the_run", [True, False])
def test_a_damaged_frozen_base_is_written_again(tmp_path, dataset, caplog, during_the_run):
    def damage():
        flip_a_bit(next(tmp_path.glob("run/checkpoints/base-*/*.distcp")))

    class Damage(Callback):
        def on_step(self, run):
            if run.step == 2 and during_the_run:
                damage()

    settings = *SMALL, "lora.rank=2", "train_iters=4"
    lm_trainer.train(tiny_experiment(dataset, tmp_path / "run", *settings, "exit_at_iter=2"), callbacks=[Damage()])
    assert ("written again" in caplog.text) == during_the_run
    if not during_the_run:
        damage()
    resumed = run(tiny_experiment(dataset, tmp_path / "run", *settings))
    assert curve(resumed) == curve(run(tiny_experiment(dataset, tmp_path / "unbroken", *settings)))
    assert caplog.text.count("written again") == 1 and "is used" not in caplog.text


def test_a_tensor_that_the_model_does_not_know_is_an_error(tmp_path, monkeypatch, capsys):
    known = ModelState.changing_chunks
    unknown = whole_chunk("mtp.0.weight", torch.ones(2))
    monkeypatch.setattr(ModelState, "changing_chunks", lambda state: [*known(state), unknown])
    (model := PackedModel(tiny_model())).save_checkpoint(tmp_path / "checkpoint")
    assert "holds mtp.0.weight" in error_of(model.load_checkpoint, tmp_path / "checkpoint")
    with pytest.raises(SystemExit):
        cli.main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")])
    assert "holds mtp.0.weight" in capsys.readouterr().err and not (tmp_path / "exported").exists()
