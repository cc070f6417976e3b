"""Adapters for vLLM and SGLang, and those that older versions of peft saved on stacked experts."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_pp import LoRAConfig, PackedModel
from megatron_pp.experiment.model import resolve_model
from tests.helpers import error_of, run, tiny_experiment, tiny_model, wake_adapters
from tests.long import long_case
from tests.lora.test_adapter_files import IDS, WEIGHTS, assert_same_logits
from tests.lora.test_multimodal import load_named_class, save_multimodal
from tests.references import save_reference

MULTIMODAL = "multimodal "
MLP = ["gate_proj", "up_proj", "down_proj"]


def save_base(folder, family):
    if family.startswith(MULTIMODAL):
        save_multimodal(folder, family.removeprefix(MULTIMODAL))
    else:
        save_reference(folder, family)


def merge_single_pairs(model, folder):
    """Adds each pair of the file to the rows of a transformers model that a server applies it to."""
    config, tensors = json.loads((folder / "adapter_config.json").read_text()), load_file(folder / WEIGHTS)
    weights = model.state_dict()
    for name in [name for name in tensors if ".lora_A." in name]:
        term = tensors[name.replace("lora_A", "lora_B")] @ tensors[name] * config["lora_alpha"] / config["r"]
        module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        parent, _, word = module.replace("block_sparse_moe", "mlp").rpartition(".")
        word = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(word, word)
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)", parent):
            stack = weights[f"{found[1]}.{'down_proj' if word == 'down_proj' else 'gate_up_proj'}"][int(found[2])]
            if model.config.model_type == "gpt_oss":
                rows = {"gate_proj": stack.T[0::2], "up_proj": stack.T[1::2], "down_proj": stack.T}[word]
            else:
                rows = stack[-len(term) :] if word == "up_proj" else stack[: len(term)]
        elif word in ("in_proj_q", "in_proj_k", "in_proj_v"):
            fused = weights[f"{parent}.in_proj_qkv.weight"]
            start = {"in_proj_q": 0, "in_proj_k": len(term), "in_proj_v": len(fused) - len(term)}[word]
            rows = fused[start : start + len(term)]
        else:
            rows = weights[f"{parent}.{word}.weight"]
        rows += term
    return model


def save_for(tmp_path, server, family, targets):
    save_base(tmp_path / "base", family)
    lora = LoRAConfig(rank=2, alpha=3, target_modules=targets, save_format=server)
    ours = wake_adapters(PackedModel(tiny_model(pretrained=str(tmp_path / "base"), lora=lora)))
    ours.save_adapter(folder := tmp_path / "adapter")
    again = PackedModel(tiny_model(pretrained=str(tmp_path / "base"), lora=LoRAConfig(adapter=str(folder))))
    logits = ours.forward([IDS])[0]
    # For SGLang, in_proj_qkv is saved as three pairs. A model built from those rounds differently, by about 1e-5.
    bound = 1e-4 if server == "sglang" and "in_proj_qkv" in (targets or []) else 1e-5
    torch.testing.assert_close(again.forward([IDS])[0], logits, atol=bound, rtol=bound)
    ours.load_adapter(folder)
    torch.testing.assert_close(ours.forward([IDS])[0], logits, atol=1e-5, rtol=1e-5)
    names = (name.removesuffix(".lora_A.weight") for name in load_file(folder / WEIGHTS) if ".lora_A." in name)
    modules = {re.sub(r"\.\d+", "", name.partition(".layers.")[2].partition(".")[2]) for name in names}
    return ours, modules, json.loads((folder / "adapter_config.json").read_text())


def within(parent, *words):
    return {f"{parent}.{word}" for word in words}


QKV = within("self_attn", "q_proj", "k_proj", "v_proj")
EXPERTS = within("mlp.experts", *MLP)


@pytest.mark.parametrize(
    ("server", "family", "targets", "expected"),
    [
        (
            "vllm",
            "mixtral",
            ["w2", "gate"],
            within("block_sparse_moe", "gate", "experts.w1", "experts.w2", "experts.w3"),
        ),
        ("vllm", "qwen3.5-moe", ["experts"], EXPERTS),
        long_case("vllm", "qwen3-next", ["experts.up_proj", "in_proj_ba"], EXPERTS | {"linear_attn.in_proj_ba"}),
        ("sglang", "llama", ["v_proj", "up_proj"], QKV | within("mlp", "gate_proj", "up_proj")),
        long_case("sglang", "mixtral", ["w2"], within("block_sparse_moe.experts", "w1", "w2", "w3")),
        ("sglang", "gpt-oss", None, QKV | EXPERTS | {"self_attn.o_proj"}),
        ("sglang", "deepseek-v3", ["q_a_proj"], within("self_attn", "q_a_proj", "kv_a_proj_with_mqa")),
        (
            "sglang",
            MULTIMODAL + "qwen3.5-moe",
            ["in_proj_qkv", "experts"],
            EXPERTS | within("linear_attn", "in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"),
        ),
    ],
)
def test_a_server_gets_the_single_pairs_that_it_fuses(tmp_path, server, family, targets, expected):
    ours, modules, config = save_for(tmp_path, server, family, targets)
    assert modules == expected
    assert_same_logits(merge_single_pairs(load_named_class(tmp_path / "base"), tmp_path / "adapter"), ours)
    assert "rank_pattern" not in config
    if server == "sglang":  # it makes buffers for the last words of target_modules, and fails on one that it lacks
        words = {module.rpartition(".")[2] for module in expected}
        known = {re.sub("in_proj_.*", "in_proj_qkvz", word) for word in words} if family != "mixtral" else set(MLP)
        assert set(config["target_modules"]) == (
            known if family != "gpt-oss" else known - set(MLP[:2]) | {"gate_up_proj"}
        )


@pytest.mark.parametrize("family", ["gpt-oss", MULTIMODAL + "qwen3.5-moe"])
def test_vllm_gets_both_stacks_where_its_class_takes_them_stacked(tmp_path, family):
    ours, modules, _ = save_for(tmp_path, "vllm", family, ["experts.down_proj"])
    assert modules == {"mlp.experts", "mlp.experts.base_layer"}
    assert_same_logits(peft.PeftModel.from_pretrained(load_named_class(tmp_path / "base"), tmp_path / "adapter"), ours)


@pytest.mark.parametrize(
    ("server", "family", "lora", "model", "cause"),
    [
        ("vllm", "llama", {"modules_to_save": ["lm_head"]}, {}, "lm_head, which is saved whole"),
        ("sglang", "llama", {"modules_to_save": ["norm"]}, {}, "model.norm, which is saved whole"),
        ("sglang", "llama", {}, {"value_head": True}, "a value head"),
        ("vllm", "mixtral", {"moe_lora_mode": "perft_e"}, {}, "the bypass"),
        ("sglang", "mixtral", {"target_modules": ["gate", "o_proj"]}, {}, "target_modules=[o_proj]"),
        ("vllm", MULTIMODAL + "qwen3.5-moe", {"rank": 257}, {}, "rank 514"),
        ("sglang", MULTIMODAL + "qwen3.5", {}, {}, "adapters on in_proj_a and in_proj_b;"),
        ("sglang", "qwen3-next", {"target_modules": ["q_proj", "o_proj"]}, {}, "adapters on q_proj;"),
        ("sglang", "deepseek-v3-direct-queries", {}, {}, "kv_a_proj_with_mqa and q_proj;"),
    ],
)
def test_what_a_server_would_not_apply_is_refused_before_any_weight_is_read(
    tmp_path, server, family, lora, model, cause
):
    save_base(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    resolve_model(tiny_model(pretrained=str(tmp_path), lora=LoRAConfig(**lora), **model))
    cfg = tiny_model(pretrained=str(tmp_path), lora=LoRAConfig(save_format=server, **lora), **model)
    assert cause in error_of(resolve_model, cfg)


def test_the_text_class_of_a_model_from_scratch_decides_what_is_refused(tmp_path):
    lora = LoRAConfig(target_modules=["q_proj"], save_format="sglang")
    assert "adapters on q_proj" in error_of(PackedModel, tiny_model(family="qwen3_5", num_layers=4, lora=lora))


def test_vllm_gets_a_value_head_as_the_one_module_that_it_takes_whole(tmp_path):
    PackedModel(tiny_model(value_head=True, lora=LoRAConfig(save_format="vllm"))).save_adapter(folder := tmp_path / "a")
    assert json.loads((folder / "adapter_config.json").read_text())["modules_to_save"] == ["score"]
    assert [name for name in load_file(folder / WEIGHTS) if ".lora_" not in name] == ["base_model.model.score.weight"]


def save_as_peft_0_18(tmp_path, family, stacks, version, **changes):
    """It takes every stack as [experts, in, out], whatever that is to the model. Returns the tuned model."""
    model, tensors = save_reference(tmp_path / "base", family, changes=changes), {}
    for number, layer in enumerate(model.model.layers):
        prefix = f"base_model.model.model.layers.{number}.mlp.experts"
        for stack in reversed(stacks):
            weight = getattr(layer.mlp.experts, stack).data
            experts, first, second = weight.shape
            a, b = torch.randn(experts * 2, first) / 10, torch.randn(second, 2 * experts) / 10
            weight += 1.5 * torch.einsum("ore,eri->eio", b.view(second, 2, experts), a.view(experts, 2, first))
            tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
            prefix += ".base_layer"
    (folder := tmp_path / "adapter").mkdir()
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "peft_version": version, "r": 2, "lora_alpha": 3}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model, tiny_model(pretrained=str(tmp_path / "base"), lora=LoRAConfig(adapter=str(folder)))


@pytest.mark.parametrize(
    ("family", "stacks", "version", "changes"),
    [
        ("qwen3-moe", ["gate_up_proj"], "0.18.1", {"moe_intermediate_size": 16}),
        ("qwen3-moe", ["gate_up_proj", "down_proj"], "0.19.0", {"moe_intermediate_size": 16}),
        ("qwen3-moe", ["gate_up_proj", "down_proj"], None, {}),
        ("gpt-oss", ["down_proj"], "0.18.1", {"intermediate_size": 32}),
    ],
)
def test_stacks_of_an_older_peft_compute_what_they_were_trained_to(tmp_path, family, stacks, version, changes):
    tuned, cfg = save_as_peft_0_18(tmp_path, family, stacks, version, **changes)
    assert_same_logits(tuned, PackedModel(cfg))


def test_square_stacks_are_refused_where_the_version_does_not_tell_their_sides(tmp_path):
    _, cfg = save_as_peft_0_18(tmp_path, "gpt-oss", ["down_proj"], "0.19.0", intermediate_size=32)
    assert "peft 0.19.0" in error_of(PackedModel, cfg)


def test_broadcasts_and_adapters_follow_the_format_which_may_change_on_a_resume(tmp_path, dataset):
    settings = "model_cfg.lora.target_modules=[v_proj]", "trainer_cfg.train_iters=2"
    run(tiny_experiment(dataset, tmp_path, *settings, "trainer_cfg.exit_at_iter=1"))
    run(tiny_experiment(dataset, tmp_path, *settings, "model_cfg.lora.save_format=sglang"))
    for kind in ("adapters", "broadcasts"):
        words = [
            {name.split(".")[-3] for name in load_file(tmp_path / kind / it / WEIGHTS)} for it in ("step_1", "step_2")
        ]
        assert words == [{"v_proj"}, {"q_proj", "k_proj", "v_proj"}]
