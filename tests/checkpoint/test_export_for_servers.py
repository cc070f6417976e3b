"""An export gives a server the token ids and the model that training had, or is refused."""

import json
import logging

import pytest
import tokenizers
import transformers

from megatron_pp import PackedModel, lm_trainer
from tests.checkpoint.test_export_replaces_base import export, model_from, refusal, save_multimodal
from tests.families.models import MODELS, model_of
from tests.helpers import run, tiny_experiment, tiny_model
from tests.long import long_except
from tests.references import save_reference

TEXT = "It's the year 2048,  and e\u0301 is not \u00e9:\n\n\t世界"
FLAT = {"llama": {}, "qwen2": {"qkv_bias": True}, "qwen3": {"qk_norm": True}, "mistral": {"sliding_window": 4}}
CASES = [(family, kind) for family in (*FLAT, *MODELS) for kind in ("bytes", "byte_level", "metaspace")]
SAMPLE = ("qwen2", "bytes"), ("qwen2", "metaspace"), ("qwen3_5_moe", "byte_level"), ("gemma3", "byte_level")


def save_trained_tokenizer(folder, kind):
    core = tokenizers.ByteLevelBPETokenizer() if kind == "byte_level" else tokenizers.SentencePieceBPETokenizer()
    core.train_from_iterator([TEXT] * 9, vocab_size=300, special_tokens=["</s>"], show_progress=False)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="</s>")
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize(("family", "kind"), long_except(CASES, *SAMPLE))
def test_autotokenizer_gives_the_ids_of_training(tmp_path, monkeypatch, family, kind):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    name = "bytes" if kind == "bytes" else tmp_path / "tokenizer"
    expected = list(TEXT.encode()) if kind == "bytes" else save_trained_tokenizer(name, kind).encode(TEXT)
    cfg = tiny_model(num_layers=1, **FLAT[family]) if family in FLAT else model_of(family)
    cfg.vocab_size = 300
    out = export(PackedModel(cfg), tmp_path / "out", "--tokenizer", name, "--allow-wrong-serving")
    for options in ({}, {"trust_remote_code": True}):
        assert transformers.AutoTokenizer.from_pretrained(out, **options).encode(TEXT) == expected
    assert any(out.glob("*.py")) == (family in ("qwen2", "qwen3_5_moe"))


def test_a_base_keeps_its_own_tokenizer_class_and_token_ids(tmp_path):
    save_reference(
        base := tmp_path / "base", "qwen2", changes={"vocab_size": 300, "bos_token_id": 9, "eos_token_id": 0}
    )
    save_trained_tokenizer(base, "byte_level")
    (tmp_path / "a.txt").write_text(TEXT * 30)
    overrides = f"model_cfg.pretrained={base}", "trainer_cfg.train_iters=0"
    run(tiny_experiment(tmp_path / "a.txt", tmp_path / "run", *overrides))
    out = export(tmp_path / "run", tmp_path / "out")
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(it) for it in (out, base))
    assert type(ours) is type(theirs) and ours.encode(TEXT) == theirs.encode(TEXT) and not any(out.glob("*.py"))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((out / name).read_text()) == json.loads((base / name).read_text())


def test_a_tokenizer_that_cannot_be_saved_as_it_is_is_refused(tmp_path, capsys):
    """Its end token is an ordinary word, which transformers splits off wherever it occurs once it has been saved."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{it}": it for it in range(20)} | {"</s>": 20}, "w0"))
    core.save(str(file := tmp_path / "tokenizer.json"))
    PackedModel(tiny_model(num_layers=1)).save_checkpoint(saved := tmp_path / "saved")
    assert "--allow-other-token-rules" in refusal(capsys, saved, tmp_path / "out", "--tokenizer", file)
    out = export(saved, tmp_path / "out", "--tokenizer", file, "--allow-other-token-rules")
    assert transformers.AutoTokenizer.from_pretrained(out).encode("w3") == [3] and not any(out.glob("*.py"))


def test_a_model_that_a_server_would_get_wrong_is_announced_and_refused(tmp_path, dataset, capsys, caplog):
    settings = (
        *MODELS["deepseek_v3"],
        "model_cfg.latent_attention.interleaved_rotary=false",
        "trainer_cfg.train_iters=0",
    )
    exp = tiny_experiment(dataset, tmp_path / "run", *settings)
    lm_trainer.main(exp, ["--dry-run"])
    assert "--allow-wrong-serving" in capsys.readouterr().out
    with caplog.at_level(logging.WARNING, "megatron_pp"):
        run(exp)
    assert "--allow-wrong-serving" in caplog.text
    said = refusal(capsys, tmp_path / "run", tmp_path / "out")
    assert "interleaved_rotary" in said and "--allow-wrong-serving" in said
    base = export(tmp_path / "run", tmp_path / "out", "--allow-wrong-serving")

    export(model_from(base), tmp_path / "as_its_base")
    lm_trainer.main(tiny_experiment(dataset, tmp_path / "next", f"model_cfg.pretrained={base}"), ["--dry-run"])
    assert "--allow-wrong-serving" not in capsys.readouterr().out


def test_a_base_that_transformers_wrote_gains_the_fields_that_servers_need_and_keeps_those_that_it_has(tmp_path):
    def exported_config(base):
        return json.loads((export(model_from(base), base.with_name(f"{base.name}_out")) / "config.json").read_text())

    save_reference(tmp_path / "deepseek", "deepseek-v3", changes={"rms_norm_eps": 1e-6})
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    assert exported_config(tmp_path / "deepseek").items() >= routing.items()
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2, "mamba_ssm_dtype": "bfloat16"}
    text = exported_config(save_multimodal(tmp_path / "qwen", "qwen3.5", changes=layers))["text_config"]
    assert (text["full_attention_interval"], text["mamba_ssm_dtype"]) == (2, "bfloat16")
