"""What vLLM and SGLang need of config.json. The values here are those that benchmarks/check_servers.py shows."""

import pytest
import torch
import transformers

from megatron_pp import PackedModel, cli, load_recipe
from megatron_pp.checkpoint.search import find_checkpoint
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.families.registry import config_for
from megatron_pp.families.serving import serving_faults
from tests.families.models import model_of
from tests.families.published import PUBLISHED
from tests.helpers import ROOT, random_batch, tiny_experiment
from tests.references import load_reference

EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 20}"
YARN = "kind: yarn, factor: 4, original_length: 64"
BOTH = ("vLLM", "SGLang")


def from_scratch(family, *settings):
    needed = [EXPERTS] if family.endswith(("moe", "next", "mixtral", "oss", "v3")) else []
    if family == "deepseek_v3":
        needed += ["num_query_groups=4", "head_dim=96"]
    overrides = (f"model_cfg.{setting}" for setting in (f"family={family}", *needed, *settings))
    return resolve_model(tiny_experiment("unread", "unwritten", *overrides).model_cfg)


@pytest.mark.parametrize(
    ("family", "published", "fields"),
    [
        ("deepseek_v3", "deepseek-ai/DeepSeek-V3", ["topk_method", "scoring_func", "moe_layer_freq"]),
        ("qwen3_5", "Qwen/Qwen3.5-27B", ["full_attention_interval", "mamba_ssm_dtype"]),
        ("qwen3_5_moe", "Qwen/Qwen3.5-27B", ["full_attention_interval", "mamba_ssm_dtype"]),
        ("qwen3_next", "Qwen/Qwen3.5-27B", ["full_attention_interval", "mamba_ssm_dtype"]),
    ],
)
def test_a_model_from_scratch_has_the_fields_that_only_servers_read(family, published, fields):
    ours, theirs = config_for(from_scratch(family)), PUBLISHED[published].get("text_config", PUBLISHED[published])
    assert [ours.get(field) for field in fields] == [theirs[field] for field in fields]


@pytest.mark.parametrize(
    "pattern",
    ["linear_attention,full_attention", "linear_attention,linear_attention,full_attention", "linear_attention"],
)
def test_the_interval_alone_gives_the_layers(pattern):
    config = config_for(from_scratch("qwen3_next", f"layer_types=[{pattern}]"))
    layers = config.pop("layer_types")
    assert transformers.AutoConfig.for_model(**config).layer_types == layers


def test_qwen3_5_states_its_rotary_type_as_sglang_needs_and_qwen3_next_does_not():
    expected = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25}
    assert config_for(from_scratch("qwen3_5", "rope_theta=300"))["rope_parameters"] == expected
    assert "rope_parameters" not in config_for(from_scratch("qwen3_next", f"rope_scaling={{{YARN}}}"))


def test_an_unscaled_gpt_oss_has_the_yarn_fields_that_vllm_needs_and_keeps_its_logits(tmp_path):
    model, ids = PackedModel(from_scratch("gpt_oss")), random_batch(0)["input_ids"]
    model.save_checkpoint(tmp_path / "run")
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    theirs = load_reference(tmp_path / "export")
    assert {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow"} <= {*theirs.config.rope_parameters}
    torch.testing.assert_close(theirs(ids).logits, model.forward([ids])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "setting", "key", "servers"),
    [
        ("llama", f"rope_scaling={{{YARN}, attention_factor: 1.5}}", "rope_scaling.attention_factor", ["SGLang"]),
        ("llama", f"rope_scaling={{{YARN}, attention_factor: 1.13863}}", None, []),  # 1 + 0.1 ln 4
        ("mistral", "sliding_window=5", "sliding_window", ["SGLang"]),
        ("mixtral", "head_dim=16", "head_dim", ["SGLang"]),
        ("mixtral", "rope_scaling={kind: linear}", "rope_scaling", ["SGLang"]),
        ("qwen3", "tie_embeddings=true", None, []),
        ("qwen3_moe", "tie_embeddings=true", "tie_embeddings", ["SGLang"]),
        ("qwen3_moe", "moe.num_dense_layers=1", "moe.num_dense_layers", ["SGLang"]),
        ("qwen3_5", "layer_types=[full_attention,linear_attention]", "layer_types", ["SGLang"]),
        ("qwen3_5", "layer_types=[linear_attention,full_attention]", None, []),
        ("qwen3_next", "tie_embeddings=true", "tie_embeddings", BOTH),
        ("gpt_oss", "layer_types=[full_attention,sliding_attention]", "layer_types", ["vLLM"]),
        ("gpt_oss", "layer_types=[full_attention]", None, []),
        ("gpt_oss", "layer_types=[sliding_attention]", None, []),
        ("gpt_oss", "moe.swiglu_limit=3", "moe.swiglu_limit", ["vLLM"]),
        ("gpt_oss", "norm_eps=1e-6", "norm_eps", ["vLLM"]),
        ("gpt_oss", "rope_scaling={kind: linear}", "rope_scaling.kind", ["vLLM"]),
        ("deepseek_v3", "latent_attention={interleaved_rotary: false}", "latent_attention.interleaved", ["vLLM"]),
        ("deepseek_v3", f"rope_scaling={{{YARN}, truncate: false}}", "rope_scaling.truncate", BOTH),
        ("deepseek_v3", f"rope_scaling={{{YARN}, mscale_all_dim: 1}}", "rope_scaling", BOTH),
        ("deepseek_v3", f"rope_scaling={{{YARN}, mscale: 1, mscale_all_dim: 1}}", None, []),
        ("deepseek_v3", "moe.num_shared_experts=0", "moe.num_shared_experts", ["SGLang"]),
        ("glm4_moe", "tie_embeddings=true", "tie_embeddings", BOTH),
        ("gemma3", "tie_embeddings=false", "tie_embeddings", ["SGLang"]),
        ("olmo2", "head_dim=16", "head_dim", ["SGLang"]),
        ("olmo3", "sliding_rope_theta=50", "sliding_rope_theta", ["SGLang"]),
    ],
)
def test_a_setting_that_a_server_gets_wrong_is_named_with_the_server(family, setting, key, servers):
    assert serving_faults(from_scratch(family)) == []
    faults = serving_faults(from_scratch(family, setting))
    assert sorted(fault.split()[0] for fault in faults) == sorted(servers)
    assert all(f"model_cfg.{key}" in fault for fault in faults)


def test_a_fault_of_the_base_is_left_out_unless_the_run_changed_the_setting():
    base = config_for(from_scratch("mistral", "sliding_window=5"))
    assert serving_faults(from_scratch("mistral", "sliding_window=5"), base) == []
    assert len(serving_faults(from_scratch("mistral", "sliding_window=7"), base)) == 1


def test_no_recipe_from_scratch_has_a_fault():
    models = {path.stem: load_recipe(str(path)).model_cfg for path in sorted((ROOT / "recipes").glob("*.py"))}
    faults = {name: serving_faults(resolve_model(cfg)) for name, cfg in models.items() if not cfg.pretrained}
    assert len(faults) > 10 and not any(faults.values()), faults


def test_gemma3_ties_its_head_by_default_and_a_checkpoint_keeps_its_own(tmp_path):
    assert from_scratch("gemma3").tie_embeddings and not from_scratch("gemma3", "value_head=true").tie_embeddings
    PackedModel(model_of("gemma3", "model_cfg.tie_embeddings=false")).save_checkpoint(tmp_path)
    assert not resolve_model(find_checkpoint(tmp_path, Mesh.alone()).manifest.saved_model_cfg()).tie_embeddings
