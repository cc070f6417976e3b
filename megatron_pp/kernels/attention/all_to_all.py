"""The trade around attention: each rank's run of every sequence, for a stripe of every sequence.

With S stripes, rank r gets part r // S of the features, and of those the tokens r % S, r % S + S and so on. One stripe
is the whole sequence.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, as_sequence, group_of, start_all_to_all, swap_parts


def to_stripes(parts: Tensor, peers: Peers) -> Tensor:
    """[part, batch, run, features] -> [batch, seq / stripes, features], where parts times stripes is `peers.size`."""
    if len(parts) == peers.size:  # the compiler can fuse this form's copies with their neighbours
        return as_sequence(swap_parts(parts, peers))
    return _to_stripes(parts, peers.handle, len(parts), peers.size // len(parts))


def to_runs(stripe: Tensor, peers: Peers, parts: int) -> Tensor:
    """The inverse of `to_stripes`."""
    if parts == peers.size:
        return swap_parts(stripe.unflatten(1, (parts, -1)).transpose(0, 1), peers)
    return _to_runs(stripe, peers.handle, parts, peers.size // parts)


def _counts(group: dist.ProcessGroup, run: int, stripes: int) -> tuple[list[slice], list[int], list[int]]:
    """Returns where each stripe lies in our run, our run's tokens for each rank, and our stripe's in each rank's run.

    The counts differ by one where the stripes do not divide a run.
    """
    own, ranks = dist.get_rank(group), range(dist.get_world_size(group))

    def place(holder: int, taker: int) -> slice:
        return slice((taker - holder * run) % stripes, run, stripes)

    of_run = [len(range(run)[place(own, taker)]) for taker in ranks]
    of_stripe = [len(range(run)[place(holder, own)]) for holder in ranks]
    return [place(own, stripe) for stripe in range(stripes)], of_run, of_stripe


@torch.library.custom_op("megatron_pp::to_stripes", mutates_args=())
def _to_stripes(runs: Tensor, handle: Tensor, parts: int, stripes: int) -> Tensor:
    group = group_of(handle)
    places, of_run, of_stripe = _counts(group, runs.shape[2], stripes)
    rows = torch.cat([runs.transpose(1, 2)[:, place] for place in places], dim=1)  # [part, run, batch, features]
    return start_all_to_all(rows.flatten(0, 1), of_run, of_stripe, group).wait().transpose(0, 1).contiguous()


@torch.library.custom_op("megatron_pp::to_runs", mutates_args=())
def _to_runs(stripe: Tensor, handle: Tensor, parts: int, stripes: int) -> Tensor:
    group, runs = group_of(handle), _allocate_runs(stripe, handle, parts, stripes)
    places, of_run, of_stripe = _counts(group, runs.shape[2], stripes)
    rows = start_all_to_all(stripe.transpose(0, 1), of_stripe, of_run, group).wait().unflatten(0, (parts, -1))
    for place, tokens in zip(places, rows.split(of_run[:stripes], dim=1), strict=True):
        runs[:, :, place] = tokens.transpose(1, 2)
    return runs


def _allocate_stripe(runs: Tensor, _handle: Tensor, parts: int, _stripes: int) -> Tensor:
    return runs.new_empty(runs.shape[1], parts * runs.shape[2], runs.shape[3])


def _allocate_runs(stripe: Tensor, _handle: Tensor, parts: int, _stripes: int) -> Tensor:
    return stripe.new_empty(parts, stripe.shape[0], stripe.shape[1] // parts, stripe.shape[2])


def _keep_layout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sizes = inputs[2:]


_to_stripes.register_fake(_allocate_stripe)
_to_runs.register_fake(_allocate_runs)
_to_stripes.register_autograd(
    lambda ctx, grad: (_to_runs(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None), setup_context=_keep_layout
)
_to_runs.register_autograd(
    lambda ctx, grad: (_to_stripes(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None), setup_context=_keep_layout
)
