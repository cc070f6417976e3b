import json
import os
import shutil
import threading
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_pp import Experiment, LoRAConfig, PackedModel, ParallelConfig, cli
from tests.checkpoint.test_faults import contents, flip_a_bit
from tests.helpers import (
    OPTIM,
    PP2,
    error_of,
    random_batch,
    run,
    tiny_experiment,
    tiny_model,
    tiny_moe,
    train,
    wake_adapters,
)
from tests.long import long_case
from tests.model.pretrained import save_two_layers
from tests.model.test_moe import MODES
from tests.references import BEYOND_LLAMA, load_reference
from tests.train.test_resume import loaded_weights

IDS = random_batch(0)["input_ids"]
WEIGHTS = "adapter_model.safetensors"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
BASE = "model_cfg.num_layers=2", "model_cfg.moe.num_experts=4", "trainer_cfg.micro_batch_size=4"
LORA = *BASE, "model_cfg.lora.rank=3"
ONE_MICRO_BATCH = "trainer_cfg.global_batch_size=4"


def assert_same_logits(theirs, ours):
    torch.testing.assert_close(theirs(IDS).logits, ours.forward([IDS])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3-moe", {"dropout": 0.1}),
        ("qwen3-moe", {"target_modules": ["up_proj", "k_proj"], "modules_to_save": ["lm_head", "gate", "norm"]}),
        ("qwen3-moe-dense-first", {}),
        ("qwen3-moe-dense-first", {"target_modules": ["experts"]}),
        ("qwen3-moe-dense-first", {"target_modules": ["mlp.gate_proj", "layers.1.self_attn.v_proj"]}),
        ("mixtral", {"modules_to_save": ["gate"]}),
        ("mixtral", {"target_modules": ["w1"]}),
        ("llama-tied-llama3-rope", {"modules_to_save": ["lm_head"]}),
        *(long_case(family, {}) for family in BEYOND_LLAMA),
        ("qwen3.5-moe", {"target_modules": ["up_proj", "in_proj_qkv"], "modules_to_save": ["conv1d", "norm"]}),
        ("gpt-oss", {"target_modules": ["layers.1.mlp.experts.down_proj"], "modules_to_save": ["router"]}),
        ("gpt-oss", {"target_modules": ["router", "experts"]}),
        ("glm4-moe", {"target_modules": ["gate", "gate_proj"], "dropout": 0.1}),
        ("mixtral", {"target_modules": ["gate", "q_proj"]}),
        ("deepseek-v3", {"target_modules": ["kv_b_proj"], "modules_to_save": ["gate"]}),
    ],
)
def test_peft_and_the_merged_export_give_our_logits(tmp_path, family, settings):
    save_two_layers(tmp_path / "base", family)
    lora = LoRAConfig(rank=4, alpha=6, save_dtype="float32", **settings)
    ours = wake_adapters(PackedModel(tiny_model(pretrained=str(tmp_path / "base"), lora=lora), OPTIM))
    ours.forward_backward([IDS])
    ours.optimizer_step()
    ours.save_adapter(tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(load_reference(tmp_path / "base"), tmp_path / "adapter"), ours)

    ours.save_checkpoint(tmp_path / "checkpoint")
    cli.main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "merged")])
    assert_same_logits(merged := load_reference(tmp_path / "merged"), ours)
    reloaded = tiny_model(pretrained=str(tmp_path / "base"), lora=LoRAConfig(adapter=str(tmp_path / "adapter")))
    assert_same_logits(merged, again := PackedModel(reloaded))
    assert again.model_cfg.lora.rank == 4


def test_an_adapter_of_sigmoid_experts_loads_from_mixtrals_names(tmp_path):
    """Such a model was a Mixtral to its files before GLM-4 MoE could hold it."""
    lora = LoRAConfig(rank=2, target_modules=["w1"], modules_to_save=["gate"], save_dtype="float32")
    cfg = tiny_moe(lora, score_function="sigmoid")
    (saved := wake_adapters(PackedModel(replace(cfg, family="mixtral")))).save_adapter(tmp_path / "adapter")
    loaded = PackedModel(replace(cfg, lora=LoRAConfig(adapter=str(tmp_path / "adapter"))))
    assert torch.equal(loaded.forward([IDS])[0], saved.forward([IDS])[0])


def train_and_save_adapter(cfg, folder):
    model = PackedModel(cfg, OPTIM)
    for _ in range(3):
        model.forward_backward([IDS])
        model.optimizer_step()
    model.save_adapter(folder / "adapter")
    model.save_checkpoint(folder / "checkpoint")
    reloaded = PackedModel(replace(cfg, lora=LoRAConfig(adapter=str(folder / "adapter"))))
    return model.forward([IDS])[0], reloaded.forward([IDS])[0]


def test_an_adapter_trained_under_tensor_parallelism_gives_our_logits_in_peft_and_merged(tmp_path, ranks):
    untrained = save_two_layers(tmp_path / "base", "qwen2")(IDS).logits
    lora = LoRAConfig(rank=4, save_dtype="float32")
    cfg = tiny_model(pretrained=str(tmp_path / "base"), lora=lora, parallel=ParallelConfig(tp=2))
    (ours, reloaded), _ = ranks.run(2, train_and_save_adapter, cfg, tmp_path)
    cli.main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "merged")])
    adapted = peft.PeftModel.from_pretrained(load_reference(tmp_path / "base"), tmp_path / "adapter")
    for theirs in (reloaded, adapted(IDS).logits, load_reference(tmp_path / "merged")(IDS).logits):
        torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours, untrained, atol=1e-2)


def save_peft_adapter(tmp_path, family, **settings):
    save_two_layers(tmp_path / "base", family)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    model = peft.get_peft_model(load_reference(tmp_path / "base"), config)
    model.save_pretrained(tmp_path / "adapter")
    return model, tiny_model(pretrained=str(tmp_path / "base"), lora=LoRAConfig(adapter=str(tmp_path / "adapter")))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "layers_to_transform": [1]}),
        (
            "qwen3",
            {"target_modules": ["k_proj", "up_proj"], "rank_pattern": {"k_proj": 7}, "alpha_pattern": {"up_proj": 1}},
        ),
        ("qwen3-moe", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("qwen3-moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        ("mixtral", {"target_modules": ["w2"]}),
        ("qwen3-moe", {"target_modules": "all-linear"}),
        *((family, {"target_modules": "all-linear"}) for family in BEYOND_LLAMA),
        ("gpt-oss", {"target_modules": ["v_proj"], "target_parameters": STACKS}),
        ("qwen3.5-moe", {"target_modules": [], "target_parameters": STACKS}),
        ("glm4-moe", {"target_modules": ["o_proj"], "modules_to_save": ["mlp.gate"]}),
    ],
)
def test_an_adapter_made_by_peft_gives_its_logits(tmp_path, family, settings):
    theirs, cfg = save_peft_adapter(tmp_path, family, **settings)
    assert_same_logits(theirs, PackedModel(cfg))


def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(tmp_path):
    _, cfg = save_peft_adapter(tmp_path / "dora", "llama", target_modules=["q_proj"], use_dora=True)
    assert "use_dora=true, which is not supported" in error_of(PackedModel, cfg)
    _, cfg = save_peft_adapter(tmp_path, "llama", target_modules=["q_proj"])
    assert (
        "for another base model: model.layers.0.self_attn.q_proj.lora_A.weight is [4, 32] there and [4, 16]"
        in error_of(PackedModel, tiny_model(hidden_size=16, lora=cfg.lora))
    )
    assert "for another base model: it adapts model.layers.1" in error_of(
        PackedModel, tiny_model(num_layers=1, lora=cfg.lora)
    )
    path = tmp_path / "adapter" / WEIGHTS
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, {"format_version": "2"})
    assert "format version 2; upgrade" in error_of(PackedModel, cfg)
    os.truncate(path, 100)
    assert "truncated" in error_of(PackedModel, cfg)
    path.unlink()
    assert f"has no {WEIGHTS}" in error_of(PackedModel, cfg)


@pytest.mark.parametrize("mode", MODES)
def test_an_adapter_from_four_ranks_loads_over_its_own_base_only(tmp_path, dataset, ranks, capsys, mode):
    settings = f"model_cfg.lora.moe_lora_mode={mode}", "model_cfg.lora.save_dtype=fp32", "trainer_cfg.train_iters=2"
    run(tiny_experiment(dataset, tmp_path / "run", *LORA, *settings, PP2, "model_cfg.parallel.ep=2"), ranks, 4)
    adapter = tmp_path / "run" / "adapters" / "step_2"
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exported"), "--adapter-only"])
    torch.testing.assert_close(load_file(tmp_path / "exported" / WEIGHTS), load_file(adapter / WEIGHTS), atol=0, rtol=0)

    cfg = Experiment.from_yaml(tmp_path / "run" / "config.yaml").model_cfg
    cfg.parallel = ParallelConfig()
    from_checkpoint = PackedModel(cfg, init_weights=False)
    from_checkpoint.load_checkpoint(tmp_path / "run")
    cfg.lora = LoRAConfig(adapter=str(adapter))
    assert torch.equal(PackedModel(cfg).forward([IDS])[0], from_checkpoint.forward([IDS])[0])
    assert "the frozen weights differ" in error_of(lambda: PackedModel(cfg, seed=5))

    capsys.readouterr()
    cli.main(["generate", str(tmp_path / "run"), "--prompt=1 2 3", "--max-new-tokens=1", "--temperature=0"])
    assert (
        int(capsys.readouterr().out.split()[-1])
        == from_checkpoint.forward([torch.tensor([[1, 2, 3]])])[0][0, -1].argmax()
    )
    if mode != "per_projection":
        with pytest.raises((KeyError, ValueError)):
            peft.PeftConfig.from_pretrained(adapter)
        with pytest.raises(SystemExit):
            cli.main(["export", str(tmp_path / "run"), str(tmp_path / "merged")])
        assert "cannot be merged" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_save_dtype_governs_adapters_and_broadcasts(tmp_path, dataset, dtype):
    run(tiny_experiment(dataset, tmp_path, *LORA, f"model_cfg.lora.save_dtype={dtype}", "trainer_cfg.train_iters=1"))
    for kind in ("adapters", "broadcasts"):
        assert {tensor.dtype for tensor in load_file(tmp_path / kind / "step_1" / WEIGHTS).values()} == {dtype}


def test_a_reader_polling_the_broadcasts_never_sees_a_partial_adapter(tmp_path, dataset):
    done, whole, partial = threading.Event(), set(), []

    def poll():
        while not done.wait(0.001):
            for folder in (tmp_path / "broadcasts").glob("step_*"):
                try:
                    (folder / "STABLE").stat()
                    rank = json.loads((folder / "adapter_config.json").read_text())["r"]
                    whole.add((folder.name, rank, len(load_file(folder / WEIGHTS))))
                except Exception as error:
                    if folder.exists():  # a pruned one is gone as a whole
                        partial.append(error)

    reader = threading.Thread(target=poll)
    reader.start()
    try:
        run(
            tiny_experiment(
                dataset,
                tmp_path,
                *LORA,
                ONE_MICRO_BATCH,
                "model_cfg.lora.broadcast_interval=1",
                "model_cfg.lora.keep_broadcasts=3",
            )
        )
    finally:
        done.set()
        reader.join()
    assert not partial and len(whole) >= 5 and {found[1:] for found in whole} == {(3, 2 * 2 * (4 + 4 * 3))}
    assert sorted(path.name for path in (tmp_path / "broadcasts").iterdir()) == ["step_10", "step_8", "step_9"]


def test_a_lora_run_writes_its_base_once_and_leaves_it_bit_identical(tmp_path, dataset):
    parent, child = tmp_path / "parent", tmp_path / "child"
    run(tiny_experiment(dataset, parent, *BASE, "trainer_cfg.train_iters=2"))
    settings = (
        *LORA,
        ONE_MICRO_BATCH,
        f"checkpoint_cfg.init_from={parent}",
        "checkpoint_cfg.interval=2",
        "model_cfg.lora.broadcast_interval=0",
    )
    run(tiny_experiment(dataset, child, *settings, "trainer_cfg.exit_at_iter=2"))
    (base,) = (child / "checkpoints").glob("base-*")
    written = (base / "manifest.json").stat().st_mtime_ns, contents(base)
    metrics = run(tiny_experiment(dataset, child, *settings))
    assert metrics[-1]["val_loss"] < metrics[4]["val_loss"]
    assert ((base / "manifest.json").stat().st_mtime_ns, contents(base)) == written
    assert b"qkv.weight" not in (child / "checkpoints" / "step_10" / ".metadata").read_bytes()
    assert sorted(path.name for path in (child / "adapters").iterdir()) == ["step_10", "step_6", "step_8"]
    assert not (child / "broadcasts").exists()
    frozen = {name: weight for name, weight in loaded_weights(child).items() if ".lora_" not in name}
    torch.testing.assert_close(frozen, loaded_weights(parent), atol=0, rtol=0)

    continued = f"model_cfg.lora.adapter={child / 'adapters' / 'step_10'}", "trainer_cfg.exit_at_iter=0"
    run(tiny_experiment(dataset, tmp_path / "next", *settings, *continued))
    torch.testing.assert_close(loaded_weights(tmp_path / "next"), loaded_weights(child), atol=1e-3, rtol=1e-2)  # bf16

    flip_a_bit(base / "__0_0.distcp")
    shutil.rmtree(parent)
    message = error_of(train, tiny_experiment(dataset, child, *settings))
    assert f"{base.name}/__0_0.distcp does not match" in message and "cannot be made again" in message


def test_adapters_of_steps_that_run_again_are_replaced(tmp_path, dataset):
    exp = tiny_experiment(dataset, tmp_path, *LORA, "trainer_cfg.train_iters=4", "checkpoint_cfg.interval=2")
    run(exp)
    before = load_file(tmp_path / "broadcasts" / "step_4" / WEIGHTS)
    (tmp_path / "checkpoints" / "step_4").rename(tmp_path / "checkpoints" / "step_4.partial")  # killed mid-save
    run(exp)
    torch.testing.assert_close(load_file(tmp_path / "broadcasts" / "step_4" / WEIGHTS), before, atol=0, rtol=0)


def test_starting_over_without_checkpoints_loses_no_earlier_result(tmp_path, dataset):
    exp = tiny_experiment(dataset, tmp_path, *LORA, "trainer_cfg.train_iters=1")
    run(exp)
    adapter, metrics = contents(tmp_path / "adapters" / "step_1"), (tmp_path / "metrics.jsonl").read_text()
    shutil.rmtree(tmp_path / "checkpoints")
    assert len(run(exp)) == 1
    assert contents(tmp_path / "adapters" / "step_1.earlier") == adapter
    assert (tmp_path / "metrics.jsonl.earlier").read_text() == metrics


def test_an_adapter_is_never_saved_over_a_folder(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "already exists" in error_of(PackedModel(tiny_moe(LoRAConfig())).save_adapter, tmp_path)
