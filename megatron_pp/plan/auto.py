"""Implements `parallel.auto`, which picks the fastest parallel layout that fits on a job's ranks.

One process plans, in this order:

- `auto_candidates` lists the layouts that keep the user's pins, on all of the ranks or on fewer.
- `search` estimates them, and returns the fastest that fit in memory. Ranks are left idle only if that is clearly
  faster, or if no layout on all of them works.
- The choice goes into the run's layout.json (`auto_record`), under a digest of the planner's inputs. A later start with
  the same inputs reuses it.

The estimate can be wrong. If a chosen layout runs out of memory (OOM), that is recorded too, and the next start must
plan for less memory than the failed layout was estimated to need. After `MOST_FAILURES` of these, the planner gives up.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.auto import as_words, settings_of, with_settings
from megatron_pp.device.accelerator import select_device
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.model import outline_of
from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory
from megatron_pp.plan.auto_candidates import Candidates
from megatron_pp.plan.auto_record import FORMAT_VERSION, RECORD_FILE, Choice, OutOfMemory, Record, read_record
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.hardware_lookup import nominal_hardware
from megatron_pp.plan.report import settings_in_words
from megatron_pp.plan.search import Candidate, fastest_that_fit
from megatron_pp.plan.vocabulary import vocabulary_without_data, with_vocabulary
from megatron_pp.plan.weights import inventory_of
from megatron_pp.utils.garbage_collection import collector_paused
from megatron_pp.utils.seeds import derive_seed

MOST_FAILURES = 5
_WORTH_IDLING = 0.95
"""Ranks stay idle only if a step then takes under this share of its time. A smaller gain is within the error."""
_SHARES_AFTER_OOM = (0.8, 0.9, 0.99)
"""After an OOM, these shares of the failed layout's memory are tried in turn, until some layout fits."""


class Cluster(NamedTuple):
    """A cluster is the ranks that a job has, and their hardware."""

    ranks: int
    hardware: Hardware
    may_idle: bool = True
    """Whether a layout may leave some of the ranks idle."""

    @property
    def kind(self) -> str:
        """The device's name, with its memory if it is a GPU."""
        if self.hardware.is_cpu:
            return self.hardware.name
        return f"{self.hardware.name} with {self.hardware.memory / GB:.0f} GB"


class Plan(NamedTuple):
    """A plan is the planner's choice for one job, with what the job needs to record and to log it."""

    choice: Choice
    cluster: Cluster
    record: Record
    """The content of layout.json, with this choice in it."""
    most_memory: float
    """The bytes of tensors that a rank may hold, given any earlier OOMs."""
    lines: list[str]
    """The lines that explain the choice in the log."""


def plan_job(exp: Experiment, batch_schedule: BatchSchedule, cluster: Cluster, run: Path | None) -> Plan:
    """Returns the plan for a job, or raises ConfigError if no layout fits.

    `exp` is resolved and has its vocabulary size. `run` is the folder with the record of earlier starts.
    """
    record = read_record(run) if run else Record(FORMAT_VERSION)
    failures = [failure for failure in record.out_of_memory if failure.hardware == cluster.kind]
    # Plan for the whole run if possible, so that the choice does not depend on where a job starts or stops.
    with contextlib.suppress(ConfigError):
        whole = replace(exp, trainer_cfg=replace(exp.trainer_cfg, exit_at_iter=None))
        return _Planner(whole, whole.batch_schedule(), cluster, record, failures, run).plan()
    this_job = exp.with_changes_at_the_steps_of(batch_schedule)
    return _Planner(this_job, batch_schedule, cluster, record, failures, run).plan()


def require_a_layout(exp: Experiment, batch_schedule: BatchSchedule, ranks: int) -> None:
    """Raises ConfigError if the pins allow no layout on this many ranks, whatever their memory."""
    next(iter(Candidates(exp, batch_schedule, outline_of(exp.model_cfg), ranks, ranks, may_idle=True)))


class _Planner:
    def __init__(
        self,
        exp: Experiment,
        batch_schedule: BatchSchedule,
        cluster: Cluster,
        record: Record,
        failures: list[OutOfMemory],
        run: Path | None,
    ) -> None:
        self._exp = exp
        self._cluster = cluster
        self._record = record
        self._failures = failures
        self._file = Path(run or "", RECORD_FILE)
        self._inventory: Inventory = inventory_of(exp)
        node = cluster.hardware.ranks_per_node
        self._candidates = Candidates(
            exp, batch_schedule, self._inventory.outline, cluster.ranks, node, cluster.may_idle
        )
        self._lengths = sorted({batch_schedule.seq_len_of(step) for step in batch_schedule.first_steps_of_the_job()})

    def plan(self) -> Plan:
        if len(self._failures) >= MOST_FAILURES:
            raise self._oom_error(f"{MOST_FAILURES} layouts have run out of memory, each leaner than the one before")
        for most_memory in self._memory_limits():
            question = self._digest_of_inputs(most_memory)
            earlier = next((choice for choice in self._record.choices if choice.question == question), None)
            with collector_paused():
                choice = earlier or self._choose(question, most_memory)
            if choice:
                lines = self._lines(choice, most_memory, is_earlier=earlier is not None)
                return Plan(choice, self._cluster, self._record.with_choice(choice), most_memory, lines)
        if self._failures:
            raise self._oom_error(f"{self._failures[-1].layout} ran out of memory, and none needs less")
        limit = self._exp.model_cfg.parallel.memory_limit_gb
        room = f"model_cfg.parallel.memory_limit_gb={limit:g}" if limit else f"the memory of {self._cluster.kind}"
        raise self._candidates.error(f"none fits {room}; add ranks or memory, or pin less")

    def _oom_error(self, cause: str) -> ConfigError:
        fix = f"add ranks or memory, or pin less. If something else had taken the memory, delete {self._file}"
        return self._candidates.error(f"{cause}; {fix}")

    def _memory_limits(self) -> list[float]:
        """Returns the limits on a rank's tensors to try, the tightest first."""
        least_failed = min((failure.peak_bytes for failure in self._failures), default=None)
        return [math.inf] if least_failed is None else [share * least_failed for share in _SHARES_AFTER_OOM]

    def _digest_of_inputs(self, most_memory: float) -> str:
        exp = self._exp
        ranks, hardware, may_idle = self._cluster
        run = [
            asdict(exp.model_cfg),
            exp.trainer_cfg.micro_batch_size,
            exp.optim_cfg.name,
            str(exp.optim_cfg.optimizer),
        ]
        batches = [exp.heaviest_batching().size, exp.heaviest_batching().seq_len, self._lengths]
        job = [ranks, may_idle, self._cluster.kind, hardware.ranks_per_node, round(hardware.host_memory / GB)]
        return f"{derive_seed(json.dumps([run, batches, job, most_memory], sort_keys=True)):x}"

    def _choose(self, question: str, most_memory: float) -> Choice | None:
        hardware = self._cluster.hardware._replace(most_tensors=most_memory)
        on_all: list[Candidate] = []
        on_fewer: list[Candidate] = []
        for candidate in self._candidates:
            if candidate.ranks == self._cluster.ranks:
                on_all.append(candidate)
            else:
                on_fewer.append(candidate)

        def fastest(candidates: list[Candidate], count: int, slowest: float = math.inf) -> list[Estimate]:
            return fastest_that_fit(candidates, self._inventory, hardware, count, self._candidates.pins, slowest)

        if using_all := fastest(on_all, 2):
            found = [*fastest(on_fewer, 1, _WORTH_IDLING * using_all[0].speed.step), *using_all]
            why_idle = "a step is faster without"
        else:
            found = fastest(on_fewer, 2)
            why_idle = "no layout on all " + ("fits in memory" if on_all else "keeps the pins and divides the model")
        if not found:
            return None
        best = found[0]
        reasons = list(self._reasons(best, found[1:2], why_idle))
        return Choice(
            question, best.ranks, dict(settings_of(best.exp)), settings_in_words(best), best.peak_memory, reasons
        )

    def _reasons(self, best: Estimate, runners_up: list[Estimate], why_idle: str) -> Iterator[str]:
        ranks = self._cluster.ranks
        batch = self._exp.heaviest_batching().size
        room = _size(min(best.usable_memory, best.layout.limit))
        yield f"the fastest that fits: about {best.speed.step:.3g} s a step, and {_size(best.peak_memory)} of {room}"
        for other in runners_up:
            yield f"next best: {settings_in_words(other)}: about {other.speed.step:.3g} s a step"
        if batch % best.dp:
            yield f"data-parallel ranks take {batch // best.dp + 1} or {batch // best.dp} of a step's {batch} sequences"
        if best.ranks < ranks:
            idle = f"rank {best.ranks} is" if best.ranks == ranks - 1 else f"ranks {best.ranks} to {ranks - 1} are"
            yield f"{idle} idle: {why_idle}"

    def _lines(self, choice: Choice, most_memory: float, is_earlier: bool) -> list[str]:
        pins = self._candidates.pins
        details = list(choice.reasons)
        details.append(f"pinned: {as_words(pins)}" if pins else "nothing is pinned")
        if self._failures:
            details.append(
                f"held to {_size(most_memory)}, since {self._failures[-1].layout} ran out of memory; "
                f"deleting {self._file} lifts that"
            )
        job = f"{self._cluster.ranks} x {self._cluster.kind}"
        if is_earlier:
            job += ", as at an earlier start"
        return [f"auto, for {job}: {choice.layout}", *(f"  {line}" for line in details)]


def estimate_of(exp: Experiment, plan: Plan) -> Estimate:
    """Returns the exact estimate of a plan's layout, with the pipeline partition that training will use."""
    hardware = plan.cluster.hardware._replace(most_tensors=plan.most_memory)
    return Estimate(with_settings(exp, plan.choice.settings), plan.choice.ranks, hardware)


def _size(count: float) -> str:
    return f"{count / GB:.3g} GB" if count >= GB else f"{count / 1e6:.3g} MB"


def dry_run_plan(
    exp: Experiment, batch_schedule: BatchSchedule, checkpoint: Checkpoint | None, ranks: int, run: Path | None
) -> tuple[Plan | None, list[str]]:
    """Returns the plan that `parallel.auto` would make for machines like this one, if any, and the lines to print.

    It serves `--dry-run`, so it reads no data, and may run on a login node with no GPU. The pins must allow `ranks`.
    """
    vocab_size = None
    with contextlib.suppress(DataError):  # the tokenizer may be within reach of the cluster alone
        vocab_size = vocabulary_without_data(exp, checkpoint)
    if vocab_size is None:
        return None, ["auto: the choice depends on the vocabulary; set model_cfg.vocab_size to see it here"]
    place = current_place()
    hardware = nominal_hardware(select_device(0), place.local_size if place.world_size > 1 else ranks)
    try:
        plan = plan_job(with_vocabulary(exp, vocab_size), batch_schedule, Cluster(ranks, hardware), run)
    except ConfigError as error:
        return None, [f"warning: on this machine, {error}. `megatron-pp plan RECIPE --gpus N` plans for other machines"]
    return plan, plan.lines
