"""config.json both ways, and the keys of `model_cfg` that describe the newer families."""

import json
import logging
from dataclasses import replace

import pytest
import torch
import transformers

from megatron_pp import (
    LatentAttentionConfig,
    LinearAttentionConfig,
    LoRAConfig,
    MoEConfig,
    MTPConfig,
    PackedModel,
    RopeScalingConfig,
    cli,
    load_recipe,
)
from megatron_pp.checkpoint.huggingface.exported_tensors import exported_tensors
from megatron_pp.experiment.model import resolve_model
from megatron_pp.families.registry import architecture_of, settings_of
from megatron_pp.outline import Outline
from tests.checkpoint.test_huggingface import assert_export_gives_our_logits, edit_config
from tests.families.published import ELEMENTS_IN_FILES, PARAMETERS, PUBLISHED
from tests.helpers import error_of, random_batch, run, tiny_experiment, tiny_model
from tests.references import BEYOND_LLAMA, load_reference, save_reference

IDS = random_batch(0, length=40)["input_ids"]
SHORT = "global_batch_size=2", "eval_interval=0"


def resolved(folder, config, **more):
    (folder / "config.json").write_text(json.dumps(config))
    return resolve_model(tiny_model(pretrained=str(folder), **more))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_published_parameter_count(tmp_path, name):
    outline = Outline(resolved(tmp_path, PUBLISHED[name]))
    assert outline.count(outline.shapes) == PARAMETERS[name]


@pytest.mark.parametrize("name", ELEMENTS_IN_FILES)
def test_an_export_with_mtp_has_as_many_elements_as_the_published_folder(tmp_path, name):
    outline = Outline(resolved(tmp_path, PUBLISHED[name], mtp=MTPConfig()))
    assert sum(each.bytes for each in exported_tensors(outline, torch.float32)) == 4 * ELEMENTS_IN_FILES[name]


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("qwen3_5_35b_a3b", "Qwen/Qwen3.5-35B-A3B"),
        ("gpt_oss_120b", "openai/gpt-oss-120b"),
        ("deepseek_v3", "deepseek-ai/DeepSeek-V3"),
    ],
)
def test_a_full_size_recipe_is_the_published_model_before_its_context_was_stretched(tmp_path, recipe, name):
    ours, theirs = resolve_model(load_recipe(recipe).model_cfg), resolved(tmp_path, PUBLISHED[name])
    unused = {"ffn_hidden_size": ours.ffn_hidden_size} if not theirs.moe.num_dense_layers else {}
    assert architecture_of(ours) == architecture_of(replace(theirs, rope_scaling=None, **unused))


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in BEYOND_LLAMA.values()}))
def test_fields_that_are_left_out_mean_what_they_mean_to_transformers(kind):
    heads = 128 if kind == "deepseek_v3" else 16
    stated = {"num_hidden_layers": 7, "hidden_size": 256, "intermediate_size": 8, "num_attention_heads": heads}
    stated["vocab_size"] = 9
    spelled_out = transformers.AutoConfig.for_model(kind, **stated).to_dict()
    short, full = (tiny_model(**settings_of(c)).resolved() for c in (stated | {"model_type": kind}, spelled_out))
    assert short == full


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "finetuned": True}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.5}, "max_position_embeddings": 48},
        {"rope_scaling": {"rope_type": "yarn", "factor": 3.0}, "original_max_position_embeddings": 24},
        {"rope_parameters": {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 200}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.4, "beta_fast": 3.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_slow": 2.0, "mscale": 0.5}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 9.0, "mscale": 0.7, "mscale_all_dim": 1.6, "beta_fast": 0}},
    ],
)
def test_yarn_in_each_spelling_gives_the_logits_of_transformers(tmp_path, fields):
    plain = save_reference(tmp_path, changes={"num_hidden_layers": 1, "max_position_embeddings": 600})(IDS).logits
    edit_config(tmp_path, **{"rope_parameters": None, "rope_theta": 70.0} | fields)
    model = PackedModel(tiny_model(pretrained=str(tmp_path)))
    torch.testing.assert_close(model.forward([IDS])[0], load_reference(tmp_path)(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(model.forward([IDS])[0], plain, atol=1e-2)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen/Qwen3.5-27B", {"attn_output_gate": False}),
        ("Qwen/Qwen3.5-27B", {"attention_bias": True}),
        ("Qwen/Qwen3.5-27B", {"hidden_act": "gelu"}),
        ("Qwen/Qwen3.5-27B", {"layer_types": ["sliding_attention"] * 64}),
        ("Qwen/Qwen3.5-35B-A3B", {"norm_topk_prob": False}),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", {"decoder_sparse_step": 2}),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", {"mlp_only_layers": [3]}),
        ("openai/gpt-oss-120b", {"swiglu_alpha": 1.0}),
        ("openai/gpt-oss-120b", {"attention_bias": False}),
        ("openai/gpt-oss-120b", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("deepseek-ai/DeepSeek-V3", {"scoring_func": "softmax"}),
        ("deepseek-ai/DeepSeek-V3", {"topk_method": "greedy"}),
        ("deepseek-ai/DeepSeek-V3", {"moe_layer_freq": 2}),
        ("deepseek-ai/DeepSeek-V3", {"num_key_value_heads": 8}),
        ("deepseek-ai/DeepSeek-V3", {"quantization_config": {"quant_method": "mxfp4"}}),
        ("deepseek-ai/DeepSeek-V3", {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}),
        ("zai-org/GLM-4.5-Air", {"attention_dropout": 0.1}),
        ("google/gemma-3-27b-it", {"final_logit_softcapping": 30.0}),
        ("google/gemma-3-27b-it", {"attn_logit_softcapping": 50.0}),
        ("google/gemma-3-27b-it", {"use_bidirectional_attention": True}),
        ("google/gemma-3-27b-it", {"hidden_activation": "gelu"}),
        ("allenai/OLMo-2-1124-7B", {"attention_bias": True}),
        ("allenai/Olmo-3-1025-7B", {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}}),
        ("allenai/Olmo-3-1025-7B", {"rope_parameters": {"rope_type": "linear", "factor": 2}}),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(tmp_path, name, changes):
    config = PUBLISHED[name]
    config = config | ({"text_config": config["text_config"] | changes} if "text_config" in config else changes)
    message = error_of(resolved, tmp_path, config)
    assert next(iter(changes)) in message and "is not supported" in message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_types": ["sliding_attention"]}, "needs sliding_window"),
        ({"layer_types": []}, "layer_types is empty"),
        ({"layer_types": ["full_attention"], "sliding_window": 4}, "sliding_window acts on sliding_attention layers"),
        ({"sliding_rope_theta": 10.0}, "sliding_rope_theta acts on sliding_attention layers"),
        ({"linear_attention": LinearAttentionConfig()}, "linear_attention acts on linear_attention layers"),
        (
            {"family": "qwen3_5", "linear_attention": LinearAttentionConfig(num_key_heads=3, num_value_heads=4)},
            "num_key_heads=3 does not divide",
        ),
        ({"rotary_fraction": 0.01}, "leaves none of head_dim=8"),
        ({"latent_attention": LatentAttentionConfig()}, "rotary_head_dim=64 must be even and below head_dim=8"),
        ({"latent_attention": LatentAttentionConfig(rotary_head_dim=4)}, "no use for num_query_groups=2"),
        ({"rope_scaling": RopeScalingConfig(beta_fast=8)}, "kind=llama3 uses only"),
        ({"rope_scaling": RopeScalingConfig(kind="yarn"), "rope_theta": 1}, "raise model_cfg.rope_theta above 1"),
        ({"moe": MoEConfig(num_groups=3)}, "num_groups=3 does not cut num_experts=8"),
        ({"moe": MoEConfig(num_groups=4, top_k=3)}, "top_groups=1 does not fit top_k=3"),
        ({"moe": MoEConfig(shared_ffn_hidden_size=8)}, "needs shared experts"),
        ({"family": "glm4_moe"}, "family=glm4_moe needs experts"),
        ({"family": "qwen3_next", "moe": MoEConfig(num_shared_experts=2)}, "has moe.num_shared_experts=1, not 2"),
        ({"mtp": MTPConfig(), "lora": LoRAConfig()}, "layers that an adapter cannot hold"),
        ({"mtp": MTPConfig(), "value_head": True}, "no head for model_cfg.mtp"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused(settings, message):
    assert message in error_of(resolve_model, tiny_model(**settings))


SIGMOID = "moe={score_function: sigmoid, ffn_hidden_size: 20, %s}"


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ([SIGMOID % "num_shared_experts: 2, num_dense_layers: 1, bias_update_rate: 0.1", "qk_norm=true"], "glm4_moe"),
        ([SIGMOID % "normalize_top_k: false", "qkv_bias=true"], "glm4_moe"),
        (["layer_types=[sliding_attention,full_attention]", "sliding_window=3", "qk_norm=true"], "qwen3"),
        (["latent_attention={rotary_head_dim: 4, query_rank: 6}", "num_query_groups=4"], "deepseek_v3"),
        (["family=gpt_oss", "moe.num_experts=4", "sliding_window=3"], "gpt_oss"),
        (["family=gemma3", "sliding_window=3", "mtp=true"], "gemma3_text"),
        (["family=olmo3", "sliding_window=3", "rope_scaling={kind: yarn, original_length: 8}"], "olmo3"),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_a_model_from_scratch_is_exported_to_the_family_that_holds_it(tmp_path, dataset, settings, kind):
    overrides = [f"model_cfg.{setting}" for setting in settings]
    run(tiny_experiment(dataset, tmp_path / "run", *SHORT, "trainer_cfg.train_iters=2", *overrides))
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--allow-wrong-serving"])
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == kind
    assert_export_gives_our_logits(tmp_path / "run", tmp_path / "out", IDS)
    again = PackedModel(tiny_model(pretrained=str(tmp_path / "out"))).forward([IDS])[0]
    torch.testing.assert_close(again, load_reference(tmp_path / "out")(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "setting",
    [
        "moe.num_shared_experts=1",
        "moe.bias_update_rate=0.1",
        "moe.num_dense_layers=1",
        "moe.swiglu_limit=2.0",
        "rotary_fraction=0.5",
        "attention_scalar=3",
    ],
)
def test_a_model_that_no_family_holds_trains_after_a_warning_and_is_not_exported(
    tmp_path, dataset, capsys, caplog, setting
):
    with caplog.at_level(logging.WARNING):
        assert run(tiny_experiment(dataset, tmp_path / "run", *SHORT, f"model_cfg.{setting}", "train_iters=1"))
    key = setting.partition("=")[0]
    assert key in caplog.text and "cannot be exported" in caplog.text
    with pytest.raises(SystemExit):
        cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out")])
    assert key in capsys.readouterr().err and not list(tmp_path.glob("out*"))
