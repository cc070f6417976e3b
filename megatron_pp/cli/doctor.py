"""Runs `megatron-pp doctor`, which runs the health checks on every rank and prints their findings."""

import argparse
import logging
import time
from collections import Counter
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
from megatron_pp.utils.text import counted, first_few

_COLLECTIVE_TIMEOUT = timedelta(minutes=10)
_RANK_CHECKS = {
    "versions": machine.versions,
    "compiler": machine.compiler,
    "devices": machine.devices,
    "kernels": training.kernels,
    "steps": training.steps,
}
_JOB_CHECKS = {"versions": cluster.same_software, "speed": cluster.speeds, "links": cluster.links}
_PROBLEMS = "warning", "FAILED"


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    owns_process_group = not dist.is_initialized()
    logging.getLogger("megatron_pp").setLevel(logging.ERROR)  # the findings say what the models would log
    mesh = Mesh(ParallelConfig(), timeout=_COLLECTIVE_TIMEOUT)
    tune_process(mesh.device, threads=None)
    counts: Counter[str] = Counter()
    for name, finding in _findings(mesh):
        counts[finding.status] += 1
        if mesh.rank == 0:
            print(f"{finding.status:8}{name:10}{finding.text}", flush=True)
    warnings, failures = counts["warning"], counts["FAILED"]
    summary = f"{failures} failed, {counted(warnings, 'warning')}, in {time.monotonic() - started:.0f} s"
    if owns_process_group and dist.is_initialized():
        mesh.all_reduce_max(0)  # a barrier
        dist.destroy_process_group()
    if failures or (warnings and args.strict):
        raise ConfigError(
            f"not ready to train: {summary}", advice="each line that is not ok says what to do", on_every_rank=True
        )
    if mesh.rank == 0:
        print(f"ready to train: {summary}")


def _findings(mesh: Mesh) -> Iterator[tuple[str, Finding]]:
    """Runs the checks, and yields each finding with the name of its check. All ranks get the same findings."""
    me = Member.me(mesh.rank)
    try:
        for name, check in _RANK_CHECKS.items():
            findings_of_ranks = mesh.gather((me, list(_with_errors_as_findings(check, mesh.device))))
            yield from ((name, finding) for finding in _merged(findings_of_ranks))
        for name, job_check in _JOB_CHECKS.items():
            yield from ((name, finding) for finding in job_check(mesh))
    except RuntimeError as error:  # the process group or the GPU is lost, so no other check can follow
        raise MegatronPPError(
            f"the {name} check broke on {me}: {_cause(error)}",
            advice="look in the other ranks' logs and in dmesg, and run again with NCCL_DEBUG=WARN",
        ) from error


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _with_errors_as_findings(
    check: Callable[[torch.device], Iterable[Finding]], device: torch.device
) -> Iterator[Finding]:
    """Runs `check`, and yields an exception as a failure, so that the later checks still run."""
    try:
        yield from check(device)
    except MegatronPPError as error:
        yield Finding("FAILED", str(error))
    except Exception as error:  # compilers and drivers raise anything
        advice = "check that torch, the driver and the compiler suit each other, or try model_cfg.compile=None"
        yield Finding("FAILED", f"{_cause(error)}; {advice}")


def _merged(findings_of_ranks: list[tuple[Member, list[Finding]]]) -> Iterator[Finding]:
    """Yields rank 0's good findings, and then each problem once. A problem that not all ranks have says where it is."""
    _, findings_of_rank_0 = findings_of_ranks[0]
    yield from (finding for finding in findings_of_rank_0 if finding.status not in _PROBLEMS)
    affected_ranks: dict[Finding, list[Member]] = {}
    for member, findings in findings_of_ranks:
        for finding in findings:
            if finding.status in _PROBLEMS:
                affected_ranks.setdefault(finding, []).append(member)
    for finding, members in affected_ranks.items():
        if len(members) >= len(findings_of_ranks):
            yield finding
        else:
            yield finding._replace(text=f"on {first_few(list(map(str, members)), 1)}: {finding.text}")
