"""A key that is typed from another tool gets our equivalent in its error."""

import contextlib
import dataclasses
import re
from dataclasses import dataclass

import pytest
import yaml

from megatron_pp import (
    ConfigError,
    Experiment,
    LoRAConfig,
    MegatronPPModelConfig,
    OptimConfig,
    SchedulePlugIn,
    TrainerConfig,
    cli,
)
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.overrides.short_keys import full_key
from megatron_pp.config.schema.keys import walk
from megatron_pp.config.schema.other_tools import ADVICE_BY_TOOL
from tests.helpers import ROOT, error_of

KEYS = {key.name for key in walk(Experiment)}
ENTRIES = [(name, advice) for table in ADVICE_BY_TOOL.values() for name, advice in table.items()]
OUR_KEY = re.compile(r"\w+_cfg(?:\.\w+)+")
FLAG = re.compile(r"`(--[a-z][\w-]*)")


def refusal(*overrides):
    return error_of(apply_overrides, Experiment(), overrides)


def test_every_key_that_the_advice_names_exists():
    named = {key for _, advice in ENTRIES for key in OUR_KEY.findall(advice)}
    assert len(named) > 90 and named - KEYS == set()


def test_every_override_that_the_advice_spells_out_is_accepted():
    overrides = {it for _, advice in ENTRIES for it in re.findall(rf"{OUR_KEY.pattern}=[^\s,]+", advice)}
    assert len(overrides) > 15
    for override in overrides:
        apply_overrides(Experiment(), [override])


def test_tools_that_share_a_name_give_the_same_advice():
    assert len(set(ENTRIES)) == len(dict(ENTRIES))


def test_every_name_in_the_tables_is_answered_or_is_a_key_of_ours_with_that_meaning():
    for name, advice in ENTRIES:
        try:
            assert full_key(Experiment, f"{name}=1") in advice or name == "optimizer", name
        except ConfigError as error:
            assert advice in str(error) or OUR_KEY.search(advice)[0] in str(error), name


def test_every_flag_on_the_page_for_megatron_users_gets_a_key_of_its_row():
    page = (ROOT / "docs" / "coming_from_megatron_lm.md").read_text()
    keys_of_flag = {flag: set() for flag in FLAG.findall(page)}
    for row in re.findall(r"^\|.*", page, re.MULTILINE):
        for flag in FLAG.findall(row):
            keys_of_flag[flag].update(OUR_KEY.findall(row))
    assert len(keys_of_flag) > 100

    for flag, keys in keys_of_flag.items():
        for typed in (flag, flag[2:], f"--{flag[2:].replace('-', '_')}", flag[2:].replace("-", "_")):
            messages = [refusal(typed), refusal(typed, "1")]
            with contextlib.suppress(ConfigError):  # some flags are short for our own key
                assert full_key(Experiment, f"{typed}=1") in keys or flag == "--optimizer"
                typed = None
            messages += [refusal(f"{typed}=1")] if typed else []
            for message in messages:
                assert any(key in message for key in keys) if keys else "; drop it, since" in message, message


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("gradient_accumulation_steps=4", "of transformers and DeepSpeed; use trainer_cfg.global_batch_size, which is"),
        ("trainer_cfg.gradient_checkpointing=true", "use model_cfg.recompute=full"),
        ("--per_device_train_batch_size 4", "use trainer_cfg.micro_batch_size"),
        ("--Learning-Rate=1e-4", "unknown key --Learning-Rate, which is a setting of transformers; use optim_cfg.lr"),
        ("model_cfg.num_hidden_layers=2", "use model_cfg.num_layers"),
        ("lora.r=8", "a setting of peft; use model_cfg.lora.rank"),
        ("--training.steps 10", "a setting of torchtitan; use trainer_cfg.train_iters"),
        ("tensor_parallel_degree=2", "use model_cfg.parallel.tp"),
        ("optimizer.lr=1e-3", "a setting of torchtitan; use optim_cfg.lr"),
        ("zero_optimization.stage=3", "a setting of DeepSpeed; use model_cfg.parallel.zero"),
        ("--lr 1e-3", "'--lr' is not an override; write key=value with no spaces, as in optim_cfg.lr=VALUE"),
        ("model_cfg.lr=1e-3", "unknown key model_cfg.lr; did you mean optim_cfg.lr?"),
        ("--optimizer=adam", "use optim_cfg.name"),
        ("--window-size=127,0", "the left size plus 1"),
        ("norm_backend=apex", "use model_cfg.kernels.norm=apex"),
        ("model_cfg.norm_backend=torch", "use model_cfg.kernels.norm=apex for Apex's RMSNorm, or else drop it"),
        ("optim_cfg.backend=apex", "use model_cfg.kernels.update=apex"),
        ("compile=None backend=apex", "use model_cfg.kernels.update=apex"),
    ],
)
def test_an_override_gets_our_equivalent(overrides, expected):
    assert expected in refusal(*overrides.split())


@pytest.mark.parametrize(
    "argument", ["--save=s3://me:secret@bucket", "--save s3://me:secret@b", "s3://me:secret@b.save"]
)
def test_no_credentials_are_shown(argument):
    assert "secret" not in refusal(argument)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"trainer_cfg": {"gradient_accumulation_steps": 4}}, "use trainer_cfg.global_batch_size"),
        ({"learning_rate": 1e-4}, "use optim_cfg.lr"),
        ({"model_cfg": {"rope_scaling": {"rope_type": "yarn"}}}, "use model_cfg.rope_scaling.kind"),
        ({"training": {"other": 1, "steps": 10}}, "training.steps, which is a setting of torchtitan"),
        ({"traner_cfg": {"max_steps": 1}}, "unknown key traner_cfg; did you mean trainer_cfg?"),
    ],
)
def test_a_config_file_gets_our_equivalent(tmp_path, content, expected):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(content))
    assert expected in error_of(Experiment.from_yaml, tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("section", "name", "expected"),
    [
        (TrainerConfig, "gradient_accumulation_steps", "use trainer_cfg.global_batch_size"),
        (TrainerConfig, "weight_decay", "did you mean optim_cfg.weight_decay?"),
        (MegatronPPModelConfig, "gradient_checkpointing", "use model_cfg.recompute=full"),
        (MegatronPPModelConfig, "norm_backend", "use model_cfg.kernels.norm=apex"),
        (OptimConfig, "backend", "use model_cfg.kernels.update=apex"),
        (LoRAConfig, "lora_alpha", "use model_cfg.lora.alpha"),
        (Experiment, "learning_rate", "use optim_cfg.lr"),
    ],
)
def test_a_keyword_and_an_attribute_get_our_equivalent(section, name, expected):
    for message in (
        error_of(lambda: section(**{name: 1})),
        error_of(lambda: dataclasses.replace(section(), **{name: 1})),
        error_of(setattr, section(), name, 1),
    ):
        assert f"unknown key {section.__name__}.{name}" in message and expected in message


def test_a_users_own_field_may_have_another_tools_name():
    @dataclass
    class Mine(OptimConfig):
        learning_rate: float = 1.0

    @dataclass
    class Stairs(SchedulePlugIn, tag="test_other_tools"):
        warmup_steps: int = 1
        max_step: int = 1

        def build(self, cfg):
            return lambda _: cfg.lr

    exp = Experiment(optim_cfg=Mine(learning_rate=2.0, schedule=Stairs()))
    exp.optim_cfg.learning_rate = 3.0
    assert apply_overrides(exp, ["warmup_steps=5"]).optim_cfg == Mine(learning_rate=3.0, schedule=Stairs(5))
    assert "did you mean optim_cfg.schedule.max_step?" in error_of(apply_overrides, exp, ["schedule.max_steps=5"])


@pytest.mark.parametrize(
    "arguments",
    [
        "train tiny gradient_checkpointing=true",
        "train tiny --gradient-checkpointing",
        "train tiny --dry-run --recompute-granularity full",
        "plan tiny gradient_checkpointing=true",
        "plan tiny --recompute-granularity full",
        "slurm tiny --nodes=1 gradient_checkpointing=true",
        "slurm tiny --gradient_checkpointing=true --nodes=1",
    ],
)
def test_the_commands_print_our_equivalent(arguments, capsys):
    with pytest.raises(SystemExit):
        cli.main(arguments.split())
    assert "use model_cfg.recompute" in capsys.readouterr().err
