"""Configures the parallel layout: data, pipeline, tensor, context and expert parallelism, and ZeRO or FSDP."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from megatron_pp.config.schema.keys import Count, NonNegative, Positive, divisors, one_of
from megatron_pp.config.schema.limits import Ranks, Stages
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError
from megatron_pp.utils.text import counted

ScheduleName = Literal["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v", "searched"]
Setting = Literal[
    "pp", "tp", "cp", "ep", "schedule", "virtual_stages", "layer_split", "zero", "zero_ranks",
    "recompute", "offload", "micro_batch_size",
]  # fmt: skip
"""These are the settings that `auto` decides. The last three are in `model_cfg` and `trainer_cfg`."""

V_SCHEDULES = ("zbv", "dualpipe_v")
"""In these schedules, the stages go down the ranks and back up, so the first rank also has the last stage."""


def can_run(schedule: str, pp: int, micro_batches: int) -> bool:
    """Returns whether a pipeline schedule can run this many micro-batches on `pp` ranks."""
    if pp == 1:
        return True
    if schedule in ("interleaved", "zero_bubble"):  # these run in equal rounds of at least pp micro-batches
        return micro_batches % max(1, micro_batches // pp) == 0
    fewest = {"1f1b": pp, "dualpipe_v": 2 * pp}.get(schedule, 1)
    return micro_batches >= fewest


def layers_as_text(counts: Iterable[float]) -> str:
    """Returns the layer counts of the stages as text, such as `[9.5, 10]`."""
    return f"[{', '.join(f'{count:g}' for count in counts)}]"


@dataclass(kw_only=True)
class ParallelConfig(Section):
    """The layout says how the model is divided among the ranks. Data parallelism uses the ranks that are left over."""

    # Degrees of parallelism
    pp: Stages = 1
    """The pipeline-parallel (PP) degree: the number of ranks that the layers are divided among."""
    tp: Ranks = 1
    """The tensor-parallel (TP) degree. These ranks shard attention heads, MLPs and the vocabulary, and between those
    the sequence (sequence parallelism)."""
    cp: Ranks = 1
    """The context-parallel (CP) degree. These ranks shard each sequence. Within attention they shard the heads by
    all-to-all, and then the queries."""
    ep: Ranks = 1
    """The expert-parallel (EP) degree. These ranks shard the experts, and are drawn from the data-, tensor- and
    context-parallel ranks."""

    # Pipeline schedule and partition
    schedule: ScheduleName = "auto"
    """The pipeline schedule: gpipe, 1f1b, interleaved, zero_bubble, zbv, dualpipe_v, searched, or auto for the fastest
    that fits in memory."""
    virtual_stages: Stages | None = None
    """The number of virtual pipeline stages on each pipeline rank. Unset follows layer_split, else the schedule."""
    layer_split: list[NonNegative] | None = None
    """The number of layers in each pipeline stage, first to last. A half, as in 9.5, ends a stage after a layer's
    attention. Unset balances the stages by cost."""
    send_time: NonNegative = 0.1
    """The time of a send between pipeline ranks, as a share of one layer's forward pass. The partition and the schedule
    take it into account."""
    memory_limit_gb: Positive | None = None
    """The most GB of tensors that a rank may hold, as the planner counts them. Unset is the GPU's memory less a
    headroom against OOM."""

    # Data parallelism, ZeRO and FSDP
    zero: Literal[1, 2, 3] = 1
    """The ZeRO stage: 1 shards the optimizer's state, 2 also the gradients, and 3 (FSDP) also the weights."""
    zero_ranks: Ranks | None = None
    """For HSDP, the number of adjacent ranks that shard one replica at zero=2 or 3, such as the GPUs of a node. Unset
    is all ranks of a pipeline stage."""
    grad_bucket_size: Count = 16_000_000
    """The number of gradient elements in a bucket that data-parallel ranks reduce together. Smaller buckets start to
    overlap the backward pass earlier."""

    # Automatic layout
    auto: bool = False
    """Lets the planner pick the layout, the micro-batch size and the memory settings for the ranks that are there."""
    pinned: list[Setting] | None = None
    """The settings that auto must keep, such as [tp,recompute], besides those typed as overrides. Unset is all that the
    recipe sets."""
    planned: str | None = None
    """The planner's record of its choices, which it writes itself. In a saved config, a value that differs from it is
    an edit, and counts as pinned."""

    def __post_init__(self) -> None:
        if isinstance(self.layer_split, list):  # so that whole layers stay integers, in programs and in config.yaml
            self.layer_split = [int(n) if isinstance(n, float) and n.is_integer() else n for n in self.layer_split]

    @property
    def smallest_world_size(self) -> int:
        return self.pp * math.lcm(self.tp * self.cp, self.ep, self.zero_ranks or 1)

    @property
    def awaits_a_plan(self) -> bool:
        """Whether the planner has yet to run, so that only the pinned settings have their values."""
        return self.auto and self.planned is None

    def as_text(self, world_size: int) -> str:
        """Returns the degrees as in `dp=3 pp=1 tp=2`. It leaves out tp, cp and ep where they are 1."""
        others = "".join(f" {key}={size}" for key in ("tp", "cp", "ep") if (size := getattr(self, key)) > 1)
        return f"dp={self.data_parallel_size(world_size)} pp={self.pp}{others}"

    def ranks_of_a_replica(self, stage_ranks: int, parts: int) -> int:
        """Returns how many adjacent ranks hold one HSDP replica of a weight that TP or EP shards into `parts`."""
        return math.lcm(self.zero_ranks or stage_ranks, parts)

    def stage_choices(self, num_layers: int) -> list[int]:
        """Returns the numbers of stages that a rank may have. Only `auto` and `searched` leave more than one."""
        if self.virtual_stages is not None:
            return [self.virtual_stages]
        if self.pp == 1 or self.schedule in ("gpipe", "1f1b"):
            return [1]
        if self.schedule in V_SCHEDULES:
            return [2]
        fewest = 2 if self.schedule == "interleaved" else 1
        if self.layer_split:
            return [max(fewest, len(self.layer_split) // self.pp)]
        if num_layers < 2 * self.pp:
            return [fewest]
        return [1, 2] if self.schedule in ("auto", "searched") else [2]

    def schedules_for(self, stages_per_rank: int, may_choose_v: bool = True) -> tuple[str, ...]:
        """Returns the schedules to choose among, the simplest first."""
        if self.schedule != "auto":
            return (self.schedule,)
        if stages_per_rank == 1:
            return "1f1b", "gpipe", "zero_bubble", "searched"
        if stages_per_rank == 2 and may_choose_v:
            return *V_SCHEDULES, "searched"
        return "interleaved", "zero_bubble", "searched"

    def sure_schedules(self) -> tuple[str, ...]:
        """Returns the schedules that the layout allows however few layers the model has."""
        return self.schedules_for(self.stage_choices(num_layers=0)[0])

    def runnable_micro_batches(self, wanted: int) -> int:
        """Returns the fewest micro-batches, from `wanted` up, that the schedule can run."""
        schedules = self.sure_schedules()
        return next(n for n in itertools.count(wanted) if any(can_run(name, self.pp, n) for name in schedules))

    def data_parallel_size(self, world_size: int) -> int:
        """Returns the data-parallel degree. Raises ConfigError if the layout does not divide `world_size`."""
        left = world_size
        used: list[str] = []
        for key in ("pp", "tp", "cp"):
            size = getattr(self, key)
            if left % size:
                processes = counted(left, "process", "processes")
                among = f"the {processes} left by {' and '.join(used)}" if used else processes
                fitting = self.smallest_world_size
                raise ConfigError(
                    f"model_cfg.parallel.{key}={size} does not divide {among}",
                    advice=f"use {key}={one_of(divisors(left))}, or start a multiple of {fitting} processes, as with "
                    f"torchrun --nproc-per-node {fitting}",
                )
            left //= size
            if size > 1:
                used.append(f"{key}={size}")
        stage = world_size // self.pp
        if stage % self.ep:
            ranks = counted(stage, "data-parallel rank" if stage == left else "rank")
            raise ConfigError(
                f"model_cfg.parallel.ep={self.ep} does not divide the {ranks} that pp={self.pp} leaves",
                advice=f"use ep={one_of(divisors(stage))}, or start a multiple of {self.smallest_world_size} processes",
            )
        if stage % (self.zero_ranks or 1):
            ranks = counted(stage, "rank")
            raise ConfigError(
                f"model_cfg.parallel.zero_ranks={self.zero_ranks} does not divide the {ranks} of a stage",
                advice=f"use zero_ranks={one_of(divisors(stage))}, or unset it",
            )
        return left

    def validate_seq_len(self, seq_len: int, key: str = "data_cfg.seq_len") -> None:
        shards = self.tp * self.cp
        if spare := seq_len % shards:
            lengths = one_of(filter(None, (seq_len - spare, seq_len - spare + shards)))
            raise ConfigError(
                f"{key}={seq_len} does not split over model_cfg.parallel.tp={self.tp} times cp={self.cp}",
                advice=f"use seq_len={lengths}, or tp times cp of {one_of(divisors(seq_len)[:8])}",
            )

    def validate(self, num_layers: int) -> None:
        key = "model_cfg.parallel"
        per_rank = self.stage_choices(num_layers)[0]
        count = self.pp * per_rank
        if self.zero_ranks and self.zero == 1:
            raise ConfigError(
                f"{key}.zero_ranks={self.zero_ranks} needs zero=2 or 3", advice="set one of those, or unset it"
            )
        if per_rank > 1 and self.pp == 1:
            raise ConfigError(
                f"{key}.virtual_stages={self.virtual_stages} needs a pipeline", advice="set pp to 2 or more"
            )
        if per_rank > 1 and self.schedule in ("gpipe", "1f1b"):
            raise ConfigError(
                f"{key}.schedule={self.schedule} runs one stage a rank, but virtual_stages={self.virtual_stages}",
                advice="use schedule=interleaved, or unset virtual_stages",
            )
        if self.schedule == "interleaved" and self.pp > 1 and per_rank == 1:
            raise ConfigError(
                f"{key}.schedule=interleaved needs virtual_stages of 2 or more", advice="raise it or use 1f1b"
            )
        if self.schedule in V_SCHEDULES and self.pp > 1 and per_rank != 2:
            raise ConfigError(
                f"{key}.schedule={self.schedule} runs two stages a rank, but virtual_stages={self.virtual_stages}",
                advice="use schedule=zero_bubble, or unset virtual_stages",
            )
        stages = f"{count} stages (pp={self.pp}, virtual_stages={per_rank})"
        if self.layer_split is None:
            if count > num_layers:
                raise ConfigError(
                    f"model_cfg.num_layers={num_layers} is too few for {stages}",
                    advice=f"lower {key}.pp or virtual_stages, or add layers",
                )
            return
        split = f"{key}.layer_split={layers_as_text(self.layer_split)}"
        if any(2 * layers % 1 for layers in self.layer_split):
            raise ConfigError(f"{split} cuts where no stage can end", advice="use whole layers and halves, such as 9.5")
        if len(self.layer_split) != count or sum(self.layer_split) != num_layers:
            raise ConfigError(
                f"{split} does not fit",
                advice=f"it needs one entry for each of {stages}, adding up to num_layers={num_layers}",
            )
        if 0 in self.layer_split[1:-1]:
            raise ConfigError(
                f"{split} leaves a stage empty",
                advice="only the first (embedding) and the last (head) may have 0 layers",
            )
