"""The `megatron-pp` command. It parses the arguments first, and only then imports the module of the subcommand."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from megatron_pp.cli.arguments import COMMANDS
from megatron_pp.cli.overrides import in_typed_order, mistake_in
from megatron_pp.cli.parser import Parser
from megatron_pp.launch.closed_pipes import ignoring_closed_pipes
from megatron_pp.launch.deprecations import logging_deprecated_keys
from megatron_pp.launch.error_reporting import reporting_errors
from megatron_pp.launch.recipes import add_plugins_argument
from megatron_pp.utils.garbage_collection import collector_paused
from megatron_pp.utils.terminal import log_to_terminal


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the subcommand that `argv` names. An error that the user can fix ends the process with one message."""
    with ignoring_closed_pipes():
        args = parse(argv)
    with reporting_errors(), log_to_terminal(rank=0), logging_deprecated_keys(rank=0), ignoring_closed_pipes():
        with collector_paused():  # importing torch leaves no garbage, so a collection would only cost time
            module = importlib.import_module(COMMANDS[args.command].module)
        module.run(args)


def build_parser() -> Parser:
    parser = Parser(prog="megatron-pp", description="Training, and the tools around a run.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        command.add_arguments(subparser)
        subparser.allow_abbrev = not subparser.takes_overrides  # or `--cp=2` would be short for `--cpus-per-node=2`
        parser.commands[name] = subparser
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses a command line. Overrides (`key=value` or `--key=value`) may come before, between and after options."""
    argv = sys.argv[1:] if argv is None else argv
    parser = build_parser()
    args, leftovers = parser.parse_known_args(argv)
    subparser = parser.commands[args.command]
    if subparser.takes_overrides:
        if mistake := mistake_in(leftovers, args.command, subparser.options):
            parser.error(mistake)
        # argparse stops filling a positional list at the first option, so the later overrides are left over.
        args.overrides = in_typed_order([*args.overrides, *leftovers], argv)
    elif leftovers:
        parser.error(f"unrecognized arguments: {' '.join(leftovers)}")
    if args.command == "train":
        _take_plug_ins_after_recipe(args)
    return args


def _take_plug_ins_after_recipe(args: argparse.Namespace) -> None:
    """Takes `--plugins` out of the recipe's own arguments, since plug-ins must be loaded before the recipe is."""
    parser = Parser("megatron-pp train", add_help=False, allow_abbrev=False)
    add_plugins_argument(parser)
    after_recipe, args.arguments = parser.parse_known_args(args.arguments)
    args.plugins = [*args.plugins, *after_recipe.plugins]
