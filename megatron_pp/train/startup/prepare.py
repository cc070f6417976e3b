"""Resolves the experiment that a command requests into the one that its job runs, with its folder and every value."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from megatron_pp.autotune.pins import pins_of
from megatron_pp.checkpoint.inheritance import router_balancing, trained_length
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.model import PRETRAINED_KEY, MegatronPPModelConfig
from megatron_pp.config.schema.keys import checked
from megatron_pp.distributed.long_work import run_long_on_rank_0
from megatron_pp.distributed.mesh import FlatMesh, Mesh
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.starting_weights import follow_parent
from megatron_pp.fault_tolerance.watchdog.watchdog import collective_timeout
from megatron_pp.optim.lr_schedule import schedule_of
from megatron_pp.train.startup.default_folder import default_folder
from megatron_pp.train.startup.run_data import RunData
from megatron_pp.train.startup.same_weights import require_same_weights
from megatron_pp.train.startup.start import Start
from megatron_pp.train.startup.starting_points import Findings, StartingPoints
from megatron_pp.train.state.identity import BRANCH_KEY, INIT_KEY, Identity, RequestedExperiment, saved_identity
from megatron_pp.train.state.recorded_settings import (
    changes_at_a_resume,
    follow_weights_again,
    keep_recorded,
    keep_what_files_replaced,
    user_keys,
)
from megatron_pp.train.state.resume import saved_loader_state
from megatron_pp.utils.text import first_few
from megatron_pp.utils.urls import is_url

logger = logging.getLogger(__name__)


def resolved_for_run(requested: RequestedExperiment, found: Findings, world_size: int) -> Experiment:
    """Returns the resolved experiment, whose unset keys have the values of the checkpoint that the job starts from.

    So a resume needs neither the files of `pretrained` and `lora.adapter`, nor the run that it began from.
    """
    exp = checked(Experiment, requested.exp)
    checkpoint = found.checkpoint
    saved = checkpoint.manifest.saved_model_cfg() if checkpoint else None
    is_continued = found.kind != "new"
    is_resumed = found.kind == "resume"
    if checkpoint and is_continued and (identity := saved_identity(checkpoint)):
        stored = checkpoint.manifest.extra["experiment"]
        keep_recorded(exp, stored, identity)
        if is_resumed:  # a new branch follows its parent, below
            follow_weights_again(exp, stored, identity)
        began_from = identity.inputs.get(PRETRAINED_KEY)
        if saved and began_from and began_from.name == exp.model_cfg.pretrained:
            saved.pretrained = began_from.name  # a later job may have named a copy
        if is_resumed and keep_what_files_replaced(exp, stored, identity) and current_place().rank == 0:
            logger.warning(
                "this run began without the recipe's rope_scaling, and keeps its base's; "
                "to apply it, choose a new output_dir"
            )
    if checkpoint and not is_resumed:
        _follow_parent(exp.model_cfg, checkpoint)
    with naming_a_missing_parent(found):
        exp = exp.resolved(world_size, saved if is_continued else None)
    # These calls only validate: they find a misspelt kernel or a faulty learning-rate schedule before any rank starts.
    pins_of(exp.model_cfg, exp.optim_cfg)
    lr_of_step = schedule_of(exp.scheduled_optim_cfg())
    lr_of_step(max(1, exp.batch_schedule().end))
    return exp


@contextlib.contextmanager
def naming_a_missing_parent(found: Findings) -> Iterator[None]:
    """Adds a remark to a ConfigError, if `branch_from` or `init_from` holds no checkpoint.

    Without that checkpoint the model has the default sizes, which may be all that is wrong with its layout or adapters.
    """
    try:
        yield
    except ConfigError as error:
        if parent := found.missing_parent:
            error.add_remark(f"{parent} holds no checkpoint, so the keys that would follow it have our defaults")
        raise


def _follow_parent(cfg: MegatronPPModelConfig, parent: Checkpoint) -> None:
    """Fills the model's unset keys from the checkpoint of `branch_from` or `init_from`."""
    saved = parent.manifest.saved_model_cfg()
    saved.moe = saved.moe and replace(saved.moe, **router_balancing(parent))  # type: ignore[arg-type]
    follow_parent(cfg, saved, trained_length(parent))


def prepare_run(requested: RequestedExperiment, world_size: int) -> tuple[Experiment, StartingPoints]:
    """Returns the resolved experiment, with its `output_dir`, and the places to start from. Every rank calls it."""
    cfg = requested.exp.trainer_cfg
    named_folder = cfg.output_dir
    reads_stores = any(is_url(requested.names.get(key, "")) for key in (BRANCH_KEY, INIT_KEY))
    # If the search has to read the data or an object store, rank 0 does it for all. Otherwise each rank searches by
    # itself, so that errors are raised before the ranks have connected.
    rank_0_searches = world_size > 1 and (
        named_folder is None or reads_stores or requested.exp.checkpoint_cfg.mirror is not None
    )
    mesh = FlatMesh(collective_timeout(cfg)) if rank_0_searches else Mesh.alone()
    folder = requested.output_dir or run_long_on_rank_0(mesh, lambda: default_folder(requested))
    points = StartingPoints(requested.exp, folder, "start", requested)
    try:
        exp = resolved_for_run(requested, run_long_on_rank_0(mesh, points.peek), world_size)
    except MegatronPPError as error:
        error.on_every_rank = True  # all ranks read the same recipe and arguments
        raise
    exp.trainer_cfg.output_dir = named_folder or str(folder)
    return exp, points


def identity_of_job(requested: RequestedExperiment, start: Start, mesh: Mesh) -> Identity:
    """Returns the identity that the job's checkpoints record. Raises if the job would ignore its starting weights.

    Every rank calls it. Only rank 0 writes manifests, so the others get an empty identity.
    """

    def build_identity() -> Identity:
        require_same_weights(requested, start)
        earlier = saved_identity(start.continued) if start.continued else None
        stored = start.continued.manifest.extra.get("experiment") if start.continued else None
        identity = requested.identity_at(start.checkpoint, start.kind)
        return msgspec.structs.replace(identity, user_keys=user_keys(requested.exp, stored, earlier))

    return mesh.run_on_rank_0(build_identity) or Identity({}, {})


def report_nothing_left(requested: RequestedExperiment, exp: Experiment, start: Start, data: RunData) -> None:
    """Logs that the run has no steps left. Raises ConfigError instead if its settings or data have changed.

    Otherwise the caller would get the run's model as if it had been trained with the change.
    """
    cfg = exp.trainer_cfg
    checkpoint = start.checkpoint
    assert checkpoint is not None
    is_finished = start.step >= cfg.train_iters
    length_key = "train_tokens" if cfg.train_tokens else "train_iters"
    limit = length_key if is_finished else "exit_at_iter"
    identity = saved_identity(checkpoint)
    loader_state = saved_loader_state(checkpoint)
    changes = changes_at_a_resume(requested.exp, checkpoint.manifest.extra["experiment"], identity) if identity else []
    if (
        is_finished
        and loader_state
        and loader_state.sources
        and not data.loader_state.sources.keys() <= loader_state.sources.keys()
    ):
        changes.append("data")
    if changes:
        raise ConfigError(
            f"{cfg.output_dir} holds a run that has reached step {start.step} with other "
            f"{first_few(changes)}, and no step is left for the change",
            advice=f"choose a new trainer_cfg.output_dir, or raise trainer_cfg.{limit} to go on with that run",
            on_every_rank=True,
        )
    logger.info("nothing is left to train; to go on, raise trainer_cfg.%s with output_dir=%s", limit, cfg.output_dir)
