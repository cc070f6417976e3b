"""Implements the all-to-all around attention under context parallelism, as in DeepSpeed-Ulysses.

Outside attention, a rank holds a contiguous shard of every sequence, with all heads. Inside it, a rank holds some of
the heads. Where several ranks share those heads, each holds a stripe of every sequence (see striped.py).

With S stripes, rank r gets part r // S of the features, and of those the tokens r % S, r % S + S and so on. A single
stripe is the whole sequence.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, all_to_all_equal_parts, as_sequence, group_of, start_all_to_all


def to_stripes(parts: Tensor, peers: Peers) -> Tensor:
    """Exchanges sequence shards for stripes: [part, batch, shard, features] -> [batch, seq / stripes, features].

    The number of parts times the number of stripes is `peers.size`.
    """
    if len(parts) == peers.size:  # the compiler can fuse this form's copies with their neighbours
        return as_sequence(all_to_all_equal_parts(parts, peers))
    return _to_stripes(parts, peers.handle, len(parts), peers.size // len(parts))


def to_shards(stripe: Tensor, peers: Peers, parts: int) -> Tensor:
    """Exchanges stripes for sequence shards, which is the inverse of `to_stripes`."""
    if parts == peers.size:
        return all_to_all_equal_parts(stripe.unflatten(1, (parts, -1)).transpose(0, 1), peers)
    return _to_shards(stripe, peers.handle, parts, peers.size // parts)


def _counts(group: dist.ProcessGroup, shard_length: int, stripes: int) -> tuple[list[slice], list[int], list[int]]:
    """Returns where the stripes lie in this rank's shard, and the split sizes of the all-to-all.

    The second result counts this rank's shard's tokens for each rank, and the third counts this rank's stripe's tokens
    in each rank's shard. The counts differ by one where the number of stripes does not divide a shard's length.
    """
    own, ranks = dist.get_rank(group), range(dist.get_world_size(group))

    def place(sender: int, receiver: int) -> slice:
        return slice((receiver - sender * shard_length) % stripes, shard_length, stripes)

    shard_counts = [len(range(shard_length)[place(own, receiver)]) for receiver in ranks]
    stripe_counts = [len(range(shard_length)[place(sender, own)]) for sender in ranks]
    return [place(own, stripe) for stripe in range(stripes)], shard_counts, stripe_counts


@torch.library.custom_op("megatron_pp::to_stripes", mutates_args=())
def _to_stripes(shards: Tensor, handle: Tensor, parts: int, stripes: int) -> Tensor:
    group = group_of(handle)
    places, shard_counts, stripe_counts = _counts(group, shards.shape[2], stripes)
    rows = torch.cat([shards.transpose(1, 2)[:, place] for place in places], dim=1)  # [part, shard, batch, features]
    return start_all_to_all(rows.flatten(0, 1), shard_counts, stripe_counts, group).wait().transpose(0, 1).contiguous()


@torch.library.custom_op("megatron_pp::to_shards", mutates_args=())
def _to_shards(stripe: Tensor, handle: Tensor, parts: int, stripes: int) -> Tensor:
    group, shards = group_of(handle), _allocate_shards(stripe, handle, parts, stripes)
    places, shard_counts, stripe_counts = _counts(group, shards.shape[2], stripes)
    rows = start_all_to_all(stripe.transpose(0, 1), stripe_counts, shard_counts, group).wait().unflatten(0, (parts, -1))
    for place, tokens in zip(places, rows.split(shard_counts[:stripes], dim=1), strict=True):
        shards[:, :, place] = tokens.transpose(1, 2)
    return shards


def _allocate_stripe(shards: Tensor, _handle: Tensor, parts: int, _stripes: int) -> Tensor:
    return shards.new_empty(shards.shape[1], parts * shards.shape[2], shards.shape[3])


def _allocate_shards(stripe: Tensor, _handle: Tensor, parts: int, _stripes: int) -> Tensor:
    return stripe.new_empty(parts, stripe.shape[0], stripe.shape[1] // parts, stripe.shape[2])


def _save_layout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sizes = inputs[2:]


_to_stripes.register_fake(_allocate_stripe)
_to_shards.register_fake(_allocate_shards)
_to_stripes.register_autograd(
    lambda ctx, grad: (_to_shards(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None), setup_context=_save_layout
)
_to_shards.register_autograd(
    lambda ctx, grad: (_to_stripes(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None), setup_context=_save_layout
)
