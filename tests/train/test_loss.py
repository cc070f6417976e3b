import re
import shutil
from dataclasses import dataclass

import pytest
import torch

from megatron_pp import Loss, LossPlugIn, PackedModel, lm_trainer
from tests.helpers import assert_same_curve, error_of, run, tiny_model, train, wake_adapters, weights_of
from tests.train.plug_ins import Counting, CrossEntropy, counting, plugged_experiment

GIVEN, REFERENCES = {}, []
PROBE = [torch.arange(12)[None]]


@dataclass
class Given(LossPlugIn, tag="test_given"):
    def build(self, frozen_reference):
        return GIVEN["loss"]


@dataclass
class KeepsReference(CrossEntropy, tag="test_keeps_reference"):
    def build(self, frozen_reference):
        REFERENCES.append(frozen_reference())
        return super().build(frozen_reference)


def reference_of(exp):
    exp.trainer_cfg.loss = KeepsReference()
    train(exp)
    return REFERENCES.pop()


@pytest.mark.parametrize("over", ["logits", "logprobs"])
def test_cross_entropy_as_a_plug_in_trains_and_evaluates_as_the_built_in_one(tmp_path, over):
    expected = run(plugged_experiment(tmp_path / "built-in"))
    assert_same_curve(run(plugged_experiment(tmp_path / "own", loss=CrossEntropy(over))), expected)


def test_a_value_head_learns_from_a_samples_own_keys_with_a_mean_over_samples(tmp_path, monkeypatch):
    def squared_error(values, batch):
        return (values[:, 2] - batch["number"] / 100).square().sum()

    monkeypatch.setitem(GIVEN, "loss", Loss(loss_fn=squared_error, per_sample=True))
    exp = plugged_experiment(
        tmp_path, "model_cfg.value_head=true", "eval_iters=2", source=Counting(count=None), loss=Given()
    )
    before, after = PackedModel(exp.model_cfg), lm_trainer.train(exp)

    def mean_error(model, numbers):
        values = model.forward([torch.tensor([counting(number)["input_ids"]]) for number in numbers])
        return sum((float(value[0, 2]) - n / 100) ** 2 for value, n in zip(values, numbers, strict=True)) / len(numbers)

    metrics = run(exp)
    assert metrics[0]["loss"] == pytest.approx(mean_error(before, range(4)), rel=1e-4)
    assert metrics[-1]["val_loss"] == pytest.approx(mean_error(after, range(100, 105)), rel=1e-4)
    assert mean_error(after, range(100, 105)) != mean_error(before, range(100, 105))


def test_the_reference_is_the_starting_model_even_once_that_is_gone(tmp_path):
    parent = lm_trainer.train(plugged_experiment(tmp_path / "parent", "train_iters=1"))
    settings = f"checkpoint_cfg.init_from={tmp_path / 'parent'}", "model_cfg.lora.rank=2"
    first = reference_of(plugged_experiment(tmp_path / "run", *settings, "exit_at_iter=1"))
    shutil.rmtree(tmp_path / "parent")
    resumed = reference_of(plugged_experiment(tmp_path / "run", *settings))
    for reference in (first, resumed):
        torch.testing.assert_close(weights_of(reference), weights_of(parent), rtol=0, atol=0)


def test_the_reference_keeps_an_adapter_that_the_run_starts_from(tmp_path):
    settings = "model_cfg.lora.rank=2", f"checkpoint_cfg.init_from={tmp_path / 'parent'}"
    parent = wake_adapters(PackedModel(plugged_experiment(tmp_path, *settings).model_cfg))
    parent.save_checkpoint(tmp_path / "parent")
    for last in (1, 2):
        reference = reference_of(plugged_experiment(tmp_path / "run", *settings, f"exit_at_iter={last}"))
        torch.testing.assert_close(reference.forward(PROBE), parent.forward(PROBE))


def test_a_damaged_reference_is_refused_and_a_deleted_one_is_made_again_from_the_seed(tmp_path, caplog):
    reference_of(plugged_experiment(tmp_path, "trainer_cfg.seed=7", "exit_at_iter=1"))
    folder, exp = tmp_path / "checkpoints" / "reference", plugged_experiment(tmp_path, "trainer_cfg.seed=7")
    next(folder.glob("*.distcp")).write_bytes(b"")
    assert "the frozen reference is damaged" in error_of(reference_of, exp)
    shutil.rmtree(folder)
    expected = weights_of(PackedModel(tiny_model(num_layers=1), seed=7))
    torch.testing.assert_close(weights_of(reference_of(exp)), expected, rtol=0, atol=0)
    assert f"{folder} does not exist" in caplog.text


@pytest.mark.parametrize(
    "place", ["build", "prepare, before the reference", "prepare, after the reference", "the loss"]
)
def test_a_fault_on_one_rank_ends_all_without_the_watchdog(tmp_path, ranks, place):
    loss = CrossEntropy(fails_on_rank_1_in=place, has_reference=True)
    for message in ranks.run(2, error_of, train, plugged_experiment(tmp_path, "heartbeat_timeout=None", loss=loss)):
        assert re.search(
            rf"loss \(test_cross_entropy\) failed at .*plug_ins.py, line \d+: ZeroDivisionError: {place}", message
        )


def total(outputs, batch):
    return outputs.sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (total, "returned function; return a megatron_pp.Loss"),
        (Loss(), "needs exactly one of logprob_loss_fn and loss_fn"),
        (Loss(loss_fn=total, logprob_loss_fn=total), "needs exactly one of logprob_loss_fn and loss_fn"),
        (Loss(loss_fn=total, prepare=lambda batches: None), "returned NoneType; return the list of micro-batches"),
        (Loss(loss_fn=lambda logits, batch: logits), "must return one number as a tensor"),
    ],
)
def test_a_bad_loss_is_explained(tmp_path, monkeypatch, loss, message):
    monkeypatch.setitem(GIVEN, "loss", loss)
    assert message in error_of(train, plugged_experiment(tmp_path, loss=Given()))
