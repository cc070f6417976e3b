"""The summary of a run that the start-up log and --dry-run print: its model, layout, batch schedule and data."""

import contextlib
import itertools
import logging
from collections import Counter

import torch

from megatron_pp.checkpoint.assets import base_file
from megatron_pp.checkpoint.huggingface.exported_tensors import export_warnings
from megatron_pp.config.compile import fill_from_level
from megatron_pp.config.model import LAYER_PLUG_INS, PRETRAINED_KEY, MegatronPPModelConfig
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
from megatron_pp.train.state.identity import INIT_KEY
from megatron_pp.train.state.job import Job
from megatron_pp.utils.text import counted

logger = logging.getLogger(__name__)

_PATHS_SHOWN = 50


def log_description(
    exp: Experiment, data: RunData, named_sets: NamedSets, start: Start, workload: Workload, job: Job
) -> None:
    """Logs the summary on rank 0. Every rank calls it, since partitioning the pipeline may refuse a memory limit."""
    mesh = job.mesh

    def log() -> None:
        outline = outline_of(exp.model_cfg)  # it takes a while to build, so both of its uses share it
        lines = describe_model(exp, mesh.world_size, mesh.device, workload, outline)
        lines += describe_random_base(exp, start)
        lines += describe_batch_schedule(exp, start.batch_schedule)
        lines += describe_data(exp, data, named_sets, start.batch_schedule)
        for line in lines:
            logger.info("%s", line)
        for warning in warnings_of_export(exp.model_cfg, start, outline):
            logger.warning("%s", warning)

    mesh.run_on_rank_0(log)
    logger.info("output: %s", job.folder.path)


def warnings_of_export(cfg: MegatronPPModelConfig, start: Start, outline: Outline | None = None) -> list[str]:
    """Returns why a Hugging Face export of the run's model would be refused, or what it would lack."""
    base_config = base_file(start.checkpoint, "config.json") if start.checkpoint else {}
    if cfg.pretrained and not base_config:
        with contextlib.suppress(MegatronPPError):  # the files may be out of reach on a resume, or on a login node
            base_config = read_config(cfg.pretrained)
    return export_warnings(outline or outline_of(cfg), base_config)


def describe_random_base(exp: Experiment, start: Start) -> list[str]:
    """Returns a line if a new LoRA run freezes a base model of random weights, which is seldom meant outside a test."""
    loads_weights = exp.model_cfg.pretrained or exp.checkpoint_cfg.init_from
    if exp.model_cfg.lora is None or start.kind != "new" or loads_weights:
        return []
    return [f"base model: random weights, which LoRA freezes; to load trained ones, set {PRETRAINED_KEY} or {INIT_KEY}"]


def describe_batch_schedule(exp: Experiment, schedule: BatchSchedule) -> list[str]:
    """Returns a line with the run's length, and a line for each span of steps that have one phase and batch shape."""
    lines = [f"plan: {counted(schedule.end, 'step')}, {schedule.tokens_after(schedule.end):,} tokens"]
    if exp.trainer_cfg.batch_ramp or exp.data_cfg.phases:
        shape_starts = [batching.first_step for batching, _ in schedule.stretches()]
        phase_starts = [step for step in schedule.first_steps_of_phases if shape_starts and step > shape_starts[0]]
        boundaries = [*sorted({*shape_starts, *phase_starts}), schedule.end + 1]
        for first, following in itertools.pairwise(boundaries):
            last = following - 1
            phase = f", phase {schedule.phase_of(first) + 1}" if exp.data_cfg.phases else ""
            lines.append(
                f"  steps {first:,} to {last:,}{phase}: {counted(len(schedule.samples_of(first)), 'sequence')} of "
                f"{schedule.seq_len_of(first):,}, up to {schedule.tokens_after(last):,} tokens"
            )
    if schedule.skipped:
        lines.append(f"  {len(schedule.skipped):,} of the steps skipped")
    return lines


def describe_data(exp: Experiment, data: RunData, named_sets: NamedSets, schedule: BatchSchedule) -> list[str]:
    """Returns lines on the training data, with its epochs by the end of the run, and on the named validation sets."""
    has_steps_left = schedule.end > schedule.past.steps
    samples = schedule.samples_of(schedule.end).stop if has_steps_left else schedule.past.samples
    if isinstance(data, PlugInData):
        lines = _describe_plug_in_data(exp, data, samples)
    else:
        lines = _describe_corpus(exp, data, samples)
    most = exp.trainer_cfg.eval_iters * exp.trainer_cfg.global_batch_size
    caveat = ", without bits per byte" if named_sets.token_bytes is None else ""
    for name, named_set in named_sets.sets.items():
        scored = f"{min(most, named_set.sequences):,} of its {counted(named_set.sequences, 'sequence')}"
        lines.append(f"validation {name}: {scored} of {named_set.seq_len:,}{caveat}")
    return lines


def _describe_plug_in_data(exp: Experiment, data: PlugInData, samples: int) -> list[str]:
    """Returns a line of totals, and one with the epochs once the run has consumed `samples` samples."""
    size = f"{data.train_samples:,}" if data.train_samples else "endless"
    lines = [f"data: {exp.data_cfg.source}; {size} training and {data.validation_samples:,} validation samples"]
    if data.train_samples:
        lines.append(f"  {samples / data.train_samples:,.2f} epochs by step {exp.trainer_cfg.train_iters}")
    return lines


def _describe_corpus(exp: Experiment, corpus: Corpus, samples: int) -> list[str]:
    """Returns a line of totals, and each path's epochs and tokens once the run has consumed `samples` samples."""
    path_of = {}
    for phase in corpus.phases:
        for dataset in phase.datasets:
            path_of[dataset.content_id] = phase.planned.cfg.paths[dataset.path]
    names = list(dict.fromkeys(path_of.values()))
    shown = ", ".join(names) if len(names) <= 3 else f"{len(names)} datasets"
    lines = [f"data: {shown}; {corpus.train_tokens:,} training and {corpus.validation_tokens:,} validation tokens"]

    loader_state = corpus.loader_state
    tokens_of = loader_state.tokens_at(samples)
    # A path may hold several sources. Its epochs are the mean of theirs, weighted by their sizes.
    done, sizes, tokens = Counter[str](), Counter[str](), Counter[str]()
    for source, cursor in loader_state.cursors_at(samples).items():
        name = path_of.get(source) or loader_state.sources[source].path or loader_state.sources[source].name
        size = cursor.per_epoch * cursor.cuts[-1].seq_len
        done[name] += round(cursor.epochs_done * size)
        sizes[name] += size
        tokens[name] += tokens_of[source]
    epochs = sorted(((done[name] / size, name) for name, size in sizes.items()), reverse=True)
    for count, name in epochs[:_PATHS_SHOWN]:
        lines.append(f"  {name}: {count:,.2f} epochs by step {exp.trainer_cfg.train_iters}, {tokens[name]:,} tokens")
    if len(epochs) > _PATHS_SHOWN:
        lines.append(f"  {len(epochs) - _PATHS_SHOWN:,} more, with fewer")
    return lines


def describe_model(
    exp: Experiment,
    world_size: int,
    device: torch.device | None,
    workload: Workload | None = None,
    outline: Outline | None = None,
) -> list[str]:
    """Returns lines on the model's size, parallel layout, precision, memory savings, compilation and SDC checks.

    A dry run passes no `device`. The `workload` and the model's `outline` are worked out here if they are not given.
    """
    cfg = exp.model_cfg
    if outline is None and cfg.vocab_size is not None:
        outline = Outline(cfg)
    if outline:
        size = f"vocabulary {cfg.vocab_size:,}, {outline.count(outline.base_shapes):,} parameters"
    else:
        size = "vocabulary from the data"
    experts = f"{cfg.moe.top_k} of {cfg.moe.num_experts} experts, " if cfg.moe else ""
    lines = [f"model: {counted(cfg.num_layers, 'layer')} of width {cfg.hidden_size}, {experts}{size}"]
    lines += [f"{key}: {getattr(cfg, key)}" for key in ("family", *LAYER_PLUG_INS) if getattr(cfg, key)]
    if cfg.mtp:
        lines.append(f"multi-token prediction: {len(cfg.mtp_layers)} ahead, weighted {cfg.mtp.loss_coeff:g}")
    lines += _describe_lora(cfg, outline)
    lines.append(
        f"layout: {_describe_layout(exp, world_size, outline, workload)}{_describe_hardware(device, world_size)}"
    )
    fp8 = ", FP8 matmuls" if cfg.fp8 else ""
    residual = ", fp32 residual" if cfg.fp32_residual_connection else ""
    lines.append(f"precision: {cfg.params_dtype}{fp8}{residual}; {_describe_logits(cfg)}")
    if exp.trainer_cfg.loss:
        lines.append(f"loss: {exp.trainer_cfg.loss}")
    if cfg.recompute != "none":
        lines.append(f"recompute: {cfg.recompute}")
    if memory_savings := cfg.sharding_and_offloading():
        lines.append(f"memory: {', '.join(memory_savings)}")
    lines.append(f"compile: {_describe_compilation(cfg)}")
    if interval := exp.trainer_cfg.replay_interval:
        how_often = "every step" if interval == 1 else f"every {interval:,} steps, and after the job's last"
        lines.append(f"silent data corruption (SDC) checks: {how_often}")
    return lines


def _describe_lora(cfg: MegatronPPModelConfig, outline: Outline | None) -> list[str]:
    if cfg.lora is None:
        return []
    text = f"lora: rank {cfg.lora.rank}"
    if cfg.moe:
        text += f", {cfg.lora.moe_lora_mode}"
    if outline:
        text += f", {outline.count(outline.trained):,} trained parameters"
    return [text]


def _describe_layout(exp: Experiment, world_size: int, outline: Outline | None, workload: Workload | None) -> str:
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    if parallel.awaits_a_plan:
        return "chosen when the job starts"
    dp = parallel.data_parallel_size(world_size)
    workload = workload or workload_of(exp, dp)
    count = workload.micro_batches
    layers = ""
    schedule: str = parallel.schedule if parallel.pp > 1 else "no pipeline"
    if parallel.pp > 1 and outline:
        layout = choose_layout(cfg, workload, outline)
        schedule = layout.fastest(count)[0]
        if parallel.schedule == "auto":
            schedule += " (auto)"
        layers = f", layers {layers_as_text(layout.layer_counts)}"
    other_degrees = "".join(f" {key}={size}" for key in ("tp", "cp", "ep") if (size := getattr(parallel, key)) > 1)
    micro_batches = counted(count, "micro-batch", "micro-batches")
    return f"pp={parallel.pp} dp={dp}{other_degrees}, {schedule}, {micro_batches} a step{layers}"


def _describe_hardware(device: torch.device | None, world_size: int) -> str:
    if device is None:
        return ""
    threads = torch.get_num_threads()
    backend = f" over {backend_for(device)}" if world_size > 1 else ""
    return f"; {device_name(device)}{backend}, {counted(threads, 'thread')} a rank"


def _describe_logits(cfg: MegatronPPModelConfig) -> str:
    if cfg.value_head:
        return "a value head, in float32"
    if cfg.fused_loss:
        return f"fused head and loss, no full logits (fp32_output={cfg.fp32_output})"
    return f"{'float32' if cfg.fp32_output else cfg.params_dtype} logits (fp32_output={cfg.fp32_output})"


def _describe_compilation(cfg: MegatronPPModelConfig) -> str:
    settings = fill_from_level(cfg.compile, cfg.default_compile_level)
    if settings is None:
        return "off"
    mode = f" in {settings.mode} mode" if settings.backend == "inductor" else ""
    return f"each block, {settings.backend}{mode}; the first step and the first evaluation take longer"
