"""What a run saves by default, and what it deletes in its folder and its mirror."""

import json
import os
import shutil
import time
from unittest import mock

import pytest

from megatron_pp import Callback
from tests.helpers import curve, read_metrics
from tests.mirror.mirrors import After, complete_steps, eventually, flip_a_bit, job, mirrored, stop_at
from tests.mirror.shared_bucket import Plan, experiment
from tests.s3_server import s3  # noqa: F401
from tests.train.test_rollback import ROLLING_BACK, SKIPPED, Watching, planted, skipped_steps

# ruff: noqa: F811


def test_steps_of_four_minutes_are_saved_every_half_hour_by_default(tmp_path, dataset):
    class FourMinutes(Callback):
        ahead = 0

        def on_step(self, run):
            self.ahead += 240

    exp = mirrored(dataset, tmp_path, None, "checkpoint_cfg.interval=500", "train_iters=20", "step_timeout=null")
    slow, clock = FourMinutes(), time.monotonic
    with mock.patch("megatron_pp.train.loop.saving.time", mock.Mock(monotonic=lambda: clock() + slow.ahead)):
        job(exp, slow)
    assert complete_steps(tmp_path) == [8, 16, 20]


@pytest.mark.parametrize(("keep", "interval", "kept"), [(3, 2, [12, 18, 20, 22]), (1, 1, [12, 22])])
def test_the_last_checkpoint_before_a_divergence_stays_in_both_places(tmp_path, keep, interval, kept):
    """The loss is high from step 14 on, so the weights of step 13 are already in doubt."""
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    job(experiment("run1", "divergence", run, str(mirror), Plan(keep=keep, interval=interval)))
    assert complete_steps(run) == complete_steps(mirror) == kept


def test_keep_1_never_needs_room_for_more_than_two_checkpoints(tmp_path):
    class Counting(Callback):
        most = 0

        def on_checkpoint(self, run, folder):
            self.most = max(self.most, len(complete_steps(tmp_path)))

    job(experiment("run1", "calm", tmp_path, None, Plan(keep=1)), counting := Counting())
    assert counting.most == 2 and complete_steps(tmp_path) == [22]


def test_a_lower_keep_after_the_folder_is_lost_deletes_nothing_from_the_mirror(tmp_path, dataset):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    job(mirrored(dataset, run, mirror, "checkpoint_cfg.keep=None", stop_at(6)))
    shutil.rmtree(run)
    job(mirrored(dataset, run, mirror, "checkpoint_cfg.keep=1"))
    assert complete_steps(mirror) == [2, 4, 6, 10]


def test_a_new_keep_every_makes_milestones_of_steps_that_only_the_mirror_has(tmp_path, dataset):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    job(mirrored(dataset, run, mirror, stop_at(6)))
    shutil.rmtree(run)
    job(mirrored(dataset, run, mirror, "keep_every=4", stop_at(7)))
    job(mirrored(dataset, run, mirror, "train_iters=14"))
    assert complete_steps(mirror) == [4, 10, 12, 14]


def test_only_files_that_a_manifest_lists_are_deleted(tmp_path, dataset):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    settings = "lora.rank=2", "checkpoint_cfg.keep=1"
    job(mirrored(dataset, run, mirror, *settings, stop_at(2)))
    places = run / "checkpoints/step_2", run / "adapters/step_2", mirror / "checkpoints/step_2"
    mine = [*(place / "export/model.bin" for place in places), run / "checkpoints/mine.partial/a"]
    mine += [top / "checkpoints/step_1/__0_0.distcp" for top in (run, mirror)]
    for path in mine:
        path.parent.mkdir()
        path.write_text("mine")
    job(mirrored(dataset, run, mirror, *settings))
    assert [path.read_text() for path in mine] == ["mine"] * 6
    assert [os.listdir(place) for place in places] == [["export"]] * 3
    assert complete_steps(run) == complete_steps(mirror) == [10]


def test_a_checkpoint_that_was_archived_and_linked_loses_only_its_link(tmp_path, dataset):
    job(mirrored(dataset, tmp_path / "run", None, stop_at(2)))
    step, archived = tmp_path / "run/checkpoints/step_2", tmp_path / "archive/checkpoints/step_2"
    shutil.move(step, archived)
    step.symlink_to(archived)
    job(mirrored(dataset, tmp_path / "run", None))
    assert complete_steps(tmp_path / "archive") == [2] and complete_steps(tmp_path / "run") == [6, 8, 10]


def test_a_url_with_brackets_prunes_its_own_steps_and_not_its_neighbours(tmp_path, dataset, s3):
    job(mirrored(dataset, tmp_path / "a", s3.url("run1"), "checkpoint_cfg.keep=None"))
    for stop in (2, 10):
        job(mirrored(dataset, tmp_path / "b", s3.url("run[1]"), "checkpoint_cfg.keep=1", stop_at(stop)))
    assert complete_steps(s3.objects / "run1") == [2, 4, 6, 8, 10]
    assert {path.parent.name for path in (s3.objects / "run[1]").glob("checkpoints/*/*.distcp")} == {"step_10"}


def test_a_rollback_deletes_only_what_was_saved_inside_the_spike_and_is_no_milestone(tmp_path):
    """Steps 14 to 16 are high, so the run goes back to step 12."""
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    exp = experiment("run1", "rollback", run, str(mirror), Plan(keep=None, interval=1, keep_every=5))
    job(exp, After({16: lambda: eventually(lambda: complete_steps(mirror) == list(range(16)))}))
    for place in (run, mirror):
        quarantined = sorted(path.name.partition(".")[0] for path in place.glob("checkpoints/*.abandoned*"))
        assert quarantined == ["step_13", "step_15"] and complete_steps(place) == list(range(23))
        state = json.loads((place / "checkpoints/step_14/manifest.json").read_text())["extra"]["position"]
        assert state["skipped_steps"] == [13, 14]


def test_a_rollback_whose_local_copies_are_damaged_takes_the_mirrors(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"

    def damage():
        eventually(lambda: 18 in complete_steps(mirror))
        for step in complete_steps(run):
            flip_a_bit(run, step)

    lines = job(planted(run, *ROLLING_BACK, f"mirror={mirror}"), After({20: damage}), watching := Watching())
    assert watching.went_back_to == [18] and skipped_steps(run) == SKIPPED
    job(planted(tmp_path / "reference", f"trainer_cfg.skip_steps={SKIPPED}"))
    assert curve(lines) == curve(read_metrics(tmp_path / "reference"))
