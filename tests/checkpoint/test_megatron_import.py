"""`megatron-pp import`, on checkpoints that megatron-core's own code trains and writes."""

import argparse
import functools
import json
import os
import pickle
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from megatron_pp import PackedModel, ParallelConfig, cli
from megatron_pp.checkpoint.distributed_checkpoint import TensorReader
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.parallel.zero.state_chunks import Chunk
from tests.checkpoint.megatron_models import (
    ADAM_STEPS,
    ARGS,
    IDS,
    ITERATION,
    LENGTH,
    OPTIM,
    PADDED_VOCAB,
    save_again,
    save_in_bf16,
    save_with_prediction_layers,
    train_and_save,
)
from tests.helpers import assert_same_curve, error_of, run, tiny_experiment

BATCH = {"input_ids": IDS}
ITERATION_FOLDER = f"iter_{ITERATION:07d}"
EXPERTS = {"num_experts": 4, "moe_ffn_hidden_size": 24}
SIGMOID = {
    "num_experts": 8,
    "moe_ffn_hidden_size": 8,
    "moe_layer_freq": [0, 1],
    "moe_shared_expert_intermediate_size": 16,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk": 4,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_topk_scaling_factor": 2.5,
}
LATENT = {
    "multi_latent_attention": True,
    "group_query_attention": False,
    "qk_layernorm": True,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_head_dim": 6,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 14,
    "rotary_scaling_factor": 4.0,
    "mscale": 0.7,
    "mscale_all_dim": 0.9,
}
DELTA = {
    "experimental_attention_variant": "gated_delta_net",
    "linear_attention_freq": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "attention_output_gate": True,
    "qk_layernorm": True,
    "layernorm_zero_centered_gamma": True,
    "rotary_percent": 0.5,
}
GATED_SHARED = {"moe_shared_expert_intermediate_size": 48, "moe_shared_expert_gate": True}
GPT_OSS = {
    "swiglu": False,
    "quick_geglu": True,
    "glu_linear_offset": 1.0,
    "activation_func_clamp_value": 1.5,
    "add_bias_linear": True,
    "softmax_type": "learnable",
    "window_size": (4, 0),
    "window_attn_skip_freq": 2,
    "position_embedding_type": "yarn",
    "rotary_scaling_factor": 4.0,
    "mscale": 0.5,
    "mscale_all_dim": 0.0,
    "yarn_original_max_position_embeddings": 64,
    "yarn_beta_fast": 8.0,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": False,
}
TIED = {"untie_embeddings_and_output_weights": False}
QWEN2 = ["num_layers=2", "hidden_size=32", "model_cfg.ffn_hidden_size=48", "num_attention_heads=4"]
QWEN2 += ["qkv_bias=true", "tie_embeddings=true", "rope_theta=100", "norm_eps=1e-6"]
QWEN2 += [f"model_cfg.{key}=None" for key in ("rope_scaling", "rotary_fraction", "attention_scalar", "sliding_window")]
PLAIN = ["--arg=apply_layernorm_1p=false", "--arg=rotary_interleaved=false", "--arg=swiglu=true"]
ENGINE, KEY_EACH = {"engine_names": True}, {"singleton_local_shards": True}
# Megatron's arguments, how it names its tensors, and the model_type of an export.
MODELS = {
    "llama": ({"use_rope_scaling": True, "rotary_base": 50000, "layernorm_zero_centered_gamma": True}, {}, "llama"),
    "mistral": ({"window_size": (4, 0), "rotary_seq_len_interpolation_factor": 2}, KEY_EACH, "mistral"),
    "qwen2": ({"add_qkv_bias": True, "group_query_attention": False, **TIED}, {}, "qwen2"),
    "qwen3": ({"qk_layernorm": True, "kv_channels": 12, "rotary_interleaved": True}, {}, "qwen3"),
    "mixtral": (EXPERTS, {}, "mixtral"),
    "qwen3_moe": (EXPERTS | {"qk_layernorm": True, "moe_router_pre_softmax": True}, ENGINE | KEY_EACH, "qwen3_moe"),
    "glm4_moe": (SIGMOID | {"add_qkv_bias": True, "rotary_percent": 0.5}, ENGINE, "glm4_moe"),
    "deepseek_v3": (SIGMOID | LATENT, ENGINE, "deepseek_v3"),
    "latent": (LATENT | {"q_lora_rank": None, "rope_type": "rope", "mscale_all_dim": 0.0}, {}, "deepseek_v3"),
    "qwen3_5": (DELTA, {}, "qwen3_5_text"),
    "qwen3_5_moe": (DELTA | EXPERTS | GATED_SHARED, ENGINE, "qwen3_5_moe_text"),
    "gpt_oss": (GPT_OSS | EXPERTS, ENGINE, "gpt_oss"),
}


@pytest.fixture(scope="module")
def megatron_run(ranks, tmp_path_factory):
    """For a name in MODELS: the run's folder, its logits, and those after one more step."""
    runs = {}

    def made(name):
        if name not in runs:
            folder, (changes, naming, _) = tmp_path_factory.mktemp(name), MODELS[name]
            runs[name] = folder, *ranks.run(1, functools.partial(train_and_save, **naming), folder, changes)[0]
        return runs[name]

    return made


def imported(source, output, *options):
    cli.main(["import", str(source), "--output", str(output), *map(str, options)])
    return output


def refusal(capsys, source, output, *options):
    with pytest.raises(SystemExit):
        imported(source, output, *options)
    assert not output.exists()
    return capsys.readouterr().err


def model_of(folder, optim=None, **parallel):
    cfg = replace(Manifest.read(folder).saved_model_cfg(), compile=None, parallel=ParallelConfig(**parallel))
    cfg.moe = cfg.moe and replace(cfg.moe, aux_loss_coeff=0.0)
    model = PackedModel(cfg, optim, init_weights=False)
    model.load_checkpoint(folder, weights_only=optim is None)
    return model


def logits_before_and_after_a_step(folder, parallel):
    model = model_of(folder, OPTIM, **parallel)
    before = model.forward([BATCH])
    model.forward_backward([BATCH])
    model.optimizer_step()
    return *before, *model.forward([BATCH])


def stored(folder, group, name, shape):
    TensorReader(folder).read_into([Chunk(group, name, tuple(shape), (0,) * len(shape), values := torch.empty(shape))])
    return values


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.fixture
def with_saved_args(megatron_run, tmp_path):
    """A copy of a model's checkpoint, which has other arguments and lacks Adam's step."""

    def copied(name, **changes):
        copy = shutil.copytree(megatron_run(name)[0] / ITERATION_FOLDER, tmp_path / "theirs")
        args = argparse.Namespace(**ARGS | MODELS[name][0] | changes)
        torch.save({"args": args, "iteration": ITERATION}, copy / "common.pt")
        return copy

    return copied


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_and_the_next_step_are_megatrons(name, megatron_run, tmp_path):
    source, *expected = megatron_run(name)
    folder = imported(source, tmp_path / "ours")
    assert_close(logits_before_and_after_a_step(folder, {}), expected)
    cli.main(["export", str(folder), str(tmp_path / "export"), "--allow-wrong-serving"])
    assert json.loads((tmp_path / "export" / "config.json").read_text())["model_type"] == MODELS[name][2]


def test_qwen3_next_gets_its_own_order_of_rows(megatron_run, tmp_path):
    source, *expected = megatron_run("qwen3_5_moe")
    folder = imported(source, tmp_path / "ours", "model_cfg.family=qwen3_next")
    assert_close(logits_before_and_after_a_step(folder, {}), expected)


def test_the_moments_load_under_another_layout(megatron_run, tmp_path, ranks):
    source, *expected = megatron_run("mixtral")
    folder = imported(source, tmp_path / "ours")
    assert_close(ranks.run(4, logits_before_and_after_a_step, folder, {"tp": 2, "pp": 2, "ep": 2})[-1], expected)


@pytest.mark.parametrize(
    ("name", "layout", "changes"),
    [
        ("qwen2", {"tp": 2}, {}),
        ("qwen3_5", {"tp": 2}, {}),
        ("llama", {"pp": 2}, {}),
        ("mixtral", {"ep": 2}, {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}),
    ],
)
def test_megatrons_layout_does_not_matter(name, layout, changes, megatron_run, tmp_path, ranks):
    source, logits, _ = megatron_run(name)
    ranks.run(2, save_again, source, tmp_path / "split", MODELS[name][0] | changes, layout)
    assert_close(model_of(imported(tmp_path / "split", tmp_path / "ours")).forward([BATCH]), [logits])


@pytest.mark.parametrize("sharding", [None, "fully_reshardable"])
def test_a_bf16_run_gives_its_master_weights_and_moments(sharding, tmp_path, ranks):
    ((master, moment),) = ranks.run(1, save_in_bf16, tmp_path / "theirs", sharding)
    folder = imported(tmp_path / "theirs", tmp_path / "ours")
    for group, expected in (("model", master), ("optimizer.exp_avg", moment)):
        torch.testing.assert_close(
            stored(folder, group, "embedding.weight", expected.shape), expected, atol=1e-6, rtol=0
        )
    assert model_of(folder, OPTIM).model_cfg.params_dtype == "bfloat16" and Manifest.read(folder).updates == 1


@pytest.mark.parametrize("release", ["0.12.1", "0.19.0"])
def test_the_formats_of_other_releases_import(release, tmp_path, capsys):
    """Each release's distributed optimizer saved these under tp=2.

    It took one step at lr=0, with the weights as gradients. The first release flattens each rank's block of the
    state, and the second has no common.pt.
    """
    shutil.unpack_archive(Path(__file__).with_name("megatron") / f"{release}.tar.xz", tmp_path, filter="data")
    folder = imported(tmp_path / ITERATION_FOLDER, tmp_path / "ours")
    assert "does not round" not in capsys.readouterr().err and Manifest.read(folder).updates == 1
    for name, weight in model_of(folder).named_parameters():
        torch.testing.assert_close(stored(folder, "optimizer.exp_avg", name, weight.shape), 0.1 * weight.float())


def test_a_master_weight_that_is_not_its_weights_is_passed_over(megatron_run, tmp_path, capsys):
    source, logits, _ = megatron_run("llama")
    copy = shutil.copytree(source / ITERATION_FOLDER, tmp_path / "theirs")
    metadata, key = pickle.loads((copy / ".metadata").read_bytes()), "optimizer.state.{}.output_layer.weight"
    moment, master = key.format("exp_avg"), key.format("param")
    metadata.state_dict_metadata[master] = metadata.state_dict_metadata.pop(moment)
    metadata.storage_data |= {
        replace(at, fqn=master): to for at, to in metadata.storage_data.items() if at.fqn == moment
    }
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_close(model_of(imported(copy, tmp_path / "ours")).forward([BATCH]), [logits])
    warnings = capsys.readouterr().err
    assert f"{master} does not round" in warnings and "no exp_avg for output_layer.weight" in warnings


def test_other_commands_point_to_the_import(megatron_run):
    assert "megatron-pp import" in error_of(Manifest.read, megatron_run("llama")[0] / ITERATION_FOLDER)


def test_state_that_is_stored_by_bucket_is_left_out_with_advice(tmp_path, ranks, capsys):
    ranks.run(1, save_in_bf16, tmp_path / "theirs", "dp_reshardable")
    manifest = Manifest.read(imported(tmp_path / "theirs", tmp_path / "ours"))
    assert (manifest.groups, manifest.updates) == (["model"], 0)
    assert "--dist-ckpt-optim-fully-reshardable" in "".join(capsys.readouterr())


def test_prediction_layers_give_megatrons_loss(tmp_path, ranks, capsys):
    source, changes = tmp_path / "theirs", SIGMOID | LATENT | {"mtp_num_layers": 2}
    (expected,) = ranks.run(1, save_with_prediction_layers, source, changes)
    model = PackedModel(model_of(folder := imported(source, tmp_path / "ours")).model_cfg, OPTIM)
    model.load_checkpoint(folder, weights_only=True)
    model.forward_backward([BATCH])
    assert model.mtp_loss == pytest.approx(expected, rel=1e-5)
    assert "holds no optimizer state" in capsys.readouterr().err
    error = refusal(capsys, source, tmp_path / "without", "model_cfg.mtp=None")
    assert "mtp.layers.0." in error and "set model_cfg.mtp.num_layers" in error


def test_the_result_says_where_the_run_stood_and_serves_every_command(megatron_run, tmp_path, dataset, capsys):
    source, logits, _ = megatron_run("qwen3")
    folder = imported(source, tmp_path / "ours", "--tokenizer", "bytes")
    overrides = shlex.split(capsys.readouterr().out.splitlines()[-1])
    manifest, place = Manifest.read(folder), str(source / ITERATION_FOLDER)
    assert manifest.extra == {"imported": {"step": ITERATION, "samples": 56, "tokens": 56 * LENGTH, "source": place}}
    assert (manifest.updates, manifest.tokenizer, manifest.stop_ids) == (ADAM_STEPS, "bytes", [255])

    cli.main(["generate", str(folder), "--prompt=import", "--max-new-tokens=1"])
    assert capsys.readouterr().out.startswith("import")
    cli.main(["eval", str(folder), "seq_len=16", "model_cfg.compile=None", "--data", str(dataset)])
    assert "perplexity" in capsys.readouterr().out
    start = f"checkpoint_cfg.init_from={folder}", "trainer_cfg.train_iters=0"
    run(tiny_experiment(dataset, tmp_path / "run", *overrides, *start))
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert_close(exported(IDS).logits, logits)
    assert exported.config.max_position_embeddings == ARGS["max_position_embeddings"]


def test_a_branch_goes_on_with_megatrons_step_tokens_and_moments(megatron_run, tmp_path, dataset, ranks, capsys):
    folder = imported(megatron_run("qwen3")[0], tmp_path / "ours")
    overrides = *shlex.split(capsys.readouterr().out.splitlines()[-1]), f"train_tokens={56 * LENGTH + 3 * 128}"

    def trained(name, *changes, world_size=1):
        return run(tiny_experiment(dataset, tmp_path / name, *overrides, *changes), ranks, world_size)

    unbroken = trained("unbroken", f"branch_from={folder}")
    assert [(it["step"], it["tokens"]) for it in unbroken] == [
        (ITERATION + n, 56 * LENGTH + n * 128) for n in (1, 2, 3)
    ]
    assert Manifest.read(tmp_path / f"unbroken/checkpoints/step_{ITERATION + 3}").updates == ADAM_STEPS + 3
    trained("broken", f"branch_from={folder}", f"exit_at_iter={ITERATION + 1}")
    assert_same_curve(trained("broken", f"branch_from={folder}", "pp=2", world_size=2), unbroken)
    bare = imported(megatron_run("qwen3")[0], tmp_path / "bare", "--weights-only")
    assert "has no optimizer state to go on with" in error_of(trained, "refused", f"branch_from={bare}")


def test_padding_goes_only_when_a_size_is_named(megatron_run, tmp_path, capsys):
    source, logits, _ = megatron_run("llama")
    folder = imported(source / ITERATION_FOLDER, tmp_path / "ours", "model_cfg.vocab_size=250")
    ids = {"input_ids": IDS[:1, :2]}
    assert_close(model_of(folder, OPTIM).forward([ids]), [logits[:1, :2, :250]])
    assert "250 on are left out" in capsys.readouterr().out
    assert "do not fit" in refusal(capsys, source, tmp_path / "no", "model_cfg.vocab_size=250", "--tokenizer=bytes")
    assert f"needs [{PADDED_VOCAB + 1}, 32]" in refusal(capsys, source, tmp_path / "no", "vocab_size=257")


def test_without_saved_arguments_the_user_gives_the_architecture(megatron_run, tmp_path, capsys):
    source, logits, _ = megatron_run("qwen2")
    bare = shutil.copytree(source / ITERATION_FOLDER, tmp_path / "bare")
    torch.save({}, bare / "common.pt")
    assert "--config or --recipe" in refusal(capsys, bare, tmp_path / "no", "model_cfg.num_layers=2")
    assert "no step" in refusal(capsys, bare, tmp_path / "no", *QWEN2, *PLAIN)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 4}
    transformers.Qwen2Config(
        **sizes, num_hidden_layers=2, vocab_size=PADDED_VOCAB, rope_theta=100.0, tie_word_embeddings=True
    ).save_pretrained(tmp_path / "config")
    recipe = "from tests.helpers import tiny_experiment\nexperiment = lambda: tiny_experiment('data', 'run', *{})"
    (tmp_path / "recipe.py").write_text(recipe.format([*QWEN2, "vocab_size=None", "num_query_groups=4"]))
    for number, given in enumerate([QWEN2, ["--config", tmp_path / "config"], ["--recipe", tmp_path / "recipe.py"]]):
        folder = imported(bare, tmp_path / str(number), "--weights-only", *given, *PLAIN)
        assert_close(model_of(folder).forward([BATCH]), [logits])
    assert Manifest.read(folder).extra["imported"] == {"step": 0, "samples": 0, "tokens": 0, "source": str(bare)}


def without_arguments(source, tmp_path):
    """The checkpoint as megatron-core alone saves it, and an export that has its config.json."""
    cli.main(["export", str(imported(source, tmp_path / "described")), str(tmp_path / "config")])
    bare = shutil.copytree(source / ITERATION_FOLDER, tmp_path / "bare")
    torch.save({}, bare / "common.pt")
    return bare, ("--weights-only", "--config", tmp_path / "config")


@pytest.mark.parametrize(("name", "is_centred", "is_interleaved"), [("llama", True, False), ("qwen3", False, True)])
def test_how_norms_and_rotary_pairs_are_stored_is_asked(
    name, is_centred, is_interleaved, megatron_run, tmp_path, capsys
):
    source, logits, _ = megatron_run(name)
    bare, given = without_arguments(source, tmp_path)
    norms, rotary = f"--arg=layernorm_zero_centered_gamma={is_centred}", f"--arg=rotary_interleaved={is_interleaved}"
    assert "pass --arg apply_layernorm_1p=" in refusal(capsys, bare, tmp_path / "no", *given, rotary)
    assert "pass --arg rotary_interleaved=" in refusal(capsys, bare, tmp_path / "no", *given, norms)
    unused = "--arg=rotary_base=5"
    assert "--arg rotary_base has no effect" in refusal(capsys, bare, tmp_path / "no", *given, norms, rotary, unused)
    assert_close(model_of(imported(bare, tmp_path / "ours", *given, norms, rotary)).forward([BATCH]), [logits])


def test_overrides_must_set_all_that_no_shape_tells(megatron_run, tmp_path, capsys):
    source, logits, _ = megatron_run("mixtral")
    bare, _ = without_arguments(source, tmp_path)
    model = [it for it in QWEN2 if not it.endswith("=true")]
    model += ["num_query_groups=2", "moe.num_experts=4", "moe.ffn_hidden_size=24", "--weights-only"]
    routing = ["top_k=2", "score_function=softmax", "normalize_top_k=true", "routing_scale=1", "num_groups=1"]
    routing = [f"model_cfg.moe.{it}" for it in (*routing, "swiglu_limit=None")]
    complete = [*model, *routing, *PLAIN]
    for left_out in [*QWEN2[-6:], *routing]:
        error = refusal(capsys, bare, tmp_path / "no", *(it for it in complete if it != left_out))
        assert f"{left_out.partition('=')[0]}, which no shape tells" in error
    assert "pass --arg swiglu=" in refusal(capsys, bare, tmp_path / "no", *complete[:-1])
    assert "swiglu=False is not supported" in refusal(capsys, bare, tmp_path / "no", *complete, "--arg=swiglu=false")
    assert_close(model_of(imported(bare, tmp_path / "ours", *complete)).forward([BATCH]), [logits])


def test_a_config_is_refused_where_megatron_computes_otherwise(megatron_run, tmp_path, capsys):
    source, logits, _ = megatron_run("deepseek_v3")
    bare, given = without_arguments(source, tmp_path)
    given += (PLAIN[0],)
    assert "norms of latents" in refusal(capsys, bare, tmp_path / "no", *given, "norm_eps=1e-5")
    assert "by its 1 best" in refusal(capsys, bare, tmp_path / "no", *given, "moe.top_groups=3")
    assert "pairs its features" in refusal(capsys, bare, tmp_path / "no", *given, "--arg=rotary_interleaved=true")
    assert_close(model_of(imported(bare, tmp_path / "ours", *given)).forward([BATCH]), [logits])


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"normalization": "LayerNorm"}, "normalization=LayerNorm is not supported"),
        ("llama", {"swiglu": False}, "swiglu=False"),
        ("llama", {"add_bias_linear": True}, "add_bias_linear=True"),
        ("llama", {"softmax_scale": 0.3}, "softmax_scale=0.3"),
        ("llama", {"rope_scaling_factor": 32.0}, "set model_cfg.rope_scaling.factor"),
        (
            "llama",
            {"num_layers": 1},
            "of shape [2, 32], where the model's layers.0.attention_norm.weight needs [1, 32]",
        ),
        ("llama", {"num_layers": "two"}, "num_layers"),
        ("llama", {"num_layers": 10**9}, "<= 1024"),
        ("llama", {"layernorm_zero_centered_gamma": None}, "pass --arg apply_layernorm_1p="),
        ("llama", {"qk_layernorm": True}, "has no decoder.layers.self_attention.q_layernorm.weight"),
        ("llama", TIED, "holds output_layer.weight, which the model has no place for"),
        ("mixtral", {"moe_layer_freq": 2}, "our dense layers are the first"),
        ("mixtral", {"moe_expert_capacity_factor": 1.0}, "--arg moe_expert_capacity_factor="),
        ("mixtral", {"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ("glm4_moe", {"moe_router_group_topk": 1}, "by its 4 best"),
        ("latent", {"layernorm_epsilon": 1e-5}, "norm_epsilon=1e-05"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, changes, words, with_saved_args, tmp_path, capsys):
    assert words in refusal(capsys, with_saved_args(name, **changes), tmp_path / "ours")


def test_the_user_can_replace_a_saved_argument(megatron_run, with_saved_args, tmp_path, capsys):
    _, logits, _ = megatron_run("mixtral")
    source = with_saved_args("mixtral", moe_expert_capacity_factor=2.0, rotary_base=5)
    assert "did you mean rotary_base?" in refusal(capsys, source, tmp_path / "ours", "--arg", "rotary_bas=100")
    not_interleaved = "model_cfg.latent_attention.interleaved_rotary=false"
    assert "neighbouring features" in refusal(capsys, megatron_run("latent")[0], tmp_path / "ours", not_interleaved)
    assert "optim_cfg.lr does not" in refusal(capsys, megatron_run("mixtral")[0], tmp_path / "ours", "lr=1")
    folder = imported(source, tmp_path / "ours", "--arg", "moe-expert-capacity-factor=None", "rope_theta=100")
    assert "model_cfg.rope_theta is 5.0 there and 100.0 here" in capsys.readouterr().err
    assert_close(model_of(folder).forward([BATCH]), [logits])


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickled_code_runs(with_saved_args, tmp_path):
    source = with_saved_args("llama", hook=MakesFolder(tmp_path / "ran"))
    metadata = pickle.loads((source / ".metadata").read_bytes())
    metadata.planner_data = MakesFolder(tmp_path / "ran")
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    imported(source, tmp_path / "ours")
    assert not (tmp_path / "ran").exists()


def zero_the_tensors(folder):
    for path in folder.glob("*.distcp"):
        path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, f"names {ITERATION_FOLDER}, which is not there"),
        (lambda folder: (folder.parent / "latest_checkpointed_iteration.txt").write_text(""), "not an iteration"),
        (lambda folder: (folder / "metadata.json").unlink(), "its save did not finish"),
        (lambda folder: (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}'), "zarr format"),
        (lambda folder: (folder / "mp_rank_00").mkdir(), "--ckpt-convert-format torch_dist"),
        (lambda folder: (folder / "common.pt").write_text("text"), "common.pt"),
        (lambda folder: (folder / ".metadata").write_text("text"), ".metadata"),
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp: No such file"),
        (lambda folder: os.truncate(folder / "__0_0.distcp", 100), "__0_0.distcp has 100 bytes"),
        (zero_the_tensors, ITERATION_FOLDER),
    ],
)
def test_a_bad_folder_gets_one_error(damage, words, megatron_run, tmp_path, capsys):
    damage(shutil.copytree(megatron_run("llama")[0], tmp_path / "theirs") / ITERATION_FOLDER)
    error = refusal(capsys, tmp_path / "theirs", tmp_path / "ours")
    assert error.count("error: ") == 1 and words in error.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]
