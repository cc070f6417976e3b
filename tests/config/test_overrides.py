import contextlib
import json
import os
from dataclasses import asdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_pp import CompileConfig, ConfigError, Experiment, LoRAConfig
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.overrides.short_keys import full_key
from megatron_pp.config.schema.keys import flatten, walk
from tests.config.test_config import value_at
from tests.helpers import error_of

KEYS = [key.name for key in walk(Experiment)]
OFF = ("rope_scaling", "moe", "lora", "linear_attention", "latent_attention", "mtp")
WINNERS = {name: f"model_cfg.{name}" for name in ("num_layers", "ffn_hidden_size", "z_loss_coeff")}
WINNERS |= {"schedule": "model_cfg.parallel.schedule", "loss": "model_cfg.kernels.loss"}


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
        ("lora.save_dtype=bf16", "model_cfg.lora.save_dtype", "bfloat16"),
        ("lora.moe_lora_mode=PERFT-E", "model_cfg.lora.moe_lora_mode", "perft_e"),
        ("lora.target_modules=q_proj, v_proj", "model_cfg.lora.target_modules", ["q_proj", "v_proj"]),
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
        ("dropout=0.1", "write model_cfg.lora.dropout to turn that on, or did you mean model_cfg.hidden_dropout?"),
        ("value_head_dim=8", "linear_attention.value_head_dim or model_cfg.latent_attention.value_head_dim"),
        ("iters=8", "unknown key iters"),
        ("=8", "unknown key"),
        ("train_iters=1:30", "must be an integer, not '1:30'"),
        ("train_iters=1,000", "must be an integer, not '1,000'"),
        ("train_iters=" + "9" * 5000, "must be an integer"),
        ("lr=0,001", "must be a number"),
        ("lr=nan", "out of range"),
        ("weights=[1,,2]", "weights[1] must be a number"),
        ("compile=" + "{a: " * 100_000, "nests more than 20 brackets"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_ambiguous_is_refused(override, message):
    assert message in error_of(apply_overrides, Experiment(), [override])


@given(st.sampled_from(KEYS), st.integers(0, 3), st.sampled_from([str, str.upper, lambda key: f"--{key}"]))
@example("optim_cfg.schedule", 1, str)
def test_any_ending_of_a_key_finds_that_key_or_lists_it_unless_another_is_in_use(key, dropped, spell):
    words = key.split(".")
    ending = ".".join(words[min(dropped, len(words) - 1) :])
    try:
        assert full_key(Experiment, f"{spell(ending)}=1") == WINNERS.get(ending, key)
    except ConfigError as error:
        assert key in str(error) and ending != key


@pytest.mark.parametrize("key", [key for key in KEYS if key.count(".") > 1 and key.split(".")[1] in OFF])
def test_no_override_turns_on_a_section_that_it_does_not_name(key):
    _, section, leaf = key.split(".")
    value = getattr(getattr(apply_overrides(Experiment(), [f"{section}=on"]).model_cfg, section), leaf)
    assert getattr(apply_overrides(Experiment(), [f"{section}.{leaf}={value}"]).model_cfg, section) is not None
    for overrides in ([f"{leaf}={value}"], [f"{section}=on", f"{section}=None", f"{leaf}={value}"]):
        with contextlib.suppress(ConfigError):
            assert getattr(apply_overrides(Experiment(), overrides).model_cfg, section) is None


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ("z_loss_coeff=1e-4", "model_cfg.z_loss_coeff", 1e-4),
        ("num_layers=8", "model_cfg.num_layers", 8),
        ("schedule=zbv", "model_cfg.parallel.schedule", "zbv"),
        ("lora=on dropout=0.1", "model_cfg.lora.dropout", 0.1),
        ("rank=4 lora=on", "model_cfg.lora.rank", 4),
        ("phases=[{start_step:2}] seq_len=8", "data_cfg.seq_len", 8),
    ],
)
def test_a_short_key_means_the_one_that_is_in_use(overrides, key, expected):
    typed = [it.replace(":", ": ") for it in overrides.split()]
    assert value_at(apply_overrides(Experiment(), typed), key) == expected


@pytest.mark.parametrize("overrides", [["moe=on", "z_loss_coeff=1e-4"], ["z_loss_coeff=1e-4", "moe.top_k=1"]])
def test_an_ending_of_two_keys_in_use_is_refused_with_both(overrides):
    message = error_of(apply_overrides, Experiment(), overrides)
    assert "write model_cfg.moe.z_loss_coeff or model_cfg.z_loss_coeff" in message


def test_an_override_takes_a_thousand_phases(tmp_path):
    phases = ", ".join(f"{{start_step: {step}, paths: [a{step}, b], weights: [1, 2]}}" for step in range(2, 1002))
    exp = apply_overrides(Experiment(), [f"phases=[{phases}]", "train_iters=2000"]).resolved()
    assert exp.batch_schedule().first_steps_of_phases == list(range(1, 1002))
    (tmp_path / "config.yaml").write_text(exp.to_yaml())
    assert Experiment.from_yaml(tmp_path / "config.yaml") == exp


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
