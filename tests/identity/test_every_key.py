"""A change of any key gives another default folder, unless that key is shown here to leave the curve as it is."""

import copy
import dataclasses
import typing
from dataclasses import dataclass
from pathlib import Path

import pytest

from megatron_pp import (
    BlockPlugIn,
    CallbackPlugIn,
    DataPlugIn,
    Experiment,
    LossPlugIn,
    MixerPlugIn,
    MLPPlugIn,
    OptimizerPlugIn,
    SchedulePlugIn,
)
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.keys import is_section, item_type, plug_in_type, section_type, split_optional, walk
from megatron_pp.train.startup.default_folder import default_folder
from megatron_pp.train.state.identity import RequestedExperiment
from tests.families.models import MODELS
from tests.helpers import assert_same_curve, run, tiny_experiment, write_dataset
from tests.long import long_case

ON_ONE_RANK = {
    "kernels": {
        "model_cfg.kernels.attention": "masked",
        "model_cfg.kernels.grouped": "loop",
        "model_cfg.kernels.weight_gradient": "rounded",
        "model_cfg.kernels.grouped_weight_gradient": "loop",
        "model_cfg.kernels.norm": "plain",
        "model_cfg.kernels.loss": "eager",
        "model_cfg.kernels.update": "plain",
        "model_cfg.kernels.linear": "torch",
        "model_cfg.kernels.delta_rule": "chunked",
        "model_cfg.kernels.fused_experts": "plain",
        "model_cfg.kernels.tuning_seconds": "0",
    },
    "memory": {
        "model_cfg.fused_loss": "false",
        "model_cfg.recompute": "full",
        "model_cfg.offload": "[optimizer,activations]",
        "trainer_cfg.micro_batch_size": "4",
    },
    "data": {
        "model_cfg.allow_new_vocabulary": "true",
        "data_cfg.cache_dir": "cache",
        "data_cfg.validation": "{other: [other]}",
        "data_cfg.allow_changed_data": "true",
        "data_cfg.allow_dropping": "[reasoning]",
        "data_cfg.url_cache_gb": "1",
        "data_cfg.url_retry_minutes": "1",
        "trainer_cfg.eval_interval": "1",
        "trainer_cfg.eval_iters": "2",
        "checkpoint_cfg.interval_minutes": "1e-9",
    },
    "fault tolerance": {
        "model_cfg.check_nan": "true",
        "model_cfg.parallel.memory_limit_gb": "3",
        "trainer_cfg.max_skipped_steps": "1",
        "trainer_cfg.heartbeat_timeout": "300",
        "trainer_cfg.step_timeout": "None",
        "trainer_cfg.replay_interval": "2",
        "trainer_cfg.exit_after_minutes": "100",
        "checkpoint_cfg.keep_every": "2",
        "checkpoint_cfg.background": "false",
        "checkpoint_cfg.retry_minutes": "0",
    },
    "monitoring": {
        "trainer_cfg.profile_steps": "[2]",
        "monitor_cfg.tensorboard": "true",
        "monitor_cfg.loss_spike_sigmas": "0.1",
        "monitor_cfg.straggler_factor": "None",
        "monitor_cfg.layer_stats_interval": "1",
    },
    "checkpoints": {
        "trainer_cfg.output_dir": "elsewhere",
        "trainer_cfg.cpu_threads": "1",
        "checkpoint_cfg.interval": "1",
        "checkpoint_cfg.keep": "1",
        "checkpoint_cfg.mirror": "mirror",
        "checkpoint_cfg.mirror_wait_minutes": "1",
    },
    "fewer lines": {
        "trainer_cfg.exit_at_iter": "3",
        "trainer_cfg.log_interval": "2",
    },
}
"""The keys of a group share a run. A key that would take away the effect of another is in another group."""
TOGETHER = {
    "lora": (
        1,
        ["lora=on"],
        {
            "lora.save_dtype": "bfloat16",
            "lora.save_format": "vllm",
            "lora.broadcast_interval": "1",
            "lora.keep_broadcasts": "1",
        },
    ),
    "traced": (
        1,
        [],
        {"compile": "on", "compile.backend": "eager", "compile.fullgraph": "true", "compile.dynamic": "false"},
    ),
    "compiled": (
        1,
        [],
        {"compile.mode": "default", "default_compile_level": "3", "use_default_compile_configs": "true"},
    ),
    "pipeline": (
        2,
        [],
        {"parallel.pp": "2", "parallel.schedule": "interleaved"}
        | {"parallel.virtual_stages": "2", "parallel.layer_split": "[0,1,1,0]", "parallel.send_time": "1"},
    ),
    "sharded": (2, [], {"parallel.zero": "3", "parallel.zero_ranks": "2", "parallel.grad_bucket_size": "100"}),
    "tensor": (2, [], {"parallel.tp": "2", "parallel.ep": "2"}),
    "context": (2, [], {"parallel.cp": "2"}),
    "planned": (2, [], {"parallel.auto": "true", "parallel.pinned": "[tp]", "parallel.planned": "pp=1"}),
}
"""Each group has a world size, the overrides of both runs, and keys of model_cfg that need each other."""
CANNOT_RUN_HERE = {"model_cfg.kernels.fp8_linear": "transformer_engine"}
"""It needs a GPU. tests/gpu compares this kernel with the plain one."""
WANDB = {"monitor_cfg.wandb_project": "p"}
OF_GROUPS = {f"model_cfg.{key}": value for *_, keys in TOGETHER.values() for key, value in keys.items()}
OF_ONE_RANK = {key: value for keys in ON_ONE_RANK.values() for key, value in keys.items()}
SAME_CURVE = OF_ONE_RANK | OF_GROUPS | CANNOT_RUN_HERE | WANDB

PLUG_INS = {}
for kind in (
    BlockPlugIn,
    MixerPlugIn,
    MLPPlugIn,
    DataPlugIn,
    SchedulePlugIn,
    OptimizerPlugIn,
    LossPlugIn,
    CallbackPlugIn,
):

    @dataclass
    class Unbuilt(kind, tag="test_every_key"):
        size: int = 1

        def build(self, *_):
            raise NotImplementedError

    PLUG_INS[kind] = Unbuilt

SECTIONS_ON = [f"{name}=on" for name in ("rope_scaling", "moe", "lora", "linear_attention", "latent_attention", "mtp")]
ALL_ON = apply_overrides(
    Experiment(), [*SECTIONS_ON, "phases=[{seq_len: 8}]", "batch_ramp=[{batch_size: 2}]", "paths=a"]
)
ALWAYS_ON = {key.name for key in walk(Experiment()) if is_section(key.value) and not split_optional(key.annotation)[1]}
KEYS = {key.name: key for key in walk(ALL_ON) if key.name not in ALWAYS_ON and not key.name.endswith(".0")}


def another_value(annotation, value):
    """Returns a valid value of this type that is not `value`."""
    kind = split_optional(annotation)[0]
    while typing.get_origin(kind) is typing.Annotated:
        kind = typing.get_args(kind)[0]
    if plug_in_type(kind):
        return PLUG_INS[kind]()
    if section_type(kind):
        return None
    if typing.get_origin(kind) is typing.Literal:
        return next(choice for choice in typing.get_args(kind) if choice != value)
    if typing.get_origin(kind) is list:
        return [*(value or []), value[0] if value else another_value(item_type(kind), None)]
    if kind in (bool, str):
        return not value if kind is bool else "other"
    return (value or 0) + 1 if kind is int else (value or 1) / 2


def folder_of(exp):
    return default_folder(RequestedExperiment(exp))


def with_value(exp, key, value):
    *sections, name = key.split(".")
    holder = exp = copy.deepcopy(exp)
    for section in sections:
        holder = holder[int(section)] if section.isdigit() else getattr(holder, section)
    setattr(holder, name, value)
    return exp


def test_each_key_gives_a_folder_of_its_own_unless_it_keeps_the_curve():
    assert len(KEYS) > 200 and SAME_CURVE.keys() <= KEYS.keys()
    unchanged = folder_of(ALL_ON)
    folders = {unchanged: "no change"}
    for name, key in KEYS.items():
        if name in SAME_CURVE:
            assert folder_of(apply_overrides(ALL_ON, [f"{name}={SAME_CURVE[name]}"])) == unchanged, name
        else:
            folder = folder_of(with_value(ALL_ON, name, another_value(key.annotation, key.value)))
            assert folders.setdefault(folder, name) == name, f"{name} is declared to keep the curve; show that here"


def test_the_threshold_of_spikes_counts_once_it_decides_rollbacks():
    exp = apply_overrides(ALL_ON, ["rollback_on_spike=true"])
    assert folder_of(apply_overrides(exp, ["loss_spike_sigmas=3"])) != folder_of(exp)


def test_a_new_key_counts_once_it_is_set_and_not_before():
    @dataclass
    class Later(type(ALL_ON.optim_cfg)):
        new_key: float = 1.0

    folders = [folder_of(dataclasses.replace(ALL_ON, optim_cfg=cfg)) for cfg in (Later(), Later(new_key=2.0))]
    assert folders[0] == folder_of(ALL_ON) != folders[1]


def test_a_plug_ins_field_counts_unless_it_is_declared_not_to():
    @dataclass
    class Printing(PLUG_INS[CallbackPlugIn], tag="test_printing"):
        every: int = dataclasses.field(default=10, metadata={"changes_curve": False})

    plug_ins = Printing(), Printing(every=5), Printing(size=2)
    folders = [folder_of(with_value(ALL_ON, "trainer_cfg.callbacks", [it])) for it in plug_ins]
    assert folders[0] == folders[1] != folders[2]


def training_curve(dataset, overrides, ranks=None, world_size=1):
    small = "num_layers=2", "train_iters=4", "global_batch_size=4", "hidden_dropout=0.1"
    exp = tiny_experiment(dataset, "run", *MODELS["qwen3_5_moe"], *small, *overrides)
    exp.trainer_cfg.output_dir = str(Path(exp.trainer_cfg.output_dir).absolute())
    return [line | {"val_loss": 0} for line in run(exp, ranks, world_size)]


@pytest.fixture(scope="module")
def plain(dataset):
    return training_curve(dataset, [])


@pytest.mark.parametrize("group", ON_ONE_RANK)
def test_a_key_that_keeps_the_folder_keeps_the_curve(group, dataset, plain):
    write_dataset("other", [range(40)])
    found = training_curve(dataset, [f"{key}={value}" for key, value in ON_ONE_RANK[group].items()])
    assert len(found) >= 2
    assert_same_curve(found, [plain[line["step"] - 1] for line in found])


@pytest.mark.filterwarnings("ignore:model_cfg.use_default_compile_configs")
@pytest.mark.parametrize("group", [long_case(name) if name == "compiled" else name for name in TOGETHER])
def test_keys_that_keep_the_folder_together_keep_the_curve(group, dataset, plain, ranks):
    world_size, both, keys = TOGETHER[group]
    expected = training_curve(dataset, [*both, "output_dir=plain"]) if both else plain
    changes = [f"model_cfg.{key}={value}" for key, value in keys.items()]
    assert_same_curve(training_curve(dataset, [*both, *changes], ranks, world_size), expected)


def test_wandb_keeps_the_curve(dataset, plain, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert_same_curve(training_curve(dataset, [f"{key}={value}" for key, value in WANDB.items()]), plain)
