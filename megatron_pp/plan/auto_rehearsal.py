"""What `parallel.auto` would choose, for --dry-run. It reads no data, and may be on a login node with no card."""

import contextlib
from pathlib import Path

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.device.accelerator import select_device
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.experiment.batch_schedule import Timetable
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.plan.auto import Cluster, Plan, plan_job
from megatron_pp.plan.hardware_lookup import nominal_hardware
from megatron_pp.plan.vocabulary import vocabulary_without_data, with_vocabulary


def rehearsed_plan(
    exp: Experiment, timetable: Timetable, checkpoint: Checkpoint | None, ranks: int, run: Path | None
) -> tuple[Plan | None, list[str]]:
    """The plan for machines like this one, if there is one, and lines to print. The pins must allow `ranks`."""
    vocab_size = None
    with contextlib.suppress(DataError):  # the tokenizer may be within reach of the cluster alone
        vocab_size = vocabulary_without_data(exp, checkpoint)
    if vocab_size is None:
        return None, ["auto: the choice depends on the vocabulary; set model_cfg.vocab_size to see it here"]
    place = current_place()
    hardware = nominal_hardware(select_device(0), place.local_size if place.world_size > 1 else ranks)
    try:
        plan = plan_job(with_vocabulary(exp, vocab_size), timetable, Cluster(ranks, hardware), run)
    except ConfigError as error:
        return None, [f"warning: on this machine, {error}. `megatron-pp plan RECIPE --gpus N` plans for other machines"]
    return plan, plan.lines
