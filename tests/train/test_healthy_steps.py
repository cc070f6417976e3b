"""Which checkpoints must outlive `keep`, on made-up curves and in real runs."""

import math
import random
from dataclasses import asdict, dataclass

import msgspec
import pytest

from megatron_pp import SchedulePlugIn, TrainerConfig
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.train.state.resume import TrainingState, saved_training_state
from megatron_pp.train.state.retention import healthy_steps
from tests.helpers import run, write_dataset
from tests.jobs import quick_experiment


def follow(loss_of, steps, interval=20, changes=(), seed=0):
    """Returns the checkpoints that `keep=1` leaves, and the last state. It resumes from each checkpoint."""
    state, cfg, rng, kept = TrainingState(), TrainerConfig(train_iters=steps), random.Random(seed), set()
    for step in range(1, steps + 1):
        if step - 1 in changes:
            state.spikes.note_change(step - 1, moves_the_loss=True)
        state.step = step
        if (loss := loss_of(step, rng)) is not None:
            state.spikes.observe(step, loss, sigmas=6)
        if step % interval == 0 or step == steps:
            state = msgspec.json.decode(msgspec.json.encode(asdict(state)), type=TrainingState)
            kept = {step} | healthy_steps(kept | {step}, state, cfg)
    return sorted(kept), state


def levels(from_step):
    """A curve near 2 that has other levels from some steps on. A level of None is a skipped step."""

    def loss_of(step, rng):
        level = from_step.get(max((first for first in from_step if first <= step), default=0), 2)
        return level and level + rng.gauss(0, 0.03)

    return loss_of


@pytest.mark.parametrize(
    ("from_step", "changes", "expected"),
    [
        pytest.param({}, (), [400], id="healthy"),
        pytest.param({102: 9}, (), [100, 400], id="vouched-for-by-the-next-loss"),
        pytest.param({101: 9}, (), [80, 400], id="spoilt-by-its-own-update"),
        pytest.param({110: math.nan}, (), [100, 400], id="not-finite"),
        pytest.param({110: 9, 300: 2}, (), [400], id="back"),
        pytest.param({110: 9, 300: 3}, (), [100, 400], id="only-partly-back"),
        pytest.param({110: 9, 130: 2, 131: 9}, (), [100, 400], id="back-for-one-step"),
        pytest.param({110: 9, 125: 2, 138: 9}, (), [100, 400], id="saved-in-an-earlier-spike"),
        pytest.param({99: None, 105: 9}, (), [80, 400], id="no-loss-after-it"),
        pytest.param({110: 9}, (150, 250), [100, 400], id="changes-in-the-spike"),
        pytest.param({110: 9, 300: 2}, (150,), [400], id="back-after-a-change"),
        pytest.param({111: 3.5}, (110,), [400], id="harder-data"),
        pytest.param({111: 3.5, 210: 9}, (110,), [200, 400], id="a-spike-on-harder-data"),
        pytest.param({121: 3.5, 122: 9}, (120,), [120, 400], id="the-first-update-on-harder-data"),
        pytest.param({121: 50}, (120,), [100, 400], id="the-last-update-before-a-change"),
        pytest.param({110: 3, 210: 9}, (150,), [100, 200, 400], id="a-spike-after-a-false-alarm"),
        pytest.param({400: 9}, (), [380, 400], id="at-the-last-step"),
    ],
)
def test_the_last_healthy_checkpoint_stays_until_the_loss_is_back(from_step, changes, expected):
    assert follow(levels(from_step), 400, changes=changes)[0] == expected


@pytest.mark.parametrize("changes", [(), (900,)])
@pytest.mark.parametrize("rise", [0.0005, 0.002, 0.02])
def test_a_slow_divergence_keeps_a_checkpoint_near_the_best_loss(rise, changes):
    def level(step):
        return 2 + rise * max(0, step - 200)

    kept, _ = follow(lambda step, rng: level(step) + rng.gauss(0, 0.03), 1000, interval=5, changes=changes)
    assert kept[0] >= 195 and level(kept[0]) < 2.3


def dpo_loss(step, rng):
    margin = min(4, step / 80)
    return sum(math.log1p(math.exp(-rng.gauss(margin, 0.9 * margin))) for _ in range(4)) / 4


NOISY = {
    "pretraining": lambda step, rng: 2 + 8 / math.sqrt(step) + rng.gauss(0, 0.3),
    "sft": lambda step, rng: (1 + step**-0.3) * rng.lognormvariate(0, 0.35),
    "dpo": dpo_loss,
    "around-zero": lambda step, rng: rng.gauss(0, 0.05),
}


@pytest.mark.parametrize("name", NOISY)
def test_ordinary_noise_costs_no_checkpoint(name):
    assert [follow(NOISY[name], 400, changes=(200,), seed=seed)[0] for seed in range(20)] == [[400]] * 20


def test_the_latest_step_is_trusted_only_where_no_loss_can_judge_it():
    going_on = TrainerConfig(train_iters=1000)
    assert healthy_steps([3, 6], follow(levels({}), 6)[1], going_on) == {6}
    assert healthy_steps([3, 6], follow(levels({6: math.nan}), 6)[1], going_on) == {3}
    assert healthy_steps([20, 40], follow(levels({}), 40)[1], going_on) == {20}


def test_the_record_of_a_long_spike_stays_small():
    detector = follow(levels({110: 9}), 5000, interval=1000)[1].spikes
    assert detector.high_steps == [110, 5000] and len(msgspec.json.encode(detector)) < 2000


def test_a_training_state_that_recorded_only_its_high_steps_is_understood():
    stored = {"step": 43, "spikes": {"usual_losses": [2.0] * 20, "high_steps": [41, 42, 43]}}
    state = msgspec.convert(stored, TrainingState)
    assert healthy_steps([20, 40, 43], state, TrainerConfig()) == {20}
    assert state.spikes.observe(44, 9.0, sigmas=6).length == 4


@dataclass
class Jolt(SchedulePlugIn, tag="test_rate_jolt"):
    """One update ruins the weights."""

    at: int = 0
    reads = ("lr", "warmup_iters", "decay_style", "decay_iters", "min_lr")

    def build(self, cfg):
        return lambda update: 30.0 if update == self.at else cfg.lr


def jolted(dataset, folder, at, *overrides):
    quiet = "eval_interval=0", "num_layers=1", "micro_batch_size=2"
    exp = quick_experiment(dataset, folder, *quiet, "lr=1e-3", *overrides)
    exp.optim_cfg.schedule = Jolt(at)
    return exp


def test_a_run_without_rollbacks_or_warnings_knows_its_healthy_step_through_a_resume_on_other_data(tmp_path, dataset):
    settings = "train_iters=40", "checkpoint_cfg.interval=4", "checkpoint_cfg.keep=None", "loss_spike_sigmas=None"
    run(jolted(dataset, tmp_path / "run", 16, *settings, "exit_at_iter=24"))
    other = write_dataset(tmp_path / "other", [[number % 4] * 40 for number in range(60)])
    run(exp := jolted(other, tmp_path / "run", 16, *settings))
    states = {
        step: saved_training_state(peek_checkpoint(tmp_path / f"run/checkpoints/step_{step}"))
        for step in range(4, 41, 4)
    }
    assert [step for step, it in states.items() if it.spikes.high_steps and step <= 24] == [20, 24]
    assert min(healthy_steps(states, states[40], exp.trainer_cfg)) == 12
