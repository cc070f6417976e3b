"""Runs with a mirror, and ways to look at one that share no code with the product."""

import hashlib
import json
import time
from pathlib import Path

from megatron_pp import Callback, lm_trainer
from tests.helpers import read_metrics, tiny_experiment
from tests.jobs import PATIENCE_SECONDS

SMALLEST = "model_cfg.num_layers=1", "trainer_cfg.global_batch_size=2"
EVERY_2 = "checkpoint_cfg.interval=2", "checkpoint_cfg.background=false", "model_cfg.hidden_dropout=0.1"
NO_PATIENCE = "checkpoint_cfg.retry_minutes=0"
TWO_STAGES = "model_cfg.num_layers=2", "model_cfg.parallel.pp=2", "trainer_cfg.micro_batch_size=1"


def mirrored(dataset, folder, mirror, *overrides):
    exp = tiny_experiment(dataset, folder, *SMALLEST, *EVERY_2, *overrides)
    exp.checkpoint_cfg.mirror = mirror and str(mirror)
    return exp


def job(exp, *callbacks):
    lm_trainer.train(exp, callbacks=callbacks)
    return read_metrics(exp.trainer_cfg.output_dir)


def stop_at(step):
    return f"trainer_cfg.exit_at_iter={step}"


def is_complete(folder, manifest="manifest.json"):
    try:
        files = json.loads((folder / manifest).read_text())["files"]
        return all(hashlib.sha256((folder / name).read_bytes()).hexdigest() == files[name]["sha256"] for name in files)
    except (FileNotFoundError, ValueError):
        return False


def complete_steps(run):
    folders = Path(run).glob("checkpoints/step_*")
    return sorted(int(it.name[5:]) for it in folders if it.name[5:].isdigit() and is_complete(it))


def tensors_at(run, step):
    shards = {path.name: path.read_bytes() for path in Path(run).glob(f"checkpoints/step_{step}/*.distcp")}
    assert shards
    return shards


def flip_a_bit(run, step):
    path = Path(run) / f"checkpoints/step_{step}/__0_0.distcp"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class After(Callback):
    """Calls `actions[step]` after that step, which is before its checkpoint."""

    def __init__(self, actions):
        self.actions = actions

    def on_step(self, run):
        self.actions.pop(run.step, lambda: None)()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
