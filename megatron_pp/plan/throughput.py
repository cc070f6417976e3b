"""Estimates throughput: the seconds that each pipeline stage takes, and from those the time of a step.

A stage's time is that of its GEMMs at the hardware's efficiency, plus the reading of its weights, plus its exposed
communication. Communication is exposed as far as it does not overlap with computation (see `exposed`). This module
covers tensor, context and expert parallelism, and `state_communication` covers ZeRO, FSDP and offloading.

A rank has two links, one within its node and one to other nodes, and each carries one transfer at a time. So a transfer
can overlap only with the part of a pass in which its link is idle (see `exposed_on_busy_links`).

`simulate_step` then runs those times through the real pipeline schedule, which gives the bubble. A `Cost` has three
parts: the forward, the input gradient and the weight gradient.
"""

from collections.abc import Iterable
from typing import NamedTuple

from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.stage_costs import attention_cost, total_cost, without_skipped_backwards
from megatron_pp.parallel.partition.pipeline_stages import Layout
from megatron_pp.parallel.schedule.pipeline_schedules import Cost, Orders, Timeline, duration, simulate
from megatron_pp.plan.hardware import Hardware

_ALWAYS_EXPOSED = 0.2
"""This share of any transfer never overlaps: it takes processors from the work beside it, and that work is uneven."""


class Speed(NamedTuple):
    """This is the estimated time of one step."""

    timeline: Timeline
    """The timeline of the micro-batches that were simulated."""
    pipeline: float
    """The seconds of all forward and backward passes."""
    idle_share: float
    """The pipeline bubble, as a share of those seconds."""
    update: float
    """The seconds of the optimizer's update, and of the exposed communication that happens once a step."""

    @property
    def step(self) -> float:
        return self.pipeline + self.update


class Transfers(NamedTuple):
    """The seconds that some transfers take, one after another, and those for which they occupy each link."""

    seconds: float = 0
    within_node: float = 0
    between_nodes: float = 0

    @staticmethod
    def among(ranks_spanned: int, seconds: float, hardware: Hardware) -> "Transfers":
        """Returns transfers that take `seconds` on the link that joins this many consecutive ranks."""
        if ranks_spanned <= hardware.ranks_per_node:
            return Transfers(seconds, within_node=seconds)
        return Transfers(seconds, between_nodes=seconds)

    def times(self, factor: float) -> "Transfers":
        return Transfers(factor * self.seconds, factor * self.within_node, factor * self.between_nodes)


def total_transfers(transfers: Iterable[Transfers]) -> Transfers:
    """Returns the sum of these transfers, field by field."""
    return Transfers(*map(sum, zip(*transfers, strict=True)))


class StageTime(NamedTuple):
    """The time of one micro-batch in one stage, or in all stages of a rank, without ZeRO, FSDP and offloading."""

    seconds: Cost
    """The seconds of computation and of exposed communication."""
    transfers: Transfers
    """The transfers of tensor, context and expert parallelism in that time, whether they are exposed or not."""

    def transfers_during(self, kind: str) -> Transfers:
        """Returns the transfers during an action of this kind. They are taken to be spread evenly over the time."""
        return self.transfers.times(self.seconds.of(kind) / sum(self.seconds))


def stage_times(
    exp: Experiment, outline: Outline, layout: Layout, hardware: Hardware, micro_batches: int | None = None
) -> list[StageTime]:
    """Returns the time that each stage takes for one micro-batch.

    Without `micro_batches` it is a lower bound, in which every forward overlaps with a backward.
    """
    cfg = exp.model_cfg
    parallel = cfg.parallel
    seq_len = exp.heaviest_batching().seq_len
    rows = exp.trainer_cfg.micro_batch_size * seq_len / parallel.cp
    flops = hardware.flops[cfg.params_dtype]
    reading_a_weight = to_dtype(cfg.params_dtype).itemsize / hardware.memory_bandwidth / rows
    per_multiplication = 2 / (flops * hardware.efficiency) + reading_a_weight
    fp32_attention_extra = 0.0
    if hardware.attends_in_fp32:
        fp32_attention_extra = 2 * (1 / hardware.flops["float32"] - 1 / flops) / hardware.efficiency

    def beside_matmuls(layer: ModuleCost) -> Cost:
        attention = Cost(*(fp32_attention_extra * part for part in attention_cost(layer, cfg, seq_len)))
        waiting = _exposed_tensor_parallel(layer, exp, hardware, per_multiplication)
        return total_cost([attention, waiting, _reading_experts(layer, exp, hardware)])

    setting = CostSetting.of(cfg, seq_len)
    extras = without_skipped_backwards(outline.by_sublayer.per_layer(setting, beside_matmuls), outline.by_sublayer)
    all_to_alls = outline.by_sublayer.per_layer(setting, lambda layer: _all_to_alls(layer, exp, hardware))
    tp_wires = outline.by_sublayer.per_layer(setting, lambda layer: _tensor_parallel_seconds(layer, exp, hardware))
    tp_wires = without_skipped_backwards(tp_wires, outline.by_sublayer)
    tp_link = Transfers.among(parallel.tp, 1, hardware)
    overlapped = 1.0 if micro_batches is None else overlapped_share(layout, micro_batches)
    # Each sublayer has an all-gather and a reduce-scatter under tp. Attention has two all-to-alls under cp, and
    # experts have two under ep, which is one for each sublayer on average.
    latency = hardware.latency * (2 * (parallel.tp > 1) + (parallel.cp > 1) + (parallel.ep > 1))
    # The last stage also has the layers of multi-token prediction.
    sublayers_of_stages = [*layout.sublayers[:-1], range(layout.sublayers[-1].start, len(extras))]
    stages = []
    for sublayers, cost in zip(sublayers_of_stages, layout.costs, strict=True):
        own = slice(sublayers.start, sublayers.stop)
        matmuls = Cost(*(per_multiplication * part for part in cost))
        per_token = total_cost([matmuls, *extras[own]])
        tp_wire = total_cost([Cost(0, 0, 0), *tp_wires[own]])
        forward = total_transfers([Transfers(), *all_to_alls[own]])
        backward = forward.times(2 if cfg.recompute == "full" else 1)
        waiting = _exposed_all_to_alls(forward, backward, per_token, tp_wire, tp_link, overlapped, exp)
        per_token = total_cost([per_token, waiting])
        waits = Cost(len(sublayers) * latency, len(sublayers) * latency, 0)
        seconds = total_cost([Cost(*(rows / parallel.tp * part for part in per_token)), waits])
        transfers = total_transfers([tp_link.times(sum(tp_wire)), forward, backward])
        stages.append(StageTime(seconds, transfers.times(rows / parallel.tp)))
    return stages


def overlapped_share(layout: Layout, micro_batches: int) -> float:
    """Returns the share of passes in which a forward overlaps a backward, on the first rank, which has the fewest."""
    pp = max(layout.ranks) + 1
    if pp == 1:
        return 1 - 1 / micro_batches
    return max(0, 1 - (3 * pp - 1) / (2 * micro_batches)) if layout.schedules == ("dualpipe_v",) else 0


def exposed(wire: float, beside: float) -> float:
    """Returns the seconds that a transfer of `wire` seconds adds to independent work that takes `beside` seconds."""
    return max(wire - beside, _ALWAYS_EXPOSED * wire)


def exposed_on_busy_links(transfers: Transfers, beside: float, others: Transfers) -> float:
    """Returns the seconds that `transfers` add to work that takes `beside` seconds and makes `others` of its own."""
    return max(
        exposed(transfers.seconds, beside),
        transfers.within_node - max(0, beside - others.within_node),
        transfers.between_nodes - max(0, beside - others.between_nodes),
    )


def _tensor_parallel_seconds(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> Cost:
    """Returns the seconds of tensor-parallel communication, exposed or not, for each token that a rank has."""
    cfg = exp.model_cfg
    tp = cfg.parallel.tp
    per_feature = (tp - 1) * to_dtype(cfg.params_dtype).itemsize / hardware.bandwidth(tp)
    wire = (layer.gathered + layer.scattered) * per_feature
    repeated = {"none": 0, "selective": layer.selective_gathered * per_feature, "full": wire}[cfg.recompute]
    return Cost(wire, wire + repeated, 0 if cfg.lora else layer.gathered * per_feature)


def _exposed_tensor_parallel(layer: ModuleCost, exp: Experiment, hardware: Hardware, per_multiplication: float) -> Cost:
    """Returns the exposed seconds of tensor-parallel communication, for each token that a rank has.

    A GEMM runs in `tp` chunks, and all of them but one overlap with its all-gather or reduce-scatter.
    """
    tp = exp.model_cfg.parallel.tp
    sharded = layer.multiplications
    if layer.expert_weights:  # tp does not shard routed experts, two thirds of whose multiplications are selective
        sharded -= 1.5 * layer.selective_multiplications
    matmuls = sharded * per_multiplication
    wire = _tensor_parallel_seconds(layer, exp, hardware)
    once = exposed(wire.forward, matmuls * (tp - 1) / tp)
    with_recomputation = once * (wire.input_gradient / wire.forward) if wire.forward else 0
    return Cost(once, with_recomputation, exposed(wire.weight_gradient, matmuls))


def _all_to_alls(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> Transfers:
    """Returns a forward's context- and expert-parallel all-to-alls, for each token that a rank has."""
    parallel = exp.model_cfg.parallel
    element = to_dtype(exp.model_cfg.params_dtype).itemsize
    tp, cp, ep = parallel.tp, parallel.cp, parallel.ep
    context = layer.context_communication * element * (cp - 1) / cp / hardware.bandwidth(tp * cp)
    expert = layer.expert_communication * element * (ep - 1) / ep / hardware.bandwidth(ep)
    return total_transfers([Transfers.among(tp * cp, context, hardware), Transfers.among(ep, expert, hardware)])


def _exposed_all_to_alls(
    forward: Transfers,
    backward: Transfers,
    work: Cost,
    tp_wire: Cost,
    tp_link: Transfers,
    overlapped: float,
    exp: Experiment,
) -> Cost:
    """Returns the exposed part of a forward's and a backward's all-to-alls.

    During `work`, tensor parallelism sends for `tp_wire` seconds. `tp_link` is one second of that.

    In the share `overlapped` of the passes, a forward's all-to-alls overlap with a backward, and the other way round.
    A backward's also overlap with its own weight gradients. In the remaining passes that is counted only at pp=1,
    since pipeline schedules may defer the weight gradients.
    """

    def beside(kinds: str, transfers: Transfers) -> float:
        return exposed_on_busy_links(transfers, sum(map(work.of, kinds)), tp_link.times(sum(map(tp_wire.of, kinds))))

    has_weight_gradients = exp.model_cfg.parallel.pp == 1 and not exp.model_cfg.lora
    alone = beside("W", backward) if has_weight_gradients else backward.seconds
    in_forward = overlapped * beside("I", forward) + (1 - overlapped) * forward.seconds
    in_backward = overlapped * beside("FW", backward) + (1 - overlapped) * alone
    return Cost(in_forward, in_backward, 0)


def _reading_experts(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> Cost:
    """Returns the seconds of the experts' memory accesses, for each token that a rank has.

    Every expert of the rank is read in each pass, however few tokens it gets, and its fp32 gradient is rewritten.
    """
    cfg = exp.model_cfg
    parallel = cfg.parallel
    tokens = exp.trainer_cfg.micro_batch_size * exp.heaviest_batching().seq_len / (parallel.tp * parallel.cp)
    reading = layer.expert_weights / parallel.ep / tokens / hardware.memory_bandwidth
    once = reading * to_dtype(cfg.params_dtype).itemsize
    return Cost(once, once * (2 if cfg.recompute == "full" else 1), 0 if cfg.lora else 2 * once + 8 * reading)


def busiest_rank(layout: Layout, seconds: list[Cost]) -> float:
    """Returns the seconds that the busiest pipeline rank spends on one micro-batch."""
    return max(sum(sum(seconds[stage]) for stage in layout.stages_of(rank)) for rank in set(layout.ranks))


def simulate_step(
    layout: Layout,
    orders: Orders,
    seconds: list[Cost],
    transfer: float,
    unsimulated: int,
    busiest_link: float,
    update: float,
) -> Speed:
    """Simulates the schedule `orders`. Each of `unsimulated` further micro-batches adds the busiest rank's time.

    The simulator lets any number of sends share a link, so the passes take at least the seconds of the `busiest_link`.
    """
    timeline = simulate(orders, seconds, transfer)
    pipeline = max(duration(timeline) + unsimulated * busiest_rank(layout, seconds), busiest_link)
    busy = sum(span.end - span.start for row in timeline for span in row) + unsimulated * sum(map(sum, seconds))
    return Speed(timeline, pipeline, max(0, 1 - busy / (len(timeline) * pipeline)), update)
