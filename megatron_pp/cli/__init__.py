"""The `megatron-pp` command. It parses the arguments first, and only then imports the module of the subcommand."""

import argparse
import importlib
from collections.abc import Sequence

from megatron_pp.cli.arguments import COMMANDS
from megatron_pp.cli.parser import Parser
from megatron_pp.config.schema.other_tools import find_foreign_key
from megatron_pp.launch.closed_pipes import ignoring_closed_pipes
from megatron_pp.launch.error_reporting import reporting_errors
from megatron_pp.launch.recipes import add_plugins_argument
from megatron_pp.utils.garbage_collection import collector_paused
from megatron_pp.utils.terminal import log_to_terminal


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the subcommand that `argv` names. An error that the user can fix ends the process with one message."""
    with ignoring_closed_pipes():
        args = parse(argv)
    with reporting_errors(), log_to_terminal(rank=0), ignoring_closed_pipes():
        with collector_paused():  # importing torch leaves no garbage, so a collection would only cost time
            module = importlib.import_module(COMMANDS[args.command].module)
        module.run(args)


def build_parser() -> Parser:
    parser = Parser(prog="megatron-pp", description="Training, and the tools around a run.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.summary, description=command.summary))
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses a command line, in which `key=value` overrides may come before, between and after the options."""
    parser = build_parser()
    args, leftovers = parser.parse_known_args(argv)
    if leftovers:
        takes_overrides = hasattr(args, "overrides")
        unknown_flags = [argument for argument in leftovers if argument.startswith("-")]
        for flag in unknown_flags:
            if takes_overrides and (foreign := find_foreign_key(flag)):
                parser.error(str(foreign.as_bare_flag()))
        if unknown_flags or not takes_overrides:
            parser.error(f"unrecognized arguments: {' '.join(leftovers)}")
        # argparse stops filling a positional list at the first option, so the later overrides are left over.
        args.overrides = [*args.overrides, *leftovers]
    if args.command == "train":
        _take_plug_ins_after_recipe(args)
    return args


def _take_plug_ins_after_recipe(args: argparse.Namespace) -> None:
    """Takes `--plugins` out of the recipe's own arguments, since plug-ins must be loaded before the recipe is."""
    parser = Parser("megatron-pp train", add_help=False, allow_abbrev=False)
    add_plugins_argument(parser)
    after_recipe, args.arguments = parser.parse_known_args(args.arguments)
    args.plugins = [*args.plugins, *after_recipe.plugins]
