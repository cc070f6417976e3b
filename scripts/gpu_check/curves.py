"""Trains through the trainer as a user would, compiled in bf16, and compares the curve with the CPU's in fp32."""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from gpu_check import figures
from gpu_check.runner import CACHE_VARIABLE

PUBLISHED = "HuggingFaceTB/SmolLM2-135M"
# Its weights are 269 MB. Where they cannot be brought along, its architecture is trained from scratch on bytes.
_PUBLISHED_SIZES = (
    *("hidden_size=576", "model_cfg.ffn_hidden_size=1536", "num_attention_heads=9", "num_query_groups=3"),
    *("vocab_size=49152", "tie_embeddings=true", "rope_theta=100000", "qk_norm=false"),
)
_SETTINGS = {
    "tiny": (),
    "published": ("seq_len=256", "global_batch_size=2", "micro_batch_size=1", "lr=1e-4"),
    "restart": ("z_loss_coeff=1e-4", "layer_stats_interval=2"),
}
_STEPS = {"tiny": 150, "published": 12, "restart": 20}
_TINY_STEPS = 6

EARLY_STEPS = 10
# Rounding alone makes two runs drift apart, so single steps are compared only early on, and then the means.
EARLY_LOSS_ERROR, FIRST_NORM_ERROR, FINAL_LOSS_ERROR = 0.02, 0.05, 0.03

Metrics = list[dict[str, Any]]


def settings_of(args: argparse.Namespace) -> tuple[list[str], str]:
    """Returns the settings that the GPU's run and the CPU's share, and where the first weights come from."""
    steps = _TINY_STEPS if args.tiny else _STEPS[args.run]
    settings = [f"data_cfg.paths=[{args.text}]", f"train_iters={steps}", f"eval_interval={steps}", "eval_iters=1"]
    settings += ["checkpoint_cfg.interval=0", f"warmup_iters={min(20, steps // 3)}", *_SETTINGS[args.run]]
    if args.run != "published":
        return settings, "random"
    is_cached = isinstance(try_to_load_from_cache(PUBLISHED, "model.safetensors"), str)
    if name := args.pretrained or (PUBLISHED if is_cached and not args.tiny else None):
        return [*settings, f"pretrained={name}"], name
    return [*settings, *_PUBLISHED_SIZES, f"num_layers={2 if args.tiny else 30}"], "random"


def train(settings: Sequence[str], folder: Path, **variables: str) -> Metrics:
    """Runs `megatron-pp train`, which resumes whatever the folder has. Returns the lines of metrics.jsonl."""
    command = [sys.executable, "-m", "megatron_pp", "train", "tiny", *settings, f"output_dir={folder}"]
    if status := subprocess.run(command, env=os.environ | variables).returncode:
        sys.exit(f"error: the trainer ended with status {status}")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def cpu_curve(args: argparse.Namespace, settings: Sequence[str], scratch: Path) -> Metrics:
    """Returns the CPU's metrics in fp32. They are cached, so a run that a warm-up finished is not repeated."""
    name = f"curve_{hashlib.sha256(repr((args.run, settings)).encode()).hexdigest()[:16]}"
    folder, exact = Path(os.environ.get(CACHE_VARIABLE) or scratch, name), ["params_dtype=float32", "compile=None"]
    if not (done := folder.with_suffix(".json")).exists():
        done.write_text(json.dumps(train([*settings, *exact], folder, CUDA_VISIBLE_DEVICES="")))
    return json.loads(done.read_text())


def restarted_curve(args: argparse.Namespace, settings: Sequence[str], scratch: Path) -> Metrics:
    """Trains in two starts with `parallel.auto`. The second has an empty Inductor cache, as a new node would."""
    settings, halfway = [*settings, "parallel.auto=true"], (_TINY_STEPS if args.tiny else _STEPS["restart"]) // 2
    train([*settings, f"exit_at_iter={halfway}"], scratch / "run")
    return train(settings, scratch / "run", TORCHINDUCTOR_CACHE_DIR=str(scratch / "new_node"))


def compare(found: Metrics, exact: Metrics) -> tuple[dict[str, float], list[str]]:
    """Returns the relative errors, and the names of those that are too large."""
    losses, cpu_losses = ([line["loss"] for line in lines] for lines in (found, exact))
    pairs, last = list(zip(losses, cpu_losses, strict=True)), slice(-min(EARLY_STEPS, len(losses) // 2), None)
    early = [abs(loss / cpu_loss - 1) for loss, cpu_loss in pairs[:EARLY_STEPS]]
    errors = {
        "early_loss_error": (max(early), EARLY_LOSS_ERROR),
        "first_norm_error": (abs(found[0]["grad_norm"] / exact[0]["grad_norm"] - 1), FIRST_NORM_ERROR),
        "final_loss_error": (abs(sum(losses[last]) / sum(cpu_losses[last]) - 1), FINAL_LOSS_ERROR),
        "val_loss_error": (abs(found[-1]["val_loss"] / exact[-1]["val_loss"] - 1), FINAL_LOSS_ERROR),
    }
    too_large = [name for name, (error, allowed) in errors.items() if not error <= allowed]
    return {name: error for name, (error, _) in errors.items()}, too_large


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=_STEPS)
    parser.add_argument("--pretrained", help=f"a folder; default: {PUBLISHED}, if the hub's cache has it")
    parser.add_argument("--text", default="builtin:python")
    parser.add_argument("--tiny", action="store_true", help="few steps and layers, for a CPU")
    parser.add_argument("--reference", action="store_true", help="only makes the CPU's curve")
    parser.add_argument("--warm-up", action="store_true", help="only fills the compile caches")
    args = parser.parse_args()
    settings, weights = settings_of(args)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if args.warm_up:
            train([*settings, "exit_at_iter=1"], scratch / "run")
            return
        exact = cpu_curve(args, settings, scratch)
        if args.reference:
            return
        found = restarted_curve(args, settings, scratch) if args.run == "restart" else train(settings, scratch)
    errors, too_large = compare(found, exact)
    losses, cpu_losses = ([line["loss"] for line in lines] for lines in (found, exact))
    figures.record(
        "curve",
        weights=weights,
        text=args.text,
        steps=len(losses),
        first_loss=losses[0],
        last_loss=losses[-1],
        cpu_last_loss=cpu_losses[-1],
        **errors,
        tokens_per_second=statistics.median(line["tokens_per_s"] for line in found[1:]),
        losses=losses,
        cpu_losses=cpu_losses,
    )
    print(f"from {weights} weights, against the CPU in fp32: {figures.as_text(errors)}")
    if too_large:
        sys.exit(f"error: the curve is not the CPU's: {', '.join(too_large)}")


if __name__ == "__main__":
    main()
