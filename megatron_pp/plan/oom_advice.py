"""Adds advice to an out-of-memory (OOM) error: the overrides that would fit, according to the planner."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from megatron_pp.errors import MegatronPPError, OutOfMemoryError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.hardware_lookup import hardware_like
from megatron_pp.plan.search import overrides_for, search
from megatron_pp.utils.text import counted

_AFTER_A_WRONG_PLAN = 0.8
"""If the failed layout should have fitted, the advice aims for this share of its estimated memory."""


@contextlib.contextmanager
def suggesting_what_fits(exp: Experiment, device: torch.device, ranks: int, ranks_per_node: int) -> Iterator[None]:
    """Adds `what_fits` to an OOM error from the body. It needs no other rank, since those may be waiting for this
    one."""
    try:
        yield
    except OutOfMemoryError as error:
        with contextlib.suppress(MegatronPPError, RuntimeError):  # the first error is the one to report
            fitting = what_fits(exp, ranks, hardware_like(device, ranks_per_node))
            error.advice = f"{error.advice}. {fitting}" if error.advice else fitting
        raise


def what_fits(exp: Experiment, ranks: int, hardware: Hardware) -> str:
    """Returns advice with overrides that fit in memory. It keeps the run's pp, tp, cp and ep if it can."""
    failed = Estimate(exp, ranks, hardware)
    peak = failed.peak_memory / GB
    usable = failed.usable_memory / GB
    needed = f"By the plan, a rank needs {peak:.3g} GB of tensors, and has room for {usable:.3g}"
    leaner = exp
    if all(map(failed.fits_the_device, failed.memory)):
        needed += ", so something that it does not count took the rest"
        # The limit must be among the overrides, or unsharded weights and searched schedules would fill the GPU again.
        limit = float(f"{_AFTER_A_WRONG_PLAN * peak:.3g}")
        parallel = replace(exp.model_cfg.parallel, memory_limit_gb=limit)
        leaner = replace(exp, model_cfg=replace(exp.model_cfg, parallel=parallel))
    for keeps_degrees in (True, False):
        for found in search(leaner, ranks, hardware, count=1, keeps_degrees=keeps_degrees):
            overrides = " ".join(overrides_for(found, exp))
            return f"{needed}. These overrides need {found.peak_memory / GB:.3g} GB: {overrides}"
    return f"{needed}. No layout on {counted(ranks, 'rank')} needs little enough, so add some"
