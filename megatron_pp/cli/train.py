"""Runs `megatron-pp train`, which loads the plug-ins and then runs the recipe as `python recipe.py` would."""

import argparse

from megatron_pp import lm_trainer
from megatron_pp.launch.recipes import (
    as_if_run,
    find_recipe,
    load_plug_ins,
    load_recipe,
    run_main_block,
)


def run(args: argparse.Namespace) -> None:
    path = find_recipe(args.recipe)
    load_plug_ins(args.plugins)
    with as_if_run(path, args.arguments):
        if not run_main_block(path):
            lm_trainer.main(load_recipe(str(path)))
