import pytest
import torch

from megatron_pp import ConfigError, DataError, OptimConfig, PackedModel, ParallelConfig, TrainingError
from tests.helpers import OPTIM, VOCAB, gradients_of, logits_of, random_batch, tiny_model, weights_of


def cross_entropy(logits, batch):
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), batch["targets"].flatten(), reduction="sum")


def observed_dtypes(cfg):
    model, in_loss_fn, residual = PackedModel(cfg, OPTIM), [], []
    for stage in model.stages.values():
        for block in stage.module.layers.values():
            block.register_forward_pre_hook(lambda _, args: residual.append(args[0].dtype))
    batches = [random_batch(0), random_batch(1)]
    model.forward_backward(batches, loss_fn=lambda *args: in_loss_fn.append(args[0].dtype) or cross_entropy(*args))
    return [logits.dtype for logits in model.forward(batches)] + in_loss_fn, set(residual)


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize(("output", "residual"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_fp32_output_and_fp32_residual_decide_their_dtypes(ranks, pp, output, residual):
    cfg = tiny_model(
        params_dtype="bfloat16",
        fp32_output=output == torch.float32,
        fp32_residual_connection=residual == torch.float32,
        parallel=ParallelConfig(pp=pp),
    )
    assert ranks.run(pp, observed_dtypes, cfg) == [([], {residual})] * (pp - 1) + [([output] * 4, {residual})]


def weighted_loss(pp):
    model = PackedModel(tiny_model(parallel=ParallelConfig(pp=pp, schedule="1f1b")), OPTIM)
    result = model.forward_backward(
        [0],  # fewer than the schedule needs
        data_proc_fn=lambda seed: random_batch(seed) | {"weight": 3.0},
        loss_fn=lambda logits, batch: batch["weight"] * cross_entropy(logits, batch),
    )
    return result.loss, model.optimizer_step().grad_norm


@pytest.mark.parametrize("pp", [1, 2])
def test_data_proc_fn_and_loss_fn_replace_the_defaults(ranks, pp):
    model = PackedModel(tiny_model(), OPTIM)
    loss = model.forward_backward([random_batch(0)]).loss
    expected = pytest.approx((3 * loss, 3 * model.optimizer_step().grad_norm), rel=1e-5)
    assert ranks.run(pp, weighted_loss, pp) == [expected] * pp


def greedy_tokens(pp):
    model = PackedModel(tiny_model(parallel=ParallelConfig(pp=pp, virtual_stages=pp)))
    batches = [random_batch(0), random_batch(1, rows=1, length=7), random_batch(2, length=20)]
    return model.forward(batches, output_fn=lambda logits, _: logits.argmax(-1).tolist())


def test_forward_takes_ragged_micro_batches_through_a_pipeline(ranks):
    assert ranks.run(2, greedy_tokens, 2) == [[], greedy_tokens(1)]


def losses_beside_other_models(pp, with_others):
    actor = PackedModel(tiny_model(hidden_dropout=0.1, parallel=ParallelConfig(pp=pp)), OPTIM)
    others = [PackedModel(tiny_model(hidden_size=16, hidden_dropout=0.2), OPTIM, seed=2)] if with_others else []
    losses = []
    for step in range(3):
        losses.append(actor.forward_backward([random_batch(step)] * 2).loss)
        for critic in others:
            critic.forward_backward([random_batch(9, length=8)])
            critic.optimizer_step()
        actor.optimizer_step()
    return losses


def test_models_of_different_layouts_share_a_process_without_interfering(ranks):
    assert ranks.run(2, losses_beside_other_models, 2, True) == ranks.run(2, losses_beside_other_models, 2, False)


def test_building_and_training_leave_the_global_random_state_alone():
    before = torch.get_rng_state()
    losses_beside_other_models(1, with_others=True)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_frozen_model_has_no_gradients_and_refuses_to_train():
    frozen = PackedModel(tiny_model())
    assert not any(p.requires_grad for _, p in frozen.named_parameters()) and frozen._data_parallel is None
    assert frozen.evaluate([random_batch(0)]) == PackedModel(tiny_model(), OPTIM).evaluate([random_batch(0)])
    with pytest.raises(TrainingError, match="frozen"):
        frozen.forward_backward([random_batch(0)])


def test_master_weights_keep_updates_too_small_for_bf16():
    model = PackedModel(tiny_model(params_dtype="bfloat16", num_layers=1), OptimConfig(lr=5e-4))
    moved = []
    for _ in range(12):  # bf16's step below 1.0 is 0.004
        model.forward_backward([random_batch(0)])
        model.optimizer_step()
        moved.append(bool((weights_of(model)["final_norm.weight"] != 1).any()))
    assert (moved[0], moved[-1]) == (False, True)


def test_gradients_accumulate_in_fp32():
    once, often = (PackedModel(tiny_model(params_dtype="bfloat16", num_layers=1), OPTIM) for _ in range(2))
    once.forward_backward([random_batch(0)])
    often.forward_backward([random_batch(0)] * 128)  # a bf16 sum would be off by several percent
    torch.testing.assert_close(gradients_of(often), gradients_of(once), rtol=1e-4, atol=1e-6)


def test_optimizer_step_counts_zero_gradients():
    model = PackedModel(tiny_model(), OPTIM)
    model.forward_backward([torch.tensor([[1, 2, 3]])])
    zeros = sum(int((gradient == 0).sum()) for gradient in gradients_of(model).values())
    assert model.optimizer_step().num_zeros == zeros >= (VOCAB - 2) * 32
    with pytest.raises(TrainingError, match="forward_backward first"):
        model.optimizer_step()


def test_a_batch_without_targets_has_zero_loss_and_gradient():
    model = PackedModel(tiny_model(), OPTIM)
    assert model.forward_backward([random_batch(0, documents=16)]) == (0.0, 0)
    assert model.optimizer_step()[:2] == (False, 0.0)


def test_attention_mask_marks_padding():
    ids = random_batch(0, rows=1)["input_ids"]
    masked = logits_of(tiny_model(), {"input_ids": ids, "attention_mask": (torch.arange(16) >= 5)[None]})
    torch.testing.assert_close(masked[:, 5:], logits_of(tiny_model(), ids[:, 5:]))


def test_offloading_between_any_two_calls_changes_nothing():
    moved, still = (PackedModel(tiny_model(params_dtype="bfloat16", tie_embeddings=True), OPTIM) for _ in range(2))
    moved.offload_model()
    moved.offload_state()
    for step in range(2):
        assert not (moved._data_parallel.main_grads or moved.stages[0].module.head.main_grad) or step
        with moved.on_gpu():
            moved.forward_backward([random_batch(step)])
        with moved.on_gpu():
            moved.optimizer_step()
        still.forward_backward([random_batch(step)])
        still.optimizer_step()
    torch.testing.assert_close(weights_of(moved), weights_of(still), atol=0, rtol=0)
    with pytest.raises(TrainingError, match="backload_model"):
        moved.evaluate([random_batch(0)])
    moved.backload_model()
    moved.forward_backward([random_batch(0)])
    with pytest.raises(TrainingError, match="backload_state"):
        moved.optimizer_step()
    moved.backload_state()
    assert moved.optimizer_step().success


@pytest.mark.parametrize(
    ("data_list", "message"),
    [
        ([{"tokens": [[1]]}], "dict with input_ids"),
        ({"input_ids": [[1]]}, "list of micro-batches"),
        ([{"input_ids": [1, 2]}], r"shape \[batch, seq\]"),
        ([{"input_ids": [[0.5]]}], "must be integers"),
        ([{"input_ids": [[1], [1, 2]]}], "must be integers"),
        ([{"input_ids": [[1, 2]], "targets": [[1]]}], r"targets must be integers of shape \[1, 2\]"),
        ([{"input_ids": [[1, 2]], "labels": [[1, 2]]}], "pass targets instead"),
        ([{"input_ids": [[1, VOCAB]]}], f"token id {VOCAB}, outside"),
        ([{"input_ids": [[1, 2]], "targets": [[1, -1]]}], "targets holds token id -1"),
    ],
)
def test_a_bad_batch_is_named(data_list, message):
    with pytest.raises(DataError, match=message):
        PackedModel(tiny_model()).evaluate(data_list)


def test_an_unset_vocabulary_or_a_loss_for_each_token_is_refused():
    with pytest.raises(ConfigError, match="vocab_size is unset"):
        PackedModel(tiny_model(vocab_size=None))
    with pytest.raises(ConfigError, match="one number"):
        PackedModel(tiny_model()).evaluate([random_batch(0)], loss_fn=lambda logits, _: logits.sum(-1))
