import json
import os
from dataclasses import asdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_pp import CompileConfig, ConfigError, Experiment, LoRAConfig
from megatron_pp.config.overrides import apply_overrides, full_key, releases_of_keys
from megatron_pp.config.schema import flatten, walk
from tests.config.test_config import value_at
from tests.helpers import error_of

KEYS = [key.name for key in walk(Experiment)]


def value_after(override):
    return value_at(apply_overrides(Experiment(), [override]), full_key(Experiment, override))


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("lr=3e-4", "optim_cfg.lr", 3e-4),
        ("--lr=.5E-3", "optim_cfg.lr", 5e-4),
        ("--Train-Iters = 010", "trainer_cfg.train_iters", 10),
        ("seed=9007199254740993", "trainer_cfg.seed", 2**53 + 1),
        ("parallel.pp='2'", "model_cfg.parallel.pp", 2),
        ("lora.rank=8", "model_cfg.lora", LoRAConfig(rank=8)),
        ("lora=on", "model_cfg.lora", LoRAConfig()),
        ("compile=False", "model_cfg.compile", None),
        ("compile=true", "model_cfg.compile", CompileConfig()),
        ("qk_norm=Yes", "model_cfg.qk_norm", True),
        ("fused_loss=0", "model_cfg.fused_loss", False),
        ("params_dtype=FP32", "model_cfg.params_dtype", "float32"),
        ("save_dtype=bf16", "model_cfg.lora.save_dtype", "bfloat16"),
        ("moe_lora_mode=PERFT-E", "model_cfg.lora.moe_lora_mode", "perft_e"),
        ("target_modules=q_proj, v_proj", "model_cfg.lora.target_modules", ["q_proj", "v_proj"]),
        ("layer_split=(1, 3)", "model_cfg.parallel.layer_split", [1, 3]),
        ("weights=0.7,3e-1", "data_cfg.weights", [0.7, 0.3]),
        ("paths=[*.txt, 007, no, s/[ab].gz, 'c,d']", "data_cfg.paths", ["*.txt", "007", "no", "s/[ab].gz", "c,d"]),
        ("paths=a, b (1).txt", "data_cfg.paths", ["a, b (1).txt"]),
        ("text_key=none", "data_cfg.text_key", None),
        ("text_key='none'", "data_cfg.text_key", "none"),
    ],
)
def test_an_override_as_people_type_it(override, key, expected):
    found = value_at(apply_overrides(Experiment(), [override]), key)
    assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ffn_hidden_size=8", "write model_cfg.ffn_hidden_size or model_cfg.moe.ffn_hidden_size"),
        ("iters=8", "unknown key iters"),
        ("=8", "unknown key"),
        ("train_iters=1:30", "must be an integer, not '1:30'"),
        ("train_iters=1,000", "must be an integer, not '1,000'"),
        ("train_iters=" + "9" * 5000, "must be an integer"),
        ("lr=0,001", "must be a number"),
        ("lr=nan", "out of range"),
        ("weights=[1,,2]", "weights[1] must be a number"),
        ("compile=" + "{a: " * 100_000, "more than 100 brackets"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_ambiguous_is_refused(override, message):
    assert message in error_of(apply_overrides, Experiment(), [override])


@given(st.sampled_from(KEYS), st.integers(0, 3), st.sampled_from([str, str.upper, lambda key: f"--{key}"]))
@example("optim_cfg.schedule", 1, str)
def test_any_ending_of_a_key_finds_that_key_or_an_older_one_or_lists_it(key, dropped, spell):
    words, release = key.split("."), releases_of_keys()
    ending = ".".join(words[min(dropped, len(words) - 1) :])
    older = [other for other in KEYS if other.endswith(f".{ending}") and release[other] < release[key]]
    allowed = older if older and ending != key else [key]
    try:
        assert full_key(Experiment, f"{spell(ending)}=1") in allowed
    except ConfigError as error:
        assert "several keys" in str(error) and any(other in str(error) for other in allowed)


@given(st.floats(1e-300, 1e300), st.integers(0, 2**63 - 1), st.sampled_from(["{}", "{:_}", "{:+}", " {} ", "0{}"]))
def test_numbers_arrive_exactly(number, integer, form):
    assert value_after(f"lr={form.format(number)}") == number
    assert value_after(f"seed={form.format(integer)}") == integer


@given(st.lists(st.text("ab07 ,.*[]{}#:=$'\"\\é", min_size=1), min_size=1, max_size=4))
def test_quoted_paths_arrive_unchanged(paths):
    assert value_after(f"paths={json.dumps(paths)}") == paths


def test_every_value_that_help_prints_can_be_typed_back():
    exp = apply_overrides(Experiment(), ["lora=on", "moe=on", "rope_scaling=on", "weights=[1]"])
    assert apply_overrides(Experiment(), [f"{key}={value}" for key, value in flatten(asdict(exp)).items()]) == exp


def test_a_short_key_that_turns_a_section_on_gets_a_warning(caplog):
    for overrides in (["moe.z_loss_coeff=1e-4"], ["z_loss_coeff=1e-4", "moe.top_k=1"], ["lr=1"]):
        apply_overrides(Experiment(), overrides)
    assert not caplog.text
    assert apply_overrides(Experiment(), ["z_loss_coeff=1e-4"]).model_cfg.moe.z_loss_coeff == 1e-4
    assert "short for model_cfg.moe.z_loss_coeff, so it turned model_cfg.moe on" in caplog.text


def test_none_in_a_config_file_is_what_it_is_in_an_override(tmp_path):
    (path := tmp_path / "config.yaml").write_text("trainer_cfg:\n  output_dir: None\ndata_cfg: {text_key: 'none'}")
    exp = Experiment.from_yaml(path)
    assert exp == apply_overrides(Experiment(), ["output_dir=None", "text_key='none'"])
    path.write_text(exp.to_yaml())
    assert Experiment.from_yaml(path) == exp and exp.trainer_cfg.output_dir is None


@pytest.mark.parametrize("key", ["output_dir", "paths"])
def test_a_path_that_is_not_utf_8_is_refused_by_its_key(key):
    message = error_of(apply_overrides, Experiment(), [f"{key}={os.fsdecode(bytes([99, 0xE9]))}"])
    assert key in message and "UTF-8" in message and message.encode()
