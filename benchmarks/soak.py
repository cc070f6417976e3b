"""Trains for 2,000 steps, with evaluations and background saves, and fails if anything grows.

python benchmarks/soak.py [key=value ...]
torchrun --nproc-per-node 2 benchmarks/soak.py model_cfg.parallel.pp=2
"""

import gc
import math
import statistics
import sys
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
from harness.common import MIB, hardware

from megatron_pp import (
    Callback,
    CheckpointConfig,
    DataConfig,
    Experiment,
    MegatronPPModelConfig,
    Run,
    TrainerConfig,
    lm_trainer,
)
from megatron_pp.distributed.process_group import join_job

SAMPLE_INTERVAL = 10
# What the last fifth of the run may have over its second fifth. The first is warm-up.
# A machine's own speed drifts, so step time is judged against fixed work that is timed beside each step.
ALLOWED_RATIOS = {
    "memory, MiB": 1.01,
    "Python objects": 1.002,
    "open files": 1,
    "threads": 1,
    "step time, ms": math.inf,
    "step / yardstick": 1.1,
}


def experiment(output_dir: str) -> Experiment:
    return Experiment(
        model_cfg=MegatronPPModelConfig(num_layers=2, hidden_size=64, hidden_dropout=0.1),
        data_cfg=DataConfig(seq_len=32),
        trainer_cfg=TrainerConfig(
            train_iters=2000, global_batch_size=2, eval_interval=50, eval_iters=1, output_dir=output_dir
        ),
        checkpoint_cfg=CheckpointConfig(interval=100, keep=2),
    )


def yardstick_seconds() -> float:
    """Times a fixed amount of small tensor operations, like those in a step of this model."""
    started, x = time.perf_counter(), torch.ones(64, 64)
    for _ in range(100):
        x = (x @ x).tanh()
    return time.perf_counter() - started


class Gauges(Callback):
    has_grown = False

    def on_start(self, run: Run) -> None:
        self._samples: dict[str, list[float]] = {name: [] for name in ALLOWED_RATIOS}
        self._last_step_ended = time.perf_counter()

    def on_step(self, run: Run) -> None:
        seconds = time.perf_counter() - self._last_step_ended
        self._samples["step time, ms"].append(1000 * seconds)
        self._samples["step / yardstick"].append(seconds / statistics.mean(run.model.mesh.gather(yardstick_seconds())))
        if run.step % SAMPLE_INTERVAL == 0:
            process, device = psutil.Process(), run.model.mesh.device
            on_gpu = torch.cuda.memory_reserved(device) if device.type == "cuda" else 0
            self._samples["memory, MiB"].append((process.memory_info().rss + on_gpu) / MIB)
            self._samples["open files"].append(process.num_fds())
            self._samples["threads"].append(process.num_threads())
        if run.step % (10 * SAMPLE_INTERVAL) == 5 * SAMPLE_INTERVAL:  # between saves
            gc.collect()
            self._samples["Python objects"].append(len(gc.get_objects()))
        self._last_step_ended = time.perf_counter()

    def on_end(self, run: Run) -> None:
        rows = []
        for name, values in self._samples.items():
            fifth = len(values) // 5
            medians = [statistics.median(values[index * fifth : (index + 1) * fifth]) for index in range(5)]
            rows.append((run.rank, name, medians, medians[-1] > ALLOWED_RATIOS[name] * medians[1]))
        rows = [row for of_rank in run.model.mesh.gather(rows) for row in of_rank]
        self.has_grown = any(grew for *_, grew in rows)
        if run.rank == 0:
            print(f"{hardware()}; medians of each fifth of {run.step} steps")
            for rank, name, medians, grew in rows:
                figures = "".join(f"{median:>12,.1f}" for median in medians)
                print(f"rank {rank}  {name:<17}{figures}{'  GREW' if grew else ''}")


if __name__ == "__main__":
    gauges = Gauges()
    with tempfile.TemporaryDirectory() as scratch:
        join_job()
        folders = [scratch]  # all ranks use the first one's
        if dist.is_initialized():
            dist.broadcast_object_list(folders)
        lm_trainer.main(experiment(folders[0]), callbacks=[gauges])
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.exit(int(gauges.has_grown))
