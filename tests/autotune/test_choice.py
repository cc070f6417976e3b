"""Tests pins, the correctness check of each operation, and the advice on missing libraries."""

import shlex
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from megatron_pp import KernelsConfig, LoRAConfig, OptimConfig, PackedModel, load_recipe
from megatron_pp.autotune.choice import advice_on_libraries
from megatron_pp.autotune.measure import try_kernel, why_not
from megatron_pp.autotune.pins import operations_of, pins_of
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE, libraries, update
from megatron_pp.autotune.table.rows import Kernel, ready
from megatron_pp.autotune.tasks import find_tasks
from megatron_pp.config.schema.keys import walk
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.kernels.attention.packed_attention import AttentionKernel
from megatron_pp.kernels.attention.registry import FORMS
from megatron_pp.kernels.moe.fused_experts import FusedKernel
from megatron_pp.kernels.optimizer.update import Update
from megatron_pp.kernels.problem import Problem
from tests.autotune.planted import SMALL, TILED, planted
from tests.helpers import OPTIM, error_of, gradients_of, random_batch, tiny_model, tiny_moe

CUDA = torch.device("cuda", 0)


def test_a_cpu_without_a_compiler_takes_pytorchs_kernels():
    model = PackedModel(tiny_moe(), OPTIM)
    assert " ".join(model.kernels.values()) == "tiled torch grouped_mm addmm grouped_mm torch eager torch"


OTHERS = {
    "attention": "masked",
    "linear": "torch",
    "fused_experts": "plain",
    "grouped": "loop",
    "weight_gradient": "rounded",
    "grouped_weight_gradient": "loop",
    "norm": "plain",
    "loss": "eager",
    "update": "plain",
}


def spied_on(form, calls):
    def spy(function):
        return lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs)

    if callable(form):
        return spy(form)
    if isinstance(form, FusedKernel):
        return form._replace(differentiate=spy(form.differentiate))
    if isinstance(form, Update):
        return form._replace(step=spy(form.step))
    return (
        form._replace(unsplit=spy(form.unsplit))
        if isinstance(form, tuple)
        else replace(form, project=spy(form.project))
    )


@pytest.mark.parametrize(("operation", "name"), OTHERS.items())
def test_a_pinned_kernel_is_the_one_that_trains_and_gives_the_same_answer(operation, name, monkeypatch, tmp_path):
    monkeypatch.setattr(update, "_UPDATED_ELEMENTS", 1 << 13)
    calls, kernel = [], TABLE[operation].kernels[name]
    form = kernel.make(None)
    if operation == "attention":  # these kernels are known by their names
        monkeypatch.setitem(FORMS, "spied", TILED._replace(backward=spied_on(FORMS[name].backward, calls)))
    form = AttentionKernel(name, "spied") if operation == "attention" else spied_on(form, calls)
    usual = PackedModel(replace(tiny_moe(), num_layers=1), OPTIM)
    monkeypatch.setitem(TABLE[operation].kernels, name, kernel._replace(make=lambda _: form))
    cfg = replace(tiny_moe(), num_layers=1, kernels=KernelsConfig(**{operation: name}))
    pinned = PackedModel(cfg, OPTIM, workload=SMALL, run_folder=tmp_path)
    calls.clear()
    for seed in range(2):
        for model in (usual, pinned):
            model.forward_backward([random_batch(seed)])
        torch.testing.assert_close(gradients_of(pinned), gradients_of(usual), atol=1e-4, rtol=1e-3)
        assert pinned.optimizer_step() == pytest.approx(usual.optimizer_step(), rel=1e-4)
    assert calls


def off_by_a_tenth(form, monkeypatch):
    """The form, with each of its functions in turn a little wrong."""

    def spoiled(function):
        def wrong(*args, **kwargs):
            result = function(*args, **kwargs)
            if result is None:  # it changes its first argument
                (args[0] if torch.is_tensor(args[0]) else args[0].master).mul_(1.1)
            if isinstance(result, tuple):
                return *result[:-1], 1.1 * result[-1]
            return None if result is None else 1.1 * result

        return wrong

    if isinstance(form, AttentionKernel):
        monkeypatch.setitem(
            FORMS, "off", TILED._replace(forward=spoiled(TILED.forward), backward=spoiled(TILED.backward))
        )
        return [AttentionKernel("off", "tiled"), AttentionKernel("tiled", "off")]
    if callable(form):
        return [spoiled(form)]
    if isinstance(form, Update | FusedKernel):
        return [form._replace(**{key: spoiled(function)}) for key, function in form._asdict().items()]
    if isinstance(form, tuple):
        return [
            form._replace(unsplit=None, **{key: spoiled(getattr(form, key))}) for key in ("statistics", "to_gradient")
        ]
    return [replace(form, **{key: spoiled(getattr(form, key))}) for key in ("project", "input_gradient")]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("operation", OTHERS)
def test_each_check_passes_the_right_kernels_and_fails_one_that_is_off_by_a_tenth(operation, dtype, monkeypatch):
    monkeypatch.setattr(update, "_UPDATED_ELEMENTS", 1 << 13)
    cfg = replace(
        tiny_moe(LoRAConfig(rank=4, target_modules=["q_proj", "experts"])), params_dtype=dtype, sliding_window=50
    )
    cfg = replace(cfg, qk_norm=True, kernels=KernelsConfig(fused_experts="plain"))
    problem = Problem(shapes_of(cfg.resolved(), SMALL, Mesh.alone()), HOST, None)
    kernels = TABLE[operation].kernels
    names = [name for name in kernels if not why_not(operation, name, problem)]
    assert [try_kernel(operation, name, problem).fault for name in names] == [None] * len(names)
    for form in off_by_a_tenth(kernels[names[0]].make(problem), monkeypatch):
        monkeypatch.setitem(kernels, "planted", Kernel(ready(form)))
        assert "is off by" in try_kernel(operation, "planted", problem).fault


@pytest.mark.parametrize(("kept", "words"), [("grads", "are not zeroed"), ("weights", "are badly rounded")])
def test_an_update_that_leaves_out_one_of_its_passes_fails_its_check(kept, words, monkeypatch):
    monkeypatch.setattr(update, "_UPDATED_ELEMENTS", 1 << 13)
    whole = TABLE["update"].kernels["torch"].make(None)

    def step(flats, *rest):
        whole.step(flats._replace(**{kept: getattr(flats, kept).clone()}), *rest)

    monkeypatch.setitem(TABLE["update"].kernels, "planted", Kernel(lambda _: whole._replace(step=step)))
    shapes = shapes_of(tiny_model(params_dtype="bfloat16").resolved(), SMALL, Mesh.alone())
    assert words in try_kernel("update", "planted", Problem(shapes, HOST, None)).fault


@pytest.mark.parametrize(
    ("changes", "optim", "words"),
    [
        (
            {"kernels": KernelsConfig(attention="flash")},
            {},
            "attention=flash is not a kernel; use auto, flash4, flash3",
        ),
        ({"kernels": KernelsConfig(attention="flash3")}, {}, "it needs a GPU, and this run is on the CPU"),
        ({"kernels": KernelsConfig(loss="compiled")}, {}, "it needs model_cfg.compile"),
        ({"kernels": KernelsConfig(grouped="loop")}, {}, "would have no effect, as it needs experts"),
        ({"kernels": KernelsConfig(fused_experts="plain")}, {}, "would have no effect, as it needs experts"),
        ({"kernels": KernelsConfig(tuning_seconds=-1)}, {}, "tuning_seconds=-1.0 is out of range"),
        ({"kernels": KernelsConfig(fp8_linear="torch")}, {}, "as it needs model_cfg.fp8=true"),
        ({"kernels": KernelsConfig(norm="apex")}, {}, "kernels.norm=apex cannot be honoured: it needs NVIDIA's Apex"),
        ({"kernels": KernelsConfig(update="apex")}, {}, "update=apex cannot be honoured: it needs NVIDIA's Apex"),
        ({"fp8": True, "params_dtype": "bfloat16"}, {}, "model_cfg.fp8=true has no kernel here"),
        ({"fp8": True, "params_dtype": "bfloat16", "ffn_hidden_size": 40}, {}, "mlp.down has 40 inputs"),
    ],
)
def test_a_setting_that_cannot_be_honoured_says_why(changes, optim, words):
    assert words in error_of(PackedModel, tiny_model(**changes), OptimConfig(**optim))


def test_the_config_names_every_operation_and_kernel_of_the_table():
    docs = {key.name: key.doc for key in walk(KernelsConfig)}
    assert docs.pop("tuning_seconds") and set(docs) == set(TABLE)
    assert not [
        (operation, name) for operation in docs for name in TABLE[operation].kernels if name not in docs[operation]
    ]


def test_rounding_as_flash_attention_does_it_passes_with_room_to_spare():
    """A check that failed a correct kernel would cost a run its speed. One head is the hardest case."""

    def probs_of(q, k):  # [seq, head_dim]
        future = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
        scores = (q.float() @ k.float().T / 128**0.5).masked_fill(future, -torch.inf)
        return scores.softmax(-1), scores.logsumexp(-1)

    def forward(q, k, v):
        probs, lse = probs_of(q, k)
        return (probs.bfloat16().float() @ v.float()).bfloat16(), lse

    def backward(grad, q, k, v, out):
        (probs, _), (grad, q, k, v, out) = probs_of(q, k), (tensor.float() for tensor in (grad, q, k, v, out))
        grad_scores = (probs * (grad @ v.T - (grad * out).sum(-1, keepdim=True))).bfloat16().float() / 128**0.5
        return (
            (grad_scores @ k).bfloat16(),
            (grad_scores.T @ q).bfloat16(),
            (probs.bfloat16().float().T @ grad).bfloat16(),
        )

    def by_document(function, tensors, starts):
        parts = zip(*(tensor[:, 0].tensor_split(starts.unique()[1:-1].tolist()) for tensor in tensors), strict=True)
        results = (torch.cat(each) for each in zip(*(function(*part) for part in parts), strict=True))
        return tuple(result[:, None] if result.ndim == 2 else result[None] for result in results)

    rounding = TILED._replace(
        forward=lambda *args: by_document(forward, args[:3], args[3]),
        backward=lambda *args: by_document(backward, args[:5], args[6]),
    )
    shapes = shapes_of(tiny_model(params_dtype="bfloat16").resolved(), SMALL._replace(seq_len=2048), Mesh.alone())
    one_head = shapes.attentions[0]._replace(heads=1, query_groups=1, key_dim=128, value_dim=128)
    with planted() as plot:
        plot.attention("planted", rounding)
        outcome = try_kernel("attention", "planted", Problem(shapes._replace(attentions=(one_head,)), HOST, None))
    assert outcome.fault is None and outcome.error < 0.005


def advice_for(recipe, capability, monkeypatch, **pins):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(libraries.Library, "why_missing", lambda library: library.versions and "it is missing")
    cfg, mesh = resolve_model(replace(load_recipe(recipe).model_cfg, kernels=KernelsConfig(**pins))), Mesh.alone(CUDA)
    problem, pins = Problem(shapes_of(cfg, SMALL, mesh), CUDA, None), pins_of(cfg, OPTIM)
    return advice_on_libraries(find_tasks(operations_of(cfg, problem.shapes, pins, True), problem, pins, True, mesh))


@pytest.mark.parametrize(
    ("recipe", "capability", "pins", "wanted"),
    [
        ("llama3_8b", (9, 0), {}, {"flash-attn-4"}),
        ("qwen3_5_35b_a3b", (10, 0), {}, {"flash-attn-4", "fla-core", "quack-kernels"}),
        ("qwen3_5_35b_a3b", (8, 0), {}, {"fla-core"}),
        ("qwen3_30b_a3b", (9, 0), {"attention": "flash2"}, {"quack-kernels"}),
    ],
)
def test_the_install_command_names_the_missing_libraries_that_would_serve(
    recipe, capability, pins, wanted, monkeypatch
):
    _, _, command = advice_for(recipe, capability, monkeypatch, **pins).partition("install with: ")
    assert command.startswith(f"{sys.executable} -m pip install ")
    assert {name for name in ("flash-attn-4", "fla-core", "quack-kernels") if name in command} == wanted


def test_the_install_command_asks_for_what_the_gpu_extra_does():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    command = libraries.install_command(library for library in libraries.LIBRARIES if library.versions)
    in_extra = {line.partition(";")[0] for line in project["optional-dependencies"]["gpu-kernels"]}
    assert set(shlex.split(command)[4:]) == in_extra


def test_nothing_is_advised_where_no_library_would_serve(monkeypatch):
    assert advice_for("llama3_8b", (8, 0), monkeypatch) is None
