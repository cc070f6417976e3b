"""Runs `megatron-pp plan`, which estimates memory and throughput for one layout, or searches for the best layouts."""

import argparse
import math
from dataclasses import replace

from megatron_pp.cli.run_arguments import flag_of
from megatron_pp.config.auto import fewest_ranks
from megatron_pp.config.model import SIZE_KEYS
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema.keys import checked
from megatron_pp.config.schema.origins import is_set
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.device.accelerator import HOST
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.launch.dry_run import resolve_offline
from megatron_pp.launch.recipes import load_plug_ins, load_recipe
from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.plan.auto import Cluster, estimate_of, plan_job
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.hardware_lookup import hardware_named, nominal_hardware
from megatron_pp.plan.report import describe_layout, describe_search
from megatron_pp.plan.search import search
from megatron_pp.plan.vocabulary import vocabulary_without_data
from megatron_pp.train.startup.starting_points import StartingPoints
from megatron_pp.train.state.identity import RequestedExperiment
from megatron_pp.utils.garbage_collection import collector_paused

_LAYOUTS_SHOWN = 5


@collector_paused()  # a plan leaves little garbage, and each full collection scans all of torch
def run(args: argparse.Namespace) -> None:
    for name in ("gpus", "memory_gb", "host_memory_gb", "gpus_per_node", "efficiency"):
        most = 1 if name == "efficiency" else math.inf
        if (value := getattr(args, name)) is not None and not 0 < value <= most:
            limit = " and at most 1" if most == 1 else ""
            raise ConfigError(f"{flag_of(name)} {value} is out of range", advice=f"it must be above 0{limit}")
    load_plug_ins(args.plugins)
    asked = checked(Experiment, apply_overrides(load_recipe(args.recipe), args.overrides))
    ranks = args.gpus or fewest_ranks(asked)
    is_auto = asked.model_cfg.parallel.auto and not args.search
    hardware = _hardware(args, ranks, is_auto)
    if is_auto:
        exp = _resolved(asked, ranks)
        plan = plan_job(exp, exp.batch_schedule(), Cluster(ranks, hardware), run=None)
        print(*plan.lines, "", *describe_layout(estimate_of(exp, plan)), sep="\n")
        return
    if not args.search:
        print(*describe_layout(Estimate(_resolved(asked, ranks), ranks, hardware)), sep="\n")
        return
    # The recipe's own layout need not suit this many ranks, so the search starts from no parallelism.
    kept = {key: getattr(asked.model_cfg.parallel, key) for key in ("grad_bucket_size", "memory_limit_gb", "send_time")}
    model = replace(asked.model_cfg, parallel=ParallelConfig(**kept))
    on_one_rank = replace(asked, model_cfg=model, trainer_cfg=replace(asked.trainer_cfg, micro_batch_size=1))
    found = search(_resolved(on_one_rank, 1), ranks, hardware, _LAYOUTS_SHOWN)
    if not found:
        raise ConfigError(
            f"no layout on {ranks} x {hardware.name} both fits in memory and divides the model, data_cfg.seq_len and "
            f"trainer_cfg.global_batch_size={asked.trainer_cfg.global_batch_size}",
            advice="try other --gpus or another batch",
        )
    print(*describe_search(found, asked), sep="\n")


def _hardware(args: argparse.Namespace, ranks: int, is_auto: bool) -> Hardware:
    """Returns the hardware that `--gpu` names, changed by the other flags.

    For `parallel.auto` on the CPU it has the nominal figures that a job's planner uses, so that both choose alike.
    """
    is_nominal = is_auto and args.gpu.lower() == "cpu"
    known = nominal_hardware(HOST, ranks) if is_nominal else hardware_named(args.gpu, ranks)
    return known._replace(
        memory=args.memory_gb * GB if args.memory_gb else known.memory,
        host_memory=args.host_memory_gb * GB if args.host_memory_gb else known.host_memory,
        ranks_per_node=args.gpus_per_node or known.ranks_per_node,
        efficiency=args.efficiency or known.efficiency,
    )


def _resolved(experiment: Experiment, ranks: int) -> Experiment:
    """Returns the experiment resolved and checked for `ranks` ranks, with a vocabulary size found without the data."""
    asked = RequestedExperiment(experiment)
    found = StartingPoints(asked.exp, asked.output_dir, "look").peek()
    cfg = asked.exp.model_cfg
    if found.missing_parent and not (cfg.pretrained or any(is_set(cfg, size) for size in SIZE_KEYS)):
        raise ConfigError(
            f"{found.missing_parent} holds no checkpoint, and the recipe leaves the model's sizes to it",
            advice="correct that path, or set the sizes",
        )
    exp, warnings = resolve_offline(asked, found, ranks)
    batch_schedule = exp.batch_schedule()
    batch_schedule.validate()
    exp.validate_shapes(ranks, batch_schedule)
    for warning in warnings:
        print(f"warning: {warning}")
    if exp.model_cfg.vocab_size is None:
        named = exp.data_cfg.tokenizer
        exp.model_cfg.vocab_size = load_tokenizer(named).vocab_size if named else vocabulary_without_data(exp, None)
        if exp.model_cfg.vocab_size is None:
            raise ConfigError(
                "a plan reads no data, so it needs model_cfg.vocab_size or data_cfg.tokenizer", advice="set one"
            )
        if not exp.model_cfg.parallel.auto:
            exp.model_cfg.validate_layout()
    return exp
