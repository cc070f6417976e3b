"""Lists the layouts that `parallel.auto` chooses among: those that keep the pins, on all of a job's ranks or fewer."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from megatron_pp.autotune.fp8_widths import require_fp8_widths
from megatron_pp.config.auto import DEFAULTS, Settings, as_words, pinned_settings, with_settings
from megatron_pp.config.parallel import ParallelConfig, Setting
from megatron_pp.config.schema.keys import divisors
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.parallel_support import require_parallel_support
from megatron_pp.outline import Outline
from megatron_pp.plan.search import (
    MICRO_BATCH_SIZES,
    MOST_PIPELINE_RANKS,
    Candidate,
    most_context_ranks,
    recompute_levels,
    schedules_to_try,
)
from megatron_pp.utils.text import counted

_CHOSEN_LAST: Settings = {name: DEFAULTS[name] for name in DEFAULTS if name in ("zero", "zero_ranks", "offload")}
"""A candidate has the defaults of these settings, since `search` chooses them only once it needs the memory."""


class Candidates:
    """Iterates over the layouts that keep the pins and suit the steps that `batch_schedule` has left.

    `exp` is resolved, so of the planner's settings it holds the pinned ones alone.
    """

    def __init__(
        self,
        exp: Experiment,
        batch_schedule: BatchSchedule,
        outline: Outline,
        ranks: int,
        ranks_per_node: int,
        may_idle: bool,
    ) -> None:
        self.pins = pinned_settings(exp)
        self._exp = exp
        self._batch_schedule = batch_schedule
        self._outline = outline
        self._ranks = ranks
        self._ranks_per_node = ranks_per_node
        self._may_idle = may_idle
        self._batch = exp.heaviest_batching().size
        self._refusals: dict[tuple[int, int], ConfigError | None] = {}

    def __iter__(self) -> Iterator[Candidate]:
        """Yields each candidate, or raises ConfigError if there is none."""
        self._require_possible_pins()
        first_refusal = None
        is_any = False
        for parallel in self._layouts():
            counts = self._rank_counts(parallel)
            if refusal := counts and self._refusal_of(parallel):
                first_refusal = first_refusal or refusal
                continue
            exp = replace(self._exp, model_cfg=replace(self._exp.model_cfg, parallel=parallel))
            levels = self._or_pin("recompute", recompute_levels(self._outline))
            for ranks, recompute in itertools.product(counts, levels):
                for size in self._or_pin("micro_batch_size", self._sizes(parallel.data_parallel_size(ranks))):
                    is_any = True
                    settings: Settings = {**_CHOSEN_LAST, "recompute": recompute, "micro_batch_size": size}
                    yield Candidate(with_settings(exp, settings), ranks)
        if not is_any:
            raise self.error(str(first_refusal) if first_refusal else self._why_none_uses_all())

    def error(self, cause: str) -> ConfigError:
        """Returns the error that says that no layout was found, because of `cause`."""
        kept = f" that keeps {as_words(self.pins)} (model_cfg.parallel.pinned lists what is kept)" if self.pins else ""
        processes = counted(self._ranks, "process", "processes")
        return ConfigError(f"model_cfg.parallel.auto finds no layout for {processes}{kept}: {cause}")

    def _require_possible_pins(self) -> None:
        if (least := self._exp.model_cfg.parallel.smallest_world_size) > self._ranks:
            raise self.error(f"that takes at least {least}; start more, or pin less")
        if self._exp.trainer_cfg.micro_batch_size > (most := self._exp.trainer_cfg.global_batch_size):
            raise self.error(f"trainer_cfg.global_batch_size={most} is less than a micro-batch; lower micro_batch_size")

    def _why_none_uses_all(self) -> str:
        return (
            "that would leave some idle, which cannot be in a process group that the caller made; "
            f"start a multiple of {self._exp.model_cfg.parallel.smallest_world_size}, or let the trainer make the group"
        )

    def _or_pin(self, name: Setting, values: Iterable[Any]) -> list[Any]:
        """Returns the values to try for a setting: its pin if it has one, and otherwise `values`."""
        return [self.pins[name]] if name in self.pins else list(values)

    def _layouts(self) -> Iterator[ParallelConfig]:
        """Yields the layouts, the simplest first. They keep a pinned `zero_ranks`, which bears on the rank count."""
        cfg = self._exp.model_cfg
        ranks = self._ranks
        zero = self.pins.get("zero", 2 if cfg.parallel.zero_ranks else 1)
        within_a_node = range(1, ranks + 1) if ranks <= self._ranks_per_node else divisors(self._ranks_per_node)
        context = [cp for cp in divisors(self._exp.heaviest_batching().seq_len) if cp <= most_context_ranks(self._exp)]
        for pp, tp, cp, ep in itertools.product(
            self._or_pin("pp", range(1, min(cfg.num_layers, MOST_PIPELINE_RANKS, ranks) + 1)),
            self._or_pin("tp", within_a_node),
            self._or_pin("cp", context),
            self._or_pin("ep", divisors(cfg.moe.num_experts) if cfg.moe else [1]),
        ):
            for schedule in self._or_pin("schedule", self._schedules(pp)):
                yield replace(cfg.parallel, pp=pp, tp=tp, cp=cp, ep=ep, schedule=schedule, zero=zero)

    def _schedules(self, pp: int) -> list[Any]:
        parallel = self._exp.model_cfg.parallel
        if parallel.virtual_stages or parallel.layer_split:  # training then takes the fastest for such stages
            return ["auto"]
        return schedules_to_try(pp, self._exp.model_cfg.num_layers)

    def _rank_counts(self, parallel: ParallelConfig) -> list[int]:
        """Returns up to two world sizes to try for a layout.

        One is the largest that it can use. The other is the smallest that gives no data-parallel rank a larger share
        of the batch than that one does.
        """
        multiple = parallel.smallest_world_size
        model_parallel_ranks = parallel.pp * parallel.tp * parallel.cp
        most = self._ranks // multiple * multiple
        if not most:
            return []
        share = _divided_up(self._batch, most // model_parallel_ranks)
        fewest = multiple * _divided_up(model_parallel_ranks * _divided_up(self._batch, share), multiple)
        return [count for count in dict.fromkeys([most, fewest]) if self._may_idle or count == self._ranks]

    def _sizes(self, dp: int) -> list[int]:
        """Returns the micro-batch sizes to try. Each is lowered as far as adds no micro-batch, to minimize padding."""
        share = _divided_up(self._batch, dp)
        return sorted({_divided_up(share, _divided_up(share, size)) for size in MICRO_BATCH_SIZES})

    def _refusal_of(self, parallel: ParallelConfig) -> ConfigError | None:
        """Returns the error for which training would refuse this layout, or None."""
        try:
            replace(self._exp.model_cfg, parallel=parallel).validate_layout()
        except ConfigError as error:
            return error
        if (key := (parallel.tp, parallel.cp)) not in self._refusals:
            self._refusals[key] = self._refusal_of_tp_and_cp(parallel)
        return self._refusals[key]

    def _refusal_of_tp_and_cp(self, parallel: ParallelConfig) -> ConfigError | None:
        exp = replace(self._exp, model_cfg=replace(self._exp.model_cfg, parallel=parallel))
        try:
            require_parallel_support(self._outline.distinct_layers, parallel)
            require_fp8_widths(exp.model_cfg, self._outline.distinct_layers)
            exp.validate_shapes(parallel.smallest_world_size, self._batch_schedule)
        except ConfigError as error:
            return error
        return None


def _divided_up(total: int, parts: int) -> int:
    return -(-total // parts)
