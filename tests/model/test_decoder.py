import pytest
import torch
from torch import nn

from megatron_pp import Float16Module, PackedModel
from megatron_pp.device.accelerator import HOST
from megatron_pp.families.build import build_decoder
from megatron_pp.model.initialize import initialize
from megatron_pp.model.micro_batch import next_token_targets
from megatron_pp.model.modules.pack import Pack
from tests.helpers import OPTIM, gradients_of, logits_of, random_batch, tiny_model, weights_of


def test_changing_one_document_leaves_the_next_unchanged():
    batch = {"input_ids": torch.arange(16)[None], "document_ids": torch.tensor([[0] * 6 + [1] * 10])}
    changed = batch | {"input_ids": torch.cat([torch.full((1, 6), 40), batch["input_ids"][:, 6:]], dim=1)}
    before, after = logits_of(tiny_model(), batch), logits_of(tiny_model(), changed)
    assert torch.equal(before[:, 6:], after[:, 6:])
    assert not torch.allclose(before[:, :6], after[:, :6])


def test_positions_restart_and_no_target_crosses_a_boundary():
    documents = torch.tensor([[0, 0, 0, 1, 2, 2, -1, -1]])
    assert Pack.of(documents, HOST).positions.tolist() == [[0, 1, 2, 0, 0, 1, 0, 1]]
    assert next_token_targets(torch.arange(8)[None], documents).tolist() == [[1, 2, -100, -100, 5, -100, -100, -100]]


def test_rotary_angles_stay_exact_at_large_positions_in_bf16():
    # Attention depends only on distances, so moving a document far out must change nothing but rounding.
    cfg, ids = tiny_model(params_dtype="bfloat16", init_std=0.25), random_batch(0)["input_ids"]
    positions = torch.arange(16).expand(2, 16)
    near = logits_of(cfg, {"input_ids": ids, "position_ids": positions})
    far = logits_of(cfg, {"input_ids": ids, "position_ids": positions + 3000})
    blurred = logits_of(cfg, {"input_ids": ids, "position_ids": (positions + 3000).bfloat16().long()})
    assert (far - near).abs().mean() < (blurred - near).abs().mean() / 10


@pytest.mark.parametrize("fused", [True, False])
def test_the_plain_decoder_under_autograd_gives_the_packed_gradients(fused):
    cfg, batch = tiny_model(tie_embeddings=True, qk_norm=True, qkv_bias=True), random_batch(0)
    plain = build_decoder(cfg)
    initialize(plain, cfg, seed=7)
    targets, pack = next_token_targets(**batch), Pack.of(batch["document_ids"], HOST)
    if fused:
        plain(batch["input_ids"], pack, (targets, 1 / (targets >= 0).sum())).backward()
    else:
        nn.functional.cross_entropy(plain(batch["input_ids"], pack).flatten(0, 1), targets.flatten()).backward()
    packed = PackedModel(cfg, OPTIM, seed=7)
    packed.forward_backward([batch])
    torch.testing.assert_close(gradients_of(packed), {name: p.grad for name, p in plain.named_parameters()})


def test_initial_weights_follow_the_seed_the_name_and_init_std():
    weights = weights_of(PackedModel(tiny_model(init_std=0.5, qkv_bias=True)))
    assert weights["embedding.weight"].std() == pytest.approx(0.5, rel=0.1)
    assert weights["layers.0.mlp.down.weight"].std() == pytest.approx(0.5 / 8**0.5, rel=0.1)
    assert (weights["final_norm.weight"] == 1).all() and (weights["layers.0.attention.qkv.bias"] == 0).all()
    assert not torch.equal(weights["layers.0.mlp.down.weight"], weights["layers.1.mlp.down.weight"])
    reseeded = weights_of(PackedModel(tiny_model(init_std=0.5), seed=1))
    assert not torch.equal(weights["embedding.weight"], reseeded["embedding.weight"])


def test_dropout_applies_in_training_only_with_a_new_mask_each_pass():
    batch, model = [random_batch(0)], PackedModel(tiny_model(hidden_dropout=0.3), OPTIM)
    undropped = PackedModel(tiny_model(), OPTIM).forward_backward(batch).loss
    assert model.evaluate(batch).loss == undropped
    assert len({undropped, model.forward_backward(batch).loss, model.forward_backward(batch).loss}) == 3


@pytest.mark.parametrize(("fp32_output", "expected"), [(True, torch.float32), (False, torch.bfloat16)])
def test_float16_module_wraps_any_module(fp32_output, expected):
    module = nn.Linear(4, 4)
    module.register_buffer("angles", torch.ones(2))
    assert Float16Module(module, torch.bfloat16, fp32_output)(torch.ones(1, 4)).dtype == expected
    assert (module.weight.dtype, module.angles.dtype) == (torch.bfloat16, torch.float32)
