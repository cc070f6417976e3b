"""An export of a model that descends from a pretrained one takes the place of that base's folder."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_pp import LoRAConfig, MTPConfig, OptimConfig, PackedModel, ParallelConfig, cli
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.config.rope import RopeScalingConfig
from tests.checkpoint.test_huggingface import edit_config, tensors_in
from tests.data.test_text import save_tokenizer
from tests.families.test_folders import GEMMA_VISION, QWEN_VISION
from tests.helpers import random_batch, run, tiny_experiment, tiny_model, wake_adapters
from tests.long import long_except
from tests.references import FAMILIES, moved_off_its_start, reference_fields, save_reference

BATCH = random_batch(0)
IDS = BATCH["input_ids"]
WEIGHTS = "model.safetensors"
MULTIMODAL = {
    "qwen3.5": {"vision_config": QWEN_VISION, "tie_word_embeddings": True},
    "qwen3.5-moe": {"vision_config": QWEN_VISION},
    "gemma3": {"vision_config": GEMMA_VISION, "mm_tokens_per_image": 4},
}
AHEAD = "model.layers.4."
COPIES = {
    f"{AHEAD}embed_tokens.weight": "model.embed_tokens.weight",
    f"{AHEAD}shared_head.head.weight": "lm_head.weight",
}


def config_in(folder):
    """Without the fields that an export adds for servers, since transformers does not write them."""
    added = "topk_method", "scoring_func", "moe_layer_freq", "full_attention_interval", "mamba_ssm_dtype"
    text = (folder / "config.json").read_text()
    return json.loads(text, object_hook=lambda fields: {name: it for name, it in fields.items() if name not in added})


def edit_weights(folder, edit):
    stored = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file({name: it.clone() for name, it in edit(stored).items()}, folder / WEIGHTS, {"format": "pt"})


def save_multimodal(folder, family, dtype=torch.float32, changes=None, **options):
    kind, text = FAMILIES[family][0].removesuffix("_text"), reference_fields(family, **changes or {})
    config = transformers.AutoConfig.for_model(kind, text_config=text, **MULTIMODAL[family])
    model = moved_off_its_start(transformers.AutoModelForImageTextToText.from_config(config))
    model.to(dtype).save_pretrained(folder, **options)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4}')
    return folder


def add_prediction_layer(folder, with_copies=True):
    """As the publishers store it, with the block of the last layer. transformers itself has none."""

    def with_layer(stored):
        last = {name.partition(".layers.3.")[2]: it for name, it in stored.items() if ".layers.3." in name}
        if "qwen" in config_in(folder)["model_type"]:
            block, own = "mtp.layers.0.", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"]
        else:
            block, own = AHEAD, [AHEAD + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
            stored |= {name: stored[source] for name, source in COPIES.items() if with_copies}
        dtype = last["input_layernorm.weight"].dtype
        shapes = (32,), (32,), (32,), (32, 64)
        stored |= {f"{name}.weight": torch.randn(shape).to(dtype) for name, shape in zip(own, shapes, strict=True)}
        return stored | {block + name: it for name, it in last.items()}

    edit_weights(folder, with_layer)
    return folder


def save_glm(folder, dtype=torch.float32, with_copies=True):
    save_reference(folder, "glm4-moe", dtype)
    return add_prediction_layer(folder, with_copies)


def model_from(base, **settings):
    return PackedModel(tiny_model(pretrained=str(base), **settings), OptimConfig(lr=1e-2, warmup_iters=0))


def stepped(model):
    model.forward_backward([BATCH])
    model.optimizer_step()
    return model


def export(source, out, *options):
    if isinstance(source, PackedModel):
        source.save_checkpoint(saved := out.with_name(f"{out.name}_saved"))
        source = saved
    cli.main(["export", str(source), str(out), *map(str, options)])
    return out


def refusal(capsys, source, out, *options):
    capsys.readouterr()
    with pytest.raises(SystemExit):
        export(source, out, *options)
    assert not out.exists()
    return capsys.readouterr().err


def load_by_its_class(folder):
    kind = getattr(transformers, config_in(folder)["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def assert_same_tensors(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def assert_gives_our_logits(folder, model):
    torch.testing.assert_close(load_by_its_class(folder)(IDS).logits, model.forward([IDS])[0], atol=2e-4, rtol=1e-4)


def assert_has_towers_of(folder, base):
    towers = [{name: it for name, it in tensors_in(each).items() if "vis" in name} for each in (folder, base)]
    assert towers[1]
    assert_same_tensors(*towers)


BASES = [
    *((name, "text", "published") for name in FAMILIES),
    *((name, "text", "loaded") for name in ("mixtral", "qwen3-next", "glm4-moe")),
    *((name, "multimodal", spelling) for name in MULTIMODAL for spelling in ("published", "loaded")),
]


@pytest.mark.parametrize(("family", "kind", "spelling"), BASES)
def test_an_export_after_no_steps_has_every_config_field_and_every_tensor_of_its_base(tmp_path, family, kind, spelling):
    base, save = tmp_path / "base", save_multimodal if kind == "multimodal" else save_reference
    save(base, family, torch.bfloat16, save_original_format=spelling == "published")
    edit_config(base, of_the_publisher={"unknown": [1]})
    if family.startswith(("deepseek", "glm", "qwen3.5", "qwen3-next")):
        add_prediction_layer(base)
    edit_weights(base, lambda stored: stored | {it: torch.rand(6) for it in stored if it.endswith("A_log")})
    out = export(model_from(base, params_dtype="bfloat16"), tmp_path / "out", "--max-shard-size=50KB")
    assert config_in(out) == config_in(base)
    assert_same_tensors(tensors_in(out), tensors_in(base))
    for path in set(base.glob("*.json")) - {base / "config.json"}:
        assert json.loads((out / path.name).read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_merged_adapter_acts_in_the_class_of_a_multimodal_base(tmp_path, family):
    base = save_multimodal(tmp_path / "base", family, save_original_format=family != "qwen3.5-moe")
    model = wake_adapters(model_from(base, lora=LoRAConfig(rank=2)))
    out = export(model, tmp_path / "out")
    assert config_in(out) == config_in(base) and tensors_in(out).keys() == tensors_in(base).keys()
    assert_gives_our_logits(out, model)
    assert_has_towers_of(out, base)


def streamed(base):
    return dict(model_from(base, parallel=ParallelConfig(pp=2)).huggingface_weights())


def test_a_live_model_gives_its_tensors_as_its_base_has_them(tmp_path, ranks):
    base = save_multimodal(tmp_path, "qwen3.5-moe", save_original_format=False)
    for found in ranks.run(2, streamed, base):
        assert_same_tensors(found, {name: it for name, it in tensors_in(base).items() if "visual" not in name})


def test_a_live_model_knows_the_names_of_its_base_from_a_checkpoint(tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3.5")
    (first := model_from(base)).save_checkpoint(tmp_path / "saved")
    expected = {name: it.clone() for name, it in tensors_in(base).items() if "visual" not in name}
    shutil.rmtree(base)
    second = PackedModel(replace(first.model_cfg, pretrained=None), init_weights=False)
    second.load_checkpoint(tmp_path / "saved", weights_only=True)
    for model in (first, second):
        assert_same_tensors(dict(model.huggingface_weights()), expected)


def test_the_base_is_followed_through_a_resume_a_new_run_and_an_average(tmp_path, dataset, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, steps = (
        save_multimodal(tmp_path / "base", "gemma3"),
        ("train_iters=2", "global_batch_size=2", "eval_interval=0"),
    )
    run(tiny_experiment(dataset, "first", "model_cfg.pretrained=base", *steps, "trainer_cfg.exit_at_iter=1"))
    run(tiny_experiment(dataset, "first", "model_cfg.pretrained=base", *steps))
    child = tiny_experiment(dataset, "second", "checkpoint_cfg.init_from=first", *steps)
    child.model_cfg = type(child.model_cfg)(params_dtype="float32", compile=None)
    run(child)
    cli.main(["average", "first", "second", "--output=mean"])
    monkeypatch.chdir(base)
    out = export(tmp_path / "mean", tmp_path / "out")
    assert config_in(out) == config_in(base) and (out / "preprocessor_config.json").exists()
    assert_has_towers_of(out, base)


def test_a_base_that_has_moved_or_been_replaced_is_named(tmp_path, capsys):
    base = save_multimodal(tmp_path / "base", "gemma3")
    (model := stepped(model_from(base))).save_checkpoint(saved := tmp_path / "saved")
    moved = base.rename(tmp_path / "moved")
    said = refusal(capsys, saved, tmp_path / "out")
    assert f"{base} is gone" in said and "--text-only" in said and "--base" in said

    text = export(saved, tmp_path / "text", "--text-only")
    assert config_in(text)["architectures"] == ["Gemma3ForCausalLM"]
    assert not (text / "preprocessor_config.json").exists() and not any("vis" in name for name in tensors_in(text))
    assert_gives_our_logits(text, model)

    edit_weights(shutil.copytree(moved, base), lambda stored: {name: it + 1 for name, it in stored.items()})
    assert "holds another model" in refusal(capsys, saved, tmp_path / "out")
    assert_has_towers_of(export(saved, tmp_path / "out", "--base", moved), moved)


def test_a_base_with_nothing_to_carry_is_replaced_without_its_files(tmp_path):
    """It declares a prediction layer that it does not have, and names code of its own."""
    save_reference(base := tmp_path / "base", "deepseek-v3", save_original_format=False)
    edit_config(base, num_nextn_predict_layers=1, auto_map={"AutoConfig": "its_config.Config"})
    (base / "its_config.py").write_text("class Config: ...\n")
    model = model_from(base)
    moved, out = base.rename(tmp_path / "moved"), export(model, tmp_path / "out")
    assert config_in(out) == config_in(moved) and (out / "its_config.py").read_text() == "class Config: ...\n"
    assert_same_tensors(tensors_in(out), tensors_in(moved))


@pytest.mark.parametrize("lora", [None, LoRAConfig(rank=2, modules_to_save=["lm_head", "embed_tokens"])])
def test_a_carried_prediction_layer_gets_the_trained_embedding_and_head_unless_it_has_its_own(tmp_path, lora):
    base, (embedding, head) = save_glm(tmp_path / "base"), COPIES
    edit_weights(base, lambda stored: stored | {embedding: stored[embedding] * 2})
    before, after = tensors_in(base), tensors_in(export(stepped(model_from(base, lora=lora)), tmp_path / "out"))
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])
    expected = {name: it for name, it in before.items() if name.startswith(AHEAD)} | {head: after["lm_head.weight"]}
    assert_same_tensors({name: it for name, it in after.items() if name.startswith(AHEAD)}, expected)


def test_a_trained_prediction_layer_replaces_that_of_the_base_and_text_only_drops_a_carried_one(tmp_path):
    base = save_glm(tmp_path / "base", with_copies=False)
    before, after = tensors_in(base), tensors_in(export(stepped(model_from(base, mtp=MTPConfig())), tmp_path / "out"))
    assert after.keys() == before.keys() and not torch.equal(*(it[f"{AHEAD}eh_proj.weight"] for it in (before, after)))
    text = export(model_from(base), tmp_path / "text", "--text-only")
    assert config_in(text) == config_in(base) | {"num_nextn_predict_layers": 0}
    assert tensors_in(text).keys() == {name for name in before if not name.startswith(AHEAD)}


def test_a_head_that_a_tied_base_stores_too_follows_the_embedding(tmp_path):
    save_reference(base := tmp_path / "base", "llama-tied-llama3-rope")
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(4)}
    edit_weights(base, lambda stored: stored | frequencies | {"lm_head.weight": stored["model.embed_tokens.weight"]})
    model = stepped(model_from(base))
    after = tensors_in(export(model, tmp_path / "out"))
    assert after.keys() == tensors_in(base).keys()
    assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])
    shutil.rmtree(base)
    assert tensors_in(export(model, tmp_path / "later")).keys() == after.keys() - frequencies.keys()


def test_a_frozen_tensor_that_the_base_keeps_in_fp32_is_not_rounded(tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3.5", torch.bfloat16)
    edit_weights(base, lambda stored: stored | {it: torch.rand(6) for it in stored if it.endswith("A_log")})
    model = model_from(base, params_dtype="bfloat16", lora=LoRAConfig(rank=2))
    assert_same_tensors(tensors_in(export(model, tmp_path / "out")), tensors_in(base))
    wide = export(model, tmp_path / "wide", "--dtype=float32")
    assert_same_tensors(tensors_in(wide), {name: it.float() for name, it in tensors_in(base).items()})
    assert config_in(wide)["dtype"] == "float32" and "bfloat16" not in (wide / "config.json").read_text()


def test_an_fp8_base_is_dequantized_with_the_layer_that_is_carried(tmp_path):
    base = save_glm(tmp_path / "base", torch.bfloat16)
    config, expected = config_in(base), tensors_in(base)

    def quantize(stored):
        for name in [name for name in stored if name.endswith("_proj.weight")]:
            stored[name] = (100 * stored[name]).to(torch.float8_e4m3fn)
            rows, columns = stored[name].shape
            scales = stored[f"{name}_scale_inv"] = torch.rand(-(-rows // 8), -(-columns // 5))
            expected[name] = (stored[name].float() * torch.kron(scales, torch.ones(8, 5))[:rows, :columns]).bfloat16()
        return stored

    edit_weights(base, quantize)
    edit_config(base, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 5]})
    out = export(model_from(base, params_dtype="bfloat16"), tmp_path / "out")
    assert config_in(out) == config
    assert_same_tensors(tensors_in(out), expected)


def test_an_mxfp4_base_is_dequantized(tmp_path):
    save_reference(base := tmp_path / "base", "gpt-oss", changes={"intermediate_size": 64})
    config, names = config_in(base), tensors_in(base).keys()

    def quantize(stored):
        for name in [name for name in stored if name.endswith("_proj")]:
            experts, inputs, outputs = stored.pop(name).shape
            stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
        return stored

    edit_weights(base, quantize)
    edit_config(base, quantization_config={"quant_method": "mxfp4"})
    out = export(model := model_from(base), tmp_path / "out")
    assert config_in(out) == config and tensors_in(out).keys() == names
    assert_gives_our_logits(out, model)


CHANGES = {
    "theta": {"rope_theta": 77.0},
    "yarn": {"rope_scaling": RopeScalingConfig(kind="yarn", factor=2.0, original_length=8)},
    "unscaled": {"rope_scaling": None, "norm_eps": 0.1},
}
CHANGED = [(family, change) for family in FAMILIES for change in CHANGES]
CHANGED += [(family, "window") for family in ("llama", "qwen2", "mistral-window", "gemma3", "gpt-oss")]
SAMPLE = ("llama", "window"), ("qwen2", "window"), ("gpt-oss", "unscaled"), ("olmo3", "theta"), ("mixtral", "yarn")


@pytest.mark.parametrize(("family", "change"), long_except(CHANGED, *SAMPLE))
def test_what_a_run_changes_is_replaced_and_the_rest_stays(tmp_path, family, change):
    save_reference(base := tmp_path / "base", family)
    cfg = tiny_model(pretrained=str(base))
    for key, value in CHANGES.get(change, {"sliding_window": 3}).items():
        setattr(cfg, key, value)
    out = export(model := PackedModel(cfg), tmp_path / "out", "--allow-wrong-serving")
    assert config_in(out).keys() >= config_in(base).keys()
    assert_gives_our_logits(out, model)


def test_new_rotary_settings_keep_those_that_place_images(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    base = save_multimodal(tmp_path / "base", "qwen3.5", changes={"rope_parameters": rope})
    cfg, expected = tiny_model(pretrained=str(base)), config_in(base)
    cfg.rope_theta = expected["text_config"]["rope_parameters"]["rope_theta"] = 77.0
    out = export(model := PackedModel(cfg), tmp_path / "out")
    assert config_in(out) == expected
    assert_gives_our_logits(out, model)


@pytest.mark.parametrize("family", ["llama-tied-llama3-rope", "gemma3", "qwen3.5"])
def test_a_value_head_scores_a_padded_batch_though_its_base_has_no_pad_token(tmp_path, family):
    base = tmp_path / "base"
    (save_multimodal if family in MULTIMODAL else save_reference)(base, family)
    (words := tmp_path / "words").mkdir()
    save_tokenizer(words)
    out = export(model := model_from(base, value_head=True), tmp_path / "out", "--tokenizer", words)
    assert config_in(out)["model_type"] == config_in(base)["model_type"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out, padding_side="right")
    texts = [f"a b c a {tokenizer.eos_token}", "c b"]
    scores = load_by_its_class(out)(**tokenizer(texts, padding=True, return_tensors="pt")).logits.flatten()
    for score, text in zip(scores, texts, strict=True):
        values = model.forward([tokenizer(text, return_tensors="pt").input_ids])[0]
        torch.testing.assert_close(score, values.flatten()[-1], atol=1e-4, rtol=1e-4)


def test_a_grown_vocabulary_reaches_the_config_and_the_copies_in_a_prediction_layer(tmp_path):
    base = save_glm(tmp_path / "base")
    (theirs := load_by_its_class(base)).resize_token_embeddings(rows := config_in(base)["vocab_size"] + 3)
    lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    peft.get_peft_model(theirs, lora).save_pretrained(tmp_path / "adapter")
    out = export(model := model_from(base, lora=LoRAConfig(adapter=str(tmp_path / "adapter"))), tmp_path / "out")
    after = tensors_in(out)
    assert config_in(out) == config_in(base) | {"vocab_size": rows}
    assert all(len(after[copy]) == rows and torch.equal(after[copy], after[source]) for copy, source in COPIES.items())
    assert_gives_our_logits(out, model)


def forget_the_record(checkpoint):
    """Makes it a checkpoint of a release that kept only the base's config files."""
    manifest = Manifest.read(checkpoint)
    for name in [name for name in manifest.files if name.startswith(("pretrained/base", "pretrained/for_servers"))]:
        del manifest.files[name]
        (checkpoint / name).unlink()
    manifest.write(checkpoint)


def test_a_checkpoint_without_a_record_of_its_base_learns_of_it_from_its_files(tmp_path, dataset, capsys):
    base = save_multimodal(tmp_path / "base", "gemma3")
    run(tiny_experiment(dataset, tmp_path / "run", f"model_cfg.pretrained={base}", "trainer_cfg.train_iters=0"))
    forget_the_record(saved := tmp_path / "run" / "checkpoints" / "step_0")
    out = export(saved, tmp_path / "out")
    assert config_in(out) == config_in(base) and (out / "preprocessor_config.json").exists()
    assert_same_tensors(tensors_in(out), tensors_in(base))
    edit_weights(base, lambda stored: {name: it + 1 for name, it in stored.items()})
    assert "holds another model" in refusal(capsys, saved, tmp_path / "again")
    shutil.rmtree(base)
    assert "--text-only" in refusal(capsys, saved, tmp_path / "again")
    load_by_its_class(export(saved, tmp_path / "text", "--text-only"))


def test_a_base_on_the_hub_is_carried_from_the_commit_that_the_run_began_with(tmp_path, monkeypatch):
    """The cache stands in for the hub. The run never sees the shard of the prediction layer with its own head."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--some--model"
    first = save_glm(repository / "snapshots" / ("a" * 40))
    second = shutil.copytree(first, first.with_name("b" * 40))
    edit_weights(first, lambda stored: {name: it + name.startswith(f"{AHEAD}shared") for name, it in stored.items()})
    stored = tensors_in(first)
    file_of = {name: "ahead.safetensors" if name.startswith(AHEAD) else "rest.safetensors" for name in stored}
    for path in (tmp_path / "ahead.safetensors", first / "rest.safetensors"):
        save_file({name: it for name, it in stored.items() if file_of[name] == path.name}, path)
    (first / WEIGHTS).unlink()
    (first / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": file_of}))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(first.name)
    model = model_from("some/model")
    (tmp_path / "ahead.safetensors").rename(first / "ahead.safetensors")
    (repository / "refs" / "main").write_text(second.name)
    assert_same_tensors(tensors_in(export(model, tmp_path / "out")), stored)


def test_options_that_would_do_nothing_are_refused(tmp_path, capsys):
    PackedModel(tiny_model(lora=LoRAConfig(rank=2))).save_checkpoint(saved := tmp_path / "saved")
    assert "drop --base" in refusal(capsys, saved, tmp_path / "out", "--base", tmp_path)
    assert "--base has no effect" in refusal(capsys, saved, tmp_path / "out", "--base", tmp_path, "--adapter-only")
    assert "without --adapter-only" in refusal(capsys, saved, tmp_path / "out", "--adapter-format=vllm")


def test_an_adapter_alone_is_written_in_the_format_and_for_the_class_that_are_asked_for(tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3.5-moe")
    model, for_sglang = (
        model_from(base, lora=LoRAConfig(rank=2, target_modules=["q_proj", "down_proj"], save_format=it))
        for it in ("peft", "sglang")
    )
    for_sglang.save_adapter(tmp_path / "expected")
    out = export(model, tmp_path / "out", "--adapter-only", "--adapter-format=sglang")
    assert_same_tensors(tensors_in(out), tensors_in(tmp_path / "expected"))
    text = export(model, tmp_path / "text", "--adapter-only", "--text-only")
    assert all("language_model" in it for it in tensors_in(out))
    assert not any("language_model" in it for it in tensors_in(text))


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_what_a_loaded_adapter_has_for_the_vision_tower_is_merged_too(tmp_path, family):
    base = save_multimodal(tmp_path / "base", family)
    lora = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
    (theirs := peft.get_peft_model(load_by_its_class(base), lora)).save_pretrained(tmp_path / "adapter")
    out = export(model_from(base, lora=LoRAConfig(adapter=str(tmp_path / "adapter"))), tmp_path / "out")
    torch.testing.assert_close(load_by_its_class(out).state_dict(), theirs.merge_and_unload().state_dict())
