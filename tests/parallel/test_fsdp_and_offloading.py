"""`parallel.zero` and `model_cfg.offload` change where the state lies, and never the answer."""

import pytest

from megatron_pp.optim import optimizer_offloading
from tests.families.models import MODELS as FAMILIES
from tests.helpers import BF16, assert_same_curve, curve, read_metrics, run, tiny_experiment, train
from tests.long import long_case, long_except
from tests.model.test_plug_ins import train_with
from tests.optim.test_plug_in_optimizer import Adamax, RowScaled
from tests.parallel.test_nccl_order import assert_runs_under_nccl_rules

BOTH = "offload=[optimizer,activations]"
SHORT = ("train_iters=4", "eval_interval=2")
EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 20, num_shared_experts: 1, num_dense_layers: 2}"
MODEL = (
    *SHORT,
    "train_iters=2",
    "model_cfg.num_layers=5",
    EXPERTS,
    "tie_embeddings=true",
    "hidden_dropout=0.1",
    "qkv_bias=true",
)
SETTINGS = {
    "zero2": ("zero=2",),
    "zero3": ("zero=3",),
    "optimizer": ("offload=optimizer",),
    "activations": ("offload=activations",),
    "all": ("zero=3", BOTH),
}
# Otherwise four replicas would get one micro-batch each, with nothing to accumulate or overlap, and two would get two.
MORE_MICRO_BATCHES = "micro_batch_size=1"
SPLITS = {
    "dp": (MORE_MICRO_BATCHES,),
    "1f1b": ("pp=2", "schedule=1f1b", MORE_MICRO_BATCHES),
    "zbv": ("pp=2", "schedule=zbv"),
    "tp": ("tp=2",),
    "cp": ("cp=2",),
    "ep": ("ep=2", MORE_MICRO_BATCHES),
}
FURTHER = {
    "gpipe-unfused": ("pp=2", "schedule=gpipe", "fused_loss=false"),
    "interleaved-tp": ("pp=2", "schedule=interleaved", "tp=2"),
    "zero_bubble-unfused": ("pp=2", "schedule=zero_bubble", "fused_loss=false"),
    "dualpipe_v-ep": ("pp=2", "schedule=dualpipe_v", "ep=2", MORE_MICRO_BATCHES),
    "dualpipe_v-cp-recompute": ("pp=2", "schedule=dualpipe_v", "cp=2", "recompute=full"),
    "searched-sublayers": ("pp=2", "schedule=searched", "layer_split=[1.5,1,0.5,2]"),
    "no-layers-at-the-ends": ("pp=2", "schedule=zbv", "layer_split=[0,3,2,0]"),
    "tp-cp-ep": ("tp=2", "cp=2", "ep=4", "recompute=selective"),
    "small-buckets": ("grad_bucket_size=500", "fp32_residual_connection=true"),
    "hsdp": ("zero_ranks=2", MORE_MICRO_BATCHES),
    "hsdp-tp": ("zero_ranks=2", "tp=2"),
    "hsdp-ep": ("zero_ranks=2", "ep=4"),
    "hsdp-pipeline": ("zero_ranks=1", "pp=2", "schedule=1f1b"),
}
CASES = {f"{name}-{split}": (*SETTINGS[name], *SPLITS[split]) for name in SETTINGS if name != "all" for split in SPLITS}
CASES |= {f"all-{name}": (*SETTINGS["all"], *layout) for name, layout in FURTHER.items()}
SAMPLE = [name for name in CASES if name.startswith("zero3-")]
SAMPLE += [f"all-{name}" for name, layout in FURTHER.items() if not {"tp=2", "cp=2"} & set(layout)]
SAMPLE += ["zero2-zbv", "zero2-ep", "optimizer-1f1b", "optimizer-tp", "activations-dp", "activations-cp"]


@pytest.fixture(scope="module")
def one_process(dataset, tmp_path_factory):
    return run(tiny_experiment(dataset, tmp_path_factory.mktemp("alone"), *MODEL))


@pytest.mark.parametrize("name", long_except(CASES, *SAMPLE))
def test_a_run_matches_one_process_and_passes_the_nccl_replay(name, ranks, dataset, tmp_path, one_process):
    exp = tiny_experiment(dataset, tmp_path, *MODEL, *CASES[name])
    assert_runs_under_nccl_rules(ranks, exp)
    assert_same_curve(read_metrics(tmp_path), one_process)


@pytest.mark.parametrize("name", SETTINGS)
def test_one_process_computes_the_same_under_each_setting(name, dataset, tmp_path, one_process):
    assert_same_curve(run(tiny_experiment(dataset, tmp_path, *MODEL, *SETTINGS[name])), one_process)


def train_in_small_windows(exp):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimizer_offloading, "WINDOW_ELEMENTS", 384)
        train(exp)


def legs(ranks, experiment, *layouts):
    """Trains one step under each (ranks, overrides) in turn, resumed from the one before."""
    for step, (world_size, overrides) in enumerate(layouts, 1):
        exp = experiment(*overrides, f"exit_at_iter={step}")
        ranks.run(world_size, train_in_small_windows, exp)
    return read_metrics(exp.trainer_cfg.output_dir)


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        long_case((), None),
        (("optim_cfg.name=muon",), None),
        long_case((), Adamax()),
        long_case((), RowScaled()),
        long_case(("mtp=true", "tie_embeddings=false"), None),
        long_case(("lora={rank: 4, dropout: 0.1, modules_to_save: [norm]}",), None),
    ],
    ids=["adamw", "muon", "plug-in", "whole-matrix-plug-in", "mtp", "lora"],
)
def test_a_run_resumes_under_other_levels(model, optimizer, ranks, dataset, tmp_path):
    def experiment(*overrides, folder="split"):
        exp = tiny_experiment(
            dataset, tmp_path / folder, *MODEL, "train_iters=4", "eval_interval=4", *model, *overrides
        )
        exp.optim_cfg.optimizer = optimizer
        return exp

    layouts = [
        (4, ("zero=3", "zero_ranks=2", BOTH)),
        (2, ("tp=2",)),
        (4, ("zero=3", "pp=2", "schedule=zbv", "offload=activations")),
        (4, ("zero=2", "ep=2", "offload=optimizer")),
    ]
    assert_same_curve(legs(ranks, experiment, *layouts), run(experiment(folder="alone")))


def test_bf16_resumes_bit_for_bit_and_offloading_changes_no_bit(ranks, dataset, tmp_path):
    def experiment(*overrides, folder="resumed"):
        return tiny_experiment(
            dataset,
            tmp_path / folder,
            *MODEL,
            "train_iters=4",
            "global_batch_size=4",
            "num_layers=3",
            BF16,
            "zero=3",
            "clip_grad=None",
            *overrides,
        )

    unbroken = run(experiment(folder="unbroken"), ranks, 2)
    resumed = legs(ranks, experiment, (2, (BOTH,)), (2, (BOTH,)), (2, ()), (2, ("zero=2",)))
    assert [(line["loss"], line["val_loss"]) for line in curve(resumed)] == [
        (line["loss"], line["val_loss"]) for line in curve(unbroken)
    ]


@pytest.mark.parametrize("family", long_except(FAMILIES, "qwen3_5_moe", "gpt_oss", "deepseek_v3"))
def test_each_family_matches_one_process(family, ranks, dataset, tmp_path):
    model = (*FAMILIES[family], *SHORT, "train_iters=2", "global_batch_size=4")
    found = run(tiny_experiment(dataset, tmp_path / "split", *model, *SETTINGS["all"]), ranks, 2)
    assert_same_curve(found, run(tiny_experiment(dataset, tmp_path / "alone", *model)))


@pytest.mark.parametrize("block", ["plain", "recipe"])
def test_a_users_block_matches_one_process(block, ranks, dataset, tmp_path):
    short = ["train_iters=3", "eval_interval=3"]
    train_with(block, dataset, tmp_path / "alone", short)
    ranks.run(4, train_with, block, dataset, tmp_path / "split", [*short, *SETTINGS["all"], *SPLITS["zbv"]])
    assert_same_curve(read_metrics(tmp_path / "split"), read_metrics(tmp_path / "alone"))


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [long_case(2, ("compile.backend=inductor",)), (4, ("compile.backend=aot_eager", *SPLITS["zbv"], "recompute=full"))],
    ids=["inductor", "zbv"],
)
def test_compiled_blocks_match_and_nothing_compiles_after_warm_up(world_size, layout, ranks, dataset, tmp_path):
    model = (*SHORT, "num_layers=6")
    exp = tiny_experiment(dataset, tmp_path / "split", *model, *SETTINGS["all"], *layout, "compile.fullgraph=true")
    exp.model_cfg.parallel.layer_split = [2, 1, 1, 2] if world_size == 4 else None
    found = run(exp, ranks, world_size)
    assert_same_curve(found, run(tiny_experiment(dataset, tmp_path / "alone", *model)))
    assert [line["compiled_graphs"] for line in found] == [1, 2, 2, 2]  # one for training, and one for evaluation


def test_compiled_overlapped_experts_match_and_compile_nothing_after_warm_up(ranks, dataset, tmp_path):
    experts = "moe={num_experts: 4, ffn_hidden_size: 20}"
    model = ("train_iters=3", "num_layers=3", experts, "eval_interval=0", "recompute=selective")
    layout = (*SETTINGS["all"], *SPLITS["ep"], "compile.backend=aot_eager")
    found = run(tiny_experiment(dataset, tmp_path / "split", *model, *layout), ranks, 4)
    assert_same_curve(found, run(tiny_experiment(dataset, tmp_path / "alone", *model)))
    assert len({line["compiled_graphs"] for line in found}) == 1 and found[0]["compiled_graphs"] > 0
