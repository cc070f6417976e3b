"""Sets up the first and last rank of a large job, on PyTorch's fake process group and the meta device."""

import argparse
import time

import torch.distributed as dist
from harness.common import Remote, hardware

from megatron_pp import PackedModel
from megatron_pp.device.accelerator import HOST, peak_memory_bytes
from megatron_pp.launch.recipes import load_recipe
from megatron_pp.parallel.partition.pipeline_stages import workload_of


class Rank:
    def __init__(self, recipe: str, rank: int, world_size: int) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
        exp = load_recipe(recipe).resolved(world_size)
        workload = workload_of(exp, exp.model_cfg.parallel.data_parallel_size(world_size))
        self.model = PackedModel(exp.model_cfg, exp.scheduled_optim_cfg(), workload=workload)

    def describe(self) -> str:
        held = sum(parameter.numel() for _, parameter in self.model.named_parameters())
        return f"stages {list(self.model.stages)}, {held:,} parameters, peak {peak_memory_bytes(HOST) / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default="llama3_405b")
    parser.add_argument("--ranks", type=int, default=16_384)
    args = parser.parse_args()
    print(hardware())
    for rank in (0, args.ranks - 1):
        started = time.perf_counter()
        remote = Remote(Rank, args.recipe, rank, args.ranks)
        print(f"rank {rank}: {time.perf_counter() - started:.1f} s from process start; {remote.call('describe')}")
        remote.close()


if __name__ == "__main__":
    main()
