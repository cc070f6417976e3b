"""Seconds for a step: the stages' multiplications and traffic, played through the real schedule."""

from typing import NamedTuple

from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.stage_costs import attention_cost, total_cost, without_skipped_backwards
from megatron_pp.parallel.partition.pipeline_stages import Layout
from megatron_pp.parallel.schedule.pipeline_schedules import Cost, Orders, Timeline, duration, simulate
from megatron_pp.plan.hardware import Hardware

_NEVER_HIDDEN = 0.2  # of any transfer: it takes processors from the work beside it, and that work is uneven


class Speed(NamedTuple):
    timeline: Timeline
    """Of the micro-batches that were played."""
    pipeline: float
    idle_share: float
    update: float

    @property
    def step(self) -> float:
        return self.pipeline + self.update


def stage_seconds(
    exp: Experiment, outline: Outline, layout: Layout, hardware: Hardware, micro_batches: int | None = None
) -> list[Cost]:
    """For one micro-batch. Without `micro_batches` it is a bound, in which every pass runs in a pair."""
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    seq_len = exp.heaviest_batching().seq_len
    rows = exp.trainer_cfg.micro_batch_size * seq_len / parallel.cp
    flops = hardware.flops[cfg.params_dtype]
    reading_a_weight = to_dtype(cfg.params_dtype).itemsize / hardware.memory_bandwidth / rows
    per_multiplication = 2 / (flops * hardware.efficiency) + reading_a_weight
    slower = 2 * (1 / hardware.flops["float32"] - 1 / flops) / hardware.efficiency * hardware.attends_in_fp32

    def beside_matmuls(layer: ModuleCost) -> Cost:
        attention = Cost(*(slower * part for part in attention_cost(layer, cfg, seq_len)))
        waiting = _tensor_traffic(layer, exp, hardware, per_multiplication)
        return total_cost([attention, waiting, _reading_experts(layer, exp, hardware)])

    setting, stages = CostSetting.of(cfg, seq_len), []
    extras = without_skipped_backwards(outline.halved.per_layer(setting, beside_matmuls), outline.halved)
    trades = outline.halved.per_layer(setting, lambda layer: _context_and_expert_traffic(layer, exp, hardware))
    paired = 1.0 if micro_batches is None else paired_share(layout, micro_batches)
    # A half layer gathers and scatters under tp. Attention trades twice under cp, and experts twice under ep.
    latency = hardware.latency * (2 * (parallel.tp > 1) + (parallel.cp > 1) + (parallel.ep > 1))
    # The last stage also has the layers of multi-token prediction.
    for sublayers, cost in zip(
        [*layout.sublayers[:-1], range(layout.sublayers[-1].start, len(extras))], layout.costs, strict=True
    ):
        seconds = total_cost(
            [Cost(*(per_multiplication * part for part in cost)), *extras[sublayers.start : sublayers.stop]]
        )
        seconds = total_cost(
            [seconds, _exposed_trades(sum(trades[sublayers.start : sublayers.stop]), seconds, paired, exp)]
        )
        waits = Cost(len(sublayers) * latency, len(sublayers) * latency, 0)
        stages.append(total_cost([Cost(*(rows / parallel.tp * part for part in seconds)), waits]))
    return stages


def paired_share(layout: Layout, micro_batches: int) -> float:
    """Of the passes of the first rank, which has the fewest pairs."""
    pp = max(layout.ranks) + 1
    if pp == 1:
        return 1 - 1 / micro_batches
    return max(0, 1 - (3 * pp - 1) / (2 * micro_batches)) if layout.schedules == ("dualpipe_v",) else 0


def exposed(wire: float, beside: float) -> float:
    """The seconds that a transfer of `wire` seconds adds to work that takes `beside` and does not need it."""
    return max(wire - beside, _NEVER_HIDDEN * wire)


def _tensor_traffic(layer: ModuleCost, exp: Experiment, hardware: Hardware, per_multiplication: float) -> Cost:
    """Exposed seconds for each token that a rank has. All parts of a product but one run beside its transfers."""
    cfg, tp = exp.model_cfg, exp.model_cfg.parallel.tp
    per_feature = (tp - 1) * to_dtype(cfg.params_dtype).itemsize / hardware.bandwidth(tp)
    # Routed experts are not split. A MoE's `selective_multiplications` are two thirds of its own.
    split = layer.multiplications - 1.5 * layer.selective_multiplications * bool(layer.expert_weights)
    matmuls, wire = split * per_multiplication, (layer.gathered + layer.scattered) * per_feature
    once = exposed(wire, matmuls * (tp - 1) / tp)
    repeated = {"none": 0, "selective": layer.selective_gathered * per_feature, "full": wire}[cfg.recompute]
    again = once * repeated / wire if wire else 0
    return Cost(once, once + again, 0 if cfg.lora else exposed(layer.gathered * per_feature, matmuls))


def _context_and_expert_traffic(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> float:
    """Seconds on the wire in a forward, for each token that a rank has."""
    parallel, element = exp.model_cfg.parallel, to_dtype(exp.model_cfg.params_dtype).itemsize
    tp, cp, ep = parallel.tp, parallel.cp, parallel.ep
    context = layer.context_communication * element * (cp - 1) / cp / hardware.bandwidth(tp * cp)
    return context + layer.expert_communication * element * (ep - 1) / ep / hardware.bandwidth(ep)


def _exposed_trades(wire: float, work: Cost, paired: float, exp: Experiment) -> Cost:
    """In a pair, each pass's transfers run beside the other pass. A whole backward's also do beside weight gradients.

    Outside pairs, that is counted only at pp=1, as the other schedules may put the weight gradients off.
    """
    back = wire * (2 if exp.model_cfg.recompute == "full" else 1)
    is_whole = exp.model_cfg.parallel.pp == 1 and not exp.model_cfg.lora
    alone = exposed(back, work.weight_gradient) if is_whole else back
    forward = paired * exposed(wire, work.input_gradient) + (1 - paired) * wire
    return Cost(forward, paired * exposed(back, work.forward + work.weight_gradient) + (1 - paired) * alone, 0)


def _reading_experts(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> Cost:
    """Every expert of the rank is read in each pass, however few tokens it gets; its fp32 gradient is rewritten too."""
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    tokens = exp.trainer_cfg.micro_batch_size * exp.heaviest_batching().seq_len / (parallel.tp * parallel.cp)
    reading = layer.expert_weights / parallel.ep / tokens / hardware.memory_bandwidth
    once = reading * to_dtype(cfg.params_dtype).itemsize
    return Cost(once, once * (2 if cfg.recompute == "full" else 1), 0 if cfg.lora else 2 * once + 8 * reading)


def busiest_rank(layout: Layout, seconds: list[Cost]) -> float:
    return max(sum(sum(seconds[stage]) for stage in layout.stages_of(rank)) for rank in set(layout.ranks))


def play(layout: Layout, orders: Orders, seconds: list[Cost], transfer: float, unplayed: int, update: float) -> Speed:
    """Micro-batches beyond those in `orders` each add the time of the busiest rank."""
    timeline = simulate(orders, seconds, transfer)
    pipeline = duration(timeline) + unplayed * busiest_rank(layout, seconds)
    busy = sum(span.end - span.start for row in timeline for span in row) + unplayed * sum(map(sum, seconds))
    return Speed(timeline, pipeline, max(0, 1 - busy / (len(timeline) * pipeline)), update)
