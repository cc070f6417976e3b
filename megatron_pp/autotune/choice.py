"""Chooses a model's kernels at start-up, and says in the log what was chosen and what a missing library costs."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_pp.autotune import measure
from megatron_pp.autotune.autotuner import Autotuner
from megatron_pp.autotune.fp8_widths import require_fp8_widths
from megatron_pp.autotune.pins import Pin, operations_of, pins_of
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.libraries import Library, install_command, library_versions
from megatron_pp.autotune.table.rows import Fixable
from megatron_pp.autotune.tasks import Task, find_tasks
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.device.accelerator import HOST, device_name
from megatron_pp.device.host_memory import host_of
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.selection import Candidate, Winner, Winners
from megatron_pp.outline import Outline
from megatron_pp.storage.files import user_cache_dir
from megatron_pp.utils import torch_internals
from megatron_pp.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

KERNELS_FOLDER = "kernels"

_EXPERT_OPERATIONS = "grouped", "grouped_weight_gradient"


class Choice(NamedTuple):
    """The kernels that were chosen, and their names, by operation.

    Where several kernels won different shapes or directions of an operation, their names are joined by a plus.
    """

    names: dict[str, str]
    kernels: dict[str, Winners]


def choose_kernels(
    cfg: MegatronPPModelConfig, optim_cfg: OptimConfig | None, problem: Problem, mesh: Mesh, run_folder: Path | None
) -> Choice:
    """Chooses a kernel for each operation of the model. Every rank must call it.

    The autotuning record is kept in the run's folder, or without one in the user's cache.
    """
    trains = optim_cfg is not None
    with mesh.sync_errors():
        pins = pins_of(cfg, optim_cfg)
        operations = operations_of(cfg, problem.shapes, pins, trains)
    if optim_cfg and optim_cfg.optimizer:
        operations.remove("update")  # the plug-in brings its own
    on_host = [operation for operation in operations if operation == "update" and cfg.offloads("optimizer")]
    tasks = find_tasks([each for each in operations if each not in on_host], problem, pins, trains, mesh)
    if on_host:
        tasks += find_tasks(on_host, problem._replace(device=host_of(problem.device)), pins, trains, mesh)
    if measure.timer_for(problem.device):  # another kind of GPU may list other settings
        for task, tiers in zip(tasks, mesh.broadcast_object([task.tiers for task in tasks]), strict=True):
            task.tiers = tiers
    if mesh.rank == 0 and (advice := advice_on_libraries(tasks)):
        logger.warning("%s", advice)

    seconds = cfg.kernels.tuning_seconds
    folder = (run_folder or user_cache_dir()) / KERNELS_FOLDER
    tuner = Autotuner(mesh, lambda: folder / _record_name(problem, pins, seconds, mesh), seconds)
    winners = tuner.winners(_without_unused_bf16(tasks, tuner, mesh, trains))
    names, kernels = {}, {}
    for operation in dict.fromkeys(task.operation for task in winners):
        own = {task: candidate for task, candidate in winners.items() if task.operation == operation}
        names[operation] = "+".join(dict.fromkeys(candidate.name for candidate in own.values()))
        kernels[operation] = Winners(
            Winner(task.problem, candidate, TABLE[operation].make(candidate, task.problem))
            for task, candidate in own.items()
        )
    logger.info("kernels: %s%s", ", ".join(f"{operation}={name}" for operation, name in names.items()), tuner.summary())
    _log_winners(winners)
    return Choice(names, kernels)


def require_sound_kernel_settings(cfg: MegatronPPModelConfig, optim_cfg: OptimConfig, outline: Outline) -> None:
    """Raises ConfigError for pins and FP8 widths that no GPU supports. Dry runs, plans and batch scripts call it."""
    require_fp8_widths(cfg, outline.distinct_layers)
    if pins := pins_of(cfg, optim_cfg):
        shapes = shapes_of(replace(cfg, vocab_size=cfg.vocab_size or 1), None, Mesh.alone(HOST), outline)
        operations_of(cfg, shapes, pins, trains=True)


def advice_on_libraries(tasks: Iterable[Task]) -> str | None:
    """Returns advice that names the missing libraries that could run these tasks, and how to install them.

    It first names any faster kernel that is left out for another reason that the user can fix. It returns None if there
    is nothing to advise.
    """
    wanted: dict[Library, dict[str, None]] = {}
    advice: dict[str, None] = {}
    for task in tasks:
        for name, reason in task.reasons.items():
            if isinstance(reason, Fixable) and not task.pin:
                advice[f"the faster kernel {name} is left out for {task.operation}, as {reason}"] = None
        for kernel in (TABLE[task.operation].kernels[name] for name in task.kernel_tiers[0]):
            is_useful = task.problem.device.type == "cuda" and not task.pin
            if is_useful and kernel.library and kernel.library.versions and kernel.lacks_only_its_library(task.problem):
                wanted.setdefault(kernel.library, {})[task.operation] = None
    if wanted:
        missing = " and ".join(f"{library.package} (for {', '.join(uses)})" for library, uses in wanted.items())
        advice[f"this GPU has faster kernels in {missing}; install with: {install_command(wanted)}"] = None
    return ". Also, ".join(advice) or None


def _without_unused_bf16(tasks: list[Task], tuner: Autotuner, mesh: Mesh, trains: bool) -> list[Task]:
    """Drops the bf16 tasks of the experts that run in FP8, and warns about the experts that cannot run in FP8."""
    in_fp8 = set()
    for task in (each for each in tasks if each.operation == "fp8_grouped"):
        if tuner.first_correct(task).name != "bf16":
            in_fp8.add(task.problem.shape)
        elif not task.pin and mesh.rank == 0 and task.problem.shape == task.problem.shapes.expert_linears[0]:
            logger.warning(
                "routed experts stay in bf16, since their FP8 kernel cannot be used: %s; "
                "set model_cfg.kernels.fp8_grouped=bf16 to accept that",
                next(iter(task.reasons.values()), "it failed its correctness check"),
            )
    unused = [task for task in tasks if task.operation in _EXPERT_OPERATIONS and task.problem.shape[:2] in in_fp8]
    used = [task for task in tasks if task not in unused]
    if not trains:  # a frozen model may have the pins of a run that it only reads
        return used
    for task in unused:
        if task.pin and not any(each.operation == task.operation for each in used):
            raise ConfigError(
                f"{task.pin.key}={task.pin.kernel} would have no effect, as the experts multiply in FP8",
                advice="set it to auto, or set model_cfg.kernels.fp8_grouped=bf16",
                on_every_rank=True,
            )
    return used


def _log_winners(winners: dict[Task, Candidate]) -> None:
    """Logs the winner of each task that had several candidates to time."""
    for task, candidate in winners.items():
        if len(task.tiers[0]) > 1 and measure.timer_for(task.problem.device):
            logger.info("  %s: %s", task, candidate)


def _record_name(problem: Problem, pins: dict[str, Pin], seconds: float, mesh: Mesh) -> str:
    """Returns the record's file name, a hash of all that could change the outcome on any rank.

    The number of ranks is not part of it.
    """
    software = torch.__version__, sorted(library_versions().items()), torch_internals.kernels_digest(), _table_digest()
    own = derive_seed(repr((device_name(problem.device), software, problem.shapes, pins, float(seconds)))) % 2**48
    bounds = [int(bound) for bound in mesh.all_reduce_max(own, -own)]  # the highest and, negated, the lowest
    return f"{derive_seed(repr(bounds)) % 2**48:012x}.json"


def _table_digest() -> str:
    """Returns a digest of the source of the kernel table and of its correctness checks.

    A recorded winner is not checked again, so a release that changes a row or a check must not find the old record.
    """
    package = Path(__file__).parent
    sources = [*sorted((package / "table").glob("*.py")), package / "measure.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
