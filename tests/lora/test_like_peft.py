"""Whatever peft saves means to us what it means to peft."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from megatron_pp import LoRAConfig, PackedModel, cli
from tests.helpers import OPTIM, error_of, tiny_model, weights_of
from tests.lora.test_adapter_files import IDS, WEIGHTS, assert_same_logits, save_peft_adapter
from tests.references import load_reference, save_reference

TIED = "llama-tied-llama3-rope"
OURS = {"embed_tokens": "embedding.weight", "lm_head": "head.weight"}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(
    ("family", "settings", "saves_embeddings"),
    [
        ("llama", {}, True),
        ("llama", {"modules_to_save": ["lm_head"]}, True),
        (TIED, {}, True),
        (TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        (TIED, {"modules_to_save": ["lm_head"]}, False),
        (TIED, {"modules_to_save": ["embed_tokens"]}, False),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
    ],
)
def test_saved_embeddings_load_train_and_are_saved_again_as_in_peft(tmp_path, family, settings, saves_embeddings):
    def in_peft(name):
        return peft.PeftModel.from_pretrained(load_reference(tmp_path / "base"), tmp_path / name, is_trainable=True)

    made, cfg = save_peft_adapter(tmp_path, family, target_modules=["q_proj"], **settings)
    for weight in made.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    made.save_pretrained(tmp_path / "adapter", save_embedding_layers=saves_embeddings)
    cfg.lora.save_dtype = "float32"
    theirs, ours = in_peft("adapter"), PackedModel(cfg, OPTIM)
    assert_same_logits(theirs, ours)

    before = weights_of(ours)
    ours.forward_backward([IDS])
    ours.optimizer_step()
    moved = {name for name, weight in weights_of(ours).items() if not torch.equal(weight, before[name])}
    trained = [name for name, weight in theirs.named_parameters() if weight.requires_grad]
    assert moved & {*OURS.values()} == {OURS[module] for module in OURS if any(module in name for name in trained)}

    ours.save_adapter(tmp_path / "again")
    ours.save_checkpoint(tmp_path / "checkpoint")
    cli.main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "merged")])
    for reference in (in_peft("again"), load_reference(tmp_path / "merged")):
        assert_same_logits(reference, ours)
    assert [name for name, weight in in_peft("again").named_parameters() if weight.requires_grad] == trained


def test_an_adapter_brings_the_tokens_that_were_added_to_its_base(tmp_path):
    save_reference(tmp_path / "base")
    (base := load_reference(tmp_path / "base")).resize_token_embeddings(67, mean_resizing=False)
    theirs = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    lora = LoRAConfig(adapter=str(tmp_path / "adapter"))
    assert_same_logits(theirs, PackedModel(tiny_model(pretrained=str(tmp_path / "base"), lora=lora)))


def test_frozen_modules_are_saved_and_not_trained(tmp_path):
    model = PackedModel(tiny_model(lora=LoRAConfig(frozen_modules=["lm_head"])), OPTIM)
    assert not dict(model.named_parameters())["head.weight"].requires_grad
    model.save_adapter(tmp_path / "adapter")
    assert "base_model.model.lm_head.weight" in load_file(tmp_path / "adapter" / WEIGHTS)


def test_an_adapter_that_we_cannot_hold_is_not_blamed_on_its_base(tmp_path):
    _, cfg = save_peft_adapter(tmp_path, "llama", target_modules=["q_proj", "lm_head"])
    assert "an adapter on lm_head, which is not supported" in error_of(PackedModel, cfg)
