"""Every layout over NCCL, against one process on the CPU."""

import pytest

from tests.gpu.compare import COMPILED, LORA, MOE, assert_similar_curve, cpu_curve
from tests.helpers import BF16, PP2, assert_same_curve

pytestmark = pytest.mark.gpu

EP2, TP2, CP2 = (f"model_cfg.parallel.{kind}=2" for kind in ("ep", "tp", "cp"))
SCHEDULES = {
    name: (PP2, f"model_cfg.parallel.schedule={name}")
    for name in ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v")
}
# GPUs, the layout, and the model.
LAYOUTS = {name: (2, layout, ()) for name, layout in SCHEDULES.items()} | {
    "zbv-moe": (2, SCHEDULES["zbv"], MOE),
    "zbv-lora": (2, SCHEDULES["zbv"], LORA),
    "zbv-recompute": (2, (*SCHEDULES["zbv"], "model_cfg.recompute=full"), ()),
    "1f1b-tied": (2, SCHEDULES["1f1b"], ("model_cfg.tie_embeddings=true",)),
    "dp": (2, ("model_cfg.parallel.grad_bucket_size=5000",), ()),
    "ep": (2, (EP2,), MOE),
    "tp": (2, (TP2,), ()),
    "cp": (2, (CP2,), ()),
    "pp4": (4, ("model_cfg.parallel.pp=4",), ()),
    "pp-dp": (4, SCHEDULES["zbv"], ()),
    "pp-ep": (4, (PP2, EP2), MOE),
    "tp-cp": (4, (TP2, CP2), ()),
    "zero2": (2, ("zero=2",), MOE),
    "zero3-offload": (2, ("zero=3", "offload=optimizer,activations"), ()),
    "zero3-zbv": (4, ("zero=3", *SCHEDULES["zbv"]), MOE),
    "zero3-hsdp": (4, ("zero=3", "zero_ranks=2"), LORA),
}


@pytest.mark.parametrize(("gpus", "layout", "kind"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_layout_does_not_change_the_answer(on_gpus, ranks, dataset, tmp_path, gpus, layout, kind):
    assert_same_curve(on_gpus(gpus, *layout, *kind), cpu_curve(ranks, dataset, tmp_path, *kind))


@pytest.mark.parametrize(
    ("layout", "kind"),
    [((COMPILED, *SCHEDULES["zbv"]), ()), ((TP2,), ()), ((CP2,), ()), ((EP2,), MOE), ((), ("optim_cfg.name=muon",))],
    ids=["compiled-zbv", "tp", "cp", "ep", "dp-muon"],
)
def test_bf16_on_two_gpus_follows_the_cpu(on_gpus, ranks, dataset, tmp_path, layout, kind):
    """Only bf16 reaches flash attention and the grouped kernel."""
    assert_similar_curve(on_gpus(2, BF16, *layout, *kind), cpu_curve(ranks, dataset, tmp_path, *kind))


def test_a_run_saved_by_two_gpus_resumes_on_one(on_gpus, ranks, dataset, tmp_path):
    on_gpus(2, PP2, "trainer_cfg.exit_at_iter=6", "checkpoint_cfg.interval=3")
    assert_same_curve(on_gpus(1), cpu_curve(ranks, dataset, tmp_path))
