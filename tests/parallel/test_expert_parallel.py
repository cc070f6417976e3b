import shutil

import pytest
import torch

from megatron_pp import CompileConfig, LoRAConfig, PackedModel, ParallelConfig
from megatron_pp.distributed.collectives import Transfer
from megatron_pp.kernels.linear import matmul
from megatron_pp.parallel.model_parallel import expert_parallel
from tests.helpers import (
    BF16,
    INTERLEAVED,
    OPTIM,
    PP2,
    assert_same_curve,
    curve,
    random_batch,
    run,
    tiny_experiment,
    tiny_moe,
)
from tests.long import long_case, long_except
from tests.model.test_moe import MODES

EP2 = "model_cfg.parallel.ep=2"
MOE = [
    "trainer_cfg.train_iters=4",
    "trainer_cfg.eval_interval=3",
    *(f"model_cfg.moe.{setting}" for setting in ("num_experts=4", "ffn_hidden_size=20", "aux_loss_coeff=0.3")),
]
FULL = [
    "model_cfg.tie_embeddings=true",
    *(
        f"model_cfg.moe.{s}"
        for s in ("z_loss_coeff=0.01", "bias_update_rate=0.01", "num_shared_experts=1", "num_dense_layers=1")
    ),
]
MODELS = {
    "full": MOE + FULL,
    **{
        mode: [*MOE, "num_layers=2", f"model_cfg.lora={{rank: 3, dropout: 0.1, moe_lora_mode: {mode}}}"]
        for mode in MODES
    },
}
LAYOUTS = {"ep2": (2, [EP2]), "ep2-pp2": (4, [EP2, PP2])}
MORE_LAYOUTS = {
    "micro-batch-8": (1, ["trainer_cfg.micro_batch_size=8"]),
    "ep2-dp4": (4, [EP2, "model_cfg.parallel.grad_bucket_size=3000"]),
    "ep2-interleaved": (4, [EP2, PP2, INTERLEAVED]),
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, dataset):
    return {
        name: run(tiny_experiment(dataset, tmp_path_factory.mktemp("one"), *model)) for name, model in MODELS.items()
    }


def assert_same_run(found, expected):
    assert_same_curve(found, expected)
    for key in ("aux_loss", "z_loss", "expert_load_max", "expert_load_min"):
        assert [line[key] for line in found] == pytest.approx([line[key] for line in expected], rel=1e-3)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *((model, "ep2-pp2") for model in MODELS),
        *long_except([(model, "ep2") for model in MODELS], ("full", "ep2")),
        *(("full", more) for more in MORE_LAYOUTS),
    ],
)
def test_a_layout_trains_the_same_model_as_one_process(tmp_path, dataset, ranks, one_process, model, layout):
    world_size, overrides = (LAYOUTS | MORE_LAYOUTS)[layout]
    assert_same_run(
        run(tiny_experiment(dataset, tmp_path, *MODELS[model], *overrides), ranks, world_size), one_process[model]
    )


@pytest.mark.parametrize("model", ["full", "per_projection", long_case("perft_e")])
def test_a_checkpoint_moves_between_expert_layouts(tmp_path, dataset, ranks, one_process, model):
    for stop, (world_size, overrides) in zip((2, 3, 4), [*LAYOUTS.values(), (1, [])], strict=True):
        exp = tiny_experiment(dataset, tmp_path, *MODELS[model], *overrides, f"trainer_cfg.exit_at_iter={stop}")
        metrics = run(exp, ranks, world_size)
    assert_same_run(metrics, one_process[model])


def test_a_bf16_lora_run_resumes_bit_for_bit_from_its_checkpoint_alone(tmp_path, dataset, ranks):
    def job(name, *more):
        settings = *MODELS["per_projection"], BF16, EP2, *more
        return run(tiny_experiment(dataset, tmp_path / name, *settings), ranks, 2)

    job("resumed", "trainer_cfg.exit_at_iter=2")
    shutil.rmtree(tmp_path / "resumed" / "adapters")
    assert curve(job("resumed")) == curve(job("unbroken"))


@pytest.mark.parametrize(
    ("backend", "layout", "dropout"), [("inductor", "ep2", 0), long_case("aot_eager", "ep2-pp2", 0.1)]
)
def test_compiled_experts_and_adapters_match_one_eager_process(tmp_path, dataset, ranks, backend, layout, dropout):
    model = *MODELS["per_projection"], f"model_cfg.lora.dropout={dropout}"
    world_size, overrides = LAYOUTS[layout]
    compiled = f"model_cfg.compile={{backend: {backend}, fullgraph: true}}"
    metrics = run(tiny_experiment(dataset, tmp_path / "compiled", *model, *overrides, compiled), ranks, world_size)
    assert_same_run(metrics, run(tiny_experiment(dataset, tmp_path / "eager", *model)))
    graphs = 3  # before the experts, their activation, and after them
    assert [line["compiled_graphs"] for line in metrics] == [graphs] * 2 + [2 * graphs] * 2


def steps_with_shifting_loads(ep, mode, dtype="float32"):
    """Rank 1's experts get no token, then some, then all, then one; and rank 1 brings fewer micro-batches."""
    cfg = tiny_moe(mode and LoRAConfig(rank=3, moe_lora_mode=mode), top_k=1, normalize_top_k=False)
    cfg.parallel, cfg.params_dtype = ParallelConfig(ep=ep), dtype
    cfg.compile = CompileConfig(backend="aot_eager", fullgraph=True) if ep > 1 else None
    model, history = PackedModel(cfg, OPTIM), []
    for step, bias in enumerate([-9, 0, 9, -0.3]):
        for block in model.stages[0].module.layers.values():
            block.mlp.router.selection_bias[2:] = bias
        batches = [random_batch(3 * step + index) for index in range(3)]
        loss = model.forward_backward(batches[model.mesh.dp_rank :: ep]).loss
        history += [loss, model.optimizer_step().grad_norm, int(model.router_stats.load[:, 2:].sum())]
        assert model.compiled_graphs == (3 + (mode == "perft_s") if ep > 1 else 0)
    experts = dict(model.named_parameters())["layers.0.mlp.experts.down.weight"]
    return history, experts.detach().clone()


@pytest.mark.parametrize("mode", long_except([None, *MODES], None, "per_projection"))
def test_a_rank_without_tokens_neither_hangs_nor_recompiles(ranks, mode):
    expected, all_experts = steps_with_shifting_loads(1, mode)
    assert expected[2] == 0 and expected[8] == 2 * 96
    results = ranks.run(2, steps_with_shifting_loads, 2, mode)
    assert [history for history, _ in results] == [pytest.approx(expected, rel=1e-4)] * 2
    torch.testing.assert_close(torch.cat([experts for _, experts in results]), all_experts, atol=1e-4, rtol=1e-3)


def shifting_loads_in_padded_groups(ep):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "CPU_MULTIPLIES_BF16", True)
        return steps_with_shifting_loads(ep, "per_projection", "bfloat16")[0]


def test_a_rank_without_tokens_trains_on_where_groups_are_padded(ranks):
    expected = shifting_loads_in_padded_groups(1)
    assert expected[2] == 0
    for history in ranks.run(2, shifting_loads_in_padded_groups, 2):
        assert history[::3] + history[1::3] == pytest.approx(expected[::3] + expected[1::3], rel=0.05)


def communication_of_one_layer():
    """Returns the tokens' experts, the tokens for each rank, and the order of transfers and shared experts."""
    cfg = tiny_moe(top_k=3, num_experts=8, num_shared_experts=1)
    cfg.num_layers, cfg.parallel = 1, ParallelConfig(ep=2)
    model, chosen, sent, events = PackedModel(cfg, OPTIM), [], [], []
    moe, start, wait = model.stages[0].module.layers["0"].mlp, expert_parallel.start_all_to_all, Transfer.wait

    def starting(rows, counts, *rest):
        if rows.shape[1] == cfg.hidden_size:
            sent.append(counts)
            events.append("start")
        return start(rows, counts, *rest)

    def waiting(transfer):
        arrived = wait(transfer)
        if arrived.shape[1] == cfg.hidden_size:
            events.append("wait")
        return arrived

    def in_both_passes(_module, _args, output):
        events.append("shared")
        output.register_hook(lambda _: events.append("shared"))

    moe.router.register_forward_hook(lambda *args: chosen.extend(args[-1][1].flatten(0, 1).tolist()))
    moe.shared.register_forward_hook(in_both_passes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expert_parallel, "start_all_to_all", starting)
        patch.setattr(Transfer, "wait", waiting)
        model.forward_backward([random_batch(model.mesh.dp_rank)])
    return chosen, sent[0], " ".join(events)


def test_a_token_goes_once_to_a_rank_while_shared_experts_work(ranks):
    for chosen, sent, events in ranks.run(2, communication_of_one_layer):
        assert sent == [sum(any(expert // 4 == rank for expert in experts) for experts in chosen) for rank in (0, 1)]
        assert events == "start shared wait start wait start wait start shared wait"
