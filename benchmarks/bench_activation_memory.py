"""Measures the peak activation memory of a forward and backward, under each way to reduce it.

That is the peak of tensor memory on the fullest rank, above the weights, the gradients and the optimizer state.
"""

import argparse

import torch
from harness.common import MIB, RankGroup, hardware
from harness.short import parse_with_short_form

from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel, ParallelConfig
from megatron_pp.device.tensor_memory import tensor_memory


class MeasuredModel:
    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        self.model = PackedModel(cfg, OptimConfig())

    def activations(self, seq_len: int) -> int:
        batches = [torch.randint(256, (1, seq_len), generator=torch.Generator().manual_seed(0))]
        self.model.forward_backward(batches)  # compiles
        with tensor_memory(self.model.mesh.device) as memory:
            self.model.forward_backward(batches)
        return memory.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 24, "width": 256, "seq-len": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parse_with_short_form(parser, layers=8, seq_len=256)
    print(f"{hardware()}\n{vars(args)}")
    sizes = {"num_layers": args.layers, "hidden_size": args.width, "num_query_groups": 2, "vocab_size": 256}
    settings = {
        "one process": ({}, args.seq_len),
        "tp=2": ({"parallel": ParallelConfig(tp=2)}, args.seq_len),
        "cp=2": ({"parallel": ParallelConfig(cp=2)}, args.seq_len),
        # gloo receives each bucket of gradients into a buffer, which NCCL does not need.
        "cp=2, small buckets": ({"parallel": ParallelConfig(cp=2, grad_bucket_size=200_000)}, args.seq_len),
        "selective recompute": ({"recompute": "selective"}, args.seq_len),
        "full recompute": ({"recompute": "full"}, args.seq_len),
        "ten times the length": ({}, 10 * args.seq_len),
    }
    if args.short:  # each setting compiles anew
        settings = {name: settings[name] for name in ("one process", "tp=2", "full recompute")}
    peaks = {}
    for name, (changes, seq_len) in settings.items():
        cfg = MegatronPPModelConfig(**sizes, **changes)
        group = RankGroup(cfg.parallel.smallest_world_size, MeasuredModel, cfg)
        peaks[name] = max(group.call("activations", seq_len))
        group.close()
        print(f"{name:24}{peaks[name] / MIB:>9,.1f} MiB{peaks[name] / peaks['one process']:>8.2f}x", flush=True)


if __name__ == "__main__":
    main()
