"""Runs a forward pass in which the output head sees only the positions that a caller asks for.

Most tokens of a task are context, whose logits nobody reads. A hook drops them between the final norm and the head, so
the head neither computes their logits nor all-gathers them from the tensor- and context-parallel ranks.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from megatron_pp.device.accelerator import to_device
from megatron_pp.model.decoder import Decoder
from megatron_pp.packed_model import PackedModel, internals_of

Result = TypeVar("Result")


class _Choice(NamedTuple):
    """This says which positions of a micro-batch reach the head.

    Tensor- and context-parallel ranks each have one shard of every row, and all must keep equally many positions.
    """

    order: Tensor
    """The positions within each shard, the wanted ones first, as [batch, shard, kept]."""
    is_wanted: Tensor
    """A mask of [batch, shard * kept], which is false for the positions that only even the count out."""

    @staticmethod
    def of(wanted: Tensor, shards: int) -> "_Choice":
        by_shard = wanted.unflatten(1, (shards, -1))
        kept = max(1, int(by_shard.sum(2).max()))
        is_wanted, order = by_shard.sort(dim=2, descending=True, stable=True)
        return _Choice(order[..., :kept], is_wanted[..., :kept].flatten(1))


def read_chosen_logits(
    model: PackedModel, batches: Sequence[dict[str, Any]], read: Callable[[Tensor, int], Result]
) -> list[Result]:
    """Returns `read(logits, micro_batch_number)` for each micro-batch, or nothing on a rank without the last stage.

    Each batch has a mask `wanted`, [batch, seq]. The logits are those of its positions, row by row: [wanted, vocab].
    Every data-parallel rank must pass equally many batches, with rows that divide evenly among the tensor- and
    context-parallel ranks.
    """
    peers = model.mesh.sequence
    device = model.mesh.device
    choices = [_Choice.of(batch["wanted"], peers.size) for batch in batches]
    upcoming = iter(choices)  # every schedule takes a stage's micro-batches in order

    def keep_wanted(_norm: nn.Module, _inputs: object, hidden: Tensor) -> Tensor:
        places = to_device(next(upcoming).order[:, peers.rank].contiguous(), device)
        return torch.take_along_dim(hidden, places[..., None], dim=1)  # [batch, kept, hidden]

    def read_wanted(logits: Tensor, batch: dict[str, Any]) -> Result:
        return read(logits[to_device(choices[batch["number"]].is_wanted, device)].float(), batch["number"])

    with contextlib.ExitStack() as hooks:
        for stage in internals_of(model).rank_model.stages.values():
            if (decoder := cast(Decoder, stage.module)).is_last:
                hooks.enter_context(decoder.final_norm.register_forward_hook(keep_wanted))
        numbered = [batch | {"number": number} for number, batch in enumerate(batches)]
        return model.forward(numbered, output_fn=read_wanted)
