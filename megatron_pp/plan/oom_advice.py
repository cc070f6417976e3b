"""After a run has run out of memory: the settings that the planner says would fit."""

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

_AFTER_A_WRONG_PLAN = 0.8  # of the memory that was planned, if that should have fitted


@contextlib.contextmanager
def suggesting_what_fits(exp: Experiment, device: torch.device, ranks: int, ranks_per_node: int) -> Iterator[None]:
    """It needs no other rank, since those may be waiting for this one."""
    try:
        yield
    except OutOfMemoryError as error:
        with contextlib.suppress(MegatronPPError, RuntimeError):  # the first error is the one to report
            fitting = what_fits(exp, ranks, hardware_like(device, ranks_per_node))
            error.advice = f"{error.advice}. {fitting}" if error.advice else fitting
        raise


def what_fits(exp: Experiment, ranks: int, hardware: Hardware) -> str:
    """It prefers the splits that the run has."""
    failed = Estimate(exp, ranks, hardware)
    peak, usable = failed.peak_memory / GB, failed.usable_memory / GB
    needed = f"By the plan, a rank needs {peak:.3g} GB of tensors, and has room for {usable:.3g}"
    leaner = exp
    if all(map(failed.fits_the_device, failed.memory)):
        needed += ", so something that it does not count took the rest"
        # Kept weights and searched orders would fill the card again, were the limit not among the overrides.
        limit = float(f"{_AFTER_A_WRONG_PLAN * peak:.3g}")
        parallel = replace(exp.model_cfg.parallel, memory_limit_gb=limit)
        leaner = replace(exp, model_cfg=replace(exp.model_cfg, parallel=parallel))
    for only_its_split in (True, False):
        for found in search(leaner, ranks, hardware, count=1, only_its_split=only_its_split):
            overrides = " ".join(overrides_for(found, exp))
            return f"{needed}. These overrides need {found.peak_memory / GB:.3g} GB: {overrides}"
    return f"{needed}. No layout on {ranks} rank{'s' * (ranks > 1)} needs little enough, so add some"
