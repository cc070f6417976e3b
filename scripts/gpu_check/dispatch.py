"""Forces expert dispatch on in a job of one rank, so that one GPU can show what `ep` costs the host.

Every token then goes through NCCL's all-to-all to its own rank. No setting does this, since it gains nothing.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist

from megatron_pp import PackedModel
from megatron_pp.device.accelerator import backend_for, use_expandable_segments
from megatron_pp.distributed.collectives import Peers
from megatron_pp.model.moe.layer import MoE
from megatron_pp.parallel.model_parallel.expert_parallel import TokenDispatcher
from megatron_pp.parallel.schedule.pipeline_schedules import Overlapped


@contextlib.contextmanager
def group_of_one_rank(device: torch.device) -> Iterator[None]:
    use_expandable_segments(device)  # as every job with `ep` does
    dist.init_process_group(backend_for(device), store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def force_dispatch(model: PackedModel, overlaps: bool) -> None:
    """Sends the experts' tokens through an all-to-all. Call it before the model's first pass.

    With `overlaps`, each backward is overlapped with the next forward.
    """
    one_rank = SimpleNamespace(ep=1, experts=Peers(1, 0, dist.group.WORLD))
    for decoder in model._model.decoders.values():
        for module in decoder.modules():
            if isinstance(module, MoE):
                module.exchange = TokenDispatcher(cast(Any, one_rank), module.cfg.num_experts)
    model._pipeline.layout = model._pipeline.layout._replace(overlaps_forward_with_backward=overlaps)
    # The model is built, so from here on this only makes the passes compute while they wait, as under `ep`.
    model.mesh.ep = 2


def overlapped_pairs(model: PackedModel, micro_batches: int) -> int:
    """Returns the number of backwards in a step that are overlapped with a forward."""
    return sum(isinstance(action, Overlapped) for action in model._pipeline.program(micro_batches, train=True))
