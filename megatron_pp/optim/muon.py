"""Muon over sharded state. Each matrix is put together on one rank of its stage, orthogonalised, and sent back."""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.newton_schulz import orthogonalize
from megatron_pp.model.described import Declaration
from megatron_pp.model.stacked import unstack
from megatron_pp.parallel.buckets import Bucket
from megatron_pp.parallel.chunks import shard_chunks

_WAVE_ELEMENTS = 1 << 26  # about the most that a rank puts together at a time


def takes_muon(cfg: OptimConfig | None, declaration: Declaration) -> bool:
    return cfg is not None and cfg.name == "muon" and declaration.role in ("matrix", "expert_matrix")


def bucket_kind(cfg: OptimConfig | None, declaration: Declaration) -> tuple[bool, bool]:
    """Muon updates whole buckets, so they hold nothing else, and all of one decays or none."""
    return (True, declaration.decays) if takes_muon(cfg, declaration) else (False, False)


class _Part(NamedTuple):
    """A box of one projection of one expert, however the parameters stack them."""

    matrix: str
    shape: tuple[int, ...]
    region: tuple[slice, ...]

    @property
    def numel(self) -> int:
        return math.prod(span.stop - span.start for span in self.region)


class _Wave(NamedTuple):
    sent: list[int]
    """By number among this rank's parts, in the order of the ranks that they go to."""
    received: list[_Part]
    sent_sizes: list[int]
    """Elements for each rank."""
    received_sizes: list[int]
    crosses_ranks: bool


class Muon:
    def __init__(self, cfg: OptimConfig, model: MegatronPPModelConfig, buckets: Sequence[Bucket], mesh: Mesh) -> None:
        self._cfg, self._model, self._buckets, self._peers = cfg, model, buckets, mesh.stage
        self._waves = [] if mesh.device.type == "meta" else self._plan_waves()
        if any(wave.crosses_ranks for wave in self._waves):
            self._connect(mesh.device)

    def _connect(self, device: torch.device) -> None:
        """NCCL connects two ranks when they first trade, which should not be in the middle of a step."""
        waves = self._waves
        trades = [
            int(any(wave.sent_sizes[r] or wave.received_sizes[r] for wave in waves)) for r in range(self._peers.size)
        ]
        incoming, outgoing = torch.zeros(2, sum(trades), device=device)
        dist.all_to_all_single(incoming, outgoing, trades, trades, self._peers.group)

    def step(self, masters: Sequence[Tensor], momenta: Sequence[Tensor], lr: float, divisor: float | None) -> None:
        """Overwrites the gradients."""
        updates, beta = [bucket.grads[bucket.shard] for bucket in self._buckets], self._cfg.muon_momentum
        for update, momentum in zip(updates, momenta, strict=True):
            if divisor is not None:
                update.div_(divisor)
            update.lerp_(momentum.lerp_(update, 1 - beta), beta)  # Nesterov
        views = [bucket.grads.as_strided(*geometry) for _, bucket, geometry in self._own_parts]
        for wave in self._waves:
            self._orthogonalize(wave, views)
        for bucket, master, update in zip(self._buckets, masters, updates, strict=True):
            weight_decay = self._cfg.weight_decay * bucket.slots[0].declaration.decays
            master.mul_(1 - lr * weight_decay).add_(update, alpha=-lr)

    @functools.cached_property
    def _own_parts(self) -> list[tuple[_Part, Bucket, tuple]]:
        """Places, not views: offloading replaces the gradient buffers."""
        parts = []
        for bucket in self._buckets:
            declarations = {slot.name: slot.declaration for slot in bucket.slots}
            for chunk in shard_chunks("", bucket, bucket.grads[bucket.shard]):
                declaration = declarations[chunk.name]
                rows = {f"{chunk.name}:{index}": width for index, width in enumerate(declaration.fused or [0])}
                for matrix in unstack(chunk.shape, declaration.role == "expert_matrix", rows):
                    if overlap := matrix.overlap(chunk.region):
                        view = chunk.values[overlap[0]]
                        geometry = view.shape[-2:], view.stride()[-2:], view.storage_offset()
                        parts.append(
                            (_Part(f"{matrix.name}:{matrix.expert}", matrix.shape, overlap[1]), bucket, geometry)
                        )
        return parts

    def _plan_waves(self) -> list[_Wave]:
        size, me = self._peers.size, self._peers.rank
        everyones = [[part for part, *_ in self._own_parts]] * size
        if size > 1:
            dist.all_gather_object(everyones, everyones[0], self._peers.group)
        places = dict(_assign(everyones))
        count = 1 + max((wave for _, wave in places.values()), default=-1)
        sent: list[list[list[int]]] = [[[] for _ in range(size)] for _ in range(count)]
        received: list[list[list[_Part]]] = [[[] for _ in range(size)] for _ in range(count)]
        crossing = set()
        for holder, parts in enumerate(everyones):
            for number, part in enumerate(parts):
                owner, wave = places[part.matrix]
                if holder == me:
                    sent[wave][owner].append(number)
                if owner == me:
                    received[wave][holder].append(part)
                if owner != holder:
                    crossing.add(wave)
        return [
            _Wave(
                [number for numbers in sent[wave] for number in numbers],
                [part for parts in received[wave] for part in parts],
                [sum(everyones[me][number].numel for number in numbers) for numbers in sent[wave]],
                [sum(part.numel for part in parts) for parts in received[wave]],
                wave in crossing,
            )
            for wave in range(count)
        ]

    def _orthogonalize(self, wave: _Wave, views: list[Tensor]) -> None:
        mine, parts = [views[number] for number in wave.sent], wave.received
        sent, received = wave.sent_sizes, wave.received_sizes
        outgoing = torch.cat([self._buckets[0].grads.new_empty(0), *(view.flatten() for view in mine)])
        incoming = outgoing.new_empty(sum(part.numel for part in parts)) if wave.crosses_ranks else outgoing
        if wave.crosses_ranks:
            dist.all_to_all_single(incoming, outgoing, received, sent, self._peers.group)

        by_shape: dict[tuple[int, ...], list[tuple[_Part, Tensor]]] = defaultdict(list)
        for part, values in zip(parts, incoming.split([part.numel for part in parts]), strict=True):
            by_shape[part.shape].append((part, values))
        for shape, alike in by_shape.items():
            self._orthogonalize_alike(shape, alike)

        if wave.crosses_ranks:
            dist.all_to_all_single(outgoing, incoming, sent, received, self._peers.group)
        for view, values in zip(mine, outgoing.split([view.numel() for view in mine]), strict=True):
            view.copy_(values.view_as(view))

    def _orthogonalize_alike(self, shape: tuple[int, ...], parts: list[tuple[_Part, Tensor]]) -> None:
        cfg = self._cfg
        index = {name: number for number, name in enumerate(dict.fromkeys(part.matrix for part, _ in parts))}
        matrices = parts[0][1].new_empty(len(index), *shape)
        boxes = [(matrices[index[part.matrix]][part.region], values) for part, values in parts]
        for box, values in boxes:
            box.copy_(values.view_as(box))
        scale = 0.2 * max(shape) ** 0.5 if cfg.muon_scale == "match_rms_adamw" else max(1, shape[0] / shape[1]) ** 0.5
        dtype = to_dtype(cfg.muon_dtype or self._model.params_dtype)
        matrices.copy_(orthogonalize(matrices, cfg.muon_steps, dtype)).mul_(scale)
        for box, values in boxes:
            values.view_as(box).copy_(box)


def _assign(everyones: Sequence[Sequence[_Part]]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each matrix's rank and wave: its holder if it has only one, else the least busy rank."""
    holders: dict[tuple[str, tuple[int, ...]], set[int]] = defaultdict(set)
    for rank, parts in enumerate(everyones):
        for part in parts:
            holders[part.matrix, part.shape].add(rank)
    work, elements = [0] * len(everyones), [0] * len(everyones)

    def give(shape: tuple[int, ...], rank: int) -> tuple[int, int]:
        wave = elements[rank] // _WAVE_ELEMENTS
        elements[rank] += min(math.prod(shape), _WAVE_ELEMENTS)
        work[rank] += math.prod(shape) * min(shape)
        return rank, wave

    yield from ((name, give(shape, min(ranks))) for (name, shape), ranks in holders.items() if len(ranks) == 1)
    idlest = sorted((busy, rank) for rank, busy in enumerate(work))
    for name, shape in sorted(
        (key for key, ranks in holders.items() if len(ranks) > 1), key=lambda k: -math.prod(k[1])
    ):
        rank = idlest[0][1]
        yield name, give(shape, rank)
        heapq.heapreplace(idlest, (work[rank], rank))
