"""Runs `megatron-pp doctor`: runs the checks on every rank, and prints their findings."""

import argparse
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.doctor import cluster, machine, training
from megatron_pp.doctor.finding import Finding
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.fault_tolerance.watchdog.abort_reasons import Member

_PATIENCE = timedelta(minutes=10)
_OF_EACH_RANK = {
    "versions": machine.versions,
    "compiler": machine.compiler,
    "cards": machine.cards,
    "kernels": training.kernels,
    "steps": training.steps,
}
_OF_THE_JOB = {"versions": cluster.same_software, "speed": cluster.speeds, "links": cluster.links}
_PROBLEMS = "warning", "FAILED"


def run(args: argparse.Namespace) -> None:
    started, owns_process_group = time.monotonic(), not dist.is_initialized()
    logging.getLogger("megatron_pp").setLevel(logging.ERROR)  # the findings say what the models would log
    mesh = Mesh(ParallelConfig(), timeout=_PATIENCE)
    tune_process(mesh.device, threads=None)
    counts = dict.fromkeys(_PROBLEMS, 0)
    for name, (status, text) in _findings(mesh):
        counts[status] = counts.get(status, 0) + 1
        if mesh.rank == 0:
            print(f"{status:8}{name:10}{text}", flush=True)
    warnings, failures = (counts[status] for status in _PROBLEMS)
    summary = f"{failures} failed, {warnings} warning{'s' * (warnings != 1)}, in {time.monotonic() - started:.0f} s"
    if owns_process_group and dist.is_initialized():
        mesh.all_reduce_max(0)
        dist.destroy_process_group()
    if failures or (warnings and args.strict):
        raise ConfigError(
            f"not ready to train: {summary}", advice="each line that is not ok says what to do", on_every_rank=True
        )
    if mesh.rank == 0:
        print(f"ready to train: {summary}")


def _findings(mesh: Mesh) -> Iterator[tuple[str, Finding]]:
    """The same on every rank."""
    me = Member.me(mesh.rank)
    try:
        for name, check in _OF_EACH_RANK.items():
            everyones = mesh.gather((me, list(_guarded(check, mesh.device))))
            yield from ((name, finding) for finding in _merged(everyones))
        for name, job_check in _OF_THE_JOB.items():
            yield from ((name, finding) for finding in job_check(mesh))
    except RuntimeError as error:  # the ranks can no longer talk, or the card is lost, so no other check can follow
        raise MegatronPPError(
            f"the {name} check broke on {me}: {_cause(error)}",
            advice="look in the other ranks' logs and in dmesg, and run again with NCCL_DEBUG=WARN",
        ) from error


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _guarded(check: Callable[[torch.device], Iterable[Finding]], device: torch.device) -> Iterator[Finding]:
    """One failure does not hide the checks after it."""
    try:
        yield from check(device)
    except MegatronPPError as error:
        yield Finding("FAILED", str(error))
    except Exception as error:  # compilers and drivers raise anything
        advice = "check that torch, the driver and the compiler suit each other, or try model_cfg.compile=None"
        yield Finding("FAILED", f"{_cause(error)}; {advice}")


def _merged(everyones: list[tuple[Member, list[Finding]]]) -> Iterator[Finding]:
    """What is well on rank 0, then each problem once, with the ranks that have it unless all do."""
    yield from (finding for finding in everyones[0][1] if finding.status not in _PROBLEMS)
    sufferers: dict[Finding, list[Member]] = {}
    for member, findings in everyones:
        for finding in (finding for finding in findings if finding.status in _PROBLEMS):
            sufferers.setdefault(finding, []).append(member)
    for finding, (first, *others) in sufferers.items():
        where = f"on {first}{f' and {len(others)} more' * bool(others)}: " * (1 + len(others) < len(everyones))
        yield finding._replace(text=where + finding.text)
