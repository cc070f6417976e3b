"""Measures how long a background save and a blocking save stall training, and how much memory an export takes."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from harness.common import MIB, Remote, hardware, median_and_range
from harness.short import parse_with_short_form

from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel, cli
from megatron_pp.device.accelerator import HOST, peak_memory_bytes
from megatron_pp.outline import Outline


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        torch.set_num_threads(1)  # as a rank whose background thread has a core to run on
        cfg = MegatronPPModelConfig(num_layers=args.layers, hidden_size=args.width, vocab_size=8000, compile=None)
        self.model = PackedModel(cfg, OptimConfig())

    def parameters(self) -> int:
        outline = Outline(self.model.model_cfg)
        return outline.count(outline.base_shapes)

    def step(self) -> float:
        started = time.perf_counter()
        self.model.forward_backward([torch.randint(8000, (1, 32))])
        self.model.optimizer_step()
        return time.perf_counter() - started

    def save(self, folder: Path, background: bool) -> tuple[float, float]:
        """Returns the seconds inside the call, and those plus the time that steps lose while the write goes on."""
        usual_step = statistics.median(self.step() for _ in range(3))
        started = time.perf_counter()
        self.model.save_checkpoint(folder, background=background)
        stall = lost = time.perf_counter() - started
        while not folder.exists():
            lost += self.step() - usual_step
        self.model.wait_for_save()
        return stall, lost


class Exporter:
    def export(self, *arguments: str) -> tuple[int, int]:
        """Returns the peak memory when idle, with everything imported, and after the export."""
        idle = peak_memory_bytes(HOST)
        cli.main(["export", *arguments])
        return idle, peak_memory_bytes(HOST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 12, "width": 768, "saves": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--max-shard-size", default="50MB")
    parser.add_argument("--folder", default=".", help="on the file system to measure")
    args = parse_with_short_form(parser, layers=4, width=512, saves=3)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        checkpoint, exported = Path(scratch, "checkpoint"), Path(scratch, "exported")
        trainer = Remote(Trainer, args)
        print(f"{hardware()}\n{vars(args)}, {trainer.call('parameters'):,} parameters")
        times: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        for background in [True, False] * args.saves:
            shutil.rmtree(checkpoint, ignore_errors=True)
            times[background].append(trainer.call("save", checkpoint, background))
        trainer.close()
        blocking = [stall for stall, _ in times[False]]
        print(f"{'blocking save':44}{median_and_range(blocking, 2)} s")
        for label, seconds in zip(("stall", "stall and slowed steps"), zip(*times[True], strict=True), strict=True):
            share = statistics.median(seconds) / statistics.median(blocking)
            print(f"{'background save, ' + label:44}{median_and_range(list(seconds), 2)} s, {share:.2f} of blocking")

        exporter = Remote(Exporter)
        idle, peak = exporter.call("export", str(checkpoint), str(exported), f"--max-shard-size={args.max_shard_size}")
        exporter.close()
        shards = [path.stat().st_size for path in exported.glob("*.safetensors")]
        print(
            f"export: {sum(shards) / MIB:.0f} MiB in {len(shards)} shards of up to {max(shards) / MIB:.0f} MiB; "
            f"peak {(peak - idle) / MIB:.0f} MiB above idle, {(peak - idle) / max(shards):.2f}x the largest shard"
        )


if __name__ == "__main__":
    main()
