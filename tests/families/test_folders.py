"""Folders as the newer families publish them: quantized, multimodal, or with their experts stacked."""

import logging

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megatron_pp import LoRAConfig, PackedModel, ParallelConfig, cli
from tests.checkpoint.test_huggingface import edit_config
from tests.helpers import error_of, random_batch, tiny_model, wake_adapters, weights_of
from tests.references import FAMILIES, load_reference, moved_off_its_start, reference_fields, save_reference

IDS = random_batch(0)["input_ids"]
WEIGHTS = "model.safetensors"


def weights_of_import(folder, **parallel):
    return dict(
        PackedModel(tiny_model(pretrained=str(folder), parallel=ParallelConfig(**parallel))).huggingface_weights()
    )


def assert_imports_as(folder, expected, ranks):
    """Under tensor and data parallelism, a rank's shard starts and ends inside blocks."""
    torch.testing.assert_close(ranks.run(4, weights_of_sharded_import, folder)[0], expected, atol=0, rtol=0)


def weights_of_sharded_import(folder):
    return weights_of_import(folder, tp=2)


def test_block_scaled_fp8_is_dequantized_also_where_the_last_block_is_short(tmp_path, ranks):
    save_reference(tmp_path, "deepseek-v3")
    stored, expected, (rows, columns) = load_file(tmp_path / WEIGHTS), load_file(tmp_path / WEIGHTS), (8, 5)
    for name in [name for name in stored if "_proj" in name]:
        stored[name] = (100 * stored[name]).to(torch.float8_e4m3fn)
        scales = stored[f"{name}_scale_inv"] = torch.rand(
            -(-len(stored[name]) // rows), -(-stored[name].shape[1] // columns)
        )
        spread = torch.kron(scales, torch.ones(rows, columns))
        expected[name] = stored[name].float() * spread[: len(stored[name]), : stored[name].shape[1]]
    save_file(stored, tmp_path / WEIGHTS)
    assert "unexpected tensor" in error_of(weights_of_import, tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [rows, columns]})
    assert_imports_as(tmp_path, expected, ranks)

    del stored["model.layers.0.mlp.up_proj.weight_scale_inv"]
    save_file(stored, tmp_path / WEIGHTS)
    assert "up_proj.weight is F8_E4M3" in error_of(weights_of_import, tmp_path)


def test_mxfp4_experts_are_dequantized_as_transformers_does(tmp_path, ranks):
    save_reference(tmp_path, "gpt-oss", changes={"intermediate_size": 64})
    stored, expected = load_file(tmp_path / WEIGHTS), load_file(tmp_path / WEIGHTS)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(118, 130, blocks.shape[:-1], dtype=torch.uint8)
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, tmp_path / WEIGHTS)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_imports_as(tmp_path, expected, ranks)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "mixtral"])
def test_stacked_experts_are_read_as_single_ones_are(tmp_path, family):
    save_reference(tmp_path / "apart", family)
    save_reference(tmp_path / "stacked", family, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "stacked" / WEIGHTS))
    apart, stacked = (weights_of(PackedModel(tiny_model(pretrained=str(tmp_path / it)))) for it in ("apart", "stacked"))
    torch.testing.assert_close(stacked, apart, atol=0, rtol=0)


VISION = {"hidden_size": 8, "intermediate_size": 8}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
GEMMA_VISION = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


@pytest.mark.parametrize(
    ("family", "fields", "left_out"),
    [
        ("qwen3.5", {"vision_config": QWEN_VISION, "tie_word_embeddings": True}, "visual"),
        ("qwen3.5-moe", {"vision_config": QWEN_VISION}, "visual"),
        ("gemma3", {"vision_config": GEMMA_VISION, "mm_tokens_per_image": 4}, "multi_modal_projector and vision_tower"),
    ],
)
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_a_multimodal_folder_gives_its_text_model_and_adapters_that_peft_loads(
    tmp_path, caplog, family, fields, left_out
):
    kind, base = FAMILIES[family][0].removesuffix("_text"), tmp_path / "base"
    config = transformers.AutoConfig.for_model(kind, text_config=reference_fields(family), **fields)
    multimodal = moved_off_its_start(transformers.AutoModelForImageTextToText.from_config(config))
    multimodal.save_pretrained(base)
    with caplog.at_level(logging.INFO, "megatron_pp"):
        ours = PackedModel(tiny_model(pretrained=str(base), lora=LoRAConfig(rank=2, save_dtype="float32")))
    assert f"its text model is taken, and {left_out} (" in caplog.text
    torch.testing.assert_close(ours.forward([IDS])[0], multimodal(IDS).logits, atol=1e-4, rtol=1e-4)

    wake_adapters(ours).save_adapter(tmp_path / "ours")
    ours.save_checkpoint(tmp_path / "saved")
    cli.main(["export", str(tmp_path / "saved"), str(tmp_path / "text"), "--text-only"])
    text = load_reference(tmp_path / "text")
    torch.testing.assert_close(ours.forward([IDS])[0], text(IDS).logits, atol=1e-4, rtol=1e-4)
    assert (text.config.max_position_embeddings, text.config.eos_token_id) == (
        config.text_config.max_position_embeddings,
        config.text_config.eos_token_id,
    )
    theirs = peft.PeftModel.from_pretrained(type(multimodal).from_pretrained(base), tmp_path / "ours")
    torch.testing.assert_close(ours.forward([IDS])[0], theirs(IDS).logits, atol=1e-4, rtol=1e-4)

    lora = peft.LoraConfig(target_modules=r".*language_model.*\.q_proj", init_lora_weights=False)
    (theirs := peft.get_peft_model(multimodal, lora)).save_pretrained(tmp_path / "theirs")
    ours = PackedModel(tiny_model(pretrained=str(base), lora=LoRAConfig(adapter=str(tmp_path / "theirs"))))
    torch.testing.assert_close(ours.forward([IDS])[0], theirs(IDS).logits, atol=1e-4, rtol=1e-4)
