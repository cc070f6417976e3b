"""Whose a mirror is, and which of a folder and its mirror a job goes on from."""

import contextlib
import json
import os
import shutil
import threading
import time

import pytest

from megatron_pp import CheckpointError, ConfigError, Experiment, cli, lm_trainer
from megatron_pp.errors import StoreDownError, TrainingError
from megatron_pp.launch.dry_run import dry_run
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.store import Store
from tests.helpers import curve, error_of, read_metrics, write_dataset
from tests.mirror.mirrors import NO_PATIENCE, After, complete_steps, eventually, job, mirrored, stop_at, tensors_at
from tests.mirror.shared_bucket import contents
from tests.train.test_rollback import Watching


@pytest.fixture(scope="module")
def template(tmp_path_factory, dataset):
    """`stale` is the run's folder as of step 2. `run` and `mirror` have reached step 8."""
    folder = tmp_path_factory.mktemp("template")
    job(mirrored(dataset, folder / "run", folder / "mirror", stop_at(2)))
    shutil.copytree(folder / "run", folder / "stale")
    job(mirrored(dataset, folder / "run", folder / "mirror", stop_at(8)))
    return folder


@pytest.fixture
def mirror(tmp_path, template):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    claim = tmp_path / "mirror/mirror.json"
    claim.write_text(claim.read_text().replace(str(template), str(tmp_path)))
    return tmp_path / "mirror"


@pytest.fixture
def outage(monkeypatch):
    """Every store is down while this event is set."""
    is_down, call = threading.Event(), Store._call

    def unless_down(store, *arguments):
        if is_down.is_set():
            raise StoreDownError(f"{store} is down", advice="wait")
        return call(store, *arguments)

    monkeypatch.setattr(Store, "_call", unless_down)
    return is_down


def steps_of(exp, *callbacks):
    job(exp, watching := Watching(), *callbacks)
    return watching.steps


@pytest.mark.parametrize("folder", ["run", "elsewhere"])
@pytest.mark.parametrize(
    "change", ["model_cfg.z_loss_coeff=0.1", "lr=0.5", "model_cfg.num_layers=2", "lora.rank=2", "seq_len=8"]
)
def test_an_empty_folder_does_not_adopt_another_experiments_mirror(tmp_path, dataset, mirror, folder, change):
    shutil.rmtree(tmp_path / "run")
    before = contents(mirror)
    exp = mirrored(dataset, tmp_path / folder, mirror, change)
    for error in (error_of(job, exp), error_of(dry_run, exp, 1)):
        assert "is the mirror of another run" in error and change.partition("=")[0].partition(".rank")[0] in error
    assert contents(mirror) == before and not complete_steps(tmp_path / folder)


def test_an_empty_folder_adopts_its_experiments_mirror_at_another_length_and_with_moved_data(tmp_path, dataset, mirror):
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "moved").mkdir()
    for file in dataset.parent.glob(f"{dataset.name}.*"):
        shutil.copy(file, tmp_path / "moved")
    exp = mirrored(tmp_path / "moved" / dataset.name, tmp_path / "new", mirror, "train_iters=12", "micro_batch_size=1")
    assert "after step 8" in dry_run(exp, 1) and not (tmp_path / "new").exists()
    assert steps_of(exp) == [9, 10, 11, 12]


def test_other_data_under_the_same_name_is_another_experiment(tmp_path):
    exp = mirrored(
        write_dataset(tmp_path / "data", [[1, 2, 3] * 20] * 50), tmp_path / "run", tmp_path / "mirror", stop_at(2)
    )
    job(exp)
    shutil.rmtree(tmp_path / "run")
    write_dataset(tmp_path / "data", [[3, 2, 1] * 20] * 50)
    assert "differs in the content of data_cfg.paths" in error_of(job, exp)


def test_a_change_at_a_resume_stays_the_mirrors_experiment_before_it_has_saved(tmp_path, dataset, mirror):
    exp = mirrored(dataset, tmp_path / "run", mirror, "lr=0.01")
    with pytest.raises(ZeroDivisionError):
        job(exp, After({9: lambda: 1 / 0}))
    shutil.rmtree(tmp_path / "run")
    assert steps_of(exp) == [9, 10]


def test_a_run_that_has_not_saved_yet_already_owns_its_mirror(tmp_path, dataset):
    second = mirrored(dataset, tmp_path / "second", tmp_path / "mirror", "lr=0.5")
    errors = []
    first = mirrored(dataset, tmp_path / "first", tmp_path / "mirror", stop_at(2))
    job(first, After({1: lambda: errors.append(error_of(job, second))}))
    assert "is the mirror of another run" in errors[0]


def test_a_folder_with_checkpoints_needs_the_mirrors_run_id_or_one_of_its_checkpoints(tmp_path, dataset, mirror):
    job(mirrored(dataset, tmp_path / "twin", tmp_path / "twins_mirror", stop_at(4)))
    assert "another run than the one in" in error_of(job, mirrored(dataset, tmp_path / "twin", mirror))
    (tmp_path / "twin/mirror.json").unlink()
    assert "another run than the one in" in error_of(job, mirrored(dataset, tmp_path / "twin", mirror))
    (tmp_path / "run/mirror.json").unlink()
    assert steps_of(mirrored(dataset, tmp_path / "run", mirror)) == [9, 10]


@pytest.mark.parametrize("place", ["run/checkpoints/step_4/mine", "mirror/checkpoints/mine", "link/mine"])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_mirror_among_another_runs_checkpoints_is_refused(tmp_path, dataset, mirror, place, scheme):
    (tmp_path / "link").symlink_to(tmp_path / "run/checkpoints")
    with pytest.raises(ConfigError, match="deletes what it no longer needs"):
        job(mirrored(dataset, tmp_path / "new", f"{scheme}{tmp_path}/{place}"))


def test_a_folder_that_is_merely_named_checkpoints_may_hold_mirrors(tmp_path, dataset):
    job(mirrored(dataset, tmp_path / "run", tmp_path / "checkpoints/mine", stop_at(2)))
    assert complete_steps(tmp_path / "checkpoints/mine") == [2]


def test_a_stale_folder_resumes_from_the_mirror_whatever_it_had_recorded(tmp_path, dataset, mirror):
    record = json.loads((tmp_path / "stale/mirror.json").read_text())
    (tmp_path / "stale/mirror.json").write_text(json.dumps(record | {"void_after": 2, "keeps_void": False}))
    assert steps_of(mirrored(dataset, tmp_path / "stale", mirror)) == [9, 10]
    assert sorted(os.listdir(mirror / "checkpoints")) == ["step_10", "step_6", "step_8"]


def test_a_stale_folder_waits_for_a_mirror_that_is_down_at_first(tmp_path, dataset, mirror, outage, caplog):
    outage.set()
    threading.Thread(target=lambda: (eventually(lambda: "tries again" in caplog.text), outage.clear())).start()
    assert steps_of(mirrored(dataset, tmp_path / "stale", mirror)) == [9, 10]


def test_a_job_that_started_without_its_mirror_stops_when_that_turns_out_to_be_ahead(
    tmp_path, dataset, mirror, outage, caplog
):
    caplog.set_level("INFO")
    before, exp = contents(mirror), mirrored(dataset, tmp_path / "stale", mirror, NO_PATIENCE)
    outage.set()

    def come_back():
        eventually(lambda: "training goes on" in caplog.text)
        outage.clear()
        eventually(lambda: "works again" in caplog.text)

    with pytest.raises(CheckpointError, match="is ahead of this job, with step_8") as raised:
        job(exp, After({5: come_back}))
    assert is_transient(raised.value) and contents(mirror) == before
    assert steps_of(exp) == [9, 10]
    assert curve(read_metrics(tmp_path / "stale")) == curve(job(mirrored(dataset, tmp_path / "unbroken", None)))


def test_only_the_runs_own_files_are_mirrored(tmp_path, dataset):
    run = tmp_path / "run"
    (run / "kernels").mkdir(parents=True)
    for name in ("service-account.json", "keys.yaml", "private.jsonl", "kernels/key.json", "config.yaml"):
        (run / name).write_text("secret: s3cr3t")
    job(mirrored(dataset, run, tmp_path / "mirror", "parallel.auto=true", "rollback_on_spike=true", stop_at(2)))
    files = contents(tmp_path / "mirror")
    assert not any(b"s3cr3t" in content for content in files.values())
    names = {"checkpoints", "config.yaml", "layout.json", "metrics.jsonl", "mirror.json", "starts.json"}
    assert set(os.listdir(tmp_path / "mirror")) - {"kernels"} == names


def test_a_lost_folder_resumes_without_the_pretrained_files(tmp_path, dataset, mirror):
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "base")])
    exp = mirrored(dataset, tmp_path / "tuned", tmp_path / "its_mirror", f"pretrained={tmp_path}/base", "lora.rank=2")
    exp.trainer_cfg.exit_at_iter = 8
    job(exp)
    for name in ("tuned", "base"):
        shutil.rmtree(tmp_path / name)
    exp.trainer_cfg.exit_at_iter = None
    assert steps_of(exp) == [9, 10]


def test_another_length_is_refused_while_the_unfinished_runs_folder_is_there(tmp_path, dataset):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    job(mirrored(dataset, run, mirror, stop_at(4)))
    longer = mirrored(dataset, tmp_path / "trial", mirror, "train_iters=12")
    assert f"is the mirror of an unfinished run in {run}" in error_of(job, longer)
    job(mirrored(dataset, run, mirror))
    assert steps_of(longer) == [11, 12]


@pytest.mark.parametrize("setting", [stop_at(1), "train_iters=4"])
def test_a_job_that_only_fetches_or_is_refused_leaves_the_mirror_alone(tmp_path, dataset, mirror, setting):
    shutil.rmtree(tmp_path / "run")
    before = contents(mirror)
    with contextlib.suppress(ConfigError):
        job(mirrored(dataset, tmp_path / "new", mirror, setting))
    assert complete_steps(tmp_path / "new") == [8] and contents(mirror) == before


@pytest.mark.parametrize(("stale_stops_at", "winner"), [(6, "run"), (10, "stale")])
def test_of_two_forks_of_a_run_the_one_that_is_ahead_replaces_all_of_the_other(
    tmp_path, dataset, outage, stale_stops_at, winner
):
    mirror, settings = tmp_path / "mirror", ("checkpoint_cfg.keep=None", "train_iters=12")
    job(mirrored(dataset, tmp_path / "run", mirror, *settings, stop_at(2)))
    shutil.copytree(tmp_path / "run", tmp_path / "stale")
    job(mirrored(dataset, tmp_path / "run", mirror, *settings, stop_at(7)))
    job(mirrored(dataset, tmp_path / "run", mirror, *settings, stop_at(8)))
    outage.set()
    offline = *settings, "lr=0.1", "checkpoint_cfg.interval=1", "mirror_wait_minutes=0", NO_PATIENCE
    with pytest.raises(StoreDownError):
        job(mirrored(dataset, tmp_path / "stale", mirror, *offline, stop_at(stale_stops_at)))
    outage.clear()
    shutil.rmtree(tmp_path / "stale/checkpoints/step_7", ignore_errors=True)
    expected = {step: tensors_at(tmp_path / winner, step) for step in complete_steps(tmp_path / winner)}
    job(mirrored(dataset, tmp_path / "stale", mirror, *settings, "lr=0.1", "checkpoint_cfg.interval=0"))
    assert {step: tensors_at(mirror, step) for step in complete_steps(mirror)[:-1]} == expected
    assert all(
        tensors_at(tmp_path / "stale", step) == expected[step] for step in complete_steps(tmp_path / "stale")[:-1]
    )


def test_a_longer_command_that_took_a_lost_run_from_its_mirror_finds_its_default_folder_again(
    tmp_path, dataset, monkeypatch
):
    monkeypatch.chdir(tmp_path)

    def command(*settings):
        exp = mirrored(dataset, "unset", "mirror", *settings)
        exp.trainer_cfg.output_dir = None
        lm_trainer.train(exp, callbacks=[watching := Watching()])
        return watching.steps

    command("train_iters=4")
    shutil.rmtree("runs")
    assert [command("train_iters=8", *more) for more in ([stop_at(6)], [], [])] == [[5, 6], [7, 8], []]
    assert len(os.listdir("runs")) == 1


@pytest.mark.parametrize("is_copied", [False, True])
def test_the_config_in_a_mirror_that_came_late_goes_on_with_the_run(tmp_path, dataset, is_copied):
    """A copy of the mirror is a run's folder. The mirror itself is none."""
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    for place in (None, mirror):
        job(mirrored(dataset, run, place, "train_iters=4"))
    shutil.rmtree(run)
    source = shutil.copytree(mirror, tmp_path / "copy") if is_copied else mirror
    exp = Experiment.from_yaml(source / "config.yaml")
    exp.trainer_cfg.train_iters = 6
    assert steps_of(exp) == [5, 6] and complete_steps(mirror)[-1] == 6 and run.exists() != is_copied


def test_a_run_that_ends_in_an_error_lets_its_last_upload_end(tmp_path, dataset, monkeypatch):
    def fail():
        raise TrainingError("the run has diverged")

    upload = Store.upload
    monkeypatch.setattr(Store, "upload", lambda *arguments: time.sleep(0.2) or upload(*arguments))
    with pytest.raises(TrainingError):
        job(mirrored(dataset, tmp_path / "run", tmp_path / "mirror"), After({3: fail}))
    assert complete_steps(tmp_path / "mirror") == [2]
