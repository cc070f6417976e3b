import logging
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megatron_pp import CompileConfig, ConfigError, PackedModel, ParallelConfig
from megatron_pp.config.compile import fill_from_level
from megatron_pp.utils import torch_internals
from tests.helpers import (
    OPTIM,
    PP2,
    assert_same_curve,
    gradients_of,
    random_batch,
    run,
    tiny_experiment,
    tiny_model,
    tiny_moe,
)
from tests.long import long_except

TRACED = CompileConfig(backend="aot_eager")
AUTOTUNE = "max-autotune-no-cudagraphs"
INDUCTOR = (
    "model_cfg.compile.fullgraph=true",
    "model_cfg.hidden_dropout=0.1",
    "model_cfg.qk_norm=true",
    "model_cfg.z_loss_coeff=0.01",
    "monitor_cfg.layer_stats_interval=3",
)


@pytest.mark.parametrize(
    ("explicit", "level", "expected"),
    [
        (CompileConfig(), 0, None),
        (None, 3, None),
        (CompileConfig(), 1, CompileConfig(mode="default")),
        (CompileConfig(), 2, CompileConfig(mode=AUTOTUNE)),
        (CompileConfig(), 3, CompileConfig(mode=AUTOTUNE, dynamic=False)),
        (CompileConfig(mode="default"), 3, CompileConfig(mode="default", dynamic=False)),
        (CompileConfig(dynamic=True), 3, CompileConfig(mode=AUTOTUNE, dynamic=True)),
        (CompileConfig(mode=AUTOTUNE), 0, CompileConfig(mode=AUTOTUNE)),
    ],
)
def test_the_level_fills_in_only_what_is_unset(explicit, level, expected):
    assert fill_from_level(explicit, level) == expected


@pytest.mark.parametrize(("flag", "level"), [(True, 3), (False, 0)])
def test_the_deprecated_flag_maps_to_a_level(flag, level):
    with pytest.warns(DeprecationWarning, match=f"default_compile_level={level}"):
        assert tiny_model(use_default_compile_configs=flag).resolved().default_compile_level == level


@pytest.mark.parametrize(("level", "modes"), [(0, []), (1, ["default"]), (2, [AUTOTUNE])])
def test_the_level_reaches_the_compiler(monkeypatch, level, modes):
    asked = []
    monkeypatch.setattr(torch_internals, "compile_graph", lambda _, mode, graph, inputs: asked.append(mode) or graph)
    PackedModel(tiny_model(num_layers=1, compile=CompileConfig(), default_compile_level=level)).evaluate(
        [random_batch(0)]
    )
    assert asked == modes


FOUR_STEPS = "trainer_cfg.train_iters=4", "trainer_cfg.eval_interval=2"


@pytest.fixture(scope="module")
def eager_run(tmp_path_factory, dataset):
    folder = tmp_path_factory.mktemp("eager")
    return run(tiny_experiment(dataset, folder, *INDUCTOR, *FOUR_STEPS, "model_cfg.compile=None"))


@pytest.mark.parametrize(
    "schedule", long_except(["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v"], "1f1b", "zbv")
)
def test_every_schedule_compiled_by_inductor_matches_one_eager_process(tmp_path, dataset, ranks, eager_run, schedule):
    # The ranks compile at the same time into one cache; fullgraph=true makes any graph break an error.
    layout = PP2, f"model_cfg.parallel.schedule={schedule}"
    compiled = run(tiny_experiment(dataset, tmp_path, *INDUCTOR, *FOUR_STEPS, *layout), ranks, 2)
    assert_same_curve(compiled, eager_run)
    assert [line["compiled_graphs"] for line in compiled] == [1, 2, 2, 2]


def test_200_steps_of_varying_documents_add_no_graph(tmp_path, dataset, caplog):
    # The shapes are those of the test above, so Inductor's cache has the kernels.
    steps = "trainer_cfg.train_iters=200", "trainer_cfg.eval_interval=20", "trainer_cfg.global_batch_size=2"
    metrics = run(tiny_experiment(dataset, tmp_path, *INDUCTOR, *steps, "model_cfg.num_layers=1"))
    assert [line["compiled_graphs"] for line in metrics] == [1] * 19 + [2] * 181
    assert "after warm-up" not in caplog.text


def test_no_pack_or_short_batch_adds_a_graph():
    compiled, eager = (PackedModel(tiny_model(num_layers=2, compile=compile), OPTIM) for compile in (TRACED, None))
    batches = [random_batch(0, documents=count) for count in (1, 2, 9, 16)] + [random_batch(1, rows=1, length=5)]
    for batch in batches:
        for method in (PackedModel.forward_backward, PackedModel.evaluate):
            assert method(compiled, [batch]) == pytest.approx(method(eager, [batch]))
        torch.testing.assert_close(compiled.forward([batch]), eager.forward([batch]))
        assert compiled.compiled_graphs == 2
    torch.testing.assert_close(gradients_of(compiled), gradients_of(eager))  # under the same names, too


def test_a_graph_after_warm_up_is_reported_with_its_cause(caplog):
    model = PackedModel(tiny_model(compile=CompileConfig(backend="eager")), OPTIM)
    model.forward_backward([random_batch(0)])
    with caplog.at_level(logging.WARNING):
        model.forward_backward([random_batch(0, length=24)])
    assert "compiling graph 2 after warm-up" in caplog.text and "size mismatch" in caplog.text


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2), (False, 3)])
def test_dynamic_decides_how_growing_shapes_compile(dynamic, graphs):
    model = PackedModel(tiny_model(num_layers=1, compile=CompileConfig(backend="eager", dynamic=dynamic)))
    for length in (11, 13, 17):
        model.evaluate([random_batch(0, rows=3, length=length)])
    assert model.compiled_graphs == graphs


def test_fullgraph_turns_a_graph_break_into_an_error():
    def loss_with_a_break(fullgraph):
        model = PackedModel(tiny_model(num_layers=1, compile=CompileConfig(backend="eager", fullgraph=fullgraph)))
        model.stages[0].module.layers["0"].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        return model.evaluate([random_batch(0)]).loss

    assert loss_with_a_break(fullgraph=False) > 0
    with pytest.raises(torch._dynamo.exc.Unsupported):
        loss_with_a_break(fullgraph=True)


def test_many_models_in_one_process_each_get_their_graph():
    with torch._dynamo.config.patch(recompile_limit=1):  # Dynamo's limit of graphs for one function
        for width in (8, 16, 24):
            model = PackedModel(tiny_model(num_layers=1, hidden_size=width, compile=CompileConfig(backend="eager")))
            model.evaluate([random_batch(0)])
            assert model.compiled_graphs == 1


def test_a_missing_compiler_names_the_opt_out(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ConfigError, match=r"C\+\+ compiler.*no-such-compiler.*model_cfg.compile=None"):
        PackedModel(tiny_model(compile=CompileConfig()))
    assert PackedModel(tiny_model(compile=None)).compiled_graphs == 0


def graphs_before_the_first_transfer(cfg):
    model, graphs = PackedModel(cfg, OPTIM), []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("isend", "irecv"):
            real = getattr(dist, name)
            patch.setattr(dist, name, lambda *a, real=real, **k: graphs.append(model.compiled_graphs) or real(*a, **k))
        model.forward_backward([random_batch(0), random_batch(1)])
    return graphs[0], model.compiled_graphs


def test_every_stage_compiles_before_it_waits_for_another(ranks):
    cfg = replace(tiny_moe(num_dense_layers=1), num_layers=3, compile=CompileConfig(backend="eager"))
    cfg.parallel = ParallelConfig(pp=2, schedule="1f1b", layer_split=[2, 1])
    assert ranks.run(2, graphs_before_the_first_transfer, cfg) == [(4, 4), (3, 3)]
