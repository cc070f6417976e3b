"""What the start-up log and --dry-run say of a run."""

import logging

import torch

from megatron_pp.checkpoint.exported_tensors import export_warnings
from megatron_pp.config.compile import fill_from_level
from megatron_pp.config.model import LAYER_PLUG_INS, MegatronPPModelConfig
from megatron_pp.config.parallel import layers_as_text
from megatron_pp.data.corpus import Corpus
from megatron_pp.data.plug_in_data import PlugInData
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.device import backend_for, device_name
from megatron_pp.outline import Outline
from megatron_pp.parallel.stage_split import choose_layout
from megatron_pp.parallel.workload import workload_of, workload_on
from megatron_pp.train.job import Job
from megatron_pp.train.resume import Position
from megatron_pp.train.run_data import RunData

logger = logging.getLogger(__name__)

_PATHS_SHOWN = 50


def log_description(exp: Experiment, data: RunData, position: Position, job: Job) -> None:
    mesh, usable_memory = job.mesh, workload_on(exp, job.mesh).usable_memory
    if mesh.rank == 0:
        of_the_model = describe_model(exp, mesh.world_size, mesh.device, usable_memory)
        for line in [*of_the_model, *_describe_data(exp, data, position)]:
            logger.info("%s", line)
        for warning in export_warnings(Outline(exp.model_cfg)):
            logger.warning("%s", warning)
    logger.info("output: %s", job.folder.path)


def describe_model(
    exp: Experiment, world_size: int, device: torch.device | None, usable_memory: float | None = None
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
        f"layout: {_layout(exp, world_size, outline, usable_memory)}{_hardware(device, world_size)}",
        f"precision: {cfg.params_dtype}{extras}; {_logits_form(cfg)}",
        *([f"loss: {exp.trainer_cfg.loss}"] if exp.trainer_cfg.loss else []),
        *[f"recompute: {cfg.recompute}"] * (cfg.recompute != "none"),
        *(f"memory: {', '.join(words)}" for words in [cfg.sharding_and_offloading()] if words),
        f"compile: {_compilation(cfg)}",
    ]


def _describe_data(exp: Experiment, data: RunData, position: Position) -> list[str]:
    cfg = exp.trainer_cfg
    end = position.samples + max(0, cfg.train_iters - position.step) * cfg.global_batch_size
    return _describe_source(exp, data, end) if isinstance(data, PlugInData) else _describe_paths(exp, data, end)


def _describe_source(exp: Experiment, data: PlugInData, end: int) -> list[str]:
    """`end` is the count of samples that the run will have had after its last step."""
    size = f"{data.train_samples:,}" if data.train_samples else "endless"
    lines = [f"data: {exp.data_cfg.source}; {size} training and {data.validation_samples:,} validation samples"]
    if data.train_samples:
        lines.append(f"  {end / data.train_samples:,.2f} epochs by step {exp.trainer_cfg.train_iters}")
    return lines


def _describe_paths(exp: Experiment, corpus: Corpus, end: int) -> list[str]:
    """A line of totals, and then each path's epochs once the run has had `end` samples."""
    names, cfg = exp.data_cfg.paths, exp.trainer_cfg
    source = ", ".join(names) if len(names) <= 3 else f"{len(names)} datasets"
    totals = f"data: {source}; {corpus.train_tokens:,} training and {corpus.validation_tokens:,} validation tokens"
    cursors = {cursor.source: cursor for cursor in corpus.history.phases[-1].cursors_at(end)}
    done, sizes = [0.0] * len(names), [0] * len(names)
    for dataset in corpus.datasets:
        cursor = cursors[dataset.content_id]
        done[dataset.path] += cursor.epochs_done * cursor.per_epoch
        sizes[dataset.path] += cursor.per_epoch
    epochs = sorted(
        ((samples / size, name) for samples, size, name in zip(done, sizes, names, strict=True)), reverse=True
    )
    lines = [f"  {name}: {count:,.2f} epochs by step {cfg.train_iters}" for count, name in epochs[:_PATHS_SHOWN]]
    return [totals, *lines, *[f"  {len(names) - _PATHS_SHOWN:,} more, with fewer"] * (len(names) > _PATHS_SHOWN)]


def _adapters(cfg: MegatronPPModelConfig, outline: Outline | None) -> list[str]:
    if cfg.lora is None:
        return []
    text = f"lora: rank {cfg.lora.rank}{f', {cfg.lora.moe_lora_mode}' if cfg.moe else ''}"
    if outline:
        text += f", {outline.count(outline.trained):,} trained parameters"
    return [text]


def _layout(exp: Experiment, world_size: int, outline: Outline | None, usable_memory: float | None) -> str:
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    dp = parallel.data_parallel_size(world_size)
    workload = workload_of(exp, dp, usable_memory)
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
