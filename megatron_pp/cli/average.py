"""Average the weights of several checkpoints into a new checkpoint."""

import argparse
import logging
from pathlib import Path

from megatron_pp.checkpoint.averaging import average
from megatron_pp.checkpoint.history import Checkpoint, find_checkpoint
from megatron_pp.checkpoint.streamed_save import free_output
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.launch.recipes import add_plugins_argument, load_plug_ins

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "two or more checkpoints; a run's output_dir stands for its newest"
    parser.add_argument("checkpoints", nargs="+", metavar="CHECKPOINTS", type=Path, help=text)
    parser.add_argument("--output", required=True, metavar="DIR", type=Path, help="a new or empty folder")
    add_plugins_argument(parser)


def run(args: argparse.Namespace) -> None:
    if len(args.checkpoints) < 2:
        raise ConfigError(
            f"{args.checkpoints[0]} stands for one checkpoint, and an average needs two or more; "
            "name each, as in RUN_DIR/checkpoints/step_*"
        )
    output = free_output(args.output)
    load_plug_ins(args.plugins)
    found: dict[Path, Checkpoint] = {}
    for path in args.checkpoints:
        checkpoint = find_checkpoint(path, Mesh.alone())
        if found.setdefault(checkpoint.folder.resolve(), checkpoint) is not checkpoint:
            raise ConfigError(f"{checkpoint.folder} is named twice, so it would count double; name it once")
        logger.info("taking %s", checkpoint.folder)
    average(list(found.values()), output)
    logger.info("averaged %d checkpoints into %s", len(found), args.output)
