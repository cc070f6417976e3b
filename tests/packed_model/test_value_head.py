import pytest
import torch
import transformers

from megatron_pp import LoRAConfig, PackedModel, ParallelConfig, cli
from tests.helpers import OPTIM, error_of, random_batch, tiny_model, weights_of
from tests.model.pretrained import save_layers_for

BATCHES = [random_batch(seed, length=13)["input_ids"] for seed in range(3)]


def reward_loss(values, batch):
    return (values[:, -1] - batch["input_ids"][:, 0] / 32).square().sum()


def losses_of_a_critic(cfg, folder):
    model, losses = PackedModel(cfg, OPTIM), []
    for _ in range(4):
        losses.append(model.forward_backward(BATCHES[model.mesh.dp_rank :: model.mesh.dp], loss_fn=reward_loss).loss)
        model.optimizer_step()
    model.save_checkpoint(folder)
    return losses


@pytest.mark.parametrize("layout", [{"pp": 2, "schedule": "zbv"}, {"tp": 2, "cp": 2}])
def test_a_reward_model_trains_as_in_transformers_and_is_exported_as_a_classifier(tmp_path, ranks, layout):
    save_layers_for(layout, tmp_path / "base", "llama-tied-llama3-rope")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    torch.nn.init.zeros_(reference.score.weight)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in reference.parameters()]
    optimizer, expected = torch.optim.AdamW(groups, OPTIM.lr, betas=(0.9, 0.95)), []
    ids = torch.cat(BATCHES)
    for _ in range(4):
        values = reference.score(reference.model(ids).last_hidden_state)[..., 0]
        loss = reward_loss(values, {"input_ids": ids}) / ids[:, 1:].numel()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    cfg = tiny_model(pretrained=str(tmp_path / "base"), value_head=True, parallel=ParallelConfig(**layout))
    assert ranks.run(4, losses_of_a_critic, cfg, tmp_path / "saved")[0] == pytest.approx(expected, rel=1e-4)

    cli.main(["export", str(tmp_path / "saved"), str(tmp_path / "exported")])
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "exported")
    score = reference(ids[:1]).logits
    torch.testing.assert_close(exported(ids[:1]).logits, score, atol=1e-4, rtol=0)
    (values,) = PackedModel(tiny_model(pretrained=str(tmp_path / "exported"))).forward([ids[:1]])
    assert values.shape == (1, 13) and values[0, -1].item() == pytest.approx(score.item(), abs=1e-4) and score != 0


def test_a_critic_starts_from_a_language_models_checkpoint_and_lora_trains_its_head(tmp_path):
    actor = PackedModel(tiny_model(tie_embeddings=True), seed=3)
    actor.save_checkpoint(tmp_path / "actor")
    critic = PackedModel(tiny_model(value_head=True, lora=LoRAConfig(rank=4, save_dtype="float32")), OPTIM)
    critic.load_checkpoint(tmp_path / "actor", weights_only=True)
    assert all(torch.equal(weights_of(critic)[name], weight) for name, weight in weights_of(actor).items())
    critic.forward_backward(BATCHES, loss_fn=reward_loss)
    critic.optimizer_step()
    critic.save_adapter(tmp_path / "adapter")
    trained = critic.evaluate(BATCHES, loss_fn=reward_loss)
    critic.forward_backward(BATCHES, loss_fn=reward_loss)
    critic.optimizer_step()
    assert critic.evaluate(BATCHES, loss_fn=reward_loss).loss < trained.loss
    critic.load_adapter(tmp_path / "adapter")
    assert critic.evaluate(BATCHES, loss_fn=reward_loss) == trained


def test_what_needs_logits_is_refused(tmp_path):
    critic = PackedModel(tiny_model(value_head=True), OPTIM)
    assert "cross-entropy needs logits" in error_of(critic.forward_backward, BATCHES)
    assert "logprobs needs logits" in error_of(critic.logprobs, BATCHES)
    assert "no head for tie_embeddings" in error_of(PackedModel, tiny_model(value_head=True, tie_embeddings=True))
    critic.save_checkpoint(tmp_path / "critic")
    actor = PackedModel(tiny_model())
    assert "value_head is True there" in error_of(lambda: actor.load_checkpoint(tmp_path / "critic", weights_only=True))
