"""Autotuning on a CPU, with a planted clock and planted candidates."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_pp import KernelsConfig, PackedModel, lm_trainer
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.rows import Kernel
from megatron_pp.kernels.attention.packed_attention import AttentionKernel
from megatron_pp.kernels.linear import matmul
from megatron_pp.model.mixers.attention_core import AttentionCore
from megatron_pp.model.modules.layers import Linear
from tests.autotune.planted import SMALL, TILED, planted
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
)


def scaled(function, index):
    def wrong(*args):
        return tuple(result * 1.1 if place == index else result for place, result in enumerate(function(*args)))

    return wrong


def leaking(q, k, v, starts, longest, window):
    """Forgets where the second document starts."""
    return TILED.forward(q, k, v, torch.cat([starts[:1], starts[2:]]) if len(starts) > 2 else starts, len(q), window)


def raising(*_):
    raise RuntimeError("no kernel image is available\nfor this device")


FORMS = {
    "output": TILED._replace(forward=scaled(TILED.forward, 0)),
    "log-sum-exp": TILED._replace(forward=scaled(TILED.forward, 1)),
    "backward": TILED._replace(backward=scaled(TILED.backward, 1)),
    "leak": TILED._replace(forward=leaking),
    "raises": TILED._replace(forward=raising, backward=raising),
}
FAULTS = {
    "output": ("its output is off by", "tiled+planted"),
    "log-sum-exp": ("is off by", "tiled+planted"),
    "backward": ("its gradient of keys is off by", "planted+tiled"),
    "leak": ("its output is off by", "tiled+planted"),
    "raises": ("it raised RuntimeError: no kernel image is available", "tiled"),
}
"""The warning, and the winners of the forward and the backward."""


def train_with(exp, fault, only_on=None):
    with planted() as plot:
        plot.attention("planted", FORMS[fault] if only_on in (None, dist.get_rank()) else TILED)
        return lm_trainer.train(exp).kernels["attention"], plot.warnings


@pytest.fixture(scope="module")
def plain_curve(dataset, tmp_path_factory):
    return run(tiny_experiment(dataset, tmp_path_factory.mktemp("plain"), "train_iters=1", "num_layers=1"))


@pytest.mark.parametrize(("fault", "only_on"), [*((fault, None) for fault in FAULTS), ("output", 1), ("backward", 0)])
def test_a_wrong_candidate_is_dropped_on_all_ranks_with_a_warning(
    fault, only_on, ranks, dataset, tmp_path, plain_curve
):
    exp, (words, winners) = tiny_experiment(dataset, tmp_path, "train_iters=1", "num_layers=1"), FAULTS[fault]
    (first, (warning,)), (second, no_warnings) = ranks.run(2, train_with, exp, fault, only_on)
    assert (first, second, no_warnings) == (winners, winners, [])
    assert "the kernel planted is dropped on all ranks for attention" in warning and words in warning
    assert_same_curve(read_metrics(tmp_path), plain_curve)


@pytest.mark.parametrize(("fault", "only_on"), [("output", None), ("backward", 1), ("raises", 1)])
def test_pinned_it_is_an_error_on_all_ranks_before_the_first_step(fault, only_on, ranks, dataset, tmp_path):
    exp = tiny_experiment(dataset, tmp_path, "kernels.attention=planted")
    for message in ranks.run(2, error_of, train_with, exp, fault, only_on):
        assert message.startswith("model_cfg.kernels.attention=planted cannot be honoured")
        assert f"{'on rank 1, ' if only_on else ''}{FAULTS[fault][0]}" in message
    assert not (tmp_path / "metrics.jsonl").exists()


def modules_of(model, kind):
    return [module for module in model.stages[0].modules() if isinstance(module, kind)]


def plant_tiles(plot, tiles, compile_seconds=0):
    """Plants weight gradients that are fastest where the tile is the matrix's height. Returns what they got."""
    tried, totals = [], []

    def make(problem, tile):
        def add(total, grad, x):
            if not add.has_run:
                add.has_run, plot.wall = True, plot.wall + compile_seconds
                tried.append((problem.shape, tile))
            totals.append(total)
            plot.seconds += 1 + abs(len(total) - tile)
            matmul.add_weight_gradient(total, grad, x)

        add.tile, add.has_run = tile, False
        return add

    rows = {"planted": Kernel(make, settings=lambda _: tiles)}
    plot.patch.setitem(TABLE, "weight_gradient", TABLE["weight_gradient"]._replace(kernels=rows))
    return tried, totals


TILES = (1, 32, 64, 96)
LAYERS = {"num_layers": 2, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}


def tune_tiles(folder, seconds=60.0, compile_seconds=0):
    with planted() as plot:
        tried, _ = plant_tiles(plot, TILES, compile_seconds)
        # It is fast only forward with a window, and backward without one.
        plot.attention(
            "planted", forward=lambda *args: 1 if args[-1] else 3, backward=lambda *args: 3 if args[-1] else 1
        )
        cfg = tiny_model(**LAYERS, ffn_hidden_size=48, kernels=KernelsConfig(tuning_seconds=seconds))
        model = PackedModel(cfg, OPTIM, workload=SMALL, run_folder=folder)
    linears = [linear for linear in modules_of(model, Linear) if linear.declarations["weight"].role == "matrix"]
    tiles = {tuple(linear.weight.shape): linear.matmuls.add_weight_gradient.tile for linear in linears}
    return tiles, [core.kernel for core in modules_of(model, AttentionCore)], tried, plot.wall, plot.log


def test_each_shape_and_direction_gets_its_own_winner_the_same_on_two_ranks_that_divide_the_work(ranks, tmp_path):
    first, second = ranks.run(2, tune_tiles, tmp_path)
    tiles = {(64, 32): 64, (32, 32): 32, (96, 32): 96, (32, 48): 32}
    assert (
        first[:2] == second[:2] == (tiles, [AttentionKernel("planted", "tiled"), AttentionKernel("tiled", "planted")])
    )

    # Both ranks check each shape's first candidate and its winner. Any other is tried by one of them.
    tries = Counter([*set(first[2]), *set(second[2])])
    assert tries == {(shape, tile): 1 + (tile in (1, best)) for shape, best in tiles.items() for tile in TILES}
    assert abs(len(set(first[2])) - len(set(second[2]))) <= 2
    assert "INFO:   weight_gradient 96x32: planted 96" in first[4]

    (record,) = tmp_path.glob("kernels/*.json")
    assert json.loads(record.read_text())["winners"]["weight_gradient 32x48"] == "planted 32"
    tiles_again, kernels_again, tried, *_ = tune_tiles(tmp_path)  # alone, as after the loss of a node
    assert (tiles_again, kernels_again, tried) == (*first[:2], [])


@pytest.mark.parametrize(("seconds", "more"), [(60.0, 8), (20.0, 2), (0.0, 0)])
def test_tuning_adds_at_most_its_time_limit_and_a_restart_adds_nothing(tmp_path, seconds, more):
    tiles, _, tried, wall, log = tune_tiles(tmp_path, seconds, compile_seconds=7)
    assert len(tried) == 4 + more and wall - 4 * 7 <= seconds
    assert any("more did not fit in model_cfg.kernels.tuning_seconds" in line for line in log)
    assert (set(tiles.values()) == {1}) == (more == 0)
    assert tune_tiles(tmp_path, seconds, compile_seconds=7)[::3] == (tiles, 0)


def test_the_ranks_confirm_their_winners_within_the_time_limit(ranks, tmp_path):
    first, second = ranks.run(2, tune_tiles, tmp_path, 60.0, 7)
    assert first[0] == second[0] and set(first[0].values()) != {1}
    assert first[3] - 4 * 7 <= 60


def test_the_limit_is_a_minute_by_default():
    assert KernelsConfig().tuning_seconds == 60


def test_tuning_touches_no_real_gradient_and_no_random_state(tmp_path):
    usual, random_state = PackedModel(tiny_model(), OPTIM), torch.get_rng_state()
    with planted() as plot:
        _, totals = plant_tiles(plot, TILES)
        tuned = PackedModel(tiny_model(), OPTIM, workload=SMALL, run_folder=tmp_path)
        real = {linear.main_grad.total.untyped_storage().data_ptr() for linear in modules_of(tuned, Linear)}
        assert totals and real.isdisjoint(total.untyped_storage().data_ptr() for total in totals)
        assert torch.equal(torch.get_rng_state(), random_state)
        for model in (usual, tuned):
            model.forward_backward([random_batch(0)])
    assert totals[-1].untyped_storage().data_ptr() in real
    torch.testing.assert_close(gradients_of(tuned), gradients_of(usual), atol=0, rtol=0)


def build(folder, form=TILED, optim=OPTIM, **changes):
    with planted() as plot:
        plot.attention("planted", form)
        model = PackedModel(tiny_model(**changes), optim, workload=SMALL, run_folder=folder)
    return model.kernels["attention"], " ".join(plot.warnings)


def greedy_backward(*args):
    torch.empty(1_200_000_000, dtype=torch.uint8)  # its pages are never touched
    return TILED.backward(*args)


def test_a_faster_candidate_that_needs_over_a_gigabyte_more_is_dropped(tmp_path):
    name, warning = build(tmp_path, TILED._replace(backward=greedy_backward))
    assert name == "planted+tiled" and "it needs 1.2 GB of workspace, where another needs 0.0" in warning


def test_an_oversized_first_candidate_is_dropped_even_with_no_time_to_tune(tmp_path):
    with planted() as plot:
        plot.attention("tiled", TILED._replace(backward=greedy_backward))
        plot.attention("planted", forward=5, backward=5)
        cfg = tiny_model(kernels=KernelsConfig(tuning_seconds=0))
        assert PackedModel(cfg, OPTIM, workload=SMALL, run_folder=tmp_path).kernels["attention"] == "tiled+planted"


def chosen_with(folder, seconds, is_missing=False):
    rank = dist.get_rank()
    with planted() as plot:
        plot.attention(
            "planted", forward=seconds[rank], needs=[lambda _: "it is missing" if is_missing and rank else None]
        )
        return PackedModel(tiny_model(), workload=SMALL, run_folder=folder).kernels["attention"], plot.warnings


@pytest.mark.parametrize(("seconds", "winner"), [((1, 1), "planted"), ((1, 3), "tiled")])
def test_the_candidate_that_is_fastest_on_its_slowest_rank_wins_on_all(ranks, tmp_path, seconds, winner):
    assert ranks.run(2, chosen_with, tmp_path, seconds) == [(winner, [])] * 2


def test_a_kernel_that_one_rank_lacks_is_dropped_with_a_warning(ranks, tmp_path):
    (first, (warning,)), (second, _) = ranks.run(2, chosen_with, tmp_path, (1, 1), True)
    assert first == second == "tiled" and warning.endswith("on rank 1, it is missing")


def test_a_resumed_run_keeps_its_winners_and_tries_nothing(dataset, tmp_path):
    exp = tiny_experiment(dataset, tmp_path / "run", "num_layers=1", "exit_at_iter=5")
    with planted() as plot:
        plot.attention("planted")
        lm_trainer.train(exp)
    assert any(line.startswith("INFO: kernels: attention=planted, ") and "and timed in" in line for line in plot.log)
    exp.trainer_cfg.exit_at_iter = None
    with planted() as plot:
        plot.attention("tiled", FORMS["raises"])
        plot.attention("planted", forward=9, backward=9)
        assert lm_trainer.train(exp).kernels["attention"] == "planted"
    assert not plot.warnings and any("timed before" in line for line in plot.log)
    whole = run(tiny_experiment(dataset, tmp_path / "whole", "num_layers=1"))
    assert curve(read_metrics(tmp_path / "run")) == curve(whole)


def test_other_shapes_are_tuned_anew_and_a_remembered_fault_is_warned_of_again(tmp_path):
    assert build(tmp_path, FORMS["raises"])[0] == "tiled"
    name, warning = build(tmp_path)
    assert name == "tiled" and "no kernel image" in warning and f"delete {tmp_path}/kernels/" in warning
    assert build(tmp_path, sliding_window=9) == ("planted", "")


def test_a_candidate_that_ran_out_of_memory_gets_another_try(tmp_path):
    def greedy(*_):
        raise torch.OutOfMemoryError

    name, warning = build(tmp_path, TILED._replace(forward=greedy), None)
    assert name == "tiled" and "it ran out of memory" in warning
    with torch.inference_mode():  # which must not fail a correctness check's backward
        assert build(tmp_path, optim=None) == ("planted", "")


def test_a_candidate_that_ended_two_starts_is_left_out_unless_it_is_pinned(tmp_path):
    def crashing(*_):
        raise SystemExit

    for _ in range(2):
        with pytest.raises(SystemExit):
            build(tmp_path, TILED._replace(forward=crashing))
    name, warning = build(tmp_path, TILED._replace(forward=crashing))
    assert name == "tiled+planted" and "2 starts ended while it was being tried" in warning
    assert build(tmp_path, kernels=KernelsConfig(attention="planted")) == ("planted", "")


def test_candidates_that_were_running_when_a_start_ended_are_tried_one_at_a_time(ranks, tmp_path):
    tune_tiles(tmp_path)
    (path,) = tmp_path.glob("kernels/*.json")
    record = json.loads(path.read_text())
    del record["winners"]["weight_gradient 96x32"]
    record["trials"]["weight_gradient 96x32"] |= {f"planted {tile}": {"unfinished": 1} for tile in (32, 64)}
    path.write_text(json.dumps(record))
    first, second = ranks.run(2, tune_tiles, tmp_path)
    assert (first[2], second[2]) == ([((96, 32), 32), ((96, 32), 64)], [])


RELEASED_RECORD = b'{"format_version": 1, "seconds": {"attention=tiled": 0.1}, "faults": {}, "unfinished": {}}'


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", RELEASED_RECORD, b'{"format_version": 2, "trials": 3}'])
def test_a_record_that_cannot_be_used_costs_a_warning(tmp_path, content):
    build(tmp_path, FORMS["raises"], None)
    (record,) = tmp_path.glob("kernels/*.json")
    record.write_bytes(content)
    name, warning = build(tmp_path, optim=None)
    assert name == "planted" and f"cannot use {record}" in warning
    assert json.loads(record.read_text())["format_version"] == 2


@pytest.mark.parametrize("source", ["autotune/table/norm.py", "autotune/measure.py"])
def test_a_changed_row_or_correctness_check_gets_a_new_record(tmp_path, monkeypatch, source):
    build(tmp_path, optim=None)
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + (b"#" if path.match(source) else b""))
    build(tmp_path, optim=None)
    assert len(list(tmp_path.glob("kernels/*.json"))) == 2


def test_a_record_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "kernels").touch()
    name, warning = build(tmp_path)
    assert name == "planted" and warning.count("cannot write") == 1


def test_a_cpu_never_tunes(tmp_path):
    with planted(with_clock=False) as plot:
        plot.attention("planted", FORMS["raises"])
        tried, _ = plant_tiles(plot, TILES)
        model = PackedModel(replace(tiny_model(), num_layers=1), OPTIM, run_folder=tmp_path)
    assert {linear.matmuls.add_weight_gradient.tile for linear in modules_of(model, Linear)} == {TILES[0]}
    assert (model.kernels["attention"], tried, plot.seconds, list(tmp_path.iterdir())) == ("tiled", [], 0, [])
