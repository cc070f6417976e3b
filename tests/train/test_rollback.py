import errno
import itertools
import json
import math
import os
import random
import shutil
from dataclasses import dataclass, field
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megatron_pp import Callback, DataConfig, DataPlugIn, DataSource, Loss, LossPlugIn, TrainerConfig, cli, lm_trainer
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.errors import CheckpointError, ConfigError, MegatronPPError, TrainingError
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.versioned_json import write_record
from megatron_pp.train.state.loss_spikes import SpikeDetector, rollback_for
from megatron_pp.train.state.resume import saved_training_state
from tests.helpers import PP2, VOCAB, assert_same_curve, curve, read_metrics, run, write_dataset
from tests.jobs import quick_experiment, saved_steps
from tests.long import long_case
from tests.train.test_healthy_steps import jolted

BATCH, BAD = 2, [26, 27, 28]
SKIPPED = [25, *BAD]  # the step before a spike may be its cause
HARD_LETTERS = "".join(map(chr, range(33, 127)))
ROLLING_BACK = "trainer_cfg.rollback_on_spike=true", "trainer_cfg.spike_steps=3"


@dataclass
class Planted(DataPlugIn, tag="test_planted"):
    """Samples of four distinct tokens, except at the bad steps, whose samples have all the other tokens."""

    bad_steps: list[int] = field(default_factory=list)

    def build(self, seq_len, seed, tokenizer):
        def sample(number):
            tokens = range(4, VOCAB) if number // BATCH + 1 in self.bad_steps else range(4)
            return {"input_ids": random.Random(number).choices(tokens, k=seq_len)}

        return DataSource(sample, vocab_size=VOCAB)


def planted(folder, *overrides, bad=BAD):
    settings = "trainer_cfg.train_iters=34", "trainer_cfg.eval_interval=0", "checkpoint_cfg.interval=9"
    model = "model_cfg.num_layers=2", "model_cfg.hidden_dropout=0.1", "optim_cfg.lr=0.03"
    exp = quick_experiment("", folder, *settings, *model, f"micro_batch_size={BATCH}", *overrides)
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
    exp = planted(tmp_path, *ROLLING_BACK, layout, "checkpoint_cfg.interval=0", "micro_batch_size=1")
    assert_same_where_trained(run(exp, ranks, 2), told_to_skip)
    assert rollbacks(tmp_path) == [(0, 25, 28)]


def test_a_damaged_checkpoint_sends_it_further_back_and_none_is_an_error(tmp_path, told_to_skip):
    run(planted(tmp_path / "further", *ROLLING_BACK, "trainer_cfg.exit_at_iter=27", "checkpoint_cfg.keep=None"))
    shutil.copytree(tmp_path / "further", tmp_path / "none")
    (tmp_path / "further/checkpoints/step_18/manifest.json").write_text("{")
    assert curve(run(planted(tmp_path / "further", *ROLLING_BACK))) == curve(told_to_skip)
    assert rollbacks(tmp_path / "further") == [(9, 25, 28)]
    for step in (0, 9, 18):
        shutil.rmtree(tmp_path / f"none/checkpoints/step_{step}")
    with pytest.raises(CheckpointError, match="no complete checkpoint from step 0"):
        run(planted(tmp_path / "none", *ROLLING_BACK))
    assert saved_steps(tmp_path / "none") == [27]


def test_the_tries_are_bounded(tmp_path):
    exp = planted(tmp_path, *ROLLING_BACK, "trainer_cfg.max_rollbacks=1", bad=list(range(26, 35)))
    with pytest.raises(TrainingError, match=r"at step 29 and stayed up, and trainer_cfg\.max_rollbacks=1 is used up"):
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
    settings = *ROLLING_BACK, phases, "train_iters=25", "lr=0.03", "micro_batch_size=2", "eval_interval=0"
    lines = run(quick_experiment(easy, tmp_path / "run", *settings))
    assert min(line["loss"] for line in lines[20:]) > 3 * lines[19]["loss"] and not skipped_steps(tmp_path / "run")
    assert 20 in saved_steps(tmp_path / "run")


def write_texts(path, count, letters, **more):
    rng = random.Random(path.name)
    path.parent.mkdir(exist_ok=True)
    records = [
        {key: "".join(rng.choices(of, k=30)) for key, of in {"text": letters, **more}.items()} for _ in range(count)
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def on_texts(tmp_path, jolt_at, *overrides):
    """Returns a run on a folder that starts with one file of easy texts."""
    if not (tmp_path / "texts").exists():
        write_texts(tmp_path / "texts/a.jsonl", 400, "ab", body=HARD_LETTERS)
    settings = "lr=0.03", "train_iters=50", "checkpoint_cfg.interval=10", "vocab_size=320", "global_batch_size=8"
    settings += "micro_batch_size=8", f"cache_dir={tmp_path / 'cache'}"
    return jolted(tmp_path / "texts", tmp_path / "run", jolt_at, *ROLLING_BACK, *settings, *overrides)


@pytest.mark.parametrize("change", ["a new file", "text_key=body", long_case("tokenizer")])
def test_other_data_under_the_same_paths_is_no_spike_and_no_rollback_crosses_it(tmp_path, change):
    named = [f"tokenizer={write_tokenizer(tmp_path / 'tokenizer', '<eos>')}"] if change == "tokenizer" else []
    run(on_texts(tmp_path, 0, "exit_at_iter=35", *named))
    if change == "a new file":
        write_texts(tmp_path / "texts/b.jsonl", 800, HARD_LETTERS)
    elif change == "tokenizer":
        write_tokenizer(tmp_path / "tokenizer", "<im_end>")
    run(on_texts(tmp_path, 0, "exit_at_iter=40", *named, *([change] if "=" in change else [])))
    assert not skipped_steps(tmp_path / "run")
    assert saved_training_state(peek_checkpoint(tmp_path / "run")).spikes.since_step == 35


def test_moved_data_and_another_rate_are_no_change(tmp_path):
    run(on_texts(tmp_path, 30, "exit_at_iter=32"))
    moved = shutil.copytree(tmp_path / "texts", tmp_path / "moved")
    run(on_texts(tmp_path, 30, f"data_cfg.paths={moved}", "lr=0.02", "exit_at_iter=34"))
    assert rollbacks(tmp_path / "run") == [(20, 30, 33)]


def test_a_little_more_data_leaves_the_level_of_the_loss_known(tmp_path):
    run(on_texts(tmp_path, 0, "exit_at_iter=35"))
    write_texts(tmp_path / "texts/b.jsonl", 6, "ab")
    run(on_texts(tmp_path, 0, "exit_at_iter=36"))
    detector = saved_training_state(peek_checkpoint(tmp_path / "run")).spikes
    assert (detector.since_step, len(detector.usual_losses)) == (35, 36)


def write_tokenizer(folder, end):
    made = Tokenizer(models.BPE({char: at for at, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.add_special_tokens(["<eos>", "<im_end>"])
    PreTrainedTokenizerFast(tokenizer_object=made, eos_token=end).save_pretrained(folder)
    return folder


def test_a_rollback_keeps_the_tokenizer_that_the_job_was_given(tmp_path):
    base, chat = write_tokenizer(tmp_path / "base", "<eos>"), write_tokenizer(tmp_path / "chat", "<im_end>")
    run(on_texts(tmp_path, 7, f"tokenizer={base}", "exit_at_iter=5"))
    run(on_texts(tmp_path, 7, f"tokenizer={chat}", "exit_at_iter=12"))
    assert rollbacks(tmp_path / "run") == [(5, 7, 10)]
    folder, manifest = peek_checkpoint(tmp_path / "run")
    assert json.loads((folder / "tokenizer/tokenizer_config.json").read_text())["eos_token"] == "<im_end>"
    assert manifest.stop_ids[0] == 257


@pytest.mark.parametrize("start", ["new", "init_from", "branch", "phase", "resume"])
def test_a_spike_from_the_first_update_after_a_start_or_a_change_is_rolled_back(tmp_path, dataset, start):
    settings = *ROLLING_BACK, "train_iters=20"
    if start in ("init_from", "branch", "resume"):
        run(jolted(dataset, tmp_path / ("run" if start == "resume" else "parent"), 13, *settings, "exit_at_iter=12"))
    before, change = {
        "new": (0, "seed=1"),
        "init_from": (0, f"init_from={tmp_path / 'parent'}"),
        "branch": (12, f"branch_from={tmp_path / 'parent'}"),
        "phase": (12, "phases=[{start_step: 13, seq_len: 24}]"),
        "resume": (12, "hidden_dropout=0.1"),
    }[start]
    run(jolted(dataset, tmp_path / "run", before + 1, *settings, change, f"exit_at_iter={before + 4}"))
    assert rollbacks(tmp_path / "run") == [(before, before + 1, before + 4)]


def test_a_branch_judges_its_first_loss_by_its_parents(tmp_path):
    run(planted(tmp_path / "parent", "exit_at_iter=25"))
    run(planted(tmp_path / "run", *ROLLING_BACK, f"branch_from={tmp_path / 'parent'}"))
    assert rollbacks(tmp_path / "run") == [(25, 26, 28)]


def test_a_lower_rate_may_go_back_after_the_tries_are_used_up(tmp_path):
    settings = *ROLLING_BACK, "max_rollbacks=1", "checkpoint_cfg.interval=6"
    with pytest.raises(TrainingError, match="is used up"):
        run(planted(tmp_path, *settings, bad=list(range(26, 32))))
    assert saved_steps(tmp_path)[-1] == 30  # inside the spike
    run(planted(tmp_path, *settings, "lr=0.02", bad=list(range(26, 32))))
    assert rollbacks(tmp_path) == [(24, 25, 28), (24, 28, 31)]


@dataclass
class NotFinite(LossPlugIn, tag="test_not_finite"):
    """For the bad steps of `Planted`, the loss is NaN, or only its gradient is."""

    is_loss_finite: bool = False

    def build(self, frozen_reference):
        def loss(logprobs, batch):
            if batch["input_ids"].max() < 4:
                return -logprobs.sum()
            return (0 * logprobs).sum().sqrt() + 1 if self.is_loss_finite else math.nan * logprobs.sum()

        return Loss(logprob_loss_fn=loss)


@pytest.mark.parametrize(("first", "is_loss_finite"), [(15, False), (15, True), (1, False)])
def test_twelve_batches_in_a_row_that_are_not_finite_are_skipped(tmp_path, first, is_loss_finite):
    exp = planted(tmp_path, "rollback_on_spike=true", "num_layers=1", bad=list(range(first, first + 12)))
    exp.trainer_cfg.loss = NotFinite(is_loss_finite)
    assert run(exp)[-1]["loss"] < 2
    assert skipped_steps(tmp_path) == list(range(max(first - 1, 1), first + 12))


def train_with_a_full_disk(exp, failures):
    """The disk is full for so many writes of the record of rollbacks. Returns whether a failure permits a restart."""
    full = [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))] * failures
    outcomes = itertools.chain(full, itertools.repeat(mock.DEFAULT))
    with mock.patch("megatron_pp.train.loop.rollback.write_record", wraps=write_record, side_effect=outcomes):
        try:
            lm_trainer.train(exp)
        except MegatronPPError as error:
            return is_transient(error)
    return None


def test_a_rollback_waits_for_a_full_disk(tmp_path, told_to_skip, ranks):
    assert ranks.run(2, train_with_a_full_disk, planted(tmp_path, *ROLLING_BACK, PP2), 3) == [None, None]
    assert_same_where_trained(read_metrics(tmp_path), told_to_skip)
    assert rollbacks(tmp_path) == [(18, 25, 28)]


@pytest.mark.long
def test_a_disk_that_stays_full_fails_on_all_ranks_and_a_restart_goes_on(tmp_path, told_to_skip, ranks):
    exp = planted(tmp_path, *ROLLING_BACK, PP2, "checkpoint_cfg.retry_minutes=0.005")
    assert ranks.run(2, train_with_a_full_disk, exp, 1000) == [True, True]
    assert_same_where_trained(run(exp, ranks, 2), told_to_skip)


def test_it_needs_the_measure_of_a_spike(tmp_path):
    with pytest.raises(ConfigError, match=r"by monitor_cfg\.loss_spike_sigmas, which is None"):
        run(planted(tmp_path, *ROLLING_BACK, "monitor_cfg.loss_spike_sigmas=None"))


def decisions(high, steps=3000, **settings):
    """Returns the ranges that are skipped, on a falling, noisy curve whose loss is `high[step]` at some steps."""
    cfg, detector, rng, found = TrainerConfig(**settings), SpikeDetector(), random.Random(0), []
    for step in range(1, steps + 1):
        loss = high.get(step, 2 + 8 / math.sqrt(step) + rng.gauss(0, 0.05))
        spike = detector.observe(step, loss, sigmas=6)
        if spike and (rollback := rollback_for(spike, detector, cfg, optim_id=0)):
            detector.rollbacks.append(rollback)
            detector.high_steps, detector.unlisted_high_steps = [], 0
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
    ids=["none", "brief", "long enough", "not-finite", "longer", "longest", "again"],
)
def test_what_is_skipped(high, expected):
    assert decisions(high) == expected


def test_rollbacks_long_ago_do_not_count():
    assert decisions(spikes((100, 104), (1200, 1204)), max_rollbacks=1) == [(99, 104), (1199, 1204)]
    with pytest.raises(TrainingError, match="at step 1000"):
        decisions(spikes((100, 104), (1000, 1004)), max_rollbacks=1)
