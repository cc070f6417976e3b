"""Trains the models of the tiny Qwen3.5, gpt-oss and DeepSeek-V3 recipes, against transformers at its fastest.

transformers runs in each precision and with each of its expert implementations that a short trial finds competitive,
eager and compiled. `--scale 2` doubles every width. The short form has only its fastest eager setting.
"""

import argparse
from dataclasses import replace

from harness.common import Remote, hardware, parse_sizes
from harness.trainers import PRECISIONS, Ours, PeerSetting, Transformers, competitive, print_ratio, time_in_turns

from megatron_pp import MegatronPPModelConfig, load_recipe
from megatron_pp.experiment.model import resolve_model

RECIPES = ("tiny_qwen3_5", "tiny_gpt_oss", "tiny_deepseek_v3")
WIDTHS = {
    "linear_attention": ("key_head_dim", "value_head_dim"),
    "latent_attention": ("query_rank", "key_value_rank", "rotary_head_dim", "value_head_dim"),
    "moe": ("ffn_hidden_size",),
}


def model_of(recipe: str, args: argparse.Namespace) -> MegatronPPModelConfig:
    """Returns the recipe's model at this scale. It has no load-balancing loss, as transformers leaves that out."""
    cfg = resolve_model(replace(load_recipe(recipe).model_cfg, vocab_size=args.vocab))
    cfg.moe.aux_loss_coeff = 0
    sections = [(getattr(cfg, name), keys) for name, keys in WIDTHS.items()]
    for section, keys in [(cfg, ("hidden_size", "ffn_hidden_size", "head_dim")), *sections]:
        for key in keys if section else ():
            setattr(section, key, args.scale * getattr(section, key))
    return cfg


def main() -> None:
    sizes = {"scale": 1, "seq-len": 128, "vocab": 257, "micro-batch-size": 4, "micro-batches": 4, "threads": 1}
    large = {"scale": 2, "seq-len": 512, "vocab": 8000, "micro-batch-size": 2, "micro-batches": 2}
    args = parse_sizes(__doc__, sizes | {"steps": 9}, large)
    print(f"{hardware()}\n{vars(args)}")
    for recipe in RECIPES:
        print(f"\n{recipe}")
        cfg = model_of(recipe, args)
        settings = competitive(args, cfg, [PeerSetting(precision, experts="grouped_mm") for precision in PRECISIONS])
        others = [replace(each, experts=kind) for each in settings for kind in ("eager", "batched_mm")]
        settings = competitive(args, cfg, settings + others)
        if not args.short:  # a loop over experts compiles anew for their row counts, and stays slower
            settings += [replace(each, compiled=True) for each in settings if each.experts != "eager"]
        trainers = {"megatron_pp": Remote(Ours, args, cfg)}
        trainers |= {f"transformers {setting}": Remote(Transformers, args, cfg, setting) for setting in settings}
        print_ratio(time_in_turns(trainers, args.steps), "megatron_pp", "transformers")


if __name__ == "__main__":
    main()
