import json
import math
import random
import shutil
from dataclasses import dataclass, field

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_pp import Callback, DataConfig, DataPlugIn, DataSource, TrainerConfig, cli, lm_trainer
from megatron_pp.errors import CheckpointError, ConfigError, TrainingError
from megatron_pp.train.loss_spikes import SpikeWatch
from megatron_pp.train.spike_rules import rollback_for
from tests.helpers import PP2, VOCAB, assert_same_curve, curve, read_metrics, run, write_dataset
from tests.jobs import quick_experiment, saved_steps
from tests.long import long_case

BATCH, BAD = 2, [26, 27, 28]
SKIPPED = [25, *BAD]  # the step before a spike may be its cause
ROLLING_BACK = "trainer_cfg.rollback_on_spike=true", "trainer_cfg.spike_steps=3"


@dataclass
class Planted(DataPlugIn, tag="test_planted"):
    """Four tokens, but for the bad steps, which have all the others."""

    bad_steps: list[int] = field(default_factory=list)

    def build(self, seq_len, seed, tokenizer):
        def sample(number):
            tokens = range(4, VOCAB) if number // BATCH + 1 in self.bad_steps else range(4)
            return {"input_ids": random.Random(number).choices(tokens, k=seq_len)}

        return DataSource(sample, vocab_size=VOCAB)


def planted(folder, *overrides, bad=BAD):
    settings = "trainer_cfg.train_iters=34", "trainer_cfg.eval_interval=0", "checkpoint_cfg.interval=9"
    model = "model_cfg.num_layers=2", "model_cfg.hidden_dropout=0.1", "optim_cfg.lr=0.03"
    exp = quick_experiment("", folder, *settings, *model, "monitor_cfg.tensorboard=false", *overrides)
    exp.data_cfg = DataConfig(source=Planted(bad), seq_len=16)
    return exp


def skipped_steps(folder):
    return [line["step"] for line in read_metrics(folder) if line.get("skipped")]


def rollbacks(folder):
    record = json.loads((folder / "rollbacks.json").read_text())
    return [(it["back_to_step"], it["first_skipped"], it["last_skipped"]) for it in record["rollbacks"]]


class Crash(Exception):
    pass


class Watching(Callback):
    def __init__(self, crash_at_count=None):
        self.steps, self.went_back_to, self.crash_at_count = [], [], crash_at_count

    def on_step(self, run):
        self.steps.append(run.step)
        if len(self.steps) == self.crash_at_count:
            raise Crash

    def on_rollback(self, run):
        self.went_back_to.append(run.step)


@pytest.fixture(scope="module")
def told_to_skip(tmp_path_factory):
    """The reference never meets the spike."""
    return run(planted(tmp_path_factory.mktemp("reference"), f"trainer_cfg.skip_steps={SKIPPED}"))


def test_bad_batches_are_rolled_back_and_skipped_and_the_report_says_so(tmp_path, told_to_skip, capsys):
    watching = Watching()
    lm_trainer.train(planted(tmp_path, *ROLLING_BACK, "checkpoint_cfg.keep=1"), callbacks=[watching])
    assert curve(read_metrics(tmp_path)) == curve(told_to_skip)
    assert watching.steps == [*range(1, 29), *range(19, 35)] and watching.went_back_to == [18]
    assert rollbacks(tmp_path) == [(18, 25, 28)]
    assert "step 26/34 | skipped, after a loss spike" in capsys.readouterr().out
    cli.main(["report", str(tmp_path)])
    report = capsys.readouterr().out
    assert "back to step 18, and skips steps 25-28" in report and "lost steps: 10;" in report


@pytest.mark.parametrize(
    ("crash_at_count", "meets_the_spike_again"), [(28, True), (30, False), long_case(38, False), long_case(26, True)]
)
def test_a_resume_comes_to_the_same_curve(tmp_path, told_to_skip, crash_at_count, meets_the_spike_again):
    exp, watching = planted(tmp_path, *ROLLING_BACK), Watching()
    with pytest.raises(Crash):
        lm_trainer.train(exp, callbacks=[Watching(crash_at_count)])
    lm_trainer.train(exp, callbacks=[watching])
    assert curve(read_metrics(tmp_path)) == curve(told_to_skip)
    assert watching.went_back_to == [18] * meets_the_spike_again and rollbacks(tmp_path) == [(18, 25, 28)]


def test_the_decision_holds_in_another_layout_with_the_setting_off(tmp_path, told_to_skip, ranks):
    with pytest.raises(Crash):
        lm_trainer.train(planted(tmp_path, *ROLLING_BACK), callbacks=[Watching(29)])
    assert_same_where_trained(run(planted(tmp_path, PP2), ranks, 2), told_to_skip)


def assert_same_where_trained(found, expected):
    assert [line["step"] for line in found if line.get("skipped")] == SKIPPED
    assert_same_curve(*([line for line in lines if not line.get("skipped")] for lines in (found, expected)))


@pytest.mark.parametrize("layout", [PP2, long_case("model_cfg.parallel.zero=3"), long_case("model_cfg.parallel.tp=2")])
def test_ranks_go_back_together_even_to_the_start(tmp_path, told_to_skip, ranks, layout):
    exp = planted(tmp_path, *ROLLING_BACK, layout, "checkpoint_cfg.interval=0")
    assert_same_where_trained(run(exp, ranks, 2), told_to_skip)
    assert rollbacks(tmp_path) == [(0, 25, 28)]


def test_a_damaged_checkpoint_sends_it_further_back_and_none_is_an_error(tmp_path, told_to_skip):
    for name in ("further", "none"):
        run(planted(tmp_path / name, *ROLLING_BACK, "trainer_cfg.exit_at_iter=27", "checkpoint_cfg.keep=None"))
    (tmp_path / "further/checkpoints/step_18/manifest.json").write_text("{")
    assert curve(run(planted(tmp_path / "further", *ROLLING_BACK))) == curve(told_to_skip)
    assert rollbacks(tmp_path / "further") == [(9, 25, 28)]
    for step in (0, 9, 18):
        shutil.rmtree(tmp_path / f"none/checkpoints/step_{step}")
    with pytest.raises(CheckpointError, match="no whole checkpoint from step 0"):
        run(planted(tmp_path / "none", *ROLLING_BACK))
    assert saved_steps(tmp_path / "none") == [27]


def test_the_tries_are_bounded(tmp_path):
    exp = planted(tmp_path, *ROLLING_BACK, "trainer_cfg.max_rollbacks=1", bad=list(range(26, 35)))
    with pytest.raises(TrainingError, match=r"at step 29 and stayed up, and trainer_cfg\.max_rollbacks=1 is spent"):
        run(exp)
    assert rollbacks(tmp_path) == [(18, 25, 28)]


def test_other_data_at_a_resume_is_no_spike(tmp_path):
    run(planted(tmp_path, *ROLLING_BACK, "trainer_cfg.exit_at_iter=25", bad=[]))
    lines = run(planted(tmp_path, *ROLLING_BACK))
    assert lines[25]["loss"] > 2 * lines[24]["loss"] and not skipped_steps(tmp_path)


@pytest.mark.long
def test_tensorboard_loses_the_spike(tmp_path):
    run(planted(tmp_path, *ROLLING_BACK, "monitor_cfg.tensorboard=true"))
    shown = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in shown] == list(range(1, 35))
    assert [event.step for event in shown if math.isnan(event.value)] == SKIPPED


def test_a_new_phase_is_no_spike_and_is_saved(tmp_path, dataset):
    easy = write_dataset(tmp_path / "easy", [[number % 4] * 40 for number in range(60)])
    phases = f"phases=[{{start_step: 21, paths: [{dataset}]}}]"
    lines = run(quick_experiment(easy, tmp_path / "run", *ROLLING_BACK, phases, "train_iters=25", "lr=0.03"))
    assert min(line["loss"] for line in lines[20:]) > 3 * lines[19]["loss"] and not skipped_steps(tmp_path / "run")
    assert 20 in saved_steps(tmp_path / "run")


def test_it_needs_the_measure_of_a_spike(tmp_path):
    with pytest.raises(ConfigError, match=r"by monitor_cfg\.loss_spike_sigmas, which is None"):
        run(planted(tmp_path, *ROLLING_BACK, "monitor_cfg.loss_spike_sigmas=None"))


def decisions(high, steps=3000, **settings):
    """The ranges that are skipped, on a falling, noisy curve whose loss is `high[step]` at some steps."""
    cfg, watch, dice, found = TrainerConfig(**settings), SpikeWatch(), random.Random(0), []
    for step in range(1, steps + 1):
        loss = high.get(step, 2 + 8 / math.sqrt(step) + dice.gauss(0, 0.05))
        spike = watch.observe(step, loss, sigmas=6)
        if spike and (rollback := rollback_for(spike, watch, cfg, optim_id=0)):
            watch.rollbacks.append(rollback)
            watch.high_steps, watch.unlisted_high_steps = [], 0
            found.append((rollback.first_skipped, rollback.last_skipped))
    return found


def spikes(*spans, loss=9.0):
    return {step: loss for first, last in spans for step in range(first, last + 1)}


@pytest.mark.parametrize(
    ("high", "expected"),
    [
        ({}, []),
        (spikes((100, 103), (105, 108)), []),
        (spikes((100, 104)), [(99, 104)]),
        (spikes((100, 104), loss=math.nan), [(99, 104)]),
        (spikes((100, 107)), [(99, 104), (100, 107)]),
        (spikes((100, 134)), [(99, 104), (100, 114), (105, 134)]),
        (spikes((100, 104), (200, 204)), [(99, 104), (195, 204)]),
    ],
    ids=["none", "brief", "lasting", "not-finite", "longer", "longest", "again"],
)
def test_what_is_skipped(high, expected):
    assert decisions(high) == expected


def test_rollbacks_long_ago_do_not_count():
    assert decisions(spikes((100, 104), (1200, 1204)), max_rollbacks=1) == [(99, 104), (1199, 1204)]
    with pytest.raises(TrainingError, match="at step 1000"):
        decisions(spikes((100, 104), (1000, 1004)), max_rollbacks=1)
