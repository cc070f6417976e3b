"""Kernels that are planted in the table, beside a CPU's own."""

import contextlib
import json
import logging
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megatron_pp import KernelsConfig, LoRAConfig, OptimConfig, PackedModel, lm_trainer
from megatron_pp.config.schema import walk
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.device import HOST
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.race import try_kernel
from megatron_pp.kernels.table import TABLE, Kernel
from megatron_pp.kernels.update import Update
from megatron_pp.parallel.stage_split import Workload
from megatron_pp.tuning.shapes import shapes_of
from tests.helpers import (
    OPTIM,
    assert_same_curve,
    curve,
    error_of,
    gradients_of,
    random_batch,
    read_metrics,
    run,
    tiny_experiment,
    tiny_model,
    tiny_moe,
)

attend = TABLE["attention"].kernels["tiled"].make(None)
SMALL = Workload(seq_len=200, micro_batches=1)


def wrong_forward(q, k, v, *rest):
    out = attend(q, k, v, *rest)
    return out + 0.1 * out.detach()


def wrong_backward(q, k, v, *rest):
    return attend(q, 1.1 * k - 0.1 * k.detach(), v, *rest)


def leaking(q, k, v, documents, window):
    """Forgets where the second document starts."""
    starts = torch.cat([documents.starts[:1], documents.starts[2:], documents.starts[-1:]])
    return attend(q, k, v, documents._replace(starts=starts, extent=documents.extent - torch.tensor([1, 0])), window)


def raising(*_):
    raise RuntimeError("no kernel image is available\nfor this device")


def slow(*args):
    time.sleep(0.03)
    return attend(*args)


FAULTS = {
    wrong_forward: "its output is off by",
    wrong_backward: "its gradient of keys is off by",
    leaking: "its output is off by",
    raising: "it raised RuntimeError: no kernel image is available",
}


@contextlib.contextmanager
def planted(kernel, needs=(), usual=attend):
    """Yields the package's log."""
    lines, logger, handler = [], logging.getLogger("megatron_pp"), logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname}: {record.getMessage()}")
    with pytest.MonkeyPatch.context() as patch:
        kernels = TABLE["attention"].kernels
        patch.setitem(kernels, "planted", Kernel(lambda _: kernel, needs))
        patch.setitem(kernels, "tiled", kernels["tiled"]._replace(make=lambda _: usual))
        patch.setattr(logger, "handlers", [handler])
        level = logger.level
        logger.setLevel(logging.INFO)
        try:
            yield lines
        finally:
            logger.setLevel(level)


def train_with(exp, kernel, only_on=None):
    """The usual kernel is made slow, so that the planted one would win if it were taken for right."""
    with planted(kernel if only_on in (None, dist.get_rank()) else attend, usual=slow) as log:
        return lm_trainer.train(exp).kernels["attention"], [line for line in log if line.startswith("WARNING")]


@pytest.fixture(scope="module")
def plain_curve(dataset, tmp_path_factory):
    return run(tiny_experiment(dataset, tmp_path_factory.mktemp("plain"), "train_iters=1", "num_layers=1"))


@pytest.mark.parametrize("only_on", [None, 1], ids=["everywhere", "on-rank-1"])
@pytest.mark.parametrize("kernel", FAULTS)
def test_a_faulty_kernel_is_dropped_on_all_ranks_with_a_warning(kernel, only_on, ranks, dataset, tmp_path, plain_curve):
    exp = tiny_experiment(dataset, tmp_path, "train_iters=1", "num_layers=1")
    (first, (warning,)), (second, no_warnings) = ranks.run(2, train_with, exp, kernel, only_on)
    assert (first, second, no_warnings) == ("tiled", "tiled", [])
    assert (
        f"attention kernel planted is dropped on all ranks: {'on rank 1, ' * bool(only_on)}{FAULTS[kernel]}" in warning
    )
    assert_same_curve(read_metrics(tmp_path), plain_curve)


@pytest.mark.parametrize("only_on", [None, 1], ids=["everywhere", "on-rank-1"])
@pytest.mark.parametrize("kernel", FAULTS)
def test_pinned_it_is_an_error_on_all_ranks_before_the_first_step(kernel, only_on, ranks, dataset, tmp_path):
    exp = tiny_experiment(dataset, tmp_path, "kernels.attention=planted")
    for message in ranks.run(2, error_of, train_with, exp, kernel, only_on):
        assert message.startswith("model_cfg.kernels.attention=planted cannot be honoured")
        assert FAULTS[kernel] in message
    assert not (tmp_path / "metrics.jsonl").exists()


def chosen_with(folder, mine, usual, is_missing=False):
    rank = dist.get_rank()
    with planted(mine[rank], [lambda _: "it is not installed" if is_missing and rank else None], usual[rank]) as log:
        return PackedModel(tiny_model(), workload=SMALL, run_folder=folder).kernels["attention"], log


def slower(*args):
    time.sleep(0.06)
    return slow(*args)


@pytest.mark.parametrize(("mine", "winner"), [((attend, attend), "planted"), ((attend, slower), "tiled")])
def test_the_kernel_that_is_fastest_on_its_slowest_rank_wins_on_all(ranks, tmp_path, mine, winner):
    assert [name for name, _ in ranks.run(2, chosen_with, tmp_path, mine, (slow, slow))] == [winner] * 2


def test_a_kernel_that_one_rank_lacks_is_dropped_with_a_warning(ranks, tmp_path):
    (first, log), (second, _) = ranks.run(2, chosen_with, tmp_path, (attend, attend), (slow, slow), True)
    assert first == second == "tiled" and "dropped on all ranks: on rank 1, it is not installed" in log[0]


def test_a_restart_keeps_the_choice_and_does_not_race_again(dataset, tmp_path):
    exp = tiny_experiment(dataset, tmp_path / "run", "num_layers=1", "exit_at_iter=5")
    with planted(attend, usual=slow) as log:
        lm_trainer.train(exp)
    assert any(line.startswith("INFO: kernels: attention=planted, ") and "checked and timed in" in line for line in log)
    exp.trainer_cfg.exit_at_iter = None
    with planted(attend, usual=raising) as log:
        assert lm_trainer.train(exp).kernels["attention"] == "planted"
    assert not any(line.startswith("WARNING") for line in log) and any("timed before" in line for line in log)
    assert curve(read_metrics(tmp_path / "run")) == curve(
        run(tiny_experiment(dataset, tmp_path / "whole", "num_layers=1"))
    )


def build(folder, kernel, **changes):
    with planted(kernel, usual=slow) as log:
        model = PackedModel(tiny_model(**changes), workload=SMALL, run_folder=folder)
    return model.kernels["attention"], " ".join(line for line in log if line.startswith("WARNING"))


def test_other_shapes_are_raced_anew_and_a_remembered_fault_is_warned_of_again(tmp_path):
    assert build(tmp_path, raising)[0] == "tiled"
    name, warning = build(tmp_path, attend)
    assert name == "tiled" and "no kernel image" in warning and f"delete {tmp_path}/kernels/" in warning
    assert build(tmp_path, attend, sliding_window=9) == ("planted", "")


def test_a_kernel_that_ran_out_of_memory_gets_another_try(tmp_path):
    def greedy(*_):
        raise torch.OutOfMemoryError

    name, warning = build(tmp_path, greedy)
    assert name == "tiled" and "it ran out of memory" in warning
    with torch.inference_mode():  # which must not fail a trial's backward
        assert build(tmp_path, attend) == ("planted", "")


def test_a_kernel_that_ended_two_starts_is_left_out_unless_it_is_pinned(tmp_path):
    def crashing(*_):
        raise SystemExit

    for _ in range(2):
        with pytest.raises(SystemExit):
            build(tmp_path, crashing)
    name, warning = build(tmp_path, crashing)
    assert name == "tiled" and "2 starts ended while it was being tried" in warning
    assert build(tmp_path, attend, kernels=KernelsConfig(attention="planted")) == ("planted", "")


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff", b'{"format_version": 2}', b'{"format_version": 1, "seconds": 3}']
)
def test_a_record_that_cannot_be_used_costs_a_warning(tmp_path, content):
    build(tmp_path, raising)
    (record,) = tmp_path.glob("kernels/*.json")
    record.write_bytes(content)
    name, warning = build(tmp_path, attend)
    assert name == "planted" and f"cannot use {record}" in warning
    assert json.loads(record.read_text())["format_version"] == 1


def test_a_record_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "kernels").touch()
    name, warning = build(tmp_path, attend)
    assert name == "planted" and warning.count("cannot write") == 1


def test_a_cpu_does_not_race_by_itself(tmp_path):
    model = PackedModel(tiny_moe(), OPTIM, run_folder=tmp_path)
    assert " ".join(model.kernels.values()) == "tiled torch grouped_mm addmm grouped_mm torch eager torch"
    assert not list(tmp_path.iterdir())


OTHERS = {
    "attention": "masked",
    "linear": "torch",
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
    if isinstance(form, Update):
        return form._replace(step=spy(form.step))
    return (
        form._replace(unsplit=spy(form.unsplit))
        if isinstance(form, tuple)
        else replace(form, project=spy(form.project))
    )


@pytest.mark.parametrize(("operation", "name"), OTHERS.items())
def test_a_pinned_kernel_is_the_one_that_trains_and_gives_the_same_answer(operation, name, monkeypatch, tmp_path):
    calls, kernel = [], TABLE[operation].kernels[name]
    form = spied_on(kernel.make(None), calls)
    usual = PackedModel(tiny_moe(), OPTIM)
    monkeypatch.setitem(TABLE[operation].kernels, name, kernel._replace(make=lambda _: form))
    cfg = replace(tiny_moe(), kernels=KernelsConfig(**{operation: name}))
    pinned = PackedModel(cfg, OPTIM, workload=SMALL, run_folder=tmp_path)
    calls.clear()
    for seed in range(2):
        for model in (usual, pinned):
            model.forward_backward([random_batch(seed)])
        torch.testing.assert_close(gradients_of(pinned), gradients_of(usual), atol=1e-4, rtol=1e-3)
        assert pinned.optimizer_step() == pytest.approx(usual.optimizer_step(), rel=1e-4)
    assert calls


def off_by_a_tenth(form):
    """The form, with each of its functions in turn a little wrong."""

    def spoiled(function):
        def wrong(*args, **kwargs):
            result = function(*args, **kwargs)
            if result is None:  # it changes its first argument
                (args[0] if torch.is_tensor(args[0]) else args[0].master).mul_(1.1)
            return None if result is None else 1.1 * result

        return wrong

    if callable(form):
        return [spoiled(form)]
    if isinstance(form, Update):
        return [form._replace(**{key: spoiled(function)}) for key, function in form._asdict().items()]
    if isinstance(form, tuple):
        return [
            form._replace(unsplit=None, **{key: spoiled(getattr(form, key))}) for key in ("statistics", "to_gradient")
        ]
    return [replace(form, **{key: spoiled(getattr(form, key))}) for key in ("project", "input_gradient")]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("operation", OTHERS)
def test_each_trial_passes_the_right_kernels_and_fails_one_that_is_off_by_a_tenth(operation, dtype, monkeypatch):
    cfg = replace(tiny_moe(LoRAConfig(4, target_modules=["q_proj", "experts"])), params_dtype=dtype, sliding_window=50)
    problem = Problem(shapes_of(replace(cfg, qk_norm=True).resolved(), SMALL, Mesh.alone()), HOST, None)
    kernels = TABLE[operation].kernels
    names = [name for name, kernel in kernels.items() if not kernel.why_not(problem)]
    assert [try_kernel(operation, name, problem).fault for name in names] == [None] * len(names)
    for form in off_by_a_tenth(kernels[names[0]].make(problem)):
        monkeypatch.setitem(kernels, "planted", Kernel(lambda _, form=form: form))
        assert "is off by" in try_kernel(operation, "planted", problem).fault


@pytest.mark.parametrize(("kept", "words"), [("grads", "are not zeroed"), ("weights", "are badly rounded")])
def test_an_update_that_leaves_out_one_of_its_passes_fails_its_trial(kept, words, monkeypatch):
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
        ({"kernels": KernelsConfig(fp8_linear="torch")}, {}, "as it needs model_cfg.fp8=true"),
        ({"kernels": KernelsConfig(norm="plain"), "norm_backend": "apex"}, {}, "norm_backend=apex contradicts"),
        ({"kernels": KernelsConfig(update="torch")}, {"backend": "apex"}, "optim_cfg.backend=apex contradicts"),
        ({"norm_backend": "apex"}, {}, "model_cfg.norm_backend=apex cannot be honoured: it needs NVIDIA's Apex"),
        ({}, {"backend": "apex"}, "optim_cfg.backend=apex cannot be honoured: it needs NVIDIA's Apex"),
        ({"fp8": True, "params_dtype": "bfloat16"}, {}, "model_cfg.fp8=true has no kernel here"),
        ({"fp8": True, "params_dtype": "bfloat16", "ffn_hidden_size": 40}, {}, "a linear from 40 to 32"),
    ],
)
def test_a_setting_that_cannot_be_honoured_says_why(changes, optim, words):
    assert words in error_of(PackedModel, tiny_model(**changes), OptimConfig(**optim))


def test_the_config_names_every_operation_and_kernel_of_the_table():
    docs = {key.name: key.doc for key in walk(KernelsConfig)}
    assert set(docs) == set(TABLE)
    assert not [
        (operation, name) for operation in docs for name in TABLE[operation].kernels if name not in docs[operation]
    ]


def test_rounding_as_flash_attention_does_it_passes_with_room_to_spare():
    """A trial that failed a right kernel would cost a run its speed. One head is the hardest case."""

    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):  # [seq, head_dim]
            future = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
            chances = (q.float() @ k.float().T / 128**0.5).masked_fill(future, -torch.inf).softmax(-1)
            ctx.kept = q, k, v, chances, (chances.bfloat16().float() @ v.float()).bfloat16()
            return ctx.kept[-1].clone()

        @staticmethod
        def backward(ctx, grad):
            grad, (q, k, v, chances, out) = grad.float(), (tensor.float() for tensor in ctx.kept)
            of_scores = (chances * (grad @ v.T - (grad * out).sum(-1, keepdim=True))).bfloat16().float() / 128**0.5
            return of_scores @ k, of_scores.T @ q, chances.bfloat16().float().T @ grad

    def rounding(q, k, v, documents, _window):
        cuts = documents.starts.unique()[1:-1].tolist()
        parts = zip(*(tensor[0, :, 0].tensor_split(cuts) for tensor in (q, k, v)), strict=True)
        return torch.cat([Rounding.apply(*part) for part in parts])[None, :, None]

    shapes = shapes_of(tiny_model(params_dtype="bfloat16").resolved(), Workload(4096, 1), Mesh.alone())
    with planted(rounding):
        problem = Problem(shapes._replace(heads=1, query_groups=1, head_dim=128), HOST, None)
        outcome = try_kernel("attention", "planted", problem)
    assert outcome.fault is None and outcome.error < 0.005
