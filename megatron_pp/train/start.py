"""Where a job starts: at the run's newest checkpoint, from the weights of `init_from`, or from nothing."""

import logging
from pathlib import Path
from typing import NamedTuple

from megatron_pp.checkpoint.history import Checkpoint, find_checkpoint, newest_checkpoint
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.job import Job
from megatron_pp.train.resume import Position, resumed_position

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    checkpoint: Checkpoint | None
    """Has the weights: the run's own checkpoint if it is resumed, else that of `init_from`."""
    is_resumed: bool
    position: Position


def find_start(exp: Experiment, job: Job) -> Start:
    """An unset `model_cfg.vocab_size` becomes the checkpoint's."""
    own = newest_checkpoint(job.folder.checkpoints, job.mesh, with_base=False)
    checkpoint = own or parent_checkpoint(exp, job.mesh)
    if checkpoint:
        exp.model_cfg.vocab_size = exp.model_cfg.vocab_size or checkpoint.manifest.model_cfg["vocab_size"]
    return Start(checkpoint, own is not None, resumed_position(own, exp, job.mesh) if own else Position())


def parent_checkpoint(exp: Experiment, mesh: Mesh) -> Checkpoint | None:
    """The one that `checkpoint_cfg.init_from` names."""
    if exp.checkpoint_cfg.init_from is None:
        return None
    parent = find_checkpoint(Path(exp.checkpoint_cfg.init_from), mesh)
    logger.info("starting from the weights of %s", parent.folder)
    return parent
