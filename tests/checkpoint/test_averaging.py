"""`megatron-pp average`."""

import json
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from megatron_pp import LoRAConfig, MoEConfig, PackedModel, ParallelConfig, cli
from megatron_pp.checkpoint import streamed_save
from megatron_pp.checkpoint.assets import Assets
from megatron_pp.checkpoint.distributed_checkpoint import TensorReader
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.config.mtp import MTPConfig
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.packed_model import internals_of
from megatron_pp.parallel.zero.state_chunks import Chunk, whole_chunk
from tests.helpers import BF16, OPTIM, ROOT, random_batch, run, tiny_experiment, tiny_model, tiny_moe, wake_adapters

BIASED_EXPERTS = MoEConfig(num_experts=4, ffn_hidden_size=16, score_function="sigmoid", bias_update_rate=0.01)


def averaged(output, *checkpoints):
    cli.main(["average", *map(str, checkpoints), "--output", str(output)])
    return output


def refusal(capsys, output, *checkpoints):
    with pytest.raises(SystemExit):
        averaged(output, *checkpoints)
    return capsys.readouterr().err


def exported(checkpoint, tmp_path):
    folder = tmp_path / f"export_{len(list(tmp_path.glob('export_*')))}"
    cli.main(["export", str(checkpoint), str(folder), "--dtype=float32", "--allow-wrong-serving"])
    return load_file(folder / "model.safetensors")


def assert_is_mean_of_exports(average, checkpoints, tmp_path):
    exports = [exported(checkpoint, tmp_path) for checkpoint in checkpoints]
    expected = {name: torch.stack([each[name] for each in exports]).double().mean(0).float() for name in exports[0]}
    found = exported(average, tmp_path)
    torch.testing.assert_close(found, expected, atol=2e-7, rtol=2e-7)
    return found


def save_after_a_step(cfg, seed, folder):
    model = PackedModel(cfg, OPTIM, seed=seed)
    model.forward_backward([random_batch(seed)])
    model.optimizer_step()
    model.save_checkpoint(folder)


def saved(cfg, folder, assets=None):
    model = PackedModel(cfg)
    internals_of(model).files.assets = assets or Assets()
    model.save_checkpoint(folder)
    return folder


def test_it_is_the_mean_of_the_exports_whatever_the_layouts(tmp_path, ranks, monkeypatch):
    monkeypatch.setattr(streamed_save, "FILE_BYTES", 20_000)
    cfg = tiny_model(num_layers=2, moe=BIASED_EXPERTS, tie_embeddings=True, mtp=MTPConfig(), params_dtype="bfloat16")
    layouts = [ParallelConfig(pp=2), ParallelConfig(tp=2, ep=2), ParallelConfig(zero=3)]
    checkpoints = [tmp_path / str(seed) for seed in range(3)]
    for seed, layout in enumerate(layouts):
        ranks.run(2, save_after_a_step, replace(cfg, parallel=layout), seed, checkpoints[seed])
    found = assert_is_mean_of_exports(averaged(tmp_path / "mean", *checkpoints), checkpoints, tmp_path)
    assert found["model.layers.2.mlp.gate.e_score_correction_bias"].any()
    assert len(list((tmp_path / "mean").glob("*.distcp"))) > 3


def test_adapters_are_merged_before_the_mean(tmp_path):
    checkpoints = [saved(tiny_moe(), tmp_path / "plain")]
    for rank in (2, 4):
        lora = LoRAConfig(rank=rank, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"])
        wake_adapters(PackedModel(tiny_moe(lora), OPTIM)).save_checkpoint(tmp_path / f"rank_{rank}")
        checkpoints.append(tmp_path / f"rank_{rank}")
    found = assert_is_mean_of_exports(averaged(tmp_path / "mean", *checkpoints), checkpoints, tmp_path)
    base, manifest = exported(checkpoints[0], tmp_path), Manifest.read(tmp_path / "mean")
    changed = {name.split(".")[-2] for name in base if not torch.equal(base[name], found[name])}
    assert changed == {"q_proj", "v_proj", "w3", "w2"}
    assert manifest.base is None and manifest.model_cfg["lora"] is None


def test_the_average_of_a_run_generates_evaluates_and_starts_another(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("one two three " * 100)
    small = BF16, "model_cfg.vocab_size=None", "model_cfg.num_layers=1", "trainer_cfg.global_batch_size=2"
    run(tiny_experiment(text, tmp_path / "run", *small, "trainer_cfg.train_iters=2", "checkpoint_cfg.interval=1"))
    first, second = (tmp_path / "run" / "checkpoints" / f"step_{step}" for step in (1, 2))
    mean = averaged(tmp_path / "mean", tmp_path / "run", first)
    manifest = Manifest.read(mean)
    assert manifest.extra == {
        "averaged": [{"source": str(it), "updates": n, "seq_len": 16} for n, it in ((1, first), (2, second))],
        "experiment": (latest := Manifest.read(second).extra)["experiment"],
        "data": latest["data"],
        "identity": latest["identity"],
        "latest_position": latest["position"],
    }
    assert (manifest.tokenizer, manifest.stop_ids, manifest.groups) == ("bytes", [255], ["model"])
    capsys.readouterr()
    cli.main(["generate", str(mean), "--prompt=one", "--max-new-tokens=1"])
    assert capsys.readouterr().out.startswith("one")
    cli.main(["eval", str(mean)])
    assert "val_loss" in capsys.readouterr().out
    start = f"checkpoint_cfg.init_from={mean}", "trainer_cfg.train_iters=0"
    run(tiny_experiment(text, tmp_path / "next", *small, *start))
    assert_is_mean_of_exports(tmp_path / "next", [first, second], tmp_path)


def test_a_checkpoint_of_version_1_takes_part(tmp_path):
    old = ROOT / "tests" / "checkpoint" / "format_v1" / "run"
    (manifest,) = old.glob("checkpoints/*/manifest.json")
    cfg = replace(Manifest.read(manifest.parent).saved_model_cfg(), parallel=ParallelConfig(), compile=None)
    checkpoints = [old, saved(cfg, tmp_path / "new")]
    assert_is_mean_of_exports(averaged(tmp_path / "mean", *checkpoints), checkpoints, tmp_path)


def test_tokenizers_must_agree_and_stop_tokens_add_up(tmp_path, capsys):
    cfg, as_bytes = tiny_model(num_layers=1, vocab_size=256), load_tokenizer("bytes")
    for name in ("same", "other"):
        (tmp_path / name).mkdir()
        as_bytes.save(tmp_path / name)
    rules = json.loads((path := tmp_path / "other" / "tokenizer.json").read_text())
    rules["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    path.write_text(json.dumps(rules))
    same, other = (Assets().trained_with(load_tokenizer(str(tmp_path / name)), {7}) for name in ("same", "other"))
    first = saved(cfg, tmp_path / "first", Assets().trained_with(as_bytes, {255}))
    assert "tokenizers with other tokens" in refusal(capsys, tmp_path / "no", first, saved(cfg, tmp_path / "b", other))
    mean = averaged(tmp_path / "mean", first, saved(cfg, tmp_path / "a", same), saved(cfg, tmp_path / "unnamed"))
    assert "unnamed records no tokenizer" in capsys.readouterr().err
    assert Manifest.read(mean).stop_ids == [7, 255] and (mean / "tokenizer" / "tokenizer.json").exists()


def test_bad_input_is_refused_and_nothing_is_written(tmp_path, capsys):
    cfg, output = tiny_moe(), tmp_path / "mean"
    first, second = saved(cfg, tmp_path / "first"), saved(cfg, tmp_path / "second")
    stretched = saved(replace(cfg, rope_theta=5.0), tmp_path / "stretched")
    bypass = saved(tiny_moe(LoRAConfig(moe_lora_mode="perft_e")), tmp_path / "bypass")
    assert "needs two or more" in refusal(capsys, output, first)
    assert "named twice" in refusal(capsys, output, first, second, second / ".." / "first")
    assert "does not exist" in refusal(capsys, output, first, tmp_path / "absent")
    assert f"rope_theta is 10000.0 there and 5.0 in {stretched}" in refusal(capsys, output, first, stretched)
    assert f"leave {bypass} out" in refusal(capsys, output, first, bypass)
    assert "already exists" in refusal(capsys, stretched, first, second)
    (second / "__0_0.distcp").write_bytes(b"")
    assert "has 0 bytes" in refusal(capsys, output, first, second)
    assert not list(tmp_path.glob("*mean*"))


def test_a_streamed_save_holds_one_file_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed_save, "FILE_BYTES", 2 * 4 * 60)
    monkeypatch.setattr("megatron_pp.parallel.zero.state_chunks._MAX_CHUNK_ELEMENTS", 25)
    storages, alive = [], []

    def chunks():
        for number in range(10):
            values = torch.arange(60.0).view(6, 10) + number
            storages.append(weakref.ref(values.untyped_storage()))
            alive.append(sum(storage() is not None for storage in storages))
            yield Chunk("model", "stack", (10, 6, 10), (number, 0, 0), values[None])

    streamed_save.save_streamed(tmp_path / "out", chunks(), Manifest({}, 0, 0, 0, {}), Assets())
    TensorReader(tmp_path / "out").read_into([whole_chunk("stack", found := torch.empty(10, 6, 10))])
    assert torch.equal(found, torch.arange(60.0).view(6, 10) + torch.arange(10)[:, None, None])
    assert max(alive) == 2
