"""A job is one launch of a run. It owns the ranks, the lock on the run's folder, and what can end it early."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.fault_tolerance.signals import StopRequests
from megatron_pp.fault_tolerance.watchdog.watchdog import Watchdog, collective_timeout
from megatron_pp.train.state.branching import require_apart_from_parent
from megatron_pp.train.state.run_folder import RunFolder


class Job(NamedTuple):
    mesh: Mesh
    folder: RunFolder
    stop: StopRequests
    watchdog: Watchdog


@contextlib.contextmanager
def open_job(exp: Experiment) -> Iterator[Job]:
    """If the ranks agreed to stop early, leaving it raises as `train` says."""
    cfg = exp.trainer_cfg
    assert cfg.output_dir is not None
    require_apart_from_parent(exp)
    with StopRequests(cfg.exit_after_minutes) as stop:
        mesh = Mesh(exp.model_cfg.parallel, timeout=collective_timeout(cfg))
        tune_process(mesh.device, cfg.cpu_threads)
        with Watchdog(cfg, mesh) as watchdog, RunFolder(cfg.output_dir, mesh) as folder:
            yield Job(mesh, folder, stop, watchdog)
