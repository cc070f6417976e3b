import pytest
import torch

from megatron_pp import ConfigError, PackedModel, ParallelConfig
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.kernels.loss import logprobs as kernel
from megatron_pp.parallel.zero.state_chunks import shard_chunks
from tests.helpers import OPTIM, random_batch, tiny_model, under_their_names
from tests.model.pretrained import save_layers_for, without_balancing
from tests.references import one_tensor_an_expert

BATCHES = [random_batch(seed, rows=1 + seed % 2, length=13 + seed)["input_ids"] for seed in range(4)]


def coupling_loss(logprobs, batch):
    """Each token's gradient depends on the rest of its row, as in DPO."""
    return (logprobs.sum(1) / 10).square().sum()


def logprobs_and_gradient_chunks(cfg):
    model = PackedModel(cfg, OPTIM)
    own = BATCHES[model.mesh.dp_rank :: model.mesh.dp]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_SMALL_CHUNK_ELEMENTS", 5 * 64)  # several chunks, and a short last one
        logprobs = model.logprobs(own)
        evaluated = model.evaluate(own, logprob_loss_fn=coupling_loss).loss
        loss = model.forward_backward(own, logprob_loss_fn=coupling_loss).loss
    chunks = [
        chunk._replace(values=chunk.values.clone())
        for bucket in model._model.trained_buckets
        for chunk in shard_chunks("", bucket, bucket.grads[bucket.shard])
    ]
    return model.model_cfg, slice(model.mesh.dp_rank, None, model.mesh.dp), logprobs, (evaluated, loss), chunks


@pytest.mark.parametrize(
    ("family", "world_size", "layout"),
    [
        ("llama-tied-llama3-rope", 1, {}),
        ("llama-tied-llama3-rope", 4, {"pp": 2}),
        ("qwen2", 4, {"pp": 2, "tp": 2, "schedule": "zbv"}),
        ("qwen3", 4, {"tp": 2, "cp": 2}),
        ("qwen3-moe", 2, {"ep": 2}),
    ],
)
def test_logprobs_and_the_gradient_of_a_loss_over_them_match_transformers(tmp_path, ranks, family, world_size, layout):
    reference = save_layers_for(layout, tmp_path, family)
    picked = [reference(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] for ids in BATCHES]
    expected_loss = sum(coupling_loss(each, None) for each in picked) / sum(each.numel() for each in picked)
    expected_loss.backward()
    expected = [torch.nn.functional.pad(each.detach(), (0, 1)) for each in picked]

    cfg = without_balancing(tmp_path, parallel=ParallelConfig(**layout))
    results, gradients = ranks.run(world_size, logprobs_and_gradient_chunks, cfg), {}
    for _, own, logprobs, losses, chunks in results:
        torch.testing.assert_close(logprobs, expected[own], atol=1e-4, rtol=0)
        assert losses == pytest.approx([expected_loss.item()] * 2, rel=1e-5)
        for chunk in chunks:  # both ends of a pipeline have a part of a tied embedding's gradient
            gradients.setdefault(chunk.name, torch.zeros(chunk.shape))[chunk.region] += chunk.values
    torch.testing.assert_close(
        under_their_names(gradients, results[0][0]),
        one_tensor_an_expert({name: parameter.grad for name, parameter in reference.named_parameters()}),
        atol=1e-4,
        rtol=1e-3,
    )


def test_logprobs_take_under_a_tenth_of_the_memory_of_fp32_logits():
    vocab, tokens = 248_320, 512
    model = PackedModel(tiny_model(num_layers=1, vocab_size=vocab), OPTIM)
    batches = [torch.randint(vocab, (1, tokens), generator=torch.Generator().manual_seed(0))]
    with tensor_memory(torch.device("cpu")) as memory:
        model.logprobs(batches)
        model.forward_backward(batches, logprob_loss_fn=coupling_loss)
    assert 0 < memory.peak < 0.1 * tokens * vocab * 4


def test_a_pass_takes_one_loss():
    with pytest.raises(ConfigError, match="both given"):
        PackedModel(tiny_model()).evaluate(BATCHES, loss_fn=coupling_loss, logprob_loss_fn=coupling_loss)
