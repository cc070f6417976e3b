"""Gradient bucketing: decides which of a rank's parameters share a flat buffer, and so a collective."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from torch import nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.fp8 import linear
from megatron_pp.model.decoder import TIED_WEIGHT, Decoder
from megatron_pp.model.modules.described import Declaration, declarations_of
from megatron_pp.model.modules.layers import Projection
from megatron_pp.model.modules.plain_modules import PlainLinear
from megatron_pp.model.shard import Shards, shard_of
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit, unit_of
from megatron_pp.parallel.zero.buckets import Bucket, Member
from megatron_pp.parallel.zero.fsdp import ShardedBucket

BucketKind = Callable[[Declaration], Hashable]
"""Parameters of different kinds share no bucket, so that an optimizer can treat whole buckets alike."""


def make_buckets(
    stages: Mapping[int, Decoder],
    sublayers: Sequence[range],
    names: Collection[str],
    shards: Shards,
    cfg: MegatronPPModelConfig,
    mesh: Mesh,
    bucket_kind: BucketKind,
) -> list[Bucket]:
    """Returns the buckets of the named parameters, in the order in which the backward finishes their gradients."""

    def is_sharded(parameter: nn.Parameter) -> bool:
        return cfg.parallel.zero == 3 and mesh.replicas[shard_of(parameter, shards).split].size > 1

    gathered_in_fp8 = set(filter(is_sharded, _only_multiplied_in_fp8(stages.values())))

    def new_bucket(members: list[Member], unit: FSDPUnit | None, tied_rank: int | None = None) -> Bucket:
        _, first_parameter, _ = members[0]
        if not is_sharded(first_parameter):
            return Bucket(members, shards, mesh, unit, tied_rank)
        is_in_fp8 = first_parameter in gathered_in_fp8
        return ShardedBucket(members, shards, mesh, unit, tied_rank, gathers_in_fp8=is_in_fp8)

    buckets = []
    has_both_ends = {0, len(sublayers) - 1} <= stages.keys()
    for number, stage in reversed(list(stages.items())):
        declarations = declarations_of(stage)
        backwards = reversed(list(stage.named_parameters()))
        parameters = {name: (name, parameter, declarations[name]) for name, parameter in backwards if name in names}
        units = {name: unit_of(name, sublayers[number]) if cfg.parallel.zero > 1 else None for name in parameters}
        tied: list[Bucket] = []
        if has_both_ends and not stage.is_first:
            parameters.pop(TIED_WEIGHT, None)  # the first stage puts the tied embedding in a bucket
        elif cfg.embeds_at_both_ends and not has_both_ends and TIED_WEIGHT in parameters:
            # The tied embedding is alone in its bucket, so that both of its ranks shard it alike.
            other_rank = 0 if stage.is_last else mesh.pp - 1
            tied.append(new_bucket([parameters.pop(TIED_WEIGHT)], units[TIED_WEIGHT], other_rank))
        rest = [
            new_bucket(group, unit)
            for unit, of_unit in itertools.groupby(parameters, units.get)
            for group in _groups(map(parameters.__getitem__, of_unit), shards, cfg, bucket_kind, gathered_in_fp8)
        ]
        buckets += tied + rest if stage.is_last else rest + tied
    return buckets


def _only_multiplied_in_fp8(stages: Iterable[Decoder]) -> set[nn.Parameter]:
    """Returns the weights that are used in FP8 matmuls and nowhere else, and so can be all-gathered in FP8.

    The weight of a `torch.nn.Linear` is never among them, since the module that owns it may read it directly.
    """
    in_fp8, others = set[nn.Parameter](), set[nn.Parameter]()
    for module in (module for stage in stages for module in stage.modules()):
        follows_recipe = isinstance(module, Projection) and linear.recipe_of(module.matmuls)
        for name, parameter in module.named_parameters(recurse=False):
            is_in_fp8 = follows_recipe and name == "weight" and not isinstance(module, PlainLinear)
            if is_in_fp8:
                in_fp8.add(parameter)
            else:
                others.add(parameter)
    return in_fp8 - others


def _groups(
    members: Iterable[Member],
    shards: Shards,
    cfg: MegatronPPModelConfig,
    bucket_kind: BucketKind,
    gathered_in_fp8: Collection[nn.Parameter],
) -> Iterator[list[Member]]:
    """Yields groups of parameters that are alike enough to share a bucket, closing each at `grad_bucket_size`."""
    open_groups: dict[Hashable, list[Member]] = {}
    for name, parameter, declaration in members:
        split = shard_of(parameter, shards).split
        kind = parameter.requires_grad, split, bucket_kind(declaration), parameter in gathered_in_fp8
        open_groups.setdefault(kind, []).append((name, parameter, declaration))
        # Unsharded sizes are counted, so that ranks with unequal shards of the vocabulary still get the same buckets.
        elements = sum(math.prod(shard_of(member, shards).shape) for _, member, _ in open_groups[kind])
        parts = {"tensor": cfg.parallel.tp, "expert": cfg.parallel.ep}.get(split, 1)
        if elements >= cfg.parallel.grad_bucket_size * parts:
            yield open_groups.pop(kind)
    yield from open_groups.values()
