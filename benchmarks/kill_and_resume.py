"""Kills a training job with SIGKILL at seeded random moments, restarts it, and compares it with an unbroken run.

Every other kill is aimed at a save in progress. Extra arguments are overrides.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from megatron_pp import (
    CheckpointConfig,
    DataConfig,
    Experiment,
    MegatronPPModelConfig,
    OptimConfig,
    TrainerConfig,
    lm_trainer,
)

PATIENCE_SECONDS = 300
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-4, 1e-3  # promised between layouts, in fp32
# Ranks are forked from a server that has done the imports, so that a restart takes a second instead of ten.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["megatron_pp.lm_trainer", "torch._dynamo"])


def experiment() -> Experiment:
    return Experiment(
        model_cfg=MegatronPPModelConfig(hidden_size=64, tie_embeddings=True, hidden_dropout=0.1, compile=None),
        data_cfg=DataConfig(seq_len=32),
        optim_cfg=OptimConfig(lr=3e-3, warmup_iters=10),
        trainer_cfg=TrainerConfig(train_iters=10_000, global_batch_size=4, eval_interval=10, eval_iters=1),
        checkpoint_cfg=CheckpointConfig(interval=2, keep=2),
    )


def run_rank(variables: dict[str, str], overrides: list[str], log: Path) -> None:
    os.environ.update(variables)
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    lm_trainer.main(experiment(), overrides)


class Job:
    def __init__(self, folder: Path, world_size: int, overrides: list[str]) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.log.write_text("")
        self.started_from = newest_step(folder)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        arguments = [*overrides, f"trainer_cfg.output_dir={folder}"]
        self.ranks = []
        for rank in range(world_size):
            variables = shared | {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
            self.ranks.append(PROCESSES.Process(target=run_rank, args=(variables, arguments, self.log), daemon=True))
            self.ranks[-1].start()

    def require(self, condition: object, fault: str) -> None:
        if not condition:
            sys.exit(f"FAILED: {fault}\n{self.log.read_text()}")

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.require(all(rank.is_alive() for rank in self.ranks), "a rank ended by itself")
            self.require(time.monotonic() < deadline, "the job hangs")
            time.sleep(0.002)

    def has_stepped(self) -> bool:
        return "\nstep " in self.log.read_text()

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoints/*.partial"))

    def kill(self, order: list[int]) -> None:
        self.require(all(rank.is_alive() for rank in self.ranks), "a rank ended by itself")
        for rank in order:
            self.ranks[rank].kill()
        for process in self.ranks:
            process.join(PATIENCE_SECONDS)
            self.require(process.exitcode is not None, "a rank outlived the others")
        self._require_resumed()

    def finish(self) -> None:
        for process in self.ranks:
            process.join(PATIENCE_SECONDS)
            self.require(process.exitcode == 0, "the job did not finish")
        self._require_resumed()

    def _require_resumed(self) -> None:
        text = self.log.read_text()
        first_step = re.search(r"^step (\d+)/", text, re.MULTILINE)
        self.require(not first_step or int(first_step[1]) == self.started_from + 1, "it resumed from the wrong step")
        self.require("damaged" not in text, "a checkpoint was damaged")
        self.require(newest_step(self.folder) >= self.started_from, "a checkpoint was lost")


def newest_step(folder: Path) -> int:
    steps = (path.name.removeprefix("step_") for path in folder.glob("checkpoints/step_*"))
    return max((int(step) for step in steps if step.isdigit()), default=0)


def curve(folder: Path) -> list[list[object]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [[line.get(key) for key in ("step", "loss", "grad_norm", "lr", "tokens", "val_loss")] for line in lines]


def largest_differences(folder: Path, reference: Path) -> tuple[float, float]:
    """Returns the largest relative differences in the losses and in the gradient norm.

    Both are infinite if the steps, learning rates or tokens differ.
    """
    lines, expected = curve(folder), curve(reference)
    if [(step, lr, tokens) for step, _, _, lr, tokens, _ in lines] != [(it[0], it[3], it[4]) for it in expected]:
        return math.inf, math.inf
    pairs = list(zip(lines, expected, strict=True))
    loss, norm, _, _, val_loss = (
        max(abs((ours[column] or 0) - (theirs[column] or 0)) / (theirs[column] or 1) for ours, theirs in pairs)
        for column in range(1, 6)
    )
    return max(loss, val_loss), norm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 50, "seed": 0, "processes": 2, "pp": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, overrides = parser.parse_known_args()
    overrides.append(f"model_cfg.parallel.pp={args.pp}")
    rng, inside_saves = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        for kill in range(1, args.kills + 1):
            job = Job(killed, args.processes, overrides)
            if kill % 5:  # every fifth falls anywhere from the launch, often in the resume itself
                job.wait_until(job.has_stepped)
            time.sleep(rng.uniform(0, 1.5))
            if kill % 2 == 0:
                job.wait_until(job.is_saving)
                time.sleep(rng.uniform(0, 0.05))
            job.kill(order=rng.sample(range(args.processes), args.processes))
            inside_save = job.has_stepped() and job.is_saving()
            inside_saves += inside_save
            note = ", inside a save" if inside_save else ""
            print(f"kill {kill}: newest checkpoint {newest_step(killed)}{note}", flush=True)
        last_step = newest_step(killed) + 3
        for folder in (killed, unbroken):
            job = Job(folder, args.processes, [*overrides, f"trainer_cfg.exit_at_iter={last_step}"])
            job.finish()
        job.require(curve(killed) == curve(unbroken) and len(curve(killed)) == last_step, "the curves differ")
    print(f"{args.kills} kills, {inside_saves} inside saves; all {last_step} steps equal the unbroken run bit for bit")


if __name__ == "__main__":
    main()
