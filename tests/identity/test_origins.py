"""A value comes from the user, else from the starting weights, else from the default, in Python as in overrides."""

import copy
import dataclasses
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_pp import (
    Experiment,
    LoRAConfig,
    MegatronPPModelConfig,
    MoEConfig,
    OptimConfig,
    PackedModel,
    ParallelConfig,
    RopeScalingConfig,
    TrainerConfig,
    cli,
    lm_trainer,
)
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.keys import checked
from megatron_pp.config.schema.origins import is_set
from megatron_pp.experiment.model import resolve_model
from tests.helpers import VOCAB, error_of, logits_of, tiny_experiment, tiny_model, tiny_moe, wake_adapters
from tests.references import load_reference, save_reference

IDS = torch.randint(VOCAB, (2, 40), generator=torch.Generator().manual_seed(0))
PLAIN = {"params_dtype": "float32", "compile": None}
POSITIONS = "rope_theta=500", "rope_scaling={kind: linear, factor: 8}", "norm_eps=1e-2", "sliding_window=8"


def set_keys(section):
    return {field.name for field in dataclasses.fields(section) if is_set(section, field.name)}


def test_a_default_that_the_user_chose_is_known_as_chosen_through_every_kind_of_copy():
    cfg = replace(MegatronPPModelConfig(pretrained=None, rope_theta=10000.0), norm_eps=1e-5)
    cfg.qk_norm = False
    typed = apply_overrides(
        Experiment(model_cfg=cfg), ["num_layers=4", "moe={top_k: 2}", "moe.num_experts=8"]
    ).model_cfg
    for found in copy.copy(typed), pickle.loads(pickle.dumps(typed)), checked(type(cfg), typed), resolve_model(typed):
        assert set_keys(found) == {"pretrained", "rope_theta", "norm_eps", "qk_norm", "num_layers", "moe"}
        assert set_keys(found.moe) == {"top_k", "num_experts"}
    assert cfg == MegatronPPModelConfig() and vars(cfg).keys() == dataclasses.asdict(cfg).keys()
    assert "num_layers" not in set_keys(cfg)


def train(dataset, name, *overrides, model=None):
    exp = tiny_experiment(dataset, name, "train_iters=0", "global_batch_size=2", "eval_interval=0")
    exp.model_cfg = model or tiny_model(num_layers=2)
    return lm_trainer.train(apply_overrides(exp, overrides))


def save_moe_base(aux_loss_coeff):
    return save_reference("base", "qwen3-moe", changes={"router_aux_loss_coef": aux_loss_coeff, "num_hidden_layers": 1})


def saved(name):
    return Experiment.from_yaml(Path(name, "config.yaml")).model_cfg


@pytest.mark.parametrize("child", [None, MegatronPPModelConfig(**PLAIN), tiny_model(num_layers=2, lora=LoRAConfig())])
def test_a_child_computes_what_its_parent_did_and_goes_on_without_it(child, dataset):
    parent = train(dataset, "parent", *POSITIONS, "train_iters=1").forward([IDS])[0]
    torch.testing.assert_close(train(dataset, "child", "init_from=parent", model=child).forward([IDS])[0], parent)
    Path("parent").rename("gone")
    train(dataset, "child", "init_from=parent", "train_iters=1", model=child)
    found = saved("child")
    assert (found.rope_theta, found.sliding_window) == (500, 8)


def test_a_child_keeps_what_its_user_set_even_to_the_default(dataset):
    train(dataset, "parent", *POSITIONS)
    mine = tiny_model(num_layers=2, rope_theta=10000.0, sliding_window=None, rope_scaling=RopeScalingConfig(factor=2))
    train(dataset, "child", "init_from=parent", model=mine)
    found = saved("child")
    assert (found.rope_theta, found.sliding_window, found.norm_eps) == (10000, None, 1e-2)
    assert found.rope_scaling == RopeScalingConfig(kind="linear", factor=2)


def test_weights_load_under_other_positions_only_where_those_were_set():
    PackedModel(tiny_model(rope_theta=500.0)).save_checkpoint("saved")
    load = lambda cfg: PackedModel(cfg).load_checkpoint("saved", weights_only=True)  # noqa: E731
    assert "rope_theta is 500.0 there and 10000.0 here" in error_of(load, tiny_model())
    load(tiny_model(rope_theta=10000.0))


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 300.0, "original_max_position_embeddings": 16}


def with_yarn(way):
    scaling = RopeScalingConfig(kind="yarn", factor=4)
    if way == "constructor":
        return MegatronPPModelConfig(pretrained="base", rope_scaling=scaling, **PLAIN)
    if way == "in the recipe":
        return apply_overrides(
            Experiment(model_cfg=tiny_model(num_layers=1, rope_scaling=scaling)), ["pretrained=base"]
        ).model_cfg
    typed = ["rope_scaling.kind=yarn", "rope_scaling.factor=4", "pretrained=base"]
    return apply_overrides(Experiment(model_cfg=tiny_model()), typed).model_cfg


@pytest.mark.parametrize("way", ["constructor", "in the recipe", "typed"])
def test_yarn_stretches_a_pretrained_model_as_in_transformers_and_in_its_export(way):
    unscaled = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}, "max_position_embeddings": 16}
    save_reference("base", changes=unscaled)
    expected = save_reference("scaled", changes={"rope_parameters": YARN})(IDS).logits
    model = PackedModel(with_yarn(way))
    torch.testing.assert_close(model.forward([IDS])[0], expected, atol=1e-4, rtol=1e-4)
    model.save_checkpoint("saved")
    cli.main(["export", "saved", "exported"])
    torch.testing.assert_close(load_reference("exported")(IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_yarn_stretches_a_parent_from_the_length_that_its_weights_were_trained_at(dataset):
    save_reference("base", changes={"max_position_embeddings": 64})
    yarn = "rope_scaling={kind: yarn, factor: 4}", "seq_len=32"
    for name, start, expected in ("tuned", ["pretrained=base"], 64), ("scratch", [], 16):
        train(dataset, name, *start)
        train(dataset, f"{name}_child", f"init_from={name}", *yarn, model=MegatronPPModelConfig(**PLAIN))
        assert saved(f"{name}_child").rope_scaling.original_length == expected
    PackedModel(tiny_model(num_layers=2)).save_checkpoint("bare")
    assert "set model_cfg.rope_scaling.original_length" in error_of(train, dataset, "child", "init_from=bare", *yarn)


def test_a_descendant_of_a_base_in_a_store_is_not_stretched_from_the_length_of_its_own_short_runs(dataset):
    save_reference("base", changes={"max_position_embeddings": 64})
    model, yarn = MegatronPPModelConfig(**PLAIN), "rope_scaling={kind: yarn, factor: 4}"
    train(dataset, "tuned", "pretrained=base")
    train(dataset, "child", "init_from=tuned", model=model)
    train(dataset, "from_disk", "init_from=child", yarn, model=model)
    assert saved("from_disk").rope_scaling.original_length == 64
    in_a_store = f"init_from={Path('child').absolute().as_uri()}"
    message = error_of(lambda: train(dataset, "from_store", in_a_store, yarn, model=model))
    assert "set model_cfg.rope_scaling.original_length" in message


def test_a_short_run_in_between_does_not_shorten_the_length_that_weights_were_trained_at(dataset):
    train(dataset, "long", "seq_len=64")
    train(dataset, "short", "init_from=long")
    train(dataset, "stretched", "init_from=short", "rope_scaling={kind: yarn, factor: 4}")
    cli.main(["export", "short", "exported"])
    assert saved("stretched").rope_scaling.original_length == 64
    assert load_reference("exported").config.max_position_embeddings == 64


def test_an_adapter_brings_the_positions_that_it_was_trained_with():
    save_reference("base")
    base = MegatronPPModelConfig(pretrained="base", **PLAIN)
    changed = replace(base, rope_theta=77.0, rope_scaling=RopeScalingConfig(kind="linear", factor=4), sliding_window=4)
    model = wake_adapters(PackedModel(replace(changed, lora=LoRAConfig())))
    model.save_adapter("adapter")
    torch.testing.assert_close(
        logits_of(replace(base, lora=LoRAConfig(adapter="adapter")), IDS), model.forward([IDS])[0]
    )
    other = PackedModel(replace(base, lora=LoRAConfig()))
    assert "was trained with model_cfg.rope_theta=77.0" in error_of(other.load_adapter, "adapter")
    assert resolve_model(replace(base, rope_theta=5.0, lora=LoRAConfig(adapter="adapter"))).rope_theta == 5


def test_a_config_files_scaling_stays_with_its_own_base(dataset):
    linear = {"rope_type": "linear", "factor": 8.0, "rope_theta": 10000.0}
    save_reference("scaled", changes={"rope_parameters": linear})
    save_reference("other", changes={"num_hidden_layers": 2})
    train(dataset, "run", "pretrained=scaled")
    exp = apply_overrides(Experiment.from_yaml("run/config.yaml"), ["pretrained=other"])
    assert saved("run").rope_scaling.factor == 8 and exp.resolved().model_cfg.rope_scaling is None


def test_a_window_is_refused_on_a_base_whose_family_has_none():
    save_reference("base", "deepseek-v3")
    message = error_of(resolve_model, MegatronPPModelConfig(pretrained="base", sliding_window=4))
    assert "is a deepseek_v3 model, which has sliding_window=None, not 4" in message


def test_a_parents_balancing_and_adapter_outlive_a_lora_run(dataset):
    train(dataset, "parent", "moe.aux_loss_coeff=0", "moe.bias_update_rate=0.01", model=tiny_moe())
    train(dataset, "lora", "init_from=parent", "lora.rank=4", "train_iters=2", "interval=1", model=tiny_moe())
    train(dataset, "more_lora", "init_from=lora", "lora=on", model=tiny_moe())
    more_lora = saved("more_lora")
    assert (more_lora.lora.rank, more_lora.moe.bias_update_rate) == (4, 0)
    cli.main(["average", "lora/checkpoints/step_1", "lora/checkpoints/step_2", "--output", "mean"])
    train(dataset, "full", "init_from=mean", model=tiny_moe())
    assert (saved("full").moe.aux_loss_coeff, saved("full").moe.bias_update_rate) == (0, 0.01)


def test_the_bases_balance_loss_outlives_lora_through_an_average_and_an_export(dataset):
    save_moe_base(0.02)
    train(dataset, "lora", "pretrained=base", "lora=on", "train_iters=2", "checkpoint_cfg.interval=1")
    cli.main(["average", "lora/checkpoints/step_1", "lora/checkpoints/step_2", "--output", "mean"])
    cli.main(["export", "lora", "exported"])
    for name, start in ("one", "init_from=mean"), ("two", "pretrained=exported"):
        train(dataset, name, start, model=MegatronPPModelConfig(**PLAIN))
        assert saved(name).moe.aux_loss_coeff == 0.02


@pytest.mark.parametrize("start", ["pretrained=base", "pretrained=None"])
@pytest.mark.parametrize("coeff", [0.5, 0])
def test_an_export_states_the_balance_loss_that_its_routers_were_trained_with(dataset, start, coeff):
    save_moe_base(0.02)
    train(dataset, "run", start, f"moe.aux_loss_coeff={coeff}", model=tiny_moe())
    cli.main(["export", "run", "exported"])
    assert load_reference("exported").config.router_aux_loss_coef == coeff


def test_an_export_of_a_packed_models_adapter_keeps_the_bases_balance_loss():
    save_moe_base(0.02)
    PackedModel(MegatronPPModelConfig(pretrained="base", lora=LoRAConfig(), **PLAIN)).save_checkpoint("tuned/step_1")
    cli.main(["export", "tuned/step_1", "exported"])
    assert load_reference("exported").config.router_aux_loss_coef == 0.02


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"moe": MoEConfig()}, "model_cfg.moe has no effect, since model_cfg.pretrained=base has none"),
        ({"num_layers": 2}, "model_cfg.num_layers=2 contradicts model_cfg.pretrained=base, which sets it to 4"),
        ({"hidden_size": 128}, "model_cfg.hidden_size=128 contradicts"),
        ({"qk_norm": True}, "model_cfg.qk_norm=True contradicts"),
    ],
)
def test_what_pretrained_cannot_honour_is_refused_unless_it_was_named_afterwards(settings, message):
    expected = save_reference("base")(IDS).logits
    assert message in error_of(PackedModel, MegatronPPModelConfig(pretrained="base", **settings))
    assert message in error_of(PackedModel, replace(MegatronPPModelConfig(pretrained="base"), **settings))
    replaced = replace(MegatronPPModelConfig(**settings, **PLAIN), pretrained="base")
    torch.testing.assert_close(logits_of(replaced, IDS), expected, atol=1e-4, rtol=1e-4)


def test_a_dense_base_honours_having_no_balance_loss_and_cannot_have_one():
    save_reference("base")
    assert resolve_model(MegatronPPModelConfig(pretrained="base", moe=MoEConfig(aux_loss_coeff=0))).moe is None
    with_one = MegatronPPModelConfig(pretrained="base", moe=MoEConfig(aux_loss_coeff=0.1))
    assert "moe has no effect" in error_of(resolve_model, with_one)


def test_a_dry_run_prints_a_config_file_whatever_gave_way(capsys):
    save_reference("base")
    capsys.readouterr()
    cli.main(["train", "tiny", "--dry-run", "pretrained=base", "rope_theta=77", "train_tokens=1M"])
    Path("config.yaml").write_text(capsys.readouterr().out)
    assert saved(".").rope_theta == 77


def test_experts_that_are_typed_for_a_dense_base_are_refused_in_either_order():
    save_reference("base")
    for typed in ["moe=true", "pretrained=base"], ["pretrained=base", "moe=true"]:
        assert "moe has no effect" in error_of(apply_overrides(Experiment(), typed).resolved)


def test_a_recipes_rotary_base_is_neither_dropped_nor_forced_on_a_model_that_may_be_another_release():
    theta = save_reference("base").config.rope_parameters["rope_theta"]
    same_sizes, other_sizes = (tiny_model(rope_theta=77.0, num_layers=layers) for layers in (4, 1))
    assert "set rope_theta again" in error_of(resolve_model, replace(same_sizes, pretrained="base"))
    assert resolve_model(replace(same_sizes, pretrained="base", rope_theta=77.0)).rope_theta == 77
    assert resolve_model(replace(MegatronPPModelConfig(rope_theta=77.0), pretrained="base")).rope_theta == 77
    assert resolve_model(replace(other_sizes, pretrained="base")).rope_theta == theta
    other_sizes.rope_theta = 88.0
    assert resolve_model(replace(other_sizes, pretrained="base")).rope_theta == 88


def test_a_default_that_is_set_beside_auto_is_pinned_and_one_set_before_it_is_not(tmp_path):
    def recipe(**parallel):
        return Experiment(
            model_cfg=tiny_model(parallel=ParallelConfig(tp=1, **parallel)),
            trainer_cfg=TrainerConfig(micro_batch_size=1),
        )

    def pins(exp, *overrides):
        return apply_overrides(exp, overrides).resolved().model_cfg.parallel.pinned

    assert pins(recipe(auto=True)) == ["tp", "micro_batch_size"]
    assert pins(recipe(), "cp=1", "auto=true") == ["cp"]
    (tmp_path / "config.yaml").write_text(recipe().to_yaml().replace("auto: false", "auto: true"))
    assert pins(Experiment.from_yaml(tmp_path / "config.yaml")) == []


def test_a_default_that_contradicts_a_family_is_refused():
    assert "has qk_norm=True" in error_of(resolve_model, MegatronPPModelConfig(family="qwen3", qk_norm=False))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.003),
        ({"lora": LoRAConfig()}, 0),
        ({"lora": LoRAConfig(modules_to_save=["gate"])}, 0.003),
        ({"lora": LoRAConfig(target_modules=["q_proj", "gate"])}, 0.003),
        ({"lora": LoRAConfig(), "moe": MoEConfig(aux_loss_coeff=0.01)}, 0.01),
    ],
)
def test_the_balance_loss_is_the_users_or_none_for_frozen_routers_or_the_bases(settings, expected):
    save_moe_base(0.003)
    cfg = resolve_model(MegatronPPModelConfig(pretrained="base", **settings))
    assert cfg.moe.aux_loss_coeff == expected == resolve_model(cfg).moe.aux_loss_coeff


def test_lora_on_a_run_of_ours_takes_none_of_its_balancing_and_full_training_takes_all(dataset):
    train(dataset, "parent", "moe.aux_loss_coeff=0.2", "moe.bias_update_rate=0.1", model=tiny_moe())
    for name, overrides, expected in ("lora", ["lora=on"], (0, 0)), ("full", [], (0.2, 0.1)):
        train(dataset, name, "init_from=parent", *overrides, model=tiny_moe())
        assert (saved(name).moe.aux_loss_coeff, saved(name).moe.bias_update_rate) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_is_saved_in_the_precision_that_it_was_trained_in(dtype):
    lora = LoRAConfig(modules_to_save=["model.norm"])
    model = PackedModel(tiny_model(lora=lora, params_dtype=dtype), OptimConfig())
    model.forward_backward([IDS])
    model.optimizer_step()
    model.save_adapter("adapter")
    (norm,) = (it for name, it in load_file("adapter/adapter_model.safetensors").items() if "norm" in name)
    torch.testing.assert_close(norm, dict(model.named_parameters())["final_norm.weight"].detach(), atol=0, rtol=0)


@pytest.mark.parametrize("start", ["pretrained=base", "init_from=parent", "branch_from=parent"])
@pytest.mark.parametrize(("lora", "expected"), [("lora=off", 0.003), ("lora=on", 0)])
def test_a_key_that_is_dropped_at_a_resume_follows_the_starting_weights_again(dataset, start, lora, expected):
    base = save_moe_base(0.003)
    model = MegatronPPModelConfig(**PLAIN)
    train(dataset, "parent", "pretrained=base", lora, "train_iters=4", "exit_at_iter=0", model=model)
    command = start, lora, "train_iters=4", *(["pretrained=base"] if "branch" in start else [])
    dropped = "moe.aux_loss_coeff=0.05", "moe.z_loss_coeff=0.01", f"hidden_size={base.config.hidden_size}"
    train(dataset, "run", *command, *dropped, "exit_at_iter=1", model=model)
    assert saved("run").moe.aux_loss_coeff == 0.05
    Path("base").rename("gone")
    for step in (2, 3):
        train(dataset, "run", *command, f"exit_at_iter={step}", model=model)
        moe = saved("run").moe
        assert (moe.aux_loss_coeff, moe.z_loss_coeff) == (expected, 0)
    train(dataset, "run", *command, *dropped, "exit_at_iter=4", model=model)
    train(dataset, "run", *command, "train_iters=5", model=model)
    assert saved("run").moe.aux_loss_coeff == expected


@pytest.mark.parametrize("base", ["pretrained=base", "pretrained=None"])
def test_a_branch_that_sets_no_balance_loss_keeps_its_parents(dataset, base):
    save_moe_base(0.003)
    train(dataset, "parent", "pretrained=base", "moe.aux_loss_coeff=0.05", "train_iters=2", "exit_at_iter=1")
    train(dataset, "run", "branch_from=parent", base, "train_iters=2", model=MegatronPPModelConfig(**PLAIN))
    assert saved("run").moe.aux_loss_coeff == 0.05


def test_a_parent_that_does_not_exist_is_named_where_our_defaults_stand_in_for_it(capsys):
    Path("child.py").write_text("import megatron_pp as mpp\ndef experiment(): return mpp.Experiment()\n")
    for command in ["plan"], ["train", "ep=2"], ["train", "--dry-run", "pp=8"], ["slurm", "--nodes=8", "ep=2"]:
        with pytest.raises(SystemExit):
            cli.main([command[0], "child.py", *command[1:], "init_from=absent"])
        assert "checkpoint_cfg.init_from=absent holds no checkpoint" in capsys.readouterr().err
    for command in ["plan", "tiny"], ["train", "child.py", "--dry-run"]:
        cli.main([*command, "init_from=absent"])
        assert "warning: checkpoint_cfg.init_from=absent holds no checkpoint yet" in capsys.readouterr().out
