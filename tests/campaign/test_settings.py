"""How a campaign's keys are read, what they add up to, and what is refused."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import DataConfig, DataPhase, Experiment, OptimConfig, PackedModel, RampStage, TrainerConfig, cli
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.experiment.batch_schedule import Past
from megatron_pp.train.startup.run_model import schedule_of_run
from tests.helpers import error_of, tiny_experiment, tiny_model, train


def typed(*overrides):
    return apply_overrides(Experiment(), overrides)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *((text, 300 * 10**9) for text in ("300B", "300b", "300 B", "3e11", "0.3T", "300bn", "300,000,000,000")),
        *((text, 15 * 10**11) for text in ("1.5e12", "1.5T", "1.5 trillion", "1_500B", "1.5T tokens")),
        ("4096", 4096),
        ("8.2M", 8_200_000),
        ("500k", 500_000),
    ],
)
def test_tokens_are_read_as_people_type_them_in_overrides_recipes_and_files(text, count, tmp_path):
    (tmp_path / "config.yaml").write_text(f"trainer_cfg:\n  train_tokens: {text}\n")
    recipe = Experiment(trainer_cfg=TrainerConfig(train_tokens=text)).resolved()
    for exp in (typed(f"train_tokens={text}"), recipe, Experiment.from_yaml(tmp_path / "config.yaml")):
        assert exp.trainer_cfg.train_tokens == count and type(exp.trainer_cfg.train_tokens) is int


@pytest.mark.parametrize("text", ["1,5B", "1,500", "1.5", "1.0001k", "3X", "300GB", "B", "0", "-1B", "9e99T", "inf"])
def test_what_is_no_count_of_tokens_is_refused(text):
    assert "trainer_cfg.train_tokens" in error_of(typed, f"train_tokens={text}")


def test_lists_are_read_as_people_type_them_and_saved_whole(tmp_path):
    exp = typed(
        "batch_ramp=[{batch_size: 2, until_tokens: 1k}, {batch_size: 4, until_step: 9}]",
        "batch_ramp.1.until_step=12",
        "phases=[{start_tokens: 2e4, paths: b.txt}]",
        "phases.0.seq_len=32",
        "seq_len=8",
        "validation={web: a.txt, gone: [b]}",
        "data_cfg.validation.code.v2=[007,c]",
        "validation.gone=none",
        "skip_steps=[3, 7-9]",
        "train_tokens=1M",
    )
    assert exp.trainer_cfg.batch_ramp == [RampStage(2, until_tokens=1000), RampStage(4, until_step=12)]
    assert exp.data_cfg.phases == [DataPhase(start_tokens=20000, paths=["b.txt"], seq_len=32)]
    assert exp.data_cfg.validation == {"web": ["a.txt"], "code.v2": ["007", "c"]} and exp.data_cfg.seq_len == 8
    assert exp.trainer_cfg.skip_steps == [3, 7, 8, 9] and typed("skip_steps=5-6").trainer_cfg.skip_steps == [5, 6]
    (tmp_path / "config.yaml").write_text(exp.to_yaml())
    assert Experiment.from_yaml(tmp_path / "config.yaml") == exp


def test_a_typed_length_replaces_the_recipes_in_the_other_unit():
    in_tokens = apply_overrides(typed("train_iters=7", "warmup_iters=2"), ["train_tokens=40960", "warmup_tokens=1k"])
    assert in_tokens.resolved().batch_schedule().end == 10 and in_tokens.scheduled_optim_cfg().warmup_iters == 1
    assert apply_overrides(in_tokens, ["train_iters=3"]).batch_schedule().end == 3
    assert "drop one of the two" in error_of(typed, "train_iters=1000", "train_tokens=1M")


@given(st.integers(0, 2**32))
def test_the_batch_schedule_is_that_of_counting_step_by_step_and_the_same_from_any_step_on(seed):
    draw = random.Random(seed)
    ends, starts = (sorted(draw.sample(range(1, 400), draw.randint(0, 3))) for _ in range(2))
    ramp = [RampStage(draw.randint(1, 5), until_tokens=end) for end in ends]
    phases = [DataPhase(start_tokens=start, seq_len=draw.randint(1, 6)) for start in starts]
    trainer = TrainerConfig(train_tokens=500, global_batch_size=6, batch_ramp=ramp)
    exp = Experiment(data_cfg=DataConfig(seq_len=2, phases=phases), trainer_cfg=trainer)
    expected, samples, tokens = [], 0, 0
    while tokens < 500:
        size = next((stage.batch_size for stage in ramp if tokens < stage.until_tokens), 6)
        seq_len = [2, *(phase.seq_len for phase in phases if tokens >= phase.start_tokens)][-1]
        expected.append((range(samples, samples + size), seq_len, tokens + size * seq_len))
        samples, tokens = samples + size, tokens + size * seq_len
    done, whole = draw.randint(1, len(expected)), exp.batch_schedule()
    resumed = exp.batch_schedule(Past(done, expected[done - 1][0].stop, expected[done - 1][2], whole.batchings))
    for it in (whole, resumed):
        assert [(it.samples_of(n), it.seq_len_of(n), it.tokens_after(n)) for n in range(1, it.end + 1)] == expected


def rates(*overrides):
    exp = typed("lr=1", "min_lr=0", "seq_len=10", "global_batch_size=10", *overrides).resolved()
    return [schedule_of_run(exp, exp.batch_schedule())(update) for update in range(1, exp.batch_schedule().end + 1)]


@pytest.mark.parametrize("style", ["cosine", "wsd"])
def test_the_rate_depends_on_the_tokens_and_not_on_the_batches_that_brought_them(style):
    in_tokens = f"decay_style={style}", "train_tokens=2k", "warmup_tokens=400"
    plain = rates(f"decay_style={style}", "train_iters=20", "warmup_iters=4")
    ramped = rates(*in_tokens, "batch_ramp=[{batch_size: 5, until_tokens: 1800}]")
    assert rates(*in_tokens) == plain and [*ramped[1:36:2], *ramped[36:]] == pytest.approx(plain)
    assert (
        rates(f"decay_style={style}", "train_iters=20", "warmup_iters=4", "skip_steps=3")[:19] == plain[:2] + plain[3:]
    )


def test_the_decay_and_its_fall_can_be_given_in_tokens():
    found = rates("train_iters=10", "decay_style=wsd", "decay_tokens=800", "wsd_decay_tokens=350")
    assert found == [1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0, 0]
    assert "needs lm_trainer" in error_of(PackedModel, tiny_model(), OptimConfig(warmup_tokens=5))


REFUSED = {
    "batch_ramp=[{batch_size: 4}]": "batch_ramp.0 needs exactly one of until_step and until_tokens",
    "batch_ramp=[{batch_size: 3, until_step: 2}] ; micro_batch_size=2": "batch_ramp.0.batch_size=3 does not split",
    "batch_ramp=[{batch_size: 2, until_step: 4}, {batch_size: 4, until_tokens: 100}]": "batch_ramp.1 ends at step 4",
    "batch_ramp=[{batch_size: 2, until_step: 10}]": "reaches global_batch_size at step 11, beyond train_iters=10",
    "phases=[{seq_len: 8}]": "phases.0 needs exactly one of start_step and start_tokens",
    "phases=[{start_step: 1, seq_len: 8}]": "data_cfg's own keys are the first phase",
    "phases=[{start_step: 3}]": "phases.0 changes nothing",
    "phases=[{start_step: 3, weights: [1, 2]}]": "phases.0.weights has 2 entries for 1 paths",
    "phases=[{start_step: 3, paths: [absent]}]": "data_cfg.phases.0.paths: absent does not exist",
    "phases=[{start_step: 3, seq_len: 8}, {start_tokens: 200, seq_len: 4}]": "phases.1 starts at step 3",
    "phases=[{start_tokens: 1M, seq_len: 8}] ; train_tokens=1k": "beyond train_tokens=1000, step 8",
    "skip_steps=11": "skip_steps has step 11, beyond",
    "skip_steps=4 ; profile_steps=4": "both have step 4",
    "validation.web=absent": "data_cfg.validation.web: absent does not exist",
    "validation.a/b=builtin:python": "has the name 'a/b'",
    "validation.web=builtin:python ; eval_interval=0": "never scored",
    "wsd_decay_tokens=100": "needs decay_style=wsd, not cosine (wsd_decay_iters comes from optim_cfg.wsd_decay_tokens)",
    "branch_from=absent": "absent does not exist",
}


@pytest.mark.parametrize(("overrides", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_contradictions_are_refused_before_the_first_step(overrides, message, dataset, tmp_path):
    assert message in error_of(train, tiny_experiment(dataset, tmp_path, *overrides.split(" ; ")))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_recipe_with_two_lengths_is_refused(dataset, tmp_path):
    exp = tiny_experiment(dataset, tmp_path)
    exp.trainer_cfg.train_tokens = "1k"
    assert "ends the run at step 8, and train_iters=10 at another" in error_of(train, exp)
    exp.optim_cfg.warmup_tokens = 5
    assert "warmup_tokens and warmup_iters both" in error_of(train, exp)


def test_a_dry_run_prints_the_plan_and_checks_each_length_against_the_layout(capsys):
    plan = ["train", "tiny", "--dry-run", "tp=2", "train_tokens=1M"]
    cli.main([*plan, "phases=[{start_step: 11, seq_len: 256, paths: [absent]}]"])
    printed = capsys.readouterr().out
    assert f"steps 11 to {10 + math.ceil((1e6 - 10 * 2048) / 4096)}, phase 2: 16 sequences of 256" in printed
    assert "warning: data_cfg.phases.0.paths: absent does not exist" in printed and "train_iters" not in printed
    with pytest.raises(SystemExit):
        cli.main([*plan, "phases=[{start_step: 11, seq_len: 255}]"])
    assert "data_cfg.phases.0.seq_len=255 does not split" in capsys.readouterr().err


def test_the_planner_counts_the_memory_of_the_longest_phase_and_the_time_of_each(capsys):
    def planned(*overrides):
        cli.main(["plan", "tiny", "vocab_size=50000", "train_iters=2000000", *overrides])
        lines = capsys.readouterr().out.splitlines()
        hours, minutes, seconds = next(it for it in lines if it.startswith("step:")).rpartition(" ")[2].split(":")
        return next(it for it in lines if it.startswith("memory:")), 3600 * int(hours) + 60 * int(minutes) + int(
            seconds
        )

    (_, short), (memory, long) = planned(), planned("seq_len=1024")
    assert planned("phases=[{start_step: 1000001, seq_len: 1024}]") == (
        memory,
        pytest.approx((short + long) / 2, abs=2),
    )


def test_slurm_checks_a_job_from_where_its_run_stands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = "compile=None", "seq_len=8", "eval_interval=0", "batch_ramp=[{batch_size: 2, until_step: 1}]"
    with pytest.raises(SystemExit):
        cli.main(["slurm", "tiny", "--nodes=2", *settings])
    assert "batch_ramp.0.batch_size=2 does not split" in capsys.readouterr().err
    cli.main(["train", "tiny", *settings, "exit_at_iter=1"])
    cli.main(["slurm", "tiny", "--nodes=2", *settings])
    assert "#SBATCH --nodes=2" in capsys.readouterr().out
