"""Checks that a refactoring changed no result: ten configs must train to the same bits here and at another commit.

    python benchmarks/check_bit_equal.py COMMIT [KEY=VALUE ...] [--only PATTERN]

Each side trains each config for 8 steps under torchrun, and the tensors of the two last checkpoints are compared:
weights and optimizer state. The overrides go to both sides. Use them to pin a kernel that only one side would choose.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

ROOT = Path(__file__).resolve().parent.parent
STEPS = 8
EAGER, FP32 = "model_cfg.compile=None", "model_cfg.params_dtype=float32"
PARALLEL = "model_cfg.parallel"
CONFIGS: dict[str, tuple[int, str, list[str]]] = {
    "dense, compiled, zero-bubble pipeline": (2, "tiny", [f"{PARALLEL}.pp=2", f"{PARALLEL}.schedule=zbv"]),
    "dense, ZeRO-1, Muon": (2, "tiny", [EAGER, "optim_cfg.name=muon"]),
    "dense, FSDP with offloading": (2, "tiny", [EAGER, f"{PARALLEL}.zero=3", "model_cfg.offload=[optimizer]"]),
    "dense, tensor and context parallel": (4, "tiny", [EAGER, FP32, f"{PARALLEL}.tp=2", f"{PARALLEL}.cp=2"]),
    "dense, FP8, activation checkpointing": (
        1,
        "tiny",
        [EAGER, "model_cfg.fp8=true", "model_cfg.fp8_recipe=row", "model_cfg.recompute=full"],
    ),
    "MoE, compiled, expert parallel": (2, "tiny_moe", [f"{PARALLEL}.ep=2"]),
    "MoE with LoRA, pipeline": (2, "tiny_moe_lora", [EAGER, f"{PARALLEL}.pp=2"]),
    "Qwen3.5, ZeRO-2": (2, "tiny_qwen3_5", [EAGER, f"{PARALLEL}.zero=2"]),
    "gpt-oss": (1, "tiny_gpt_oss", [EAGER]),
    "DeepSeek-V3, expert parallel": (2, "tiny_deepseek_v3", [EAGER, f"{PARALLEL}.ep=2"]),
}
"""Each has its number of processes, its recipe and its overrides."""


def train(tree: Path, folder: Path, processes: int, recipe: str, overrides: list[str]) -> dict[str, torch.Tensor]:
    """Trains with the package in `tree`, and returns the tensors of the last checkpoint."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    short = [f"trainer_cfg.train_iters={STEPS}", "optim_cfg.warmup_iters=2", f"trainer_cfg.output_dir={folder}"]
    job = subprocess.run(
        [*torchrun, tree / "recipes" / f"{recipe}.py", *short, *overrides],
        cwd=folder.parent,
        env=os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if job.returncode:
        sys.exit(f"{recipe} failed in {tree}:\n{job.stdout}{job.stderr}")
    dcp_to_torch_save(folder / "checkpoints" / f"step_{STEPS}", folder / "tensors.pt")
    return torch.load(folder / "tensors.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression over the configs' titles")
    args = parser.parse_args()
    if not (chosen := {title: config for title, config in CONFIGS.items() if re.search(args.only, title)}):
        parser.error(f"--only matches none of: {'; '.join(CONFIGS)}")
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (other_tree := scratch / "tree").mkdir()
        archive = subprocess.check_output(["git", "archive", args.commit, "megatron_pp", "recipes"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other_tree], input=archive, check=True)
        for number, (title, (processes, recipe, overrides)) in enumerate(chosen.items()):
            ours, theirs = (
                train(tree, scratch / f"{side}_{number}", processes, recipe, [*overrides, *args.overrides])
                for side, tree in (("ours", ROOT), ("theirs", other_tree))
            )
            equal = {key for key in ours.keys() & theirs.keys() if torch.equal(ours[key], theirs[key])}
            different = sorted((ours.keys() | theirs.keys()) - equal)
            failures += bool(different) or not equal
            print(f"{title}: {len(equal)} tensors are equal, and {len(different)} differ", *different[:3], flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
