"""Chooses the tokenizer of a run, and checks it against the run's starting weights."""

import logging
from pathlib import Path

from megatron_pp.checkpoint.assets import saved_tokenizer
from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.config.model import PRETRAINED_KEY
from megatron_pp.data.tokenizer import ByteTokenizer
from megatron_pp.data.tokenizer_loading import has_tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.resume import saved_experiment

logger = logging.getLogger(__name__)


def tokenizer_name(exp: Experiment, start: Checkpoint | None, is_resumed: bool) -> str | None:
    """`data_cfg.tokenizer`, else the tokenizer in the checkpoint `start`, else that of `pretrained`."""
    named, pretrained = exp.data_cfg.tokenizer, exp.model_cfg.pretrained
    own = saved_tokenizer(start) if start else None
    if named:
        # The checkpoint's copy stands in for a folder that is gone, and for a hub name, whose files may change.
        saved = saved_experiment(start) if start else None
        is_the_same = saved is not None and saved.data_cfg.tokenizer == named and not Path(named).expanduser().exists()
        return own if own and is_the_same else named
    if own or not pretrained or (is_resumed and not Path(pretrained).expanduser().is_dir()):
        return own
    return pretrained if has_tokenizer(pretrained, PRETRAINED_KEY) else None


def check_fallback_to_bytes(
    exp: Experiment, start: Checkpoint | None, is_resumed: bool, vocab_size: int, mesh: Mesh
) -> None:
    """Nothing names a tokenizer, so text has been read as bytes. That is right only for weights that learnt them."""
    saved = saved_experiment(start) if start else None
    # A checkpoint of version 1, without its run's folder, does not say that it was trained on bytes.
    always_read_bytes = (
        is_resumed and saved and saved.data_cfg.paths == exp.data_cfg.paths and not saved.data_cfg.tokenizer
    )
    if start and vocab_size != ByteTokenizer().vocab_size and not (always_read_bytes and not _began_with_weights(exp)):
        raise DataError(
            f"{start.folder} has a vocabulary of {vocab_size:,} and records no tokenizer, so text would be read as "
            "bytes; set data_cfg.tokenizer to the one that it was trained with, or to bytes"
        )
    if exp.model_cfg.pretrained and mesh.rank == 0:
        logger.warning(
            "%s has no tokenizer, so text is read as bytes; see data_cfg.tokenizer", exp.model_cfg.pretrained
        )


def _began_with_weights(exp: Experiment) -> bool:
    return bool(exp.model_cfg.pretrained or exp.checkpoint_cfg.init_from)
