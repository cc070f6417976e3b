import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_pp import Experiment, PackedModel, ParallelConfig, cli, lm_trainer
from megatron_pp.checkpoint.weight_files import WeightFiles
from megatron_pp.families.registry import read_config, settings_of
from tests.data.test_text import save_tokenizer
from tests.helpers import BF16, INTERLEAVED, PP2, error_of, random_batch, run, tiny_experiment, tiny_model
from tests.references import FAMILIES, load_reference, save_reference


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_export_gives_our_logits(run_dir, out_dir, ids):
    cfg = Experiment.from_yaml(run_dir / "config.yaml").model_cfg
    cfg.parallel, cfg.pretrained, cfg.params_dtype = ParallelConfig(), None, "float32"
    ours = PackedModel(cfg, init_weights=False)
    ours.load_checkpoint(run_dir)
    torch.testing.assert_close(load_reference(out_dir)(ids).logits, ours.forward([ids])[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_returns_identical_tensors_and_architecture(tmp_path, dataset, family):
    source, exported = tmp_path / "source", tmp_path / "exported"
    reference = save_reference(source, family, torch.bfloat16, max_shard_size="20KB")
    settings = BF16, f"model_cfg.pretrained={source}", "train_iters=0", "eval_interval=0"
    run(tiny_experiment(dataset, tmp_path / "run", *settings))
    cli.main(["export", str(tmp_path / "run"), str(exported), "--max-shard-size=30KB"])
    assert len(list(exported.glob("*.safetensors"))) > 1
    torch.testing.assert_close(tensors_in(exported), tensors_in(source), atol=0, rtol=0)
    ids, again = random_batch(0)["input_ids"], load_reference(exported)
    assert type(again) is type(reference)
    assert torch.equal(again(ids).logits, load_reference(source)(ids).logits)


def test_fp32_weights_survive_a_sharded_bf16_run_in_its_master_weights(tmp_path, dataset, ranks):
    save_reference(tmp_path / "source", "llama-tied-llama3-rope")
    overrides = BF16, PP2, INTERLEAVED, f"model_cfg.pretrained={tmp_path / 'source'}", "trainer_cfg.exit_at_iter=0"
    run(tiny_experiment(dataset, tmp_path / "run", *overrides), ranks, 4)
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exported"), "--dtype=fp32"])
    torch.testing.assert_close(tensors_in(tmp_path / "exported"), tensors_in(tmp_path / "source"), atol=0, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        ["tie_embeddings=true", "rope_scaling.original_length=16"],
        ["qk_norm=true", "qkv_bias=true", "sliding_window=3"],
        ["moe.num_experts=4", "parallel.ep=2"],
        ["moe.num_dense_layers=1", "qk_norm=true", "qkv_bias=true", "sliding_window=3", "parallel.ep=2"],
        ["num_attention_heads=6", "head_dim=4", "norm_eps=0.1"],
        ["parallel.tp=2", "qkv_bias=true", "vocab_size=67"],
    ],
)
def test_a_model_trained_on_four_ranks_gives_our_logits_in_transformers(tmp_path, dataset, ranks, settings):
    overrides = [f"model_cfg.{setting}" for setting in settings]
    short = "num_layers=2", "train_iters=3", "global_batch_size=4", "eval_interval=0"
    run(tiny_experiment(dataset, tmp_path / "run", PP2, *short, *overrides), ranks, 4)
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exported"), "--allow-wrong-serving"])
    assert_export_gives_our_logits(tmp_path / "run", tmp_path / "exported", random_batch(0)["input_ids"])


def elements_read(folder):
    counts, read = [], WeightFiles.read

    def counting(*args):
        values = read(*args)
        counts.append(values.numel())
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightFiles, "read", counting)
        PackedModel(tiny_model(pretrained=str(folder), parallel=ParallelConfig(pp=2)))
    return sum(counts)


def test_the_ranks_together_read_each_element_once(tmp_path, ranks):
    total = save_reference(tmp_path).num_parameters()
    counts = ranks.run(4, elements_read, tmp_path)
    assert sum(counts) == total and max(counts) < 0.3 * total


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral"])
def test_fields_left_out_of_config_json_mean_what_they_mean_to_transformers(family):
    stated = {
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 8,
        "num_attention_heads": 32,
        "vocab_size": 9,
    }
    spelled_out = transformers.AutoConfig.for_model(family, **stated).to_dict()
    short, full = (tiny_model(**settings_of(c)).resolved() for c in (stated | {"model_type": family}, spelled_out))
    assert short == full


def test_an_early_spelling_of_llamas_class_is_imported(tmp_path):
    reference, ids = save_reference(tmp_path), random_batch(0)["input_ids"]
    edit_config(tmp_path, architectures=["LLaMAForCausalLM"])
    (logits,) = PackedModel(tiny_model(pretrained=str(tmp_path))).forward([ids])
    torch.testing.assert_close(logits, reference(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_rope_spelling_of_transformers_4_is_read(tmp_path):
    save_reference(tmp_path, "llama-linear-rope")
    new = read_config(str(tmp_path))
    old = new | {"rope_parameters": None, "rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    assert settings_of(old) == settings_of(new)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, 'model_type="gemma" is not supported'),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "architectures="),
        ({"hidden_act": "gelu"}, "hidden_act="),
        ({"attention_bias": True}, "attention_bias=true"),
        ({"mlp_bias": True}, "mlp_bias=true"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, 'rope_scaling.rope_type="dynamic"'),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.8}}, "rope_scaling.attn_factor=0.8"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"] * 2}, "layer_types="),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "wide"}, "hidden_size must be an integer"),
        ({"intermediate_size": 40}, "config.json calls for floats of"),
        ({"num_hidden_layers": 5}, "lacks model.layers.4."),
        ({"num_hidden_layers": 3}, "unexpected tensor model.layers.3."),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    save_reference(tmp_path, "qwen3")
    edit_config(tmp_path, **changes)
    assert message in error_of(PackedModel, tiny_model(pretrained=str(tmp_path)))


@pytest.mark.parametrize(
    "changes", [{"decoder_sparse_step": 2}, {"mlp_only_layers": [2]}, {"router_jitter_noise": 0.1}]
)
def test_moe_fields_that_cannot_be_honoured_are_refused_by_name(tmp_path, changes):
    save_reference(tmp_path, "qwen3-moe")
    edit_config(tmp_path, **changes)
    assert f"{next(iter(changes))}=" in error_of(PackedModel, tiny_model(pretrained=str(tmp_path)))


def test_missing_truncated_or_quantized_weights_are_named(tmp_path):
    def error():
        return error_of(PackedModel, tiny_model(pretrained=str(tmp_path)))

    assert "has no config.json" in error()
    save_reference(tmp_path, max_shard_size="50KB")
    shard = max(tmp_path.glob("*.safetensors"))
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(shard).items()}, shard)
    assert "is I8" in error()
    os.truncate(shard, shard.stat().st_size - 1)
    assert f"{shard.name} (" in error() and "truncated" in error()
    shard.unlink()
    assert f"lacks {shard.name}" in error()
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "has neither model.safetensors nor" in error()


def test_an_override_that_contradicts_pretrained_is_refused(tmp_path, capsys):
    save_reference(tmp_path)
    with pytest.raises(SystemExit):
        lm_trainer.main(Experiment(), [f"model_cfg.pretrained={tmp_path}", "model_cfg.num_layers=2", "--dry-run"])
    assert "model_cfg.num_layers=2 contradicts" in capsys.readouterr().err


def test_the_tokenizer_of_an_imported_model_is_used_and_exported_after_its_folder_is_gone(tmp_path):
    source, exported = tmp_path / "source", tmp_path / "exported"
    save_reference(source)
    save_tokenizer(source)
    edit_config(source, max_position_embeddings=777)
    (tmp_path / "a.txt").write_text("a b c " * 100)
    run(
        tiny_experiment(
            tmp_path / "a.txt", tmp_path / "run", f"model_cfg.pretrained={source}", "trainer_cfg.train_iters=1"
        )
    )
    shutil.rmtree(source)
    cli.main(["export", str(tmp_path / "run"), str(exported)])
    assert transformers.AutoTokenizer.from_pretrained(exported)("c a").input_ids == [0, 5, 3]
    assert load_reference(exported).config.max_position_embeddings == 777
