"""Which of a rank's parameters share a bucket."""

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
    """For the named parameters, in the order in which the backward finishes their gradients."""

    def is_sharded(parameter: nn.Parameter) -> bool:
        return cfg.parallel.zero == 3 and mesh.replicas[shard_of(parameter, shards).split].size > 1

    gathered_in_fp8 = set(filter(is_sharded, _only_multiplied_in_fp8(stages.values())))

    def bucket_of(members: list[Member], unit: FSDPUnit | None, tied_rank: int | None = None) -> Bucket:
        if not is_sharded(members[0][1]):
            return Bucket(members, shards, mesh, unit, tied_rank)
        is_in_fp8 = members[0][1] in gathered_in_fp8
        return ShardedBucket(members, shards, mesh, unit, tied_rank, gathers_in_fp8=is_in_fp8)

    buckets = []
    has_both_ends = {0, len(sublayers) - 1} <= stages.keys()
    for number, stage in reversed(list(stages.items())):
        declarations, backwards = declarations_of(stage), reversed(list(stage.named_parameters()))
        parameters = {name: (name, parameter, declarations[name]) for name, parameter in backwards if name in names}
        units = {name: unit_of(name, sublayers[number]) if cfg.parallel.zero > 1 else None for name in parameters}
        tied: list[Bucket] = []
        if has_both_ends and not stage.is_first:
            parameters.pop(TIED_WEIGHT, None)  # it is the first stage's
        elif cfg.embeds_at_both_ends and not has_both_ends and TIED_WEIGHT in parameters:
            # Alone in its bucket, so that both ranks shard it alike.
            other_rank = 0 if stage.is_last else mesh.pp - 1
            tied.append(bucket_of([parameters.pop(TIED_WEIGHT)], units[TIED_WEIGHT], other_rank))
        rest = [
            bucket_of(group, unit)
            for unit, of_unit in itertools.groupby(parameters, units.get)
            for group in _groups(map(parameters.__getitem__, of_unit), shards, cfg, bucket_kind, gathered_in_fp8)
        ]
        buckets += tied + rest if stage.is_last else rest + tied
    return buckets


def _only_multiplied_in_fp8(stages: Iterable[Decoder]) -> set[nn.Parameter]:
    """The weight of a `torch.nn.Linear` is never among them, since its owner may read it."""
    in_fp8, others = set[nn.Parameter](), set[nn.Parameter]()
    for module in (module for stage in stages for module in stage.modules()):
        follows_recipe = isinstance(module, Projection) and linear.recipe_of(module.matmuls)
        for name, parameter in module.named_parameters(recurse=False):
            is_in_fp8 = follows_recipe and name == "weight" and not isinstance(module, PlainLinear)
            (in_fp8 if is_in_fp8 else others).add(parameter)
    return in_fp8 - others


def _groups(
    members: Iterable[Member],
    shards: Shards,
    cfg: MegatronPPModelConfig,
    bucket_kind: BucketKind,
    gathered_in_fp8: Collection[nn.Parameter],
) -> Iterator[list[Member]]:
    open_groups: dict[Hashable, list[Member]] = {}
    for name, parameter, declaration in members:
        split = shard_of(parameter, shards).split
        kind = parameter.requires_grad, split, bucket_kind(declaration), parameter in gathered_in_fp8
        open_groups.setdefault(kind, []).append((name, parameter, declaration))
        # By whole sizes, so that ranks with unequal parts of the vocabulary still cut their buckets alike.
        whole = sum(math.prod(shard_of(member, shards).shape) for _, member, _ in open_groups[kind])
        parts = {"tensor": cfg.parallel.tp, "expert": cfg.parallel.ep}.get(split, 1)
        if whole >= cfg.parallel.grad_bucket_size * parts:
            yield open_groups.pop(kind)
    yield from open_groups.values()
