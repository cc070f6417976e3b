"""The `megatron-pp` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence
from types import ModuleType

from megatron_pp.cli.parser import Parser
from megatron_pp.launch.error_reporting import reporting_errors
from megatron_pp.train.terminal import log_to_terminal


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with reporting_errors(), log_to_terminal(rank=0):
        _subcommands()[args.command].run(args)


def _subcommands() -> dict[str, ModuleType]:
    """A module whose name would be a keyword ends in an underscore."""
    modules = {info.name: importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)}
    return {name.removesuffix("_"): module for name, module in modules.items() if hasattr(module, "add_arguments")}


def build_parser() -> Parser:
    parser = Parser(prog="megatron-pp", description="Training, and the tools around a run.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _subcommands().items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "overrides") or any(argument.startswith("-") for argument in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes no more of a list once an option has come between
        args.overrides = [*args.overrides, *rest]
    return args
