"""Formats the planner's estimates as the report that `megatron-pp plan` prints."""

import datetime
from collections.abc import Sequence
from dataclasses import replace

from megatron_pp.experiment.experiment import Experiment
from megatron_pp.outline import layers_in
from megatron_pp.parallel.cost_model.flops import FlopCount
from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.parallel.cost_model.memory import RankMemory
from megatron_pp.plan.estimate import USABLE_HOST_SHARE, Estimate
from megatron_pp.plan.search import overrides_for
from megatron_pp.utils.text import counted

_ACTIONS_SHOWN = 64
_SPEED_IS_AN_ESTIMATE = "speed is an estimate from the assumptions below, and has not been checked on a GPU"


def describe_layout(estimate: Estimate) -> list[str]:
    """Returns the lines of the report on one layout: its memory, throughput and schedule."""
    exp = estimate.exp
    speed = estimate.speed
    hardware = estimate.hardware
    trained = f", {estimate.inventory.total(only_trained=True):,} trained" if exp.model_cfg.lora else ""
    whole_run = datetime.timedelta(seconds=round(_seconds_of_the_run(estimate)))
    unit, scale = ("GB", GB) if estimate.peak_memory >= GB else ("MB", 1e6)
    rows = [["rank", "layers of its stages", *RankMemory._fields[:5], f"total {unit}", "host"]]
    for rank, memory in enumerate(estimate.memory):
        stages = " | ".join(_stage(estimate, stage) for stage in estimate.layout.stages_of(rank))
        rows.append([str(rank), stages, *(f"{part / scale:.1f}" for part in (*memory[:5], memory.total, memory.host))])
    on_the_host = _fits_in_words(all(map(estimate.fits_the_host, estimate.memory)))
    return [
        f"model: {estimate.inventory.total():,} parameters{trained}",
        f"layout: {estimate.ranks} x {hardware.name}, {settings_in_words(estimate)}",
        f"batch: in a step, a data-parallel rank runs {_micro_batches_in_words(estimate)}",
        *_which_steps(exp),
        "",
        *_table(rows, left=2),
        "",
        *_device_memory(estimate, unit, scale),
        f"host: {on_the_host}; {estimate.host_memory / GB:,.1f} GB of "
        f"{USABLE_HOST_SHARE * hardware.host_memory / GB:,.0f} GB usable on a node",
        *_kept_weights(estimate),
        f"bubble: {speed.idle_share:.1%} of the pipeline's time is idle",
        f"step: about {speed.step:.3g} s, {speed.update:.2g} s of it in the optimizer step; "
        f"{_tokens_per_s(estimate):,.0f} tokens/s, {_mfu(estimate):.0%} MFU; the run takes {whole_run}",
        f"note: {_SPEED_IS_AN_ESTIMATE}",
        "",
        *_first_actions(estimate),
        *assumptions(estimate),
    ]


def _micro_batches_in_words(estimate: Estimate) -> str:
    micro_batches = counted(estimate.micro_batches, "micro-batch", "micro-batches")
    return f"{micro_batches} of {counted(estimate.exp.trainer_cfg.micro_batch_size, 'sequence')}"


def _device_memory(estimate: Estimate, unit: str, scale: float) -> list[str]:
    """Returns the lines on the fullest device. Each sum is of the rounded parts, so that it adds up as printed."""
    headroom = estimate.headroom
    peak = estimate.peak_memory
    parts = peak, headroom.allocator_share * peak, headroom.nccl, headroom.workspaces
    tensors, allocator, nccl, workspaces = (round(part / scale, 1) for part in parts)
    on_top = allocator + nccl + workspaces
    usable = min(estimate.usable_memory, estimate.layout.limit) / scale
    verdict = _fits_in_words(all(map(estimate.fits_the_device, estimate.memory)))
    return [
        f"memory: {verdict}; {tensors:,.1f} {unit} of tensors + {on_top:,.1f} {unit} of headroom = "
        f"{tensors + on_top:,.1f} {unit} of {estimate.hardware.memory / scale:,.1f} {unit} "
        f"(tensors may take {usable:,.1f} {unit})",
        f"headroom: {allocator:,.1f} {unit} for the allocator ({headroom.allocator_share:.0%} of the tensors) + "
        f"{nccl:,.1f} {unit} for NCCL + {workspaces:,.1f} {unit} for kernel workspaces",
    ]


def _first_actions(estimate: Estimate) -> list[str]:
    """Returns a paragraph with each pipeline rank's first actions, one letter each, or none without a pipeline."""
    timeline = estimate.speed.timeline
    if estimate.exp.model_cfg.parallel.pp == 1:
        return []
    simulated = sum(span.action.kind == "F" and span.action.stage == 0 for span in timeline[0])
    shown = "" if simulated == estimate.micro_batches else f", with {simulated} of the micro-batches"
    lines = [
        f"schedule{shown}: each rank's first actions, in order and not to scale",
        "(F forward, B backward, I input gradient, W weight gradient; lower case for odd micro-batches)",
    ]
    for rank, spans in enumerate(timeline):
        actions = [span.action for span in spans[:_ACTIONS_SHOWN]]
        letters = "".join(action.kind.lower() if action.micro_batch % 2 else action.kind for action in actions)
        lines.append(f"rank {rank:<3}{letters}{' ...' if len(spans) > _ACTIONS_SHOWN else ''}")
    return [*lines, ""]


def _fits_in_words(fits: bool) -> str:
    return "fits" if fits else "DOES NOT FIT (try --search)"


def describe_search(found: Sequence[Estimate], recipe: Experiment) -> list[str]:
    """Returns the lines of the report on a search: the layouts, and the overrides that turn `recipe` into each."""
    rows = [["", "layout", "peak GB", "host GB", "bubble", "step s", "MFU"]]
    for place, each in enumerate(found, start=1):
        figures = f"{each.peak_memory / GB:.1f}", f"{each.host_memory / GB:.0f}", f"{each.speed.idle_share:.1%}"
        rows.append([f"{place}.", settings_in_words(each), *figures, f"{each.speed.step:.3g}", f"{_mfu(each):.0%}"])
    pastes = (" ".join(overrides_for(each, recipe)) or "(the recipe as it is)" for each in found)
    numbered = [f"{place}. {paste}" for place, paste in enumerate(pastes, start=1)]
    notes = [
        "micro-batches M x S: in a step, a data-parallel rank runs M micro-batches of S sequences",
        f"note: {_SPEED_IS_AN_ESTIMATE}",
    ]
    return [*_table(rows, left=2), "", *notes, "", "overrides to paste:", *numbered, "", *assumptions(found[0])]


def assumptions(estimate: Estimate) -> list[str]:
    """Returns the lines that list what the estimate assumes."""
    exp = estimate.exp
    cfg = exp.model_cfg
    hardware = estimate.hardware
    lines = [
        f"matmuls run at {hardware.efficiency:.0%} of {hardware.flops[cfg.params_dtype] / 1e12:.3g} TFLOP/s "
        "(--efficiency) and attention at half that; each sequence is one document",
        "reading weights and activations from memory takes time on top",
        f"a rank sends {hardware.within_node / GB:.0f} GB/s within a node of {hardware.ranks_per_node}, "
        f"and {hardware.between_nodes / GB:.0f} GB/s between nodes",
    ]
    if cfg.parallel.pp > 1:
        lines.append(
            f"a send takes {estimate.send_time:.2g} of a layer's forward; "
            f"partition and schedule are chosen for model_cfg.parallel.send_time={cfg.parallel.send_time:g}"
        )
    lines.append("communication overlaps with the computation beside it, except for a fifth of its time")
    if cfg.moe:
        lines.append("experts get equal loads")
    if exp.optim_cfg.name == "muon":
        lines.append("Muon's orthogonalisation takes no time")
    if exp.trainer_cfg.loss:
        lines.append("the loss plug-in costs what cross-entropy does; a frozen reference or full logits come on top")
    if cfg.fp8:
        lines.append("FP8 saves no time, and keeps two more bytes for each weight that it multiplies")
    if cfg.offload:
        lines.append(
            f"a rank copies {hardware.to_host / GB:.0f} GB/s to and from its host, "
            f"and updates there at {hardware.host_bandwidth / GB:.0f} GB/s"
        )
    lines.append("blocks are compiled")
    return ["assuming:", *(f"- {line}" for line in lines)]


def settings_in_words(estimate: Estimate) -> str:
    """Returns a layout in one line, as in `dp=4 pp=2, zbv, micro-batches 8 x 1, recompute none`."""
    cfg = estimate.exp.model_cfg
    degrees = {"dp": estimate.dp} | {key: getattr(cfg.parallel, key) for key in ("pp", "tp", "cp", "ep")}
    parts = [" ".join(f"{key}={ranks}" for key, ranks in degrees.items() if ranks > 1 or key == "dp")]
    if cfg.parallel.pp > 1:
        parts.append(estimate.schedule)
    parts.append(f"micro-batches {estimate.micro_batches} x {estimate.exp.trainer_cfg.micro_batch_size}")
    return ", ".join([*parts, f"recompute {cfg.recompute}", *cfg.sharding_and_offloading()])


def _kept_weights(estimate: Estimate) -> list[str]:
    """Returns a line on how many FSDP units each pipeline rank does not reshard, or none without FSDP."""
    if estimate.exp.model_cfg.parallel.zero < 3:
        return []
    memory = estimate.layout.memory
    counts = [
        f"{len(policy.kept)} of {len(memory.units_of(rank))}" for rank, policy in enumerate(estimate.reshard_policies)
    ]
    return [f"weights: {', '.join(counts)} FSDP units stay gathered for a whole pass"]


def _stage(estimate: Estimate, stage: int) -> str:
    """Returns what a stage holds. `3m-7a` runs from the MLP of layer 3 to the attention of layer 7."""
    suffixes = {None: "", 0: "a", 1: "m"}
    layers = [f"{number}{suffixes[sublayer]}" for number, sublayer in layers_in(estimate.layout.sublayers[stage])]
    parts = [f"{layers[0]}-{layers[-1]}"] if len(layers) > 1 else layers
    if stage == 0:
        parts.insert(0, "embedding")
    if stage == len(estimate.layout.layers) - 1:
        parts.append("head")
    return "+".join(parts)


def _seconds_of_the_run(estimate: Estimate) -> float:
    """Returns the run's time up to `exit_at_iter`. Each other shape of batch gets a rough estimate of its own."""
    exp = estimate.exp
    schedule = exp.batch_schedule()
    heaviest = exp.heaviest_batching()
    total = 0.0
    for batching, last_step in schedule.stretches():
        of_its_steps = estimate
        if batching.first_step > schedule.end_of_the_job:
            break
        if batching != heaviest:
            data = replace(exp.data_cfg, seq_len=batching.seq_len, phases=None)
            trainer = replace(exp.trainer_cfg, global_batch_size=batching.size, batch_ramp=None)
            alike = replace(exp, data_cfg=data, trainer_cfg=trainer)
            of_its_steps = Estimate(alike, estimate.ranks, estimate.hardware, estimate.inventory, is_rough=True)
        total += of_its_steps.speed.step * (min(last_step, schedule.end_of_the_job) + 1 - batching.first_step)
    return total


def _which_steps(exp: Experiment) -> list[str]:
    """Returns a line that names the batch which was planned for, or none if the run has only one shape of batch."""
    if len(exp.batch_schedule().batchings) <= 1:
        return []
    heaviest = exp.heaviest_batching()
    return [f"planned for the heaviest steps: {counted(heaviest.size, 'sequence')} of {heaviest.seq_len:,}"]


def _tokens_per_s(estimate: Estimate) -> float:
    return estimate.exp.heaviest_batching().step_tokens / estimate.speed.step


def _mfu(estimate: Estimate) -> float:
    cfg = estimate.exp.model_cfg
    peak = estimate.ranks * estimate.hardware.flops[cfg.params_dtype]
    seq_len = estimate.exp.heaviest_batching().seq_len
    flops = FlopCount(cfg, seq_len, estimate.inventory.outline).per_token(seq_len)
    return _tokens_per_s(estimate) * flops / peak


def _table(rows: list[list[str]], left: int) -> list[str]:
    """Returns the lines of a table whose first `left` columns are aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(row)) for row in rows]
