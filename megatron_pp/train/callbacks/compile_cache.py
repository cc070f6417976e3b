"""Keeps a run's torch.compile cache for its later jobs, which may run on nodes whose own cache is cold."""

import logging
import shutil
from pathlib import Path

import torch

from megatron_pp.distributed.process import current_place
from megatron_pp.storage.files import hidden_temporary_path, user_cache_dir
from megatron_pp.train.callbacks.base import Callback, Run
from megatron_pp.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_MAX_FILES = 64


class CompileCache(Callback):
    """Saves a run's compiled graphs as they appear, and loads them when a later job starts.

    The files are executable code, so they are kept in the user's cache, and not in a run's folder, which may be shared.
    """

    def __init__(self, run_folder: Path) -> None:
        self._folder = user_cache_dir() / "graphs" / f"{derive_seed(str(run_folder.resolve())):x}"
        self._graphs = 0

    def on_start(self, run: Run) -> None:
        """Fills each node's cache, on one rank of that node.

        It loads the graphs of all pipeline stages, since a stage may be on another node than before.
        """
        with run.model.mesh.sync_errors():  # the others wait here for it
            if current_place().local_rank == 0:
                self._load()

    def _load(self) -> None:
        try:
            files = sorted(self._folder.glob(f"{torch.__version__}-*"), key=lambda file: -file.stat().st_mtime)
            for file in files[:_MAX_FILES]:
                torch.compiler.load_cache_artifacts(file.read_bytes())
        except Exception as error:  # whatever is wrong with a cache, compiling again mends it
            logger.warning("cannot use the compiled graphs in %s (%r), so they are compiled again", self._folder, error)

    def on_step(self, run: Run) -> None:
        """Saves the graphs, on one rank of each pipeline stage, whenever there are new ones."""
        mesh = run.model.mesh
        graphs = run.model.compiled_graphs
        has_new_graphs = graphs > self._graphs
        self._graphs = graphs
        if has_new_graphs and mesh.stage.rank == 0 and (saved := torch.compiler.save_cache_artifacts()):
            exp = run.experiment
            shapes = derive_seed(repr(exp.model_cfg), exp.trainer_cfg.micro_batch_size, mesh.world_size)
            file = self._folder / f"{torch.__version__}-{shapes:x}-{mesh.pp_rank}"
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                hidden_temporary_path(file).write_bytes(saved[0])
                hidden_temporary_path(file).replace(file)
            except OSError as error:
                logger.warning("cannot keep the compiled graphs in %s (%s)", self._folder, error.strerror)

    def on_end(self, run: Run) -> None:
        """Deletes the saved graphs once the run has finished."""
        if run.rank == 0 and run.step == run.experiment.trainer_cfg.train_iters:
            shutil.rmtree(self._folder, ignore_errors=True)
