"""Trains a dense model and one with experts on real text, in bf16 and under each FP8 recipe, and compares the losses.

A CPU emulates the recipes. A second bf16 run, whose only change is the micro-batch size, shows how far rounding alone
moves a curve. It exits non-zero if a recipe's training or validation loss leaves the tolerance.
"""

import argparse
import contextlib
import io
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness.short import parse_with_short_form

from megatron_pp import lm_trainer, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.kernels.fp8.linear import RECIPES

MODELS = {"dense": "tiny", "moe": "tiny_moe"}
# Every width is at least two blocks, so that scales by block differ from those by row.
MODEL = (
    "model_cfg.num_layers=2",
    "model_cfg.hidden_size=256",
    "model_cfg.ffn_hidden_size=768",
    "model_cfg.compile=None",
)
SETTINGS = ("optim_cfg.lr=1e-3", "trainer_cfg.global_batch_size=8", "trainer_cfg.micro_batch_size=8")
WINDOW = 20
"""Training losses are compared as means over this many steps."""
TOLERANCE = 0.02


class Curve(NamedTuple):
    losses: list[float]
    validation: float

    @property
    def means(self) -> list[float]:
        return [statistics.fmean(self.losses[start : start + WINDOW]) for start in range(0, len(self.losses), WINDOW)]


def train(model: str, args: argparse.Namespace, *overrides: str) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        steps = [f"trainer_cfg.{key}={args.steps}" for key in ("train_iters", "eval_interval")]
        places = f"data_cfg.paths={args.data}", f"trainer_cfg.output_dir={folder}"
        experts = ["model_cfg.moe.ffn_hidden_size=256"] if model == "moe" else []
        settings = [*MODEL, *SETTINGS, *experts, *steps, *places, *args.overrides, *overrides]
        with contextlib.redirect_stdout(io.StringIO()):
            lm_trainer.train(apply_overrides(load_recipe(MODELS[model]), settings))
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    validation = [line["val_loss"] for line in lines if "val_loss" in line]
    return Curve([line["loss"] for line in lines if "loss" in line], validation[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--data", default="builtin:python", help="a text file, or the prefix of a Megatron dataset")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    args = parse_with_short_form(parser, steps=20, models=["moe"], recipes=["block"])
    failures = []
    print("| Model | Run | First loss | Last mean | Validation loss | Widest gap in a mean | Gap in validation |")
    print("|---|---|---|---|---|---|---|")
    for model in args.models:
        runs = {"bf16": [], "bf16, in two micro-batches": ["trainer_cfg.micro_batch_size=4"]}
        runs |= {recipe: ["model_cfg.fp8=true", f"model_cfg.fp8_recipe={recipe}"] for recipe in args.recipes}
        curves = {}
        for name, overrides in runs.items():
            curves[name] = curve = train(model, args, *overrides)
            plain = curves["bf16"]
            widest = max((mean / other - 1 for mean, other in zip(curve.means, plain.means, strict=True)), key=abs)
            gaps = widest, curve.validation / plain.validation - 1
            figures = [f"{loss:.4f}" for loss in (curve.losses[0], curve.means[-1], curve.validation)]
            print("|", " | ".join([model, name, *figures, *(f"{gap:+.2%}" for gap in gaps)]), "|", flush=True)
            if name in RECIPES and not all(abs(gap) <= TOLERANCE for gap in gaps):
                failures.append(f"{model} under {name} is over {TOLERANCE:.0%} from bf16")
            if name in RECIPES and curve.losses == plain.losses:
                failures.append(f"{model} under {name} has exactly the bf16 losses, so it did not run in FP8")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
