"""A checkpoint that `init_from` or `branch_from` names by a URL. It is fetched into the run's folder for a while."""

import contextlib
import logging
import posixpath
import shutil
from concurrent.futures import wait
from pathlib import Path

from megatron_pp.background import in_background
from megatron_pp.checkpoint.download import (
    RemoteCheckpoint,
    download,
    download_reference,
    explaining_local_errors,
    first_usable,
    names_of_checkpoints,
    use_last_checkpoint,
)
from megatron_pp.checkpoint.history import Checkpoint, verified
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.seeds import derive_seed
from megatron_pp.storage.store import Store
from megatron_pp.train.callbacks import Callback, Run
from megatron_pp.train.first_rank import patiently_on_first
from megatron_pp.train.restore import SECONDS_FOR_A_LOOK, through_outages

logger = logging.getLogger(__name__)

_DOWNLOADS_FOLDER = ".downloads"


def fetched_parent(url: str, key: str, exp: Experiment, mesh: Mesh) -> Checkpoint:
    """Every rank calls it. A job that ends before its first checkpoint leaves the copy for the next."""
    assert exp.trainer_cfg.output_dir is not None
    root = Path(exp.trainer_cfg.output_dir).expanduser() / _DOWNLOADS_FOLDER
    return verified(patiently_on_first(mesh, lambda: through_outages(lambda: _fetch(url, key, root), exp)), mesh)


def _fetch(url: str, key: str, root: Path) -> Path:
    def fetch(checkpoint: RemoteCheckpoint) -> None:
        logger.info("fetching %s", checkpoint)
        download(checkpoint, _folder_for(checkpoint, root))
        if key.endswith("branch_from"):
            download_reference(checkpoint, _folder_for(checkpoint, root).parent)

    with explaining_local_errors(root):
        return _folder_for(use_last_checkpoint(Store(url, key), fetch), root)


def _folder_for(checkpoint: RemoteCheckpoint, root: Path) -> Path:
    """Each source has a folder of its own, so that a reference which an earlier job fetched is not taken for its."""
    parent, name = posixpath.split(str(checkpoint).rstrip("/"))
    return root / f"{derive_seed(parent) % 16**8:08x}" / name


def peek_remote(url: str, key: str) -> Checkpoint | None:
    """As `peek_checkpoint`, and its folder does not exist. None also if the store gives no answer soon."""
    store = Store(url, key)
    look = in_background(lambda: first_usable(store, names_of_checkpoints(store), lambda _: None, []))
    with contextlib.suppress(MegatronPPError):
        if wait([look], SECONDS_FOR_A_LOOK).done and (found := look.result()):
            return Checkpoint(Path(str(found)), found.manifest)
    store.close()
    return None


class DownloadCleaner(Callback):
    """Once the run has a checkpoint of its own, it needs no copy of its parent's."""

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        shutil.rmtree(run.output_dir / _DOWNLOADS_FOLDER, ignore_errors=True)
