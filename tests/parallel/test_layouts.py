"""The layout never changes the answer."""

import itertools

import pytest
import torch
import torch.distributed as dist

from megatron_pp import PackedModel, ParallelConfig
from megatron_pp.parallel.zero import data_parallel
from tests.helpers import (
    INTERLEAVED,
    OPTIM,
    PP2,
    assert_same_curve,
    error_of,
    random_batch,
    run,
    tiny_experiment,
    tiny_model,
    weights_of,
)
from tests.long import long_case, long_except

MODELS = {
    "untied": [],
    "tied-5-layers-dropout": [
        "model_cfg.tie_embeddings=true",
        "model_cfg.num_layers=5",
        "model_cfg.qk_norm=true",
        "model_cfg.qkv_bias=true",
        "model_cfg.hidden_dropout=0.1",
        "model_cfg.parallel.grad_bucket_size=3000",
    ],
}
LAYOUTS = {
    "micro-batch-4": (1, ["trainer_cfg.micro_batch_size=4"]),
    "pp2": (2, [PP2]),
    "dp2": (2, []),
    "pp2-dp2": (4, [PP2]),
    "pp4": (4, ["model_cfg.parallel.pp=4"]),
    "zbv-dp2": (4, [PP2, "model_cfg.parallel.schedule=zbv"]),
    "1f1b": (2, [PP2, "model_cfg.parallel.schedule=1f1b"]),
    "zero_bubble-unfused": (2, [PP2, "model_cfg.parallel.schedule=zero_bubble", "model_cfg.fused_loss=false"]),
    "dualpipe_v": (2, [PP2, "model_cfg.parallel.schedule=dualpipe_v"]),
    "gpipe": (2, [PP2, "model_cfg.parallel.schedule=gpipe"]),
    "interleaved": (2, [PP2, INTERLEAVED]),
    "interleaved-dp2-unfused": (4, [PP2, INTERLEAVED, "model_cfg.fused_loss=false"]),
    "fewer-micro-batches-than-stages": (2, [PP2, "trainer_cfg.micro_batch_size=8"]),
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, dataset):
    return {
        name: run(tiny_experiment(dataset, tmp_path_factory.mktemp("one"), *model)) for name, model in MODELS.items()
    }


SAMPLE = list(zip(LAYOUTS, itertools.cycle(MODELS)))  # the models take turns


@pytest.mark.parametrize(("layout", "model"), long_except(itertools.product(LAYOUTS, MODELS), *SAMPLE))
def test_a_layout_trains_the_same_model_as_one_process(tmp_path, dataset, ranks, one_process, model, layout):
    world_size, overrides = LAYOUTS[layout]
    assert max(line["grad_norm"] for line in one_process[model]) > OPTIM.clip_grad  # so clipping is tested too
    found = run(tiny_experiment(dataset, tmp_path, *MODELS[model], *overrides), ranks, world_size)
    assert_same_curve(found, one_process[model])


SEVEN_LAYERS = [*MODELS["tied-5-layers-dropout"], "num_layers=7", "train_iters=3", "eval_interval=3"]


@pytest.fixture(scope="module")
def seven_layers_in_one_process(tmp_path_factory, dataset):
    return run(tiny_experiment(dataset, tmp_path_factory.mktemp("one"), *SEVEN_LAYERS))


@pytest.mark.parametrize(
    "override",
    [
        "layer_split=[0,7]",
        long_case("layer_split=[7,0]"),
        long_case("layer_split=[0,1,4,2]"),
        "layer_split=[0.5,3,0.5,3]",
        "virtual_stages=3",
    ],
)
def test_any_split_trains_the_same_model(tmp_path, dataset, ranks, seven_layers_in_one_process, override):
    found = run(tiny_experiment(dataset, tmp_path, *SEVEN_LAYERS, PP2, f"model_cfg.parallel.{override}"), ranks, 2)
    assert_same_curve(found, seven_layers_in_one_process)


@pytest.mark.parametrize(
    "model",
    [
        ["model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, bias_update_rate: 0.01}", "name=muon", "recompute=full"],
        ["model_cfg.lora={rank: 4, dropout: 0.1}", "recompute=selective", "check_nan=true"],
    ],
    ids=["experts-muon", "lora"],
)
def test_layers_divided_between_stages_train_and_resume_as_whole_ones_do(tmp_path, dataset, ranks, model):
    model = [*model, "hidden_dropout=0.1", "train_iters=3", "global_batch_size=4"]
    expected = run(tiny_experiment(dataset, tmp_path / "one", *model))
    for last, split in ((2, "[1.5,0.5,1.5,0.5]"), (3, "[2.5,1.5]")):
        exp = tiny_experiment(dataset, tmp_path / "two", *model, PP2, f"layer_split={split}", f"exit_at_iter={last}")
        found = run(exp, ranks, 2)
    assert_same_curve(found, expected)
    assert [line.get("aux_loss", 0) for line in found] == pytest.approx(
        [line.get("aux_loss", 0) for line in expected], rel=1e-4
    )


def train_on_shares(cfg, shares, passes=1):
    """Trains three steps in which data-parallel rank i gets shares[i]. Returns each step's results and weights."""
    model, history = PackedModel(cfg, OPTIM), []
    for _ in range(3):
        for _ in range(passes):
            result = model.forward_backward(shares[model.mesh.dp_rank])
        history.append((*result, *model.optimizer_step(), weights_of(model)))
    return history


def assert_same_history(found, expected):
    for (*figures, weights), (*expected_figures, expected_weights) in zip(found, expected, strict=True):
        assert figures == pytest.approx(expected_figures, rel=1e-4)
        torch.testing.assert_close(weights, {name: expected_weights[name] for name in weights}, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@pytest.mark.parametrize("cut", [1, 0], ids=["a-rank-without-targets", "a-rank-without-batches"])
def test_uneven_target_counts_give_the_gradient_of_one_big_batch(ranks, schedule, cut):
    batches = [random_batch(seed, documents=count) for seed, count in enumerate([16, 1, 15, 16, 3, 2])]
    big = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    expected = train_on_shares(tiny_model(), [[big]])
    cfg = tiny_model(parallel=ParallelConfig(pp=2, schedule=schedule))
    for found in ranks.run(4, train_on_shares, cfg, [batches[:cut], batches[cut:]]):
        assert_same_history(found, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tied_copies_stay_bit_identical_at_every_step(ranks, dtype):
    shares = [[random_batch(0), random_batch(1)], [random_batch(2), random_batch(3)]]
    cfg = tiny_model(tie_embeddings=True, params_dtype=dtype, parallel=ParallelConfig(pp=2, schedule="1f1b"))
    histories = ranks.run(4, train_on_shares, cfg, shares, 2)  # two passes a step: accumulation as well
    for step in range(3):
        first, *others = (history[step][-1]["embedding.weight"] for history in histories)
        assert all(torch.equal(first, other) for other in others)
    if dtype == "float32":
        expected = train_on_shares(tiny_model(tie_embeddings=True), [shares[0] + shares[1]], 2)
        assert_same_history(histories[3], expected)


def footprint(cfg):
    model = PackedModel(cfg, OPTIM)
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for _, p in model.named_parameters()}
    state = sum(tensor.numel() for bucket in model._optimizer.state for tensor in bucket.values())
    return [name for name, _ in model.named_parameters()], sum(storages.values()), state


def test_a_rank_holds_only_its_stages_and_its_shard_of_the_optimizer(ranks):
    cfg = tiny_model(hidden_size=128, params_dtype="bfloat16")
    names, weight_bytes, state = footprint(cfg)
    cfg.parallel = ParallelConfig(pp=2, layer_split=[2, 2])
    found = ranks.run(4, footprint, cfg)
    assert found[0][0] + found[2][0] == names
    for _, rank_bytes, rank_state in found:
        assert (rank_bytes, rank_state) == pytest.approx((weight_bytes / 2, state / 4), rel=0.01)


def events_of_a_step(bucket_size):
    events, start = [], data_parallel.start_reduce_scatter
    model = PackedModel(tiny_model(parallel=ParallelConfig(grad_bucket_size=bucket_size)), OPTIM)

    def note_backward(_module, args):
        args[0].register_hook(lambda _: events.append("layer 0 done"))

    model.stages[0].module.layers["0"].register_forward_pre_hook(note_backward)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_parallel, "start_reduce_scatter", lambda *args: events.append("reduce") or start(*args))
        model.forward_backward([random_batch(0), random_batch(1)])
    return events


def test_buckets_are_reduced_during_the_last_backward(ranks):
    assert ranks.run(2, events_of_a_step, 10**6)[0] == ["layer 0 done", "layer 0 done", "reduce"]
    assert ranks.run(2, events_of_a_step, 3000)[0][:5] == ["layer 0 done", *["reduce"] * 4]


def step_with_nan_on_the_last_rank(check_nan):
    model = PackedModel(tiny_model(check_nan=check_nan, parallel=ParallelConfig(pp=2)), OPTIM)
    before, batches = weights_of(model), [random_batch(0), random_batch(1)]
    hook = None
    if dist.get_rank() == 3:
        hook = model.stages[1].module.layers["3"].mlp.register_forward_hook(lambda *args: args[-1] * torch.nan)
    if check_nan:
        return error_of(model.forward_backward, batches)
    model.forward_backward(batches)
    skipped = model.optimizer_step()
    torch.testing.assert_close(weights_of(model), before, atol=0, rtol=0)
    if hook:
        hook.remove()
    model.forward_backward(batches)
    return skipped.success, model.optimizer_step().success


def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(ranks):
    assert ranks.run(4, step_with_nan_on_the_last_rank, False) == [(False, True)] * 4


def test_check_nan_names_the_layer_on_all_ranks(ranks):
    assert all("layer 3 is not finite" in message for message in ranks.run(4, step_with_nan_on_the_last_rank, True))
