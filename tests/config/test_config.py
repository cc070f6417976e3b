from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_pp import CompileConfig, ConfigError, Experiment, MegatronPPModelConfig, RopeScalingConfig
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.keys import walk
from megatron_pp.experiment.yaml_file import read_yaml, yaml_of


def value_at(exp, key):
    for name in key.split("."):
        exp = getattr(exp, name)
    return exp


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optim_cfg.lr=3e-4", 3e-4),
        ("optim_cfg.lr=1", 1.0),
        ("trainer_cfg.train_iters=1e3", 1000),
        ("trainer_cfg.train_iters=10_000", 10000),
        ("model_cfg.qk_norm=True", True),
        ("model_cfg.fp32_output=false", False),
        ("model_cfg.compile=None", None),
        ("model_cfg.compile=none", None),
        ("model_cfg.compile=null", None),
        ("model_cfg.compile={fullgraph: true}", CompileConfig(fullgraph=True)),
        ("model_cfg.params_dtype=fp32", "float32"),
        ("model_cfg.default_compile_level=2", 2),
        ("model_cfg.parallel.schedule=1F1B", "1f1b"),
        ("data_cfg.paths=[../a b,c.txt]", ["../a b", "c.txt"]),
        ("data_cfg.paths=one.txt", ["one.txt"]),
        ("trainer_cfg.output_dir=007", "007"),
        ("trainer_cfg.output_dir=a=b #${c}", "a=b #${c}"),
    ],
)
def test_overrides_are_read_as_people_type_them(override, expected):
    found = value_at(apply_overrides(Experiment(), [override]), override.partition("=")[0])
    assert found == expected and type(found) is type(expected)


def test_a_key_under_an_unset_section_turns_it_on_in_a_copy():
    original = Experiment()
    changed = apply_overrides(original, ["model_cfg.rope_scaling.factor=4"])
    assert (changed.model_cfg.rope_scaling, original.model_cfg.rope_scaling) == (RopeScalingConfig(factor=4), None)


@pytest.mark.parametrize(
    ("overrides", "world_size", "message"),
    [
        ("model_cfg.num_layer=2", 1, "unknown key model_cfg.num_layer; did you mean model_cfg.num_layers?"),
        ("lrr=1", 1, "did you mean optim_cfg.lr?"),
        ("model_cfg.pp=2", 1, "did you mean model_cfg.parallel.pp?"),
        ("train_iters", 1, "write key=value with no spaces, as in trainer_cfg.train_iters="),
        ("model_cfg.num_layers=two", 1, "model_cfg.num_layers must be an integer, not 'two'"),
        ("model_cfg.num_layers=2.5", 1, "must be an integer"),
        ("model_cfg.num_layers=0", 1, "must be at least 1"),
        ("model_cfg.qk_norm=maybe", 1, "true or false"),
        ("model_cfg.compile=fast", 1, "must be a CompileConfig"),
        ("model_cfg.params_dtype=float16", 1, "use bfloat16 or float32"),
        ("model_cfg.default_compile_level=4", 1, "use 0, 1, 2 or 3"),
        ("model_cfg.default_compile_level=2 model_cfg.use_default_compile_configs=true", 1, "means level 3"),
        ("optim_cfg.lr=.nan", 1, "out of range"),
        ("data_cfg.paths=[a", 1, "close every bracket"),
        ("data_cfg.weights=[1,2]", 1, "2 entries for 1 paths"),
        ("model_cfg.parallel.pp=3", 4, "pp=3 does not divide 4 processes; use pp=1, 2 or 4"),
        ("model_cfg.parallel.pp=8", 8, "num_layers=4 is too few for 8 stages"),
        ("model_cfg.parallel.virtual_stages=2", 1, "needs a pipeline"),
        (
            "model_cfg.parallel.pp=2 model_cfg.parallel.virtual_stages=2 model_cfg.parallel.schedule=gpipe",
            2,
            "one stage",
        ),
        ("model_cfg.parallel.pp=2 model_cfg.parallel.layer_split=[1,2]", 2, "adding up to num_layers=4"),
        ("model_cfg.parallel.pp=3 model_cfg.parallel.layer_split=[2,0,2]", 3, "leaves a stage empty"),
        ("model_cfg.num_attention_heads=3", 1, "does not divide hidden_size=128"),
        ("model_cfg.num_query_groups=3", 1, "use 1, 2 or 4"),
        ("model_cfg.head_dim=7", 1, "even width"),
        ("model_cfg.parallel.cp=2 data_cfg.seq_len=15", 2, "use seq_len=14 or 16"),
        ("trainer_cfg.micro_batch_size=3", 2, "use a multiple of 6, or micro_batch_size=1, 2 or 4"),
        ("model_cfg.parallel.pp=2 model_cfg.parallel.schedule=1f1b trainer_cfg.global_batch_size=1", 2, "size=2"),
        (
            "model_cfg.parallel.pp=2 model_cfg.parallel.schedule=interleaved trainer_cfg.global_batch_size=5",
            2,
            "size=6",
        ),
        ("model_cfg.moe.num_experts=6 model_cfg.parallel.ep=4", 4, "ep=4 does not divide moe.num_experts=6"),
        ("model_cfg.moe.top_k=9", 1, "top_k=9 is above num_experts=8"),
        ("model_cfg.moe.num_dense_layers=4", 1, "leaves none of the 4 layers"),
        ("model_cfg.moe.top_k=1 model_cfg.parallel.ep=2", 1, "does not divide the 1 data-parallel rank"),
        ("model_cfg.parallel.ep=2", 2, "needs experts"),
        ("model_cfg.lora.target_modules=[q_proj,qkv]", 1, "'qkv' matches no module of this model; use q_proj, k_proj"),
        ("model_cfg.lora.target_modules=[experts]", 1, "'experts' matches no module"),
        ("model_cfg.lora.target_modules=[]", 1, "nothing to adapt"),
        ("model_cfg.lora.modules_to_save=[gate]", 1, "modules_to_save: 'gate' matches no module"),
        ("model_cfg.lora.moe_lora_mode=perft_e", 1, "this model has none"),
        ("model_cfg.lora.save_dtype=int8", 1, "save_dtype=int8 is not supported; use bfloat16 or float32"),
        ("model_cfg.lora.rank=4 model_cfg.moe.bias_update_rate=0.1", 1, "would change the base"),
        ("optim_cfg.min_lr=1", 1, "above lr"),
        ("optim_cfg.wsd_decay_iters=5", 1, "needs decay_style=wsd"),
        ("optim_cfg.decay_style=constant optim_cfg.min_lr=0", 1, "never decays"),
    ],
)
def test_a_bad_setting_names_its_key_and_the_fix(overrides, world_size, message):
    with pytest.raises(ConfigError) as caught:
        apply_overrides(Experiment(), overrides.split(" ")).resolved(world_size)
    assert message in str(caught.value)


@given(
    st.sampled_from([key.name for key in walk(Experiment) if not key.name.endswith(("pretrained", "adapter"))]),
    st.text(max_size=8),
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_any_override_is_applied_or_refused_cleanly(key, text):
    try:
        resolved = apply_overrides(Experiment(), [f"{key}={text}"]).resolved()
    except ConfigError as error:
        assert key.rpartition(".")[2] in str(error)
    else:
        assert resolved.resolved() == resolved


def test_values_set_in_a_recipe_are_checked_too():
    assert MegatronPPModelConfig(params_dtype=torch.float32).resolved().params_dtype == "float32"
    with pytest.raises(ConfigError, match="hidden_size must be an integer"):
        Experiment(model_cfg=MegatronPPModelConfig(hidden_size="wide")).resolved()
    mistyped = Experiment()
    mistyped.trainer_cfg.train_iter = 5
    with pytest.raises(ConfigError, match=r"did you mean trainer_cfg\.train_iters"):
        mistyped.resolved()


def test_a_saved_config_loads_back_equal(tmp_path):
    exp = apply_overrides(Experiment(), ["model_cfg.rope_scaling.factor=2", "data_cfg.text_key=1e3"]).resolved()
    exp.trainer_cfg = replace(exp.trainer_cfg, output_dir="runs/${odd} ${")
    (tmp_path / "config.yaml").write_text(exp.to_yaml())
    assert Experiment.from_yaml(tmp_path / "config.yaml") == exp


AWKWARD_PIECES = st.sampled_from(
    [*"01_.:eE+-#'\"\\ \n\t~*&!|>,[]{}?=yné\x85\u2028", "none", "None", "null", "true", "off", "???", "${", "0x", ": "]
)


@settings(max_examples=150)
@given(st.lists(AWKWARD_PIECES, max_size=5).map("".join) | st.text(max_size=8), st.floats(allow_nan=False))
@example("none", 1e-5)
@example("1e3", 1e22)
@example("1._e5", 0.0)
@example("2026-01-31", 0.0)
@example("???", 0.0)
@example("\\???", 0.0)
@example("a\nb: none\nc", 0.0)
def test_any_string_or_number_is_read_back_from_a_config_file_unchanged(text, number):
    values = {
        "data_cfg": {"text_key": text, "paths": [text, text], "validation": {text: [text]}},
        "optim_cfg": {"lr": number},
    }
    Path("config.yaml").write_text(yaml_of(values), encoding="utf-8")
    assert read_yaml(Path("config.yaml"), Experiment) == values


def test_a_path_in_a_config_that_is_not_resolved_is_saved_as_text():
    exp = Experiment()
    exp.trainer_cfg.output_dir = Path("runs/mine")
    assert "  output_dir: runs/mine\n" in exp.to_yaml()


@pytest.mark.parametrize(
    ("text", "message"),
    [("format_version: 2", "upgrade"), ("[", "cannot read"), ("- a", "not a config"), ("model: {}", "model_cfg")],
)
def test_a_bad_saved_config_is_named(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Experiment.from_yaml(tmp_path / "config.yaml")


def test_every_key_is_documented():
    assert [key.name for key in walk(Experiment) if not key.doc] == []
