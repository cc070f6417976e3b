"""Train a recipe, by its file or its built-in name. Under torchrun: torchrun -m megatron_pp train RECIPE."""

import argparse

from megatron_pp import lm_trainer
from megatron_pp.cli.parser import Parser
from megatron_pp.launch.recipes import (
    add_plugins_argument,
    as_if_run,
    builtin_recipes,
    find_recipe,
    load_plug_ins,
    load_recipe,
    run_main_block,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    builtin = ", ".join(builtin_recipes())
    parser.add_argument("recipe", metavar="RECIPE", help=f"a recipe's file, a run's config.yaml, or one of {builtin}")
    add_plugins_argument(parser)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="key=value overrides, --dry-run or --help")


def run(args: argparse.Namespace) -> None:
    path = find_recipe(args.recipe)
    parser = Parser("megatron-pp train", add_help=False, allow_abbrev=False)
    add_plugins_argument(parser)
    after_recipe, arguments = parser.parse_known_args(args.arguments)
    load_plug_ins([*args.plugins, *after_recipe.plugins])
    with as_if_run(path, arguments):
        if not run_main_block(path):
            lm_trainer.main(load_recipe(str(path)))
