"""Runs `megatron-pp eval`, which checks the options and scores a checkpoint on held-out data or lm-eval's tasks."""

import argparse
import logging
import os
import re

from megatron_pp.checkpoint.search import find_checkpoint
from megatron_pp.cli.run_arguments import flag_of, require_in_range, tokenizer_of
from megatron_pp.config.schema.limits import MAX_SCORED_TOKENS
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import current_place
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.evaluation.options import Options, TaskOptions
from megatron_pp.evaluation.progress import Progress
from megatron_pp.evaluation.report import require_writable, write_scores
from megatron_pp.evaluation.scores import score_checkpoint
from megatron_pp.evaluation.settings import layout_of, settings_of
from megatron_pp.fault_tolerance.watchdog.watchdog import Watchdog, collective_timeout
from megatron_pp.launch.recipes import load_plug_ins
from megatron_pp.utils.terminal import log_to_terminal
from megatron_pp.utils.urls import checked_url, without_credentials

logger = logging.getLogger(__name__)

_REQUIRED_FLAGS = {
    **dict.fromkeys(TaskOptions._fields[1:], ("tasks",)),
    "log_samples": ("tasks", "output"),
    "enable_thinking": ("tasks", "apply_chat_template"),
    "max_sequences": ("data",),
}
"""Maps each flag to the other flags without which it has no effect."""
_MAX_RECORDS = 10**12
_RANGES = {
    "max_sequences": (1, _MAX_RECORDS),
    "num_fewshot": (0, 100_000),
    "max_length": (1, MAX_SCORED_TOKENS),
    "max_new_tokens": (1, MAX_SCORED_TOKENS),
}


def run(args: argparse.Namespace) -> None:
    with log_to_terminal(current_place().rank):
        try:
            load_plug_ins(args.plugins)
            options = _options(args)
            # Rank 0 may spend hours in lm-eval while the others wait in a collective. Heartbeats detect a failure.
            timeout = collective_timeout(TrainerConfig(step_timeout=None))
            mesh = Mesh(layout_of(args.overrides, options.subjects), timeout=timeout)
        except MegatronPPError as error:
            error.on_every_rank = True  # all ranks read the same arguments
            raise
        _evaluate(args, options, mesh)


def _evaluate(args: argparse.Namespace, options: Options, mesh: Mesh) -> None:
    output = args.output if mesh.rank == 0 else None
    checkpoint = find_checkpoint(args.run_dir, mesh)
    with mesh.sync_errors():
        settings = settings_of(checkpoint, args.overrides, options.subjects)
        tokenizer = tokenizer_of(checkpoint, args)
        if output:
            require_writable(output)
    logger.info("scoring %s in %s", checkpoint.folder, settings.exp.model_cfg.params_dtype)
    tune_process(mesh.device, settings.exp.trainer_cfg.cpu_threads)
    with Watchdog(settings.exp.trainer_cfg, mesh) as watchdog:
        scores = score_checkpoint(checkpoint, settings, tokenizer, options, mesh, Progress(watchdog))
        watchdog.relax("the end of the evaluation")
        with mesh.sync_errors():
            if output:
                about = {"checkpoint": str(checkpoint.folder.absolute()), "step": settings.step}
                write_scores(output, about | {"overrides": args.overrides} | scores)
                logger.info("wrote %s", output)


def _options(args: argparse.Namespace) -> Options:
    """Returns the evaluation's options. Raises ConfigError for a flag that is out of range or would have no effect."""
    for name, needed in _REQUIRED_FLAGS.items():
        for other in needed:
            if _is_given(args, name) and not _is_given(args, other):
                raise ConfigError(
                    f"{flag_of(name)} has no effect without {flag_of(other)}", advice="add that, or drop it"
                )
    require_in_range(args, _RANGES)
    if args.limit is not None and not _is_share_or_count(args.limit):
        raise ConfigError(
            f"--limit {args.limit:g} is out of range",
            advice=f"give a count of documents up to {_MAX_RECORDS:,}, or a share below 1",
        )
    data: dict[str, list[str]] = {}
    for typed in args.data or ():
        # A value is NAME=PATH or only PATH. Paths with the same name form one set.
        named = None if os.path.exists(typed) else re.fullmatch(r"([\w.-]+)=(.+)", typed, re.DOTALL)
        path = checked_url(named[2] if named else typed, "--data")
        data.setdefault(named[1] if named else without_credentials(path), []).append(path)
    tasks = TaskOptions(*(getattr(args, name) for name in TaskOptions._fields)) if args.tasks else None
    return Options(data, args.max_sequences, tasks)


def _is_share_or_count(limit: float) -> bool:
    return 0 < limit < 1 or (1 <= limit <= _MAX_RECORDS and limit.is_integer())


def _is_given(args: argparse.Namespace, name: str) -> bool:
    value = getattr(args, name)
    return bool(value) or type(value) in (int, float)  # 0 is a value too
