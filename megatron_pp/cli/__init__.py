"""The `megatron-pp` command. It parses the arguments first, and only then imports the module of the subcommand."""

import argparse
import importlib
from collections.abc import Sequence

from megatron_pp.cli.arguments import COMMANDS
from megatron_pp.cli.parser import Parser
from megatron_pp.config.schema.other_tools import find_foreign_key
from megatron_pp.launch.error_reporting import reporting_errors
from megatron_pp.launch.recipes import add_plugins_argument
from megatron_pp.utils.garbage_collection import collector_paused
from megatron_pp.utils.terminal import log_to_terminal


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with reporting_errors(), log_to_terminal(rank=0):
        with collector_paused():  # all that torch makes as it loads stays, so scanning it would only cost time
            module = importlib.import_module(COMMANDS[args.command].module)
        module.run(args)


def build_parser() -> Parser:
    parser = Parser(prog="megatron-pp", description="Training, and the tools around a run.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.summary, description=command.summary))
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    for argument in rest if hasattr(args, "overrides") else ():
        if argument.startswith("-") and (foreign := find_foreign_key(argument)):
            parser.error(str(foreign.as_bare_flag()))
    if rest and (not hasattr(args, "overrides") or any(argument.startswith("-") for argument in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes no more of a list once an option has come between
        args.overrides = [*args.overrides, *rest]
    if args.command == "train":
        _take_plug_ins_after_recipe(args)
    return args


def _take_plug_ins_after_recipe(args: argparse.Namespace) -> None:
    """What follows the recipe is left for the recipe to read, except that plug-ins must be loaded before it is."""
    parser = Parser("megatron-pp train", add_help=False, allow_abbrev=False)
    add_plugins_argument(parser)
    after_recipe, args.arguments = parser.parse_known_args(args.arguments)
    args.plugins = [*args.plugins, *after_recipe.plugins]
