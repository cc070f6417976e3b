"""What the start-up log and --dry-run say of a run's model and layout."""

import contextlib
import logging
from collections import Counter

import torch

from megatron_pp.checkpoint.assets import base_file
from megatron_pp.checkpoint.huggingface.exported_tensors import export_warnings
from megatron_pp.config.compile import fill_from_level
from megatron_pp.config.model import LAYER_PLUG_INS, MegatronPPModelConfig
from megatron_pp.config.parallel import layers_as_text
from megatron_pp.data.loader.blended_dataset import Corpus
from megatron_pp.data.loader.plug_in_data import PlugInData
from megatron_pp.device.accelerator import backend_for, device_name
from megatron_pp.errors import MegatronPPError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.model import outline_of
from megatron_pp.families.registry import read_config
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.workload import Workload, workload_of
from megatron_pp.parallel.partition.pipeline_stages import choose_layout
from megatron_pp.train.startup.run_data import NamedSets, RunData
from megatron_pp.train.startup.start import Start
from megatron_pp.train.state.job import Job

# What the start-up log says of a run's steps, and of the data that they will use.

_PATHS_SHOWN = 50


def describe_batch_schedule(exp: Experiment, table: BatchSchedule) -> list[str]:
    lines = [f"plan: {table.end:,} steps, {table.tokens_after(table.end):,} tokens"]
    if exp.trainer_cfg.batch_ramp or exp.data_cfg.phases:
        known = [batching.first_step for batching, _ in table.stretches()]
        firsts = sorted({*known, *(step for step in table.first_steps_of_phases if known and step > known[0])})
        for first, following in zip(firsts, [*firsts[1:], table.end + 1], strict=False):
            phase = f", phase {table.phase_of(first) + 1}" if exp.data_cfg.phases else ""
            lines.append(
                f"  steps {first:,} to {following - 1:,}{phase}: {len(table.samples_of(first)):,} sequences of "
                f"{table.seq_len_of(first):,}, up to {table.tokens_after(following - 1):,} tokens"
            )
    return lines + [f"  {len(table.skipped):,} of the steps skipped"] * bool(table.skipped)


def describe_data(exp: Experiment, data: RunData, named: NamedSets, table: BatchSchedule) -> list[str]:
    end = table.samples_of(table.end).stop if table.end > table.past.steps else table.past.samples
    lines = _of_a_plug_in(exp, data, end) if isinstance(data, PlugInData) else _of_paths(exp, data, end)
    most = exp.trainer_cfg.eval_iters * exp.trainer_cfg.global_batch_size
    for name, named_set in named.sets.items():
        scored = f"{min(most, named_set.sequences):,} of its {named_set.sequences:,} sequences of {named_set.seq_len:,}"
        lines.append(f"validation {name}: {scored}{', without bits per byte' * (named.token_bytes is None)}")
    return lines


def _of_a_plug_in(exp: Experiment, data: PlugInData, end: int) -> list[str]:
    """`end` is the count of samples that the run will have had after its last step."""
    size = f"{data.train_samples:,}" if data.train_samples else "endless"
    lines = [f"data: {exp.data_cfg.source}; {size} training and {data.validation_samples:,} validation samples"]
    if data.train_samples:
        lines.append(f"  {end / data.train_samples:,.2f} epochs by step {exp.trainer_cfg.train_iters}")
    return lines


def _of_paths(exp: Experiment, corpus: Corpus, end: int) -> list[str]:
    """A line of totals, and then each path's epochs and tokens once the run has had `end` samples."""
    path_of = {it.content_id: phase.planned.cfg.paths[it.path] for phase in corpus.phases for it in phase.datasets}
    names = list(dict.fromkeys(path_of.values()))
    source = ", ".join(names) if len(names) <= 3 else f"{len(names)} datasets"
    totals = f"data: {source}; {corpus.train_tokens:,} training and {corpus.validation_tokens:,} validation tokens"
    history, tokens_of = corpus.history, corpus.history.tokens_at(end)
    done, sizes, tokens = Counter[str](), Counter[str](), Counter[str]()
    for source, cursor in history.cursors_at(end).items():
        name = path_of.get(source) or history.sources[source].path or history.sources[source].name
        size = cursor.per_epoch * cursor.cuts[-1].seq_len
        done[name] += round(cursor.epochs_done * size)
        sizes[name] += size
        tokens[name] += tokens_of[source]
    epochs = sorted(((done[name] / size, name) for name, size in sizes.items()), reverse=True)
    lines = [
        f"  {name}: {count:,.2f} epochs by step {exp.trainer_cfg.train_iters}, {tokens[name]:,} tokens"
        for count, name in epochs[:_PATHS_SHOWN]
    ]
    return [totals, *lines, *[f"  {len(epochs) - _PATHS_SHOWN:,} more, with fewer"] * (len(epochs) > _PATHS_SHOWN)]


logger = logging.getLogger(__name__)


def log_description(
    exp: Experiment, data: RunData, named: NamedSets, start: Start, workload: Workload, job: Job
) -> None:
    mesh, batch_schedule = job.mesh, start.batch_schedule
    with mesh.sync_errors():  # cutting the stages may refuse a memory limit
        if mesh.rank == 0:
            lines = describe_model(exp, mesh.world_size, mesh.device, workload)
            for line in [
                *lines,
                *describe_batch_schedule(exp, batch_schedule),
                *describe_data(exp, data, named, batch_schedule),
            ]:
                logger.info("%s", line)
            for warning in warnings_of_export(exp.model_cfg, start):
                logger.warning("%s", warning)
    logger.info("output: %s", job.folder.path)


def warnings_of_export(cfg: MegatronPPModelConfig, start: Start) -> list[str]:
    """Returns why an export of the run's model would be refused, or what it would lack."""
    base_config = base_file(start.checkpoint, "config.json") if start.checkpoint else {}
    if cfg.pretrained and not base_config:
        with contextlib.suppress(MegatronPPError):  # a resume does without its files, and so does a login node
            base_config = read_config(cfg.pretrained)
    return export_warnings(outline_of(cfg), base_config)


def describe_model(
    exp: Experiment, world_size: int, device: torch.device | None, workload: Workload | None = None
) -> list[str]:
    cfg = exp.model_cfg
    size, outline = "vocabulary from the data", None if cfg.vocab_size is None else Outline(cfg)
    if outline:
        size = f"vocabulary {cfg.vocab_size:,}, {outline.count(outline.base_shapes):,} parameters"
    experts = f"{cfg.moe.top_k} of {cfg.moe.num_experts} experts, " if cfg.moe else ""
    extras = ", FP8 products" * cfg.fp8 + ", fp32 residual" * cfg.fp32_residual_connection
    return [
        f"model: {cfg.num_layers} layers of width {cfg.hidden_size}, {experts}{size}",
        *(f"{key}: {getattr(cfg, key)}" for key in ("family", *LAYER_PLUG_INS) if getattr(cfg, key)),
        *([f"multi-token prediction: {len(cfg.mtp_layers)} ahead, weighted {cfg.mtp.loss_coeff:g}"] if cfg.mtp else []),
        *_adapters(cfg, outline),
        f"layout: {_layout(exp, world_size, outline, workload)}{_hardware(device, world_size)}",
        f"precision: {cfg.params_dtype}{extras}; {_logits_form(cfg)}",
        *([f"loss: {exp.trainer_cfg.loss}"] if exp.trainer_cfg.loss else []),
        *[f"recompute: {cfg.recompute}"] * (cfg.recompute != "none"),
        *(f"memory: {', '.join(words)}" for words in [cfg.sharding_and_offloading()] if words),
        f"compile: {_compilation(cfg)}",
    ]


def _adapters(cfg: MegatronPPModelConfig, outline: Outline | None) -> list[str]:
    if cfg.lora is None:
        return []
    text = f"lora: rank {cfg.lora.rank}{f', {cfg.lora.moe_lora_mode}' if cfg.moe else ''}"
    if outline:
        text += f", {outline.count(outline.trained):,} trained parameters"
    return [text]


def _layout(exp: Experiment, world_size: int, outline: Outline | None, workload: Workload | None) -> str:
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    if parallel.awaits_a_plan:
        return "chosen when the job starts"
    dp = parallel.data_parallel_size(world_size)
    workload = workload or workload_of(exp, dp)
    count, layers = workload.micro_batches, ""
    schedule: str = parallel.schedule if parallel.pp > 1 else "no pipeline"
    if parallel.pp > 1 and outline:
        layout = choose_layout(cfg, workload, outline)
        schedule = layout.fastest(count)[0] + " (auto)" * (parallel.schedule == "auto")
        layers = f", layers {layers_as_text(layout.layer_counts)}"
    splits = "".join(f" {key}={size}" for key in ("tp", "cp", "ep") if (size := getattr(parallel, key)) > 1)
    return f"pp={parallel.pp} dp={dp}{splits}, {schedule}, {count} micro-batch{'es' * (count > 1)} a step{layers}"


def _hardware(device: torch.device | None, world_size: int) -> str:
    if device is None:
        return ""
    threads = torch.get_num_threads()
    backend = f" over {backend_for(device)}" if world_size > 1 else ""
    return f"; {device_name(device)}{backend}, {threads} thread{'s' * (threads > 1)} a rank"


def _logits_form(cfg: MegatronPPModelConfig) -> str:
    if cfg.value_head:
        return "a value head, in float32"
    if cfg.fused_loss:
        return f"fused head and loss, no full logits (fp32_output={cfg.fp32_output})"
    return f"{'float32' if cfg.fp32_output else cfg.params_dtype} logits (fp32_output={cfg.fp32_output})"


def _compilation(cfg: MegatronPPModelConfig) -> str:
    settings = fill_from_level(cfg.compile, cfg.default_compile_level)
    if settings is None:
        return "off"
    mode = f" in {settings.mode} mode" if settings.backend == "inductor" else ""
    return f"each block, {settings.backend}{mode}; the first step and the first evaluation take longer"
