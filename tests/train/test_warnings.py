import contextlib
import io
import math
import random
import re
import time

import pytest

from megatron_pp import Callback, PackedModel, lm_trainer
from megatron_pp.fault_tolerance.stragglers import WINDOW
from megatron_pp.model.block import Block
from megatron_pp.parallel.runtime.forward_backward import LossResult
from megatron_pp.train.state.loss_spikes import SpikeDetector
from tests.helpers import PP2, run
from tests.jobs import quick_experiment


@pytest.mark.parametrize("noise", [0.001, 0.05])
def test_each_spike_in_a_falling_noisy_curve_is_found_once(noise):
    rng, detector, found = random.Random(0), SpikeDetector(), set()
    jumps = {400: 1, 401: 0.8, 402: 0.6, 410: 1, 700: math.nan, 900: -1}
    for step in range(1, 2001):
        loss = 2 + 8 / math.sqrt(step) + rng.gauss(0, noise) + jumps.get(step, 0)
        if (spike := detector.observe(step, loss, sigmas=6)) and spike.is_over:
            found.add((spike.first_step, spike.last_step))
    assert found == {(400, 402), (410, 410), (700, 700)}


@pytest.mark.parametrize(("sigmas", "is_warned"), [(6, True), (1e6, False), (None, False)])
def test_a_spike_between_logged_steps_is_warned_of(tmp_path, dataset, caplog, monkeypatch, sigmas, is_warned):
    real, rises = PackedModel.forward_backward, iter([0] * 11 + [10, 10])
    monkeypatch.setattr(PackedModel, "forward_backward", lambda *args: LossResult(real(*args).loss + next(rises), 1))
    settings = "trainer_cfg.train_iters=13", "trainer_cfg.log_interval=100", f"monitor_cfg.loss_spike_sigmas={sigmas}"
    run(quick_experiment(dataset, tmp_path, *settings, "num_layers=1", "micro_batch_size=2"))
    assert re.findall(r"loss spike at step (\d+)", caplog.text) == (["12"] if is_warned else [])
    assert (f"`megatron-pp data {tmp_path} --step 12`" in caplog.text) == is_warned


class SlowLayer(Callback):
    """Every rank's first layer takes a set time, which hides the machine's noise. One rank's then takes longer."""

    def __init__(self, rank, from_step):
        self.rank, self.from_step = rank, from_step

    def on_start(self, run):
        def dawdle(*_):
            time.sleep(0.12 if run.rank == self.rank and run.step >= self.from_step else 0.02)

        (stage,) = run.model.stages.values()
        next(module for module in stage.modules() if isinstance(module, Block)).register_forward_hook(dawdle)


def warnings_of(exp, callback):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        lm_trainer.main(exp, [], callbacks=[callback])
    return re.findall(r"(rank \d) \(process \d+ on \S+\) is straggling: up to step (\d+)", stderr.getvalue())


@pytest.mark.parametrize(
    ("overrides", "slow", "expected"),
    [
        ([], SlowLayer(1, 0), [("rank 1", "10")]),
        ([PP2, "global_batch_size=1"], SlowLayer(0, WINDOW), [("rank 0", "20")]),
        (["monitor_cfg.straggler_factor=50", f"train_iters={WINDOW + 1}"], SlowLayer(1, 0), []),
    ],
    ids=["slower-than-its-replica", "slower-than-before", "within-the-factor"],
)
def test_a_straggler_is_named_once(tmp_path, dataset, ranks, overrides, slow, expected):
    exp = quick_experiment(dataset, tmp_path, "trainer_cfg.train_iters=20", "trainer_cfg.eval_interval=0", *overrides)
    assert ranks.run(2, warnings_of, exp, slow) == [expected, []]
