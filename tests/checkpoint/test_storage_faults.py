"""A transient storage fault costs a run nothing."""

import builtins
import contextlib
import errno
import io
import itertools
import os
import shutil

import pytest
import torch.distributed as dist
from safetensors import SafetensorError

from megatron_pp import Callback, lm_trainer
from megatron_pp.checkpoint import saver
from megatron_pp.checkpoint.step_folders import verified
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.storage import tensor_files
from tests.helpers import PP2, curve, error_of, read_metrics, run, tiny_experiment, train
from tests.long import long_case
from tests.train.test_resume import saved_steps

SMALL = "num_layers=2", "train_iters=3", "checkpoint_cfg.interval=1", "keep=1", "global_batch_size=2", "eval_interval=0"


@contextlib.contextmanager
def failing_write(folder, number):
    """Fails that one of the calls which change something under `folder`. Yields a list that then describes it."""
    calls, failed, real_open, real_save = itertools.count(), [], io.open, tensor_files.save_file

    def fail_in_turn(what, path):
        if str(path).startswith(str(folder)) and next(calls) == number:
            failed.append(f"{what} {path}")
            code = (errno.EIO, errno.ESTALE, errno.ENOSPC)[number % 3]
            raise OSError(code, os.strerror(code), str(path))

    class File(io.FileIO):
        def write(self, content):
            try:
                if not (
                    str(self.name).endswith(".distcp") and self.tell() > 4000
                ):  # its later tensors would add nothing
                    fail_in_turn("write", self.name)
            except OSError:
                super().write(content[: len(content) // 2])
                raise
            return super().write(content)

    def opened(path, mode="r", buffering=-1, encoding=None, *args, **options):
        if not str(path).startswith(str(folder)) or not set(mode) & set("wax+") or options.get("opener"):
            return real_open(path, mode, buffering, encoding, *args, **options)
        fail_in_turn("open", path)
        file = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(File(path, mode.replace("t", "")), 1 << 20)
        return file if "b" in mode else io.TextIOWrapper(file, encoding)

    def save_file(tensors, path, **options):
        try:
            fail_in_turn("save", path)
        except OSError as error:
            raise SafetensorError(f"I/O error: {error.strerror} (os error {error.errno})") from None
        real_save(tensors, path, **options)

    def guarded(name, path_of=lambda path: path):
        real = getattr(os, name)
        return lambda target, *args, **options: fail_in_turn(name, path_of(target)) or real(target, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for module in (io, builtins):
            patch.setattr(module, "open", opened)
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "chmod"):
            patch.setattr(os, name, guarded(name))
        patch.setattr(os, "fsync", guarded("fsync", lambda descriptor: folder))
        patch.setattr(tensor_files, "save_file", save_file)
        yield failed


def train_despite(exp, folder, number):
    is_faulty = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    with failing_write(folder, number if is_faulty else -1) as failed:
        train(exp)
    return failed


@pytest.mark.parametrize(
    ("world_size", "settings"),
    [
        long_case(1, ["background=true", "num_layers=1"]),
        long_case(1, ["background=false", "num_layers=1", "lora.rank=2", "train_iters=2"]),
        (2, [PP2, "train_iters=2"]),
    ],
    ids=["background", "lora", "second-rank"],
)
def test_an_error_at_each_write_in_turn_leaves_the_unbroken_curve(tmp_path, dataset, ranks, world_size, settings):
    (tmp_path / "a.txt").write_text("some text " * 50)
    folder = tmp_path / "written"
    data = (tmp_path / "a.txt", "vocab_size=256") if "background=true" in settings else (dataset,)
    exp = tiny_experiment(data[0], folder / "run", *SMALL, *data[1:], *settings, f"data_cfg.cache_dir={folder}/cache")
    unbroken, last, tried = curve(run(exp, ranks, world_size)), f"step_{exp.trainer_cfg.train_iters}", []
    for number in itertools.count():
        shutil.rmtree(folder)
        failed = ranks.run(2, train_despite, exp, folder, number)[1] if world_size > 1 else None
        if not (failed := failed if world_size > 1 else train_despite(exp, folder, number)):
            break
        assert curve(read_metrics(folder / "run")) == unbroken, failed
        verified(folder / "run" / "checkpoints" / last, Mesh.alone())
        assert not exp.model_cfg.lora or (folder / "run" / "adapters" / last / "STABLE").exists(), failed
        tried += failed
    assert {"open", "write", "fsync"} <= {what.split()[0] for what in tried}


class Outage(Callback):
    """No checkpoint can be written from one step until another."""

    def __init__(self, monkeypatch, steps):
        self.step, real = 0, saver.write_chunks

        def write_chunks(*args):
            if self.step in steps:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(*args)

        monkeypatch.setattr(saver, "write_chunks", write_chunks)
        monkeypatch.setattr(saver, "retried", lambda action: action())

    def on_step(self, run):
        self.step = run.step


@pytest.mark.parametrize("background", [True, False])
def test_training_goes_on_through_an_outage_and_saves_after_it(tmp_path, dataset, monkeypatch, caplog, background):
    settings = *SMALL, "train_iters=19", "checkpoint_cfg.interval=10", "keep=None", f"background={background}"
    unbroken = run(tiny_experiment(dataset, tmp_path / "unbroken", *settings))
    outage = Outage(monkeypatch, range(10, 13))
    outage.on_log = lambda run, _: (
        run.model._files.saver._running and run.model._files.saver._running.exception()
    )  # wait for it
    lm_trainer.train(tiny_experiment(dataset, tmp_path / "run", *settings), callbacks=[outage])
    assert curve(read_metrics(tmp_path / "run")) == curve(unbroken)
    assert "Input/output error; the run goes on" in caplog.text
    retry, last = saved_steps(tmp_path / "run")
    assert "step_13" <= retry < last == "step_19"


def test_a_run_stops_once_no_save_has_worked_for_retry_minutes(tmp_path, dataset, monkeypatch):
    exp = tiny_experiment(dataset, tmp_path, *SMALL, "background=false", "train_iters=5", "retry_minutes=0.01")
    message = error_of(lambda: lm_trainer.train(exp, callbacks=[Outage(monkeypatch, range(2, 99))]))
    assert "no save has worked for checkpoint_cfg.retry_minutes=0.01" in message and "Input/output" in message
    assert saved_steps(tmp_path) == ["step_1"] and len(read_metrics(tmp_path)) > 2


def test_a_stale_handle_on_the_data_is_opened_again(tmp_path, dataset, monkeypatch):
    unbroken, calls, real = run(tiny_experiment(dataset, tmp_path / "a", *SMALL)), itertools.count(1), os.pread

    def pread(*args):
        if next(calls) % 20 == 0:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(*args)

    monkeypatch.setattr(os, "pread", pread)
    assert curve(run(tiny_experiment(dataset, tmp_path / "b", *SMALL))) == curve(unbroken) and next(calls) > 40
