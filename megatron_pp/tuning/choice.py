"""The race: all ranks try the same kernels at the same time, and take the fastest that is right on every one."""

import functools
import importlib.metadata
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron_pp import torch_internals
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.files import user_cache_dir
from megatron_pp.kernels.device import device_name, release_cached_memory
from megatron_pp.kernels.host_memory import host_of
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.race import OUT_OF_MEMORY, try_kernel
from megatron_pp.kernels.table import TABLE, Tier
from megatron_pp.seeds import derive_seed
from megatron_pp.tuning.pins import Pin, operations_of, pins_of
from megatron_pp.tuning.record import Record, RecordFile

logger = logging.getLogger(__name__)

KERNELS_FOLDER = "kernels"
LIBRARIES = ("triton", "flash_attn_3", "flash-attn-4", "fla-core", "transformer_engine", "apex")

_MOST_UNFINISHED = 2  # one start may have been ended by a preemption


class Choice(NamedTuple):
    """Both by operation."""

    names: dict[str, str]
    kernels: dict[str, Any]


def choose_kernels(
    cfg: MegatronPPModelConfig, optim_cfg: OptimConfig | None, problem: Problem, mesh: Mesh, run_folder: Path | None
) -> Choice:
    """Every rank calls it. The record is kept in the run's folder, or without one in the user's cache."""
    with mesh.failing_together():
        pins = pins_of(cfg, optim_cfg)
        operations = operations_of(cfg, problem.shapes, pins, trains=optim_cfg is not None)
    if optim_cfg and optim_cfg.optimizer:
        operations.remove("update")  # the plug-in brings its own
    folder = (run_folder or user_cache_dir()) / KERNELS_FOLDER
    on_host = ["update"] * ("update" in operations and cfg.offloads("optimizer"))
    on_device = [operation for operation in operations if operation not in on_host]
    race = _Race(problem, mesh, on_device, pins, folder)
    names = {operation: race.winner(operation) for operation in on_device}
    for operation in on_host:
        of_the_host = problem._replace(device=host_of(problem.device))
        names[operation] = _Race(of_the_host, mesh, on_host, pins, folder).winner(operation)
    if names.get("fp8_grouped") == "bf16" and "fp8_grouped" not in pins and mesh.rank == 0:
        logger.warning(
            "routed experts stay in bf16, since their FP8 kernel cannot be used: %s; "
            "set model_cfg.kernels.fp8_grouped=bf16 to accept that",
            race.reasons["fp8_grouped=torch"],
        )
    logger.info("kernels: %s%s", ", ".join(f"{operation}={name}" for operation, name in names.items()), race.account())
    return Choice(names, {operation: TABLE[operation].kernels[name].make(problem) for operation, name in names.items()})


def library_versions() -> dict[str, str]:
    """Of the optional kernel libraries that are installed."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in LIBRARIES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


class _Race:
    def __init__(self, problem: Problem, mesh: Mesh, operations: list[str], pins: dict[str, Pin], folder: Path) -> None:
        self._problem, self._mesh, self._pins, self._folder = problem, mesh, pins, folder
        self._tried = self._remembered = 0
        self.reasons: dict[str, str] = {}
        """Why a kernel, named as `operation=kernel`, is out."""
        entered = [(operation, name) for operation in operations for tier in self._tiers(operation) for name in tier]
        own = [TABLE[operation].kernels[name].why_not(problem) for operation, name in entered]
        flags = mesh.highest(*(flag for reason in own for flag in (reason is not None, reason is None)))
        for (operation, name), reason, some_cannot, some_can in zip(entered, own, flags[::2], flags[1::2], strict=True):
            if some_cannot and some_can and (complaint := mesh.first_of(reason)):
                self._drop(operation, name, f"on rank {complaint.rank}, {complaint.value}")
            elif reason:
                self.reasons[f"{operation}={name}"] = reason

    def winner(self, operation: str) -> str:
        for tier in self._tiers(operation):
            able = [name for name in tier if f"{operation}={name}" not in self.reasons]
            if able and self._goes_untried(operation, able):
                return able[0]
            seconds = {name: taken for name in able if (taken := self._seconds(operation, name)) is not None}
            if seconds:
                return min(seconds, key=seconds.__getitem__)
        raise self._refusal(operation)

    def account(self) -> str:
        if self._tried:
            return f"; checked and timed in {self._file.path}"
        return f"; as checked and timed before in {self._file.path}" if self._remembered else ""

    def _tiers(self, operation: str) -> list[list[str]]:
        if pin := self._pins.get(operation):
            return [[pin.kernel]]
        kernels, device = TABLE[operation].kernels, self._problem.device
        tiers = Tier.PREFERRED, Tier.CONTENDER, Tier.FALLBACK
        return [[name for name, kernel in kernels.items() if kernel.tier_on(device) is tier] for tier in tiers]

    def _goes_untried(self, operation: str, able: list[str]) -> bool:
        """The meta device has no values, and the test suite proves a CPU's one contender."""
        kind = self._problem.device.type
        return kind == "meta" or (kind == "cpu" and len(able) == 1 and operation not in self._pins)

    def _seconds(self, operation: str, name: str) -> float | None:
        """On the slowest rank. None if the kernel is dropped."""
        record, key, is_pinned = self._record, f"{operation}={name}", operation in self._pins
        # Memory may have been short for other reasons, so that fault is not held against a kernel.
        stays_out = not is_pinned and not record.faults.get(key, OUT_OF_MEMORY).endswith(OUT_OF_MEMORY)
        if key in record.seconds or stays_out:
            self._remembered += 1
        elif record.unfinished.get(key, 0) >= _MOST_UNFINISHED and not is_pinned:
            record.faults[key] = f"{_MOST_UNFINISHED} starts ended while it was being tried"
            self._save()
        else:
            self._try(operation, name)
        if key in record.faults:
            self._drop(operation, name, record.faults[key], f"; delete {self._file.path} to try it again")
        return record.seconds.get(key)

    def _try(self, operation: str, name: str) -> None:
        record, key = self._record, f"{operation}={name}"
        record.unfinished[key] = record.unfinished.get(key, 0) + 1  # written first, as a crash leaves no other trace
        self._save()
        self._mesh.highest(0)  # nobody starts before that is on disk
        outcome = try_kernel(operation, name, self._problem)
        release_cached_memory(self._problem.device)
        record.faults.pop(key, None)
        if complaint := self._mesh.first_of(outcome.fault):
            record.faults[key] = f"on rank {complaint.rank}, " * (not complaint.from_all) + complaint.value
        else:
            (record.seconds[key],) = self._mesh.highest(outcome.seconds)
        del record.unfinished[key]
        self._save()
        self._tried += 1

    def _drop(self, operation: str, name: str, reason: str, advice: str = "") -> None:
        self.reasons[f"{operation}={name}"] = reason
        if self._mesh.rank == 0 and operation not in self._pins:
            logger.warning("the %s kernel %s is dropped on all ranks: %s%s", operation, name, reason, advice)

    def _refusal(self, operation: str) -> ConfigError:
        if pin := self._pins.get(operation):
            reason = self.reasons[f"{operation}={pin.kernel}"]
            error = ConfigError(f"{pin.key}={pin.kernel} cannot be honoured: {reason}; or leave {pin.key} unset")
        else:
            names = (name for tier in self._tiers(operation) for name in tier)
            reasons = ". ".join(f"{name}: {self.reasons[f'{operation}={name}']}" for name in names)
            if operation == "fp8_linear":
                error = ConfigError(
                    f"model_cfg.fp8=true has no kernel here; use a GPU with FP8, or unset it. {reasons}"
                )
            else:
                error = ConfigError(f"no {operation} kernel works here; run `megatron-pp doctor`. {reasons}")
        error.on_every_rank = True
        return error

    @functools.cached_property
    def _file(self) -> RecordFile:
        """Named after all that could change the outcome, on any rank."""
        software = torch.__version__, sorted(library_versions().items()), torch_internals.kernels_digest()
        own = derive_seed(repr((device_name(self._problem.device), software, self._problem.shapes))) % 2**48
        return RecordFile(self._folder / f"{derive_seed(repr(self._mesh.highest(own, -own))) % 2**48:012x}.json")

    @functools.cached_property
    def _record(self) -> Record:
        file = self._file
        return self._mesh.from_first(file.read() if self._mesh.rank == 0 else Record())

    def _save(self) -> None:
        if self._mesh.rank == 0:
            self._file.write(self._record)
