"""Trains under many parallel layouts, and compares each run with one process.

The cases are every pair of kinds of parallelism, each family under each kind, and seeded random layouts. Random layouts
also end stages inside layers, and use ZeRO and offloading. Campaigns change their batch size, data blend and sequence
length as they go. Every run resumes under another layout halfway. The check exits non-zero if any run leaves the
promised tolerances.
"""

import argparse
import contextlib
import io
import itertools
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness.short import parse_with_short_form

sys.path.insert(0, str(Path(__file__).parent.parent))

from megatron_pp import ConfigError
from megatron_pp.config.parallel import layers_as_text
from tests.families.models import MODELS
from tests.helpers import VOCAB, read_metrics, tiny_experiment, train, write_dataset
from tests.ranks import Ranks

PARALLELISMS = ("pp", "dp", "tp", "cp", "ep")
SCHEDULES = ("auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v", "searched")
TOLERANCES = {"loss": 1e-4, "val_loss": 1e-4, "val_loss/set": 1e-4, "grad_norm": 1e-3}
MOE = "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, num_shared_experts: 1, num_dense_layers: 1}"
OPTIONS = [
    ["", MOE],
    ["", "", "model_cfg.lora={rank: 4, dropout: 0.1}"],
    ["", "optim_cfg.name=muon"],
    ["", "model_cfg.tie_embeddings=true"],
    ["", "model_cfg.hidden_dropout=0.1"],
    ["", "model_cfg.qk_norm=true", "model_cfg.qkv_bias=true", "model_cfg.sliding_window=5"],
    ["", "model_cfg.vocab_size=67"],
    ["", "model_cfg.num_layers=5"],
]


class Layout(NamedTuple):
    ranks: int
    overrides: list[str]

    def __str__(self) -> str:
        return f"{self.ranks} ranks: " + " ".join(
            override.split(".", override.partition("=")[0].count("."))[-1] for override in self.overrides
        )


def pair_layouts() -> list[Layout]:
    """Returns each kind of parallelism alone, and each pair of kinds. Each kind doubles the ranks, `ep` too."""
    sets = [*itertools.combinations(PARALLELISMS, 1), *itertools.combinations(PARALLELISMS, 2)]
    size = "trainer_cfg.micro_batch_size=2"
    return [Layout(2 ** len(keys), [size, *(f"model_cfg.parallel.{k}=2" for k in keys if k != "dp")]) for keys in sets]


def family_layouts(has_experts: bool) -> list[Layout]:
    """Returns each kind of parallelism alone, `zbv`, and `cp` with more ranks than a tensor-parallel rank has heads."""
    splits = ["{pp: 2}", "{}", "{tp: 2}", "{cp: 2}", "{ep: 2}" if has_experts else "{pp: 2, schedule: dualpipe_v}"]
    layouts = [Layout(2, [f"model_cfg.parallel={split}"]) for split in (*splits, "{pp: 2, schedule: zbv}")]
    return [
        *layouts,
        Layout(8, ["model_cfg.parallel={tp: 2, cp: 4}"]),
        Layout(4, ["model_cfg.parallel={tp: 2, cp: 2}"]),
    ]


def random_layout(rng: random.Random, model: list[str], most_ranks: int) -> Layout:
    while True:
        overrides = [f"model_cfg.parallel.{key}={rng.choice([1, 1, 2, 2, 4])}" for key in PARALLELISMS if key != "dp"]
        overrides = [override for override in overrides if not override.endswith("=1")] + [
            f"model_cfg.parallel.schedule={rng.choice(SCHEDULES)}",
            f"model_cfg.recompute={rng.choice(['none', 'selective', 'full'])}",
            f"model_cfg.fused_loss={rng.random() < 0.7}",
            f"trainer_cfg.micro_batch_size={rng.choice([1, 2, 4])}",
            f"model_cfg.parallel.zero={rng.choice([1, 2, 3])}",
            *(["model_cfg.parallel.zero_ranks=2"] if rng.random() < 0.2 else []),
            f"model_cfg.offload={rng.choice(['None', 'optimizer', 'activations', 'optimizer,activations'])}",
        ]
        ranks = rng.choice([count for count in (2, 4, 8, 8) if count <= most_ranks])
        with contextlib.suppress(ConfigError):
            cfg = tiny_experiment("unread", "unwritten", *model, *overrides).resolved(ranks).model_cfg
            stages = cfg.parallel.pp * rng.choice(cfg.parallel.stage_choices(cfg.num_layers))
            if stages > 1 and rng.random() < 0.6:  # so small a model ends a stage inside a layer only if told to
                ends = [0, *sorted(rng.sample(range(1, 2 * cfg.num_layers), stages - 1)), 2 * cfg.num_layers]
                split = layers_as_text((end - start) / 2 for start, end in itertools.pairwise(ends)).replace(" ", "")
                overrides.append(f"model_cfg.parallel.layer_split={split}")
                tiny_experiment("unread", "unwritten", *model, *overrides).resolved(ranks)
            return Layout(ranks, overrides)


def random_campaign(rng: random.Random, dataset: Path) -> list[str]:
    """Returns ten steps whose batch, blend and length change at, before and after the move to another layout."""
    ends, starts = sorted(rng.sample(range(1, 8), 2)), sorted(rng.sample(range(3, 10), 2))
    stages = (f"{{batch_size: {rng.choice([8, 16, 24])}, until_step: {end}}}" for end in ends)
    phases = (
        f"{{start_step: {start}, seq_len: {rng.choice([16, 32, 48])}, paths: [{dataset}, {dataset}_other], "
        f"weights: [1, {rng.randint(1, 4)}]}}"
        for start in starts
    )
    return [
        f"batch_ramp=[{', '.join(stages)}]",
        f"phases=[{', '.join(phases)}]",
        f"skip_steps={rng.randint(1, 10)}",
        f"validation.set={dataset}_set",
        "model_cfg.z_loss_coeff=1e-3",
        *(["compile.backend=aot_eager"] if rng.random() < 0.5 else []),
    ]


def cases(args: argparse.Namespace, dataset: Path) -> Iterator[tuple[list[str], Layout, Layout]]:
    pairs = pair_layouts() if args.pairs else []
    for first, second in zip(pairs, pairs[1:] + pairs[:1], strict=True):
        yield [MOE], first, second
    for name in args.families:
        layouts = family_layouts(has_experts=any("moe=" in setting for setting in MODELS[name]))
        for first, second in zip(layouts[::2], layouts[1::2], strict=True):
            yield MODELS[name], first, second
    for seed in range(args.seed, args.seed + args.random):
        rng = random.Random(seed)
        model = [option for choices in OPTIONS if (option := rng.choice(choices))]
        yield model, random_layout(rng, model, args.ranks), random_layout(rng, model, args.ranks)
    for seed in range(args.seed, args.seed + args.campaigns):
        rng = random.Random(f"campaign {seed}")
        model = rng.choice([*MODELS.values(), *[[it for choices in OPTIONS if (it := rng.choice(choices))]] * 9])
        model = model + random_campaign(rng, dataset)
        yield model, random_layout(rng, model, args.ranks), random_layout(rng, model, args.ranks)


def train_quietly(exp: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        train(exp)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--families", nargs="*", choices=MODELS, default=list(MODELS), help="each under every layout")
    parser.add_argument("--random", type=int, default=12, help="how many random cases")
    parser.add_argument("--campaigns", type=int, default=6, help="how many random cases with a ramp and phases")
    parser.add_argument("--seed", type=int, default=0, help="of the first random case")
    parser.add_argument("--ranks", type=int, default=8, help="the most ranks of a random layout")
    args = parse_with_short_form(parser, pairs=False, families=[], random=8, campaigns=2, ranks=4)
    failures = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Ranks()) as ranks:
        rng = np.random.RandomState(0)
        for name in ("data", "data_other", "data_set"):
            documents = [(rng.randint(VOCAB) + np.arange(length)) % VOCAB for length in rng.geometric(0.1, 600)]
            write_dataset(Path(folder, name), documents)
        dataset = Path(folder, "data")
        for number, (model, *layouts) in enumerate(cases(args, dataset)):
            alone, split = Path(folder, f"alone-{number}"), Path(folder, f"split-{number}")
            ranks.run(1, train_quietly, tiny_experiment(dataset, alone, *model, "trainer_cfg.micro_batch_size=8"))
            for last, layout in zip((5, 10), layouts, strict=True):
                exp = tiny_experiment(dataset, split, *model, *layout.overrides, f"trainer_cfg.exit_at_iter={last}")
                ranks.run(layout.ranks, train_quietly, exp)
            lines = list(zip(read_metrics(split), read_metrics(alone), strict=True))
            errors = {
                key: max((abs(a[key] / b[key] - 1) for a, b in lines if b.get(key)), default=0) for key in TOLERANCES
            }
            passed = all(errors[key] <= tolerance for key, tolerance in TOLERANCES.items())
            failures += not passed
            figures = ", ".join(f"{key} {error:.0e}" for key, error in errors.items())
            print("ok" if passed else "FAILED", figures, f"| {layouts[0]} -> {layouts[1]} |", *model, flush=True)
    sys.exit(f"{failures} cases failed" if failures else 0)


if __name__ == "__main__":
    main()
