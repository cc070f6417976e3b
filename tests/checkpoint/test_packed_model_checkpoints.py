import math
import threading

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from megatron_pp import CheckpointError, CompileConfig, PackedModel, ParallelConfig
from megatron_pp.checkpoint import saver
from megatron_pp.parallel.zero import state_chunks
from tests.helpers import (
    OPTIM,
    error_of,
    random_batch,
    read_metrics,
    run,
    tiny_experiment,
    tiny_model,
    train,
    weights_of,
)


def step(model, seed=0):
    loss = model.forward_backward([random_batch(seed)]).loss
    return loss, model.optimizer_step()


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.data())
def test_boxes_cover_a_flat_range_exactly(shape, data):
    full = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, full.numel())] * 2)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state_chunks, "_MAX_CHUNK_ELEMENTS", data.draw(st.integers(1, 50)))
        boxes = list(state_chunks.boxes(shape, start, stop))
    parts = [full[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in boxes]
    assert [value for part in parts for value in part.flatten().tolist()] == list(range(start, stop))


def test_a_model_continues_exactly_from_its_own_checkpoint(tmp_path):
    cfg = tiny_model(params_dtype="bfloat16", hidden_dropout=0.2)
    saved, loaded = PackedModel(cfg, OPTIM, seed=1), PackedModel(cfg, OPTIM, seed=2)
    step(saved)
    saved.save_checkpoint(tmp_path / "one", extra={"episode": 7})
    loaded.forward_backward([random_batch(5)])  # gradients of the old weights must not survive
    assert loaded.load_checkpoint(tmp_path / "one") == {"episode": 7}
    assert [step(loaded, seed) for seed in range(3)] == [step(saved, seed) for seed in range(3)]


def save_wrapped(path):
    parallel = ParallelConfig(pp=2, schedule="interleaved")
    model = PackedModel(tiny_model(params_dtype="bfloat16", compile=CompileConfig(), parallel=parallel), OPTIM)
    model.save_checkpoint(path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorchs_own_tools_find_every_layer_under_plain_names_and_shapes(tmp_path, ranks):
    ranks.run(4, save_wrapped, tmp_path / "checkpoint")
    dcp_to_torch_save(tmp_path / "checkpoint", tmp_path / "full.pt")
    expected = {}
    for name, weight in weights_of(PackedModel(tiny_model(params_dtype="bfloat16"))).items():
        expected |= {f"model.{name}": weight, f"optimizer.master.{name}": weight.float()}
        expected |= {f"optimizer.{moment}.{name}": torch.zeros(weight.shape) for moment in ("exp_avg", "exp_avg_sq")}
    torch.testing.assert_close(torch.load(tmp_path / "full.pt"), expected, atol=0, rtol=0)


def test_a_background_save_holds_the_state_of_its_call_and_appears_only_when_complete(tmp_path, monkeypatch):
    may_write, write = threading.Event(), saver.write_chunks
    monkeypatch.setattr(saver, "write_chunks", lambda *args: may_write.wait(60) and write(*args))
    model = PackedModel(tiny_model(), OPTIM)
    at_the_call = weights_of(model)
    model.save_checkpoint(tmp_path / "one", background=True)
    step(model)
    assert not (tmp_path / "one").exists()
    may_write.set()
    model.wait_for_save()
    frozen = PackedModel(tiny_model(), init_weights=False)
    frozen.load_checkpoint(tmp_path / "one")
    torch.testing.assert_close(weights_of(frozen), at_the_call, atol=0, rtol=0)


@pytest.mark.parametrize("background", [True, False])
def test_the_trainer_writes_in_the_background_unless_told_not_to(tmp_path, dataset, monkeypatch, background):
    threads, write = [], saver.write_chunks
    monkeypatch.setattr(saver, "write_chunks", lambda *args: threads.append(threading.current_thread()) or write(*args))
    run(tiny_experiment(dataset, tmp_path, "trainer_cfg.train_iters=1", f"checkpoint_cfg.background={background}"))
    assert [thread is not threading.main_thread() for thread in threads] == [False, background]  # after the preflight


def test_misuse_is_refused_without_losing_anything(tmp_path):
    frozen, trainable = PackedModel(tiny_model(), seed=1), PackedModel(tiny_model(), OPTIM)
    frozen.save_checkpoint(tmp_path / "frozen")
    assert "already exists" in error_of(trainable.save_checkpoint, tmp_path / "frozen")
    assert "only JSON values" in error_of(lambda: frozen.save_checkpoint(tmp_path / "x", extra={"a": object()}))
    assert "holds no checkpoint" in error_of(trainable.load_checkpoint, tmp_path)
    assert "no optimizer state" in error_of(trainable.load_checkpoint, tmp_path / "frozen")
    trainable.load_checkpoint(tmp_path / "frozen", weights_only=True)
    torch.testing.assert_close(weights_of(trainable), weights_of(frozen), atol=0, rtol=0)


def save_without_a_new_group(folder):
    model = PackedModel(tiny_model(), OPTIM)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("new_group", "all_gather_object", "gather_object", "scatter_object_list"):
            patch.delattr(dist, name)
        for background in (True, False):
            model.save_checkpoint(folder / str(background), background=background)
    return [model.load_checkpoint(folder / str(background)) for background in (True, False)]


def test_a_save_makes_no_group_and_gathers_no_objects(ranks, tmp_path):
    assert ranks.run(3, save_without_a_new_group, tmp_path) == [[{}, {}]] * 3


def start_where_a_save_would_fail(exp, fault, elsewhere):
    def out_of_memory(*_):
        raise RuntimeError("CUDA error: out of memory")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1 and fault == "memory":
            patch.setattr(saver, "host_buffer_like", out_of_memory)
        elif dist.get_rank() == 1:  # as on a node that has a folder of its own under that name
            write, describe = saver.write_chunks, saver.describe_file
            patch.setattr(saver, "write_chunks", lambda _, *rest: write(elsewhere, *rest))
            patch.setattr(saver, "describe_file", lambda path: describe(elsewhere / path.name))
        return error_of(train, exp)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("memory", "set checkpoint_cfg.background=false"), ("disk", "file system that all nodes share")],
)
def test_what_a_save_needs_is_tried_before_the_first_step(ranks, tmp_path, dataset, fault, words):
    exp = tiny_experiment(dataset, tmp_path / "run")
    assert all(words in text for text in ranks.run(2, start_where_a_save_would_fail, exp, fault, tmp_path / "local"))
    assert read_metrics(tmp_path / "run") == [] and not list(tmp_path.glob("run/checkpoints/*"))


def save_with_a_failing_callback(folder):
    with pytest.raises((ZeroDivisionError, CheckpointError)) as caught:
        PackedModel(tiny_model()).save_checkpoint(folder, on_saved=lambda: 1 / 0)
    return caught.type


def test_an_error_in_on_saved_leaves_no_rank_waiting(ranks, tmp_path):
    assert ranks.run(2, save_with_a_failing_callback, tmp_path / "saved") == [ZeroDivisionError, CheckpointError]
