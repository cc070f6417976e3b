"""Sets up a process that runs many tiny trainings: pytest's own, or one of the shared ranks."""

import functools
import gc
import os

import torch

from megatron_pp.train.loop import metrics


def set_up_process():
    torch.set_num_threads(1)
    # Every run would time the CPU's peak anew, which takes longer than a tiny model's steps.
    metrics.peak_flops = functools.cache(metrics.peak_flops)
    # The tests write thousands of small files, and none of them can tell whether those would survive a power cut.
    os.fsync = lambda descriptor: None
    # The imports leave a million objects, which every full collection would walk again.
    gc.freeze()
    gc.set_threshold(20_000)
