"""Adapters on a multimodal base: their names, and what one from peft holds for the vision tower."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_pp import LoRAConfig, MegatronPPModelConfig, PackedModel, cli
from tests.families.test_folders import GEMMA_VISION, QWEN_VISION
from tests.helpers import OPTIM, error_of, run, tiny_experiment, tiny_model, wake_adapters
from tests.long import long_case
from tests.lora.test_adapter_files import IDS, WEIGHTS, assert_same_logits
from tests.model.pretrained import first_layers
from tests.references import FAMILIES, moved_off_its_start, reference_fields

pytestmark = pytest.mark.filterwarnings("error:.*Found (missing|unexpected) adapter keys")

TOWERS = {
    "qwen3.5": {"vision_config": QWEN_VISION, "tie_word_embeddings": True},
    "qwen3.5-moe": {"vision_config": QWEN_VISION},
    "gemma3": {"vision_config": GEMMA_VISION, "mm_tokens_per_image": 4},
}


def save_multimodal(folder, family):
    kind = FAMILIES[family][0].removesuffix("_text")
    text_config = reference_fields(family, **first_layers(family))
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, **TOWERS[family])
    moved_off_its_start(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)


def load_named_class(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder)


def under_peft(base, adapter):
    return peft.PeftModel.from_pretrained(load_named_class(base), adapter)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3.5", {"modules_to_save": ["norm", "lm_head"]}),
        ("qwen3.5-moe", {"target_modules": ["gate", "experts", "out_proj"]}),
        long_case("qwen3.5-moe", {"target_modules": ["down_proj"], "modules_to_save": ["gate"]}),
        ("gemma3", {"modules_to_save": ["embed_tokens", "q_norm"]}),
    ],
)
def test_an_adapter_acts_on_the_class_that_the_base_names_and_not_on_its_tower(tmp_path, family, settings):
    save_multimodal(base := tmp_path / "base", family)
    ours = wake_adapters(PackedModel(tiny_model(pretrained=str(base), lora=LoRAConfig(rank=2, **settings)), OPTIM))
    ours.forward_backward([IDS])
    ours.optimizer_step()
    ours.save_adapter(tmp_path / "adapter")
    assert_same_logits(theirs := under_peft(base, tmp_path / "adapter"), ours)
    wrapped = [name for name, _ in theirs.named_parameters() if ".default" in name]
    assert wrapped and all(".language_model." in name or ".lm_head." in name for name in wrapped)
    again = PackedModel(tiny_model(pretrained=str(base), lora=LoRAConfig(adapter=str(tmp_path / "adapter"))))
    assert_same_logits(theirs, again)


def test_the_text_class_refuses_the_adapter_and_takes_one_exported_for_it(tmp_path):
    save_multimodal(base := tmp_path / "base", "qwen3.5")
    ours = wake_adapters(PackedModel(tiny_model(pretrained=str(base), lora=LoRAConfig(rank=2))))
    ours.save_adapter(tmp_path / "whole")
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "whole")
    ours.save_checkpoint(tmp_path / "saved")
    cli.main(["export", str(tmp_path / "saved"), str(tmp_path / "text"), "--adapter-only", "--text-only"])
    theirs = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "text")
    assert_same_logits(theirs, ours)
    # These are also the names that earlier releases wrote.
    assert_same_logits(
        theirs, PackedModel(tiny_model(pretrained=str(base), lora=LoRAConfig(adapter=str(tmp_path / "text"))))
    )


def save_tower_adapter(tmp_path, **settings):
    save_multimodal(tmp_path / "base", "gemma3")
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj"], **settings)
    tuned = peft.get_peft_model(load_named_class(tmp_path / "base"), config)
    for name, parameter in tuned.named_parameters():
        if "modules_to_save" in name or ("lora_B" in name and "language_model" in name):
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "theirs")
    return tuned


def from_their_adapter(tmp_path, **settings):
    lora = LoRAConfig(adapter=str(tmp_path / "theirs"), **settings)
    return PackedModel(tiny_model(pretrained=str(tmp_path / "base"), lora=lora))


def tower_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if "language_model" not in name}


TRAINED_TOWER = {
    "init_lora_weights": False,
    "modules_to_save": ["multi_modal_projector"],
    "rank_pattern": {"encoder.layers.0.self_attn.q_proj": 6},
    "alpha_pattern": {"encoder.layers.0.self_attn.v_proj": 1},
}
EARLIER_NAMES = {
    "today": {},
    "with vision_model": {"vision_tower.": "vision_tower.vision_model."},
    "before 4.52": {
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
        "model.language_model.": "language_model.model.",
    },
}


@pytest.mark.parametrize("names", EARLIER_NAMES)
def test_what_an_adapter_holds_for_the_tower_goes_out_again(tmp_path, names):
    tuned = save_tower_adapter(tmp_path, **TRAINED_TOWER)
    tensors = load_file(tmp_path / "theirs" / WEIGHTS)
    for today, earlier in EARLIER_NAMES[names].items():
        tensors = {name.replace(f".{today}", f".{earlier}"): tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "theirs" / WEIGHTS)
    assert_same_logits(tuned, ours := from_their_adapter(tmp_path))

    ours.save_adapter(tmp_path / "ours")
    assert_same_logits(again := under_peft(tmp_path / "base", tmp_path / "ours"), ours)
    expected = tower_of(tuned.merge_and_unload())
    torch.testing.assert_close(tower_of(again.merge_and_unload()), expected)

    ours.save_checkpoint(tmp_path / "saved")
    cli.main(["export", str(tmp_path / "saved"), str(tmp_path / "merged")])
    torch.testing.assert_close(tower_of(load_named_class(tmp_path / "merged")), expected)


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_server_gets_no_untrained_pairs_of_the_tower_and_trained_ones_are_refused(tmp_path, server):
    save_tower_adapter(tmp_path)
    from_their_adapter(tmp_path, save_format=server).save_adapter(tmp_path / "ours")
    assert all(".language_model." in name for name in load_file(tmp_path / "ours" / WEIGHTS))
    save_tower_adapter(tmp_path, init_lora_weights=False)
    assert "of the vision tower" in error_of(lambda: from_their_adapter(tmp_path, save_format=server))


def test_the_names_and_the_tower_outlast_the_base_through_a_resume_and_init_from(tmp_path, dataset, ranks):
    expected = tower_of(save_tower_adapter(tmp_path, **TRAINED_TOWER).merge_and_unload())
    base, first, second = tmp_path / "base", tmp_path / "first", tmp_path / "second"
    common = "data_cfg.tokenizer=bytes", "trainer_cfg.train_iters=2", "trainer_cfg.global_batch_size=4"
    start = *common, f"model_cfg.pretrained={base}", f"model_cfg.lora.adapter={tmp_path / 'theirs'}"
    run(tiny_experiment(dataset, first, *start, "trainer_cfg.exit_at_iter=1"))
    base = base.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "theirs")
    run(tiny_experiment(dataset, first, *start), ranks, 2)
    child = tiny_experiment(dataset, second, *common, f"checkpoint_cfg.init_from={first}")
    child.model_cfg = MegatronPPModelConfig(lora=LoRAConfig(), compile=None, params_dtype="float32")
    run(child)
    for folder in (first, second):
        cli.main(["export", str(folder), str(folder / "exported"), "--adapter-only"])
        ours = PackedModel(tiny_model(pretrained=str(base), lora=LoRAConfig(adapter=str(folder / "exported"))))
        for adapter in ("adapters/step_2", "broadcasts/step_2", "exported"):
            assert_same_logits(theirs := under_peft(base, folder / adapter), ours)
            torch.testing.assert_close(tower_of(theirs.merge_and_unload()), expected)


def test_an_average_merges_the_tower_so_that_a_later_adapter_does_not_add_it_again(tmp_path):
    expected = tower_of(save_tower_adapter(tmp_path, **TRAINED_TOWER).merge_and_unload())
    for name in "ab":
        from_their_adapter(tmp_path).save_checkpoint(tmp_path / name)
    cli.main(["average", str(tmp_path / "a"), str(tmp_path / "b"), f"--output={tmp_path / 'mean'}"])
    cli.main(["export", str(tmp_path / "mean"), str(tmp_path / "exported")])
    later = PackedModel(tiny_model(pretrained=str(tmp_path / "base"), lora=LoRAConfig(rank=2)))
    later.load_checkpoint(tmp_path / "mean", weights_only=True)
    later.save_adapter(tmp_path / "later")
    served = under_peft(tmp_path / "exported", tmp_path / "later")
    torch.testing.assert_close(tower_of(served.merge_and_unload()), expected)
