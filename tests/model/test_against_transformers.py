import pytest
import torch

from megatron_pp import OptimConfig, PackedModel
from megatron_pp.families.mixtral import Mixtral
from megatron_pp.outline import Outline
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, under_their_names, weights_of
from tests.model.pretrained import without_balancing
from tests.references import BEYOND_LLAMA, FAMILIES, one_tensor_an_expert, save_reference

UNFUSED = [(name, False) for name in FAMILIES if name not in BEYOND_LLAMA or name == "gemma3"]


@pytest.mark.parametrize(("family", "fused_loss"), [*((name, True) for name in FAMILIES), *UNFUSED])
def test_logits_loss_and_gradients_of_packed_documents_match_each_alone(tmp_path, family, fused_loss):
    reference = save_reference(tmp_path, family)
    ids, lengths = random_batch(0, rows=4, length=140)["input_ids"], [67, 73]  # more than one chunk of the loss
    documents = ids.split(lengths, dim=1)
    alone = [reference(document, use_cache=False).logits for document in documents]
    losses = [
        torch.nn.functional.cross_entropy(logits[:, :-1].mT, document[:, 1:], reduction="none")
        for logits, document in zip(alone, documents, strict=True)
    ]
    (loss := torch.cat(losses, dim=1).mean()).backward()

    batch = {"input_ids": ids, "document_ids": torch.repeat_interleave(torch.tensor(lengths)).expand_as(ids)}
    model = PackedModel(without_balancing(tmp_path, fused_loss=fused_loss), OPTIM)
    logits, expected_logits = model.forward([batch])[0], torch.cat(alone, dim=1)
    has_delta_rule = bool(model.model_cfg.linear_attention)
    # Through the delta rule, rounding to fp32 moves a few logits by up to 4e-4, in transformers as well as here.
    torch.testing.assert_close(logits, expected_logits, atol=1e-3 if has_delta_rule else 1e-4, rtol=0)
    assert (logits - expected_logits).square().mean().sqrt() < 2e-5
    assert model.forward_backward([batch]).loss == pytest.approx(loss.item(), rel=1e-5)
    ours = under_their_names(gradients_of(model), model.model_cfg)
    theirs = one_tensor_an_expert({name: parameter.grad for name, parameter in reference.named_parameters()})
    assert set(map(Mixtral().loaded_name, ours)) == theirs.keys()
    for name, found in ours.items():
        expected = theirs[Mixtral().loaded_name(name)]
        # Through the delta rule, both sides' fp32 gradients miss those in fp64 by up to 7e-4 of the largest value.
        rounding = 1e-3 * expected.abs().max().item() * has_delta_rule
        torch.testing.assert_close(found, expected, atol=1e-5 + rounding, rtol=1e-4, msg=f"{name}: {{}}".format)
    outline = Outline(model.model_cfg)
    assert outline.count(outline.shapes) == reference.num_parameters()


@pytest.mark.parametrize("family", ["qwen3", "mistral-window"])
def test_a_pack_equals_its_documents_run_one_by_one(tmp_path, family):
    reference = save_reference(tmp_path, family)
    lengths = [3, 1, 130, 7, 20]
    ids = random_batch(1, rows=1, length=sum(lengths))["input_ids"]
    documents = torch.repeat_interleave(torch.tensor(lengths))[None]
    expected = torch.cat([reference(part).logits for part in ids.split(lengths, dim=1)], dim=1)
    model = PackedModel(tiny_model(pretrained=str(tmp_path)))
    (found,) = model.forward([{"input_ids": ids, "document_ids": documents}])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("clip", [0.5, None])
def test_updates_match_torch_adamw_on_transformers(tmp_path, clip):
    reference = save_reference(tmp_path, "llama-tied-llama3-rope")
    matrices, vectors = ([p for p in reference.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.7, 0.8), eps=1e-3)
    optim_cfg = OptimConfig(lr=0.01, adam_beta1=0.7, adam_beta2=0.8, adam_eps=1e-3, weight_decay=0.3, clip_grad=clip)
    model = PackedModel(tiny_model(pretrained=str(tmp_path)), optim_cfg)
    for step in range(4):
        ids = random_batch(step, rows=4)["input_ids"]
        reference(ids, labels=ids).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        model.forward_backward(ids.split(2))
        assert model.optimizer_step().grad_norm == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.5
    expected = dict(reference.named_parameters())
    torch.testing.assert_close(under_their_names(weights_of(model), model.model_cfg), expected, atol=2e-5, rtol=1e-4)
