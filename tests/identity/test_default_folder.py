"""The folder of a run whose `output_dir` is unset."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from megatron_pp import DataConfig, DataPlugIn, DataSource, Experiment, OptimConfig, lm_trainer
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.data.loader import content_digest
from tests.helpers import curve, error_of, read_metrics, tiny_experiment, tiny_model, weights_of
from tests.references import save_reference


@pytest.fixture(autouse=True)
def recipe(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py"])
    for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"):
        monkeypatch.delenv(name, raising=False)
    write_text("text.jsonl", "a")


def write_text(path, word, count=60):
    records = ({"text": f"{word} {number} " * 3, "title": f"{number}!" * 4} for number in range(count))
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def experiment(*overrides):
    small = "num_layers=1", "vocab_size=None", "train_iters=4", "global_batch_size=2", "eval_interval=0"
    return tiny_experiment("text.jsonl", "unset", *small, "output_dir=None", *overrides)


def train(*overrides):
    return lm_trainer.train(experiment(*overrides))


def folders():
    return sorted(Path("runs").glob("mine-*"), key=lambda folder: (folder / "config.yaml").stat().st_mtime_ns)


def steps_of(folder):
    return [line["step"] for line in read_metrics(folder)]


def starts_of(folder):
    return len(json.loads((folder / "starts.json").read_text())["starts"])


@pytest.mark.parametrize("change", ["lr=0.01", "init_std=0.05", "text_key=title", "train_iters=3"])
def test_each_point_of_a_sweep_gets_its_own_model_and_hears_of_the_other(change, caplog):
    first = weights_of(train())
    assert "beside" not in caplog.text
    second, alone = weights_of(train(change)), weights_of(train(change, "output_dir=alone"))
    assert all(torch.equal(second[name], alone[name]) for name in alone)
    assert not any(torch.equal(first[name], second[name]) for name in first)
    assert f"beside {folders()[0]}, which has the same model at step 4" in caplog.text
    assert change.partition("=")[0] in caplog.text and len(folders()) == 2


def test_the_same_experiment_resumes_under_another_layout_name_of_its_data_or_spelling():
    train("output_dir=unbroken")
    train("exit_at_iter=1")
    train("exit_at_iter=2", "micro_batch_size=1", f"weight_decay={OptimConfig.weight_decay}", "checkpoint_cfg.keep=9")
    Path("text.jsonl").rename("moved.jsonl")
    train("paths=moved.jsonl")
    (folder,) = folders()
    assert starts_of(folder) == 3
    assert [it["loss"] for it in read_metrics(folder)] == pytest.approx([it["loss"] for it in read_metrics("unbroken")])


def train_in(folder, overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["mine.py"])
        train(*overrides)


def test_two_ranks_go_on_in_the_folder_that_one_began(ranks):
    train("exit_at_iter=2")
    ranks.run(2, train_in, Path.cwd(), ["micro_batch_size=1"])
    (folder,) = folders()
    assert steps_of(folder) == [1, 2, 3, 4] and starts_of(folder) == 2


@pytest.mark.parametrize("cached", [False, True])
def test_one_changed_letter_in_a_large_file_is_another_experiment(cached, monkeypatch):
    monkeypatch.setattr(content_digest, "_BYTES_WORTH_A_CACHE", 0 if cached else 1 << 26)
    write_text("text.jsonl", "a", count=5000)
    train()
    train()
    assert len(folders()) == 1
    Path("text.jsonl").write_text(Path("text.jsonl").read_text().replace("a 321 ", "b 321 ", 1))
    train()
    assert len(folders()) == 2


def test_other_content_under_an_unfinished_runs_paths_stops_and_names_its_folder():
    train("exit_at_iter=2")
    write_text("text.jsonl", "b")
    assert f"set trainer_cfg.output_dir={folders()[0]} to go on" in error_of(train)
    assert len(list(Path("runs").iterdir())) == 1


def test_another_file_beside_an_unfinished_run_is_another_experiment():
    train("exit_at_iter=2")
    write_text("other.jsonl", "b")
    train("paths=other.jsonl")
    assert [steps_of(folder) for folder in folders()] == [[1, 2], [1, 2, 3, 4]]


@pytest.mark.parametrize("counter", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_a_restart_stays_in_its_folder_when_a_file_has_arrived(counter, monkeypatch):
    Path("set").mkdir()
    write_text("set/a.jsonl", "a")
    train("paths=set", "exit_at_iter=2")
    write_text("set/b.jsonl", "b")
    monkeypatch.setenv(counter, "1")
    train("paths=set")
    assert [starts_of(folder) for folder in folders()] == [2]


def test_a_requeue_whose_recipe_was_edited_does_not_start_again(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    train("checkpoint_cfg.interval=2")
    shutil.rmtree(folders()[0] / "checkpoints/step_4")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    message = error_of(train, "lr=0.01")
    assert "optim_cfg.lr" in message and f"output_dir={folders()[0]}" in message


def test_a_run_that_was_extended_is_not_taken_for_the_experiment_that_it_began_as():
    train()
    (folder,) = folders()
    train("train_iters=6", f"output_dir={folder}")
    assert steps_of(folder) == [1, 2, 3, 4, 5, 6]
    assert f"{folder} began as this experiment, and has since been given another trainer_cfg.train_iters" in error_of(
        train
    )
    train("train_iters=6")
    assert curve(read_metrics(folders()[1])) != curve(read_metrics(folder))


def test_an_unfinished_run_is_not_begun_again_under_the_settings_that_it_was_given_later():
    train()
    train("train_iters=8", f"output_dir={folders()[0]}", "exit_at_iter=6")
    assert f"set trainer_cfg.output_dir={folders()[0]} to go on" in error_of(train, "train_iters=8")


def test_a_sweep_point_that_equals_the_bases_value_gets_a_folder_beside_an_unfinished_run(dataset):
    save_reference("base", "qwen3-moe", changes={"router_aux_loss_coef": 0.003, "num_hidden_layers": 1})
    for point in [], ["moe.aux_loss_coeff=0.003"]:
        tuned(dataset, "pretrained=base", "exit_at_iter=1", *point)
    assert [starts_of(folder) for folder in folders()] == [1, 1]


def test_a_renamed_recipe_hears_of_its_earlier_run(monkeypatch, caplog):
    train("exit_at_iter=2")
    monkeypatch.setattr(sys, "argv", ["copy.py"])
    train("exit_at_iter=1")
    assert f"beside {folders()[0]}" in caplog.text and "the name of its recipe" in caplog.text


def test_a_requeue_does_not_take_over_another_jobs_run(dataset, monkeypatch):
    save_base("base", 0)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    tuned(dataset, "pretrained=base", "exit_at_iter=2")
    save_base("base", 1)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    tuned(dataset, "pretrained=base", "exit_at_iter=3")
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    tuned(dataset, "pretrained=base")
    assert [starts_of(folder) for folder in folders()] == [2, 1]


def test_an_edit_beside_the_weights_of_an_unfinished_run_does_not_start_it_again(dataset):
    save_base("base", 0)
    tuned(dataset, "pretrained=base", "exit_at_iter=2")
    Path("base/config.json").write_text(Path("base/config.json").read_text() + "\n")
    assert f"output_dir={folders()[0]}" in error_of(tuned, dataset, "pretrained=base")
    tuned(dataset, "pretrained=base", f"output_dir={folders()[0]}")
    assert [starts_of(folder) for folder in folders()] == [2]


def test_a_dry_run_refuses_a_resume_under_another_architecture(capsys):
    train("output_dir=run", "exit_at_iter=1")
    with pytest.raises(SystemExit):
        lm_trainer.main(experiment("output_dir=run"), ["--dry-run", "hidden_size=64"])
    assert "holds another architecture" in capsys.readouterr().err


def test_a_finished_run_in_a_named_folder_is_not_handed_back_for_other_settings_or_data():
    train("output_dir=run")
    train("output_dir=run", "micro_batch_size=1")
    assert "with other optim_cfg.lr" in error_of(train, "output_dir=run", "lr=0.01")
    assert "with other trainer_cfg.train_iters" in error_of(train, "output_dir=run", "train_iters=2")
    write_text("other.jsonl", "b")
    assert "with other data" in error_of(train, "output_dir=run", "paths=other.jsonl")


def test_a_run_that_went_on_from_its_config_file_is_still_found():
    train("exit_at_iter=1")
    (folder,) = folders()
    lm_trainer.train(apply_overrides(Experiment.from_yaml(folder / "config.yaml"), ["exit_at_iter=2"]))
    train()
    assert [starts_of(folder) for folder in folders()] == [3]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_again():
    train("exit_at_iter=2")
    (folders()[0] / "checkpoints/step_2/manifest.json").write_text("")
    assert "no checkpoint in" in error_of(train) and len(folders()) == 1


def test_a_changed_default_renames_no_folder_and_changes_no_run(monkeypatch):
    train("output_dir=unbroken")
    train("exit_at_iter=2")
    field = OptimConfig.__dataclass_fields__["adam_beta1"]
    monkeypatch.setitem(OptimConfig.__init__.__kwdefaults__, "adam_beta1", 0.5)
    monkeypatch.setattr(field, "default", 0.5)
    monkeypatch.setattr("tests.helpers.OPTIM", OptimConfig(lr=3e-3))
    assert experiment().optim_cfg.adam_beta1 == 0.5
    train()
    (folder,) = folders()
    assert curve(read_metrics(folder)) == curve(read_metrics("unbroken"))


@dataclass
class Lines(DataPlugIn, tag="test_identity_lines"):
    def build(self, seq_len, seed, tokenizer):
        return DataSource(
            [{"input_ids": list(line[:16])} for line in Path("text.jsonl").read_bytes().splitlines()], vocab_size=256
        )


def test_a_plug_in_with_other_samples_never_gets_the_finished_runs_model():
    exp = experiment()
    exp.data_cfg = DataConfig(source=Lines(), seq_len=16)
    lm_trainer.train(exp)
    write_text("text.jsonl", "b")
    assert f"output_dir={folders()[0]}" in error_of(lm_trainer.train, exp)


def save_base(folder, seed, **options):
    """Saves a base model that differs from the others in one weight."""
    model = save_reference("unchanged", changes={"num_hidden_layers": 2})
    model.lm_head.weight.data[20, 20] = seed
    model.save_pretrained(folder, **options)


def tuned(dataset, *overrides):
    exp = tiny_experiment(
        dataset, "unset", "train_iters=4", "global_batch_size=2", "eval_interval=0", "output_dir=None"
    )
    exp.model_cfg = tiny_model(num_layers=1)
    return lm_trainer.train(apply_overrides(exp, overrides))


def test_weights_are_known_by_their_content_and_a_run_needs_them_only_to_start(dataset, caplog):
    save_base("base", 0)
    tuned(dataset, "pretrained=base", "exit_at_iter=1")
    shutil.copytree("base", "copy")
    tuned(dataset, "pretrained=copy", "exit_at_iter=2")
    shutil.rmtree("base")
    shutil.rmtree("copy")
    tuned(dataset, "pretrained=base", "exit_at_iter=3")
    assert [starts_of(folder) for folder in folders()] == [3]
    save_base("base", 1)
    tuned(dataset, "pretrained=base")
    assert [steps_of(folder) for folder in folders()] == [[1, 2, 3], [1, 2, 3, 4]]
    assert "differs in the content of model_cfg.pretrained" in caplog.text


def test_a_config_that_was_resolved_beforehand_finds_its_run_again(dataset):
    save_base("base", 0)
    exp = tiny_experiment(dataset, "unset", "train_iters=2", "output_dir=None", "pretrained=base")
    for stop in 1, 2:
        lm_trainer.train(apply_overrides(exp.resolved(), [f"exit_at_iter={stop}"]))
    assert [starts_of(folder) for folder in folders()] == [2]


def test_a_rotary_base_that_gave_way_to_pretrained_is_not_the_same_as_one_that_replaces_its(dataset):
    save_base("base", 0)
    exp = tiny_experiment(dataset, "unset", "train_iters=1", "output_dir=None")
    exp.model_cfg = tiny_model(num_layers=1, rope_theta=77.0)
    typed = ["pretrained=base", "train_iters=2", "exit_at_iter=1"]
    models = [lm_trainer.train(apply_overrides(exp, [*typed, *more])) for more in (["rope_theta=77"], [])]
    assert models[0].model_cfg.rope_theta == 77 != models[1].model_cfg.rope_theta and len(folders()) == 2


def test_other_weights_in_the_same_output_dir_are_refused_and_the_same_ones_are_not(dataset):
    save_base("base", 0)
    save_base("other", 1)
    save_base("sharded", 0, max_shard_size="20KB")
    tuned(dataset, "pretrained=base", "output_dir=run", "exit_at_iter=1")
    config = Path("run/config.yaml").read_text()
    assert "began from model_cfg.pretrained=base" in error_of(tuned, dataset, "pretrained=other", "output_dir=run")
    save_base("base", 1)
    assert "from other weights than" in error_of(tuned, dataset, "pretrained=base", "output_dir=run")
    assert Path("run/config.yaml").read_text() == config
    tuned(dataset, "pretrained=sharded", "output_dir=run")
    assert starts_of(Path("run")) == 2


def test_another_parent_in_the_same_output_dir_is_refused(dataset):
    for name, seed in ("one", 1), ("two", 2):
        tuned(dataset, f"output_dir={name}", f"seed={seed}", "train_iters=1")
    tuned(dataset, "init_from=one", "output_dir=run", "exit_at_iter=1")
    assert "began from checkpoint_cfg.init_from=one" in error_of(tuned, dataset, "init_from=two", "output_dir=run")
    assert "began without checkpoint_cfg.init_from" in error_of(
        tuned, dataset, "init_from=two", "output_dir=one", "seed=1"
    )
    tuned(dataset, "init_from=one/checkpoints/step_1", "output_dir=run")
    assert starts_of(Path("run")) == 2
    shutil.rmtree("one")
    tuned(dataset, "output_dir=one", "seed=3", "train_iters=2")
    assert "from other weights than" in error_of(tuned, dataset, "init_from=one", "output_dir=run")


def test_a_child_goes_on_while_its_parent_does_and_a_finished_one_gets_a_sibling(dataset):
    tuned(dataset, "output_dir=parent", "exit_at_iter=1")
    tuned(dataset, "init_from=parent", "exit_at_iter=2")
    tuned(dataset, "output_dir=parent", "exit_at_iter=2", "checkpoint_cfg.keep=1")
    tuned(dataset, "init_from=parent")
    assert [starts_of(folder) for folder in folders()] == [2]
    tuned(dataset, "output_dir=parent")
    tuned(dataset, "init_from=parent")
    assert [starts_of(folder) for folder in folders()] == [2, 1]
