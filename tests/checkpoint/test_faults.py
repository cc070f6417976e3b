import os
import pickle
import resource
import shutil

import pytest
import torch
import torch.distributed as dist

from megatron_pp import PackedModel
from megatron_pp.checkpoint.manifest import Manifest, describe_file
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.train.state.run_folder import RunFolder
from tests.helpers import PP2, curve, error_of, read_metrics, run, tiny_experiment, tiny_model, train
from tests.ranks import fork_server

SETTINGS = "model_cfg.num_layers=2", "global_batch_size=4", "trainer_cfg.train_iters=6", "checkpoint_cfg.interval=2"


@pytest.fixture(scope="module")
def template(tmp_path_factory, dataset):
    stopped, unbroken = tmp_path_factory.mktemp("stopped"), tmp_path_factory.mktemp("unbroken")
    run(tiny_experiment(dataset, stopped, *SETTINGS, "trainer_cfg.exit_at_iter=4"))
    return stopped, run(tiny_experiment(dataset, unbroken, *SETTINGS))


@pytest.fixture
def folder(tmp_path, template):
    """A run with checkpoints at steps 2 and 4 of 6."""
    return shutil.copytree(template[0], tmp_path / "run")


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {"flipped-bit": flip_a_bit, "truncated": lambda path: os.truncate(path, 100), "missing": os.remove}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json"])
def test_a_damaged_checkpoint_is_kept_and_the_one_before_is_used(folder, dataset, template, caplog, name, damage):
    DAMAGE[damage](folder / "checkpoints" / "step_4" / name)
    damaged = contents(folder / "checkpoints" / "step_4")
    assert curve(run(tiny_experiment(dataset, folder, *SETTINGS, "checkpoint_cfg.keep=1"))) == curve(template[1])
    assert "step_4 is damaged" in caplog.text and name in caplog.text and "step_2 is used" in caplog.text
    assert contents(folder / "checkpoints" / "step_4.damaged") == damaged


def test_all_ranks_fall_back_when_one_finds_damage(folder, dataset, ranks, template):
    flip_a_bit(folder / "checkpoints" / "step_4" / "__0_0.distcp")
    metrics = run(tiny_experiment(dataset, folder, *SETTINGS, PP2), ranks, 2)
    assert metrics[-1]["loss"] == pytest.approx(template[1][-1]["loss"], rel=1e-4)
    assert (folder / "checkpoints" / "step_4.damaged").exists()


def test_with_no_usable_checkpoint_the_run_stops_and_touches_nothing(folder, dataset):
    for shard in folder.glob("checkpoints/*/*.distcp"):
        flip_a_bit(shard)
    before = contents(folder)
    assert "no checkpoint in" in error_of(train, tiny_experiment(dataset, folder, *SETTINGS))
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model_cfg.hidden_size=64", "model_cfg.hidden_size is 32 there and 64 here"),
        ("model_cfg.rope_theta=5", "model_cfg.rope_theta is 10000.0 there and 5.0 here"),
        ("trainer_cfg.seed=1", "seed=1234, not 1"),
    ],
)
def test_a_run_that_cannot_be_continued_is_refused_by_its_difference(folder, dataset, override, message):
    before = contents(folder)
    assert message in error_of(train, tiny_experiment(dataset, folder, *SETTINGS, override))
    assert contents(folder) == before


def test_a_newer_format_is_refused_rather_than_passed_over(folder, dataset, monkeypatch):
    newest = folder / "checkpoints" / "step_4"
    saved = Manifest.read(newest)
    with monkeypatch.context() as patch:
        patch.setattr("megatron_pp.checkpoint.manifest.CHECKPOINT_FORMAT_VERSION", 3)
        saved.write(newest)
    assert "format version 3, and this release reads up to 2" in error_of(
        train, tiny_experiment(dataset, folder, *SETTINGS)
    )


def test_a_flipped_byte_in_the_format_version_is_damage_like_any_other(folder, dataset, template, caplog):
    path = folder / "checkpoints" / "step_4" / "manifest.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 3'))
    assert curve(run(tiny_experiment(dataset, folder, *SETTINGS))) == curve(template[1])
    assert "step_4 is damaged" in caplog.text and "upgrade" not in caplog.text


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_loading_never_runs_a_pickle_even_with_valid_checksums(folder, tmp_path, name):
    checkpoint, trap = folder / "checkpoints" / "step_4", Trap(tmp_path / "sprung")
    with (checkpoint / name).open("r+b") as file:
        if name == ".metadata":
            pickle.dump(trap, file)
        else:  # in place of every tensor
            for stored in pickle.loads((checkpoint / ".metadata").read_bytes()).storage_data.values():
                file.seek(stored.offset)
                torch.save(trap, file, _use_new_zipfile_serialization=False)
    manifest = Manifest.read(checkpoint)
    manifest.files[name] = describe_file(checkpoint / name)
    manifest.write(checkpoint)
    assert "refusing to read" in error_of(PackedModel(tiny_model(num_layers=2)).load_checkpoint, checkpoint)
    assert not (tmp_path / "sprung").exists()


def error_with_no_room_on_the_last_rank(exp):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == dist.get_world_size() - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        return error_of(train, exp)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("world_size", "background"), [(1, False), (2, True)])
def test_a_permanent_fault_stops_every_rank_soon_and_spares_earlier_checkpoints(
    folder, dataset, ranks, world_size, background
):
    before = contents(folder / "checkpoints")
    overrides = "interval=50", "keep=1", f"background={background}"
    settings = *SETTINGS, "train_iters=1000", "eval_interval=0", f"global_batch_size={2 * world_size}"
    exp = tiny_experiment(dataset, folder, *settings, *(f"checkpoint_cfg.{override}" for override in overrides))
    for message in ranks.run(world_size, error_with_no_room_on_the_last_rank, exp):
        assert "step_50: File too large; earlier checkpoints are intact" in message
    assert contents(folder / "checkpoints") == before
    assert read_metrics(folder)[-1]["step"] < 100  # it did not wait for the next save


def hold_the_lock(folder, pipe):
    with RunFolder(str(folder), Mesh.alone()):
        pipe.send("locked")
        pipe.recv()


def test_a_second_job_is_refused_until_the_first_is_killed(folder, dataset, template):
    exp, before = tiny_experiment(dataset, folder, *SETTINGS), contents(folder)
    context = fork_server()
    ours, theirs = context.Pipe()
    first = context.Process(target=hold_the_lock, args=(folder, theirs))
    first.start()
    theirs.close()
    try:
        assert ours.recv() == "locked"
        assert f"in use by another job (process {first.pid} on" in error_of(train, exp)
        assert contents(folder) == before
    finally:
        first.kill()
        first.join()
    assert curve(run(exp)) == curve(template[1])
