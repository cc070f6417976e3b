"""Puts whole tensors together from the shards of a live model, whatever its layout."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_pp.checkpoint.assets import Assets
from megatron_pp.checkpoint.base_record import BaseRecord
from megatron_pp.checkpoint.huggingface.base_layout import BaseLayout
from megatron_pp.checkpoint.huggingface.exported_tensors import (
    Exported,
    adapter_pair_names,
    adapter_parts,
    exported_tensors,
    merge_adapter,
    require_exportable,
)
from megatron_pp.checkpoint.model_state import ModelState
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import MegatronPPError
from megatron_pp.families.registry import read_config
from megatron_pp.model.shard import Stacked
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.zero.state_chunks import Chunk

_SLAB_ELEMENTS = 1 << 26  # of an adapter's tensor that is put together at a time


class WholeWeights:
    """Every rank calls its methods together."""

    def __init__(self, model: RankModel, state: ModelState, mesh: Mesh) -> None:
        self._model, self._outline, self._state, self._mesh = model, model.outline, state, mesh

    def adapter(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Under our names, on rank 0's host. The other ranks get nothing."""
        chunks, whole = self._chunks(self._model.own_names, most_precise=True), {}
        for name, shape in self._outline.adapter_shapes.items():
            own_dtype = torch.float32 if name in self._outline.selection_biases else dtype
            slabs = [
                slab.cpu() if self._mesh.rank == 0 else None
                for slab in (self._gather(chunks[name], part, own_dtype) for part in _slabs(name, shape))
            ]
            if self._mesh.rank == 0:
                whole[name] = torch.cat([slab.flatten() for slab in slabs if slab is not None]).view(shape)
        return whole

    def exported(self, dtype: torch.dtype, assets: Assets) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's own tensors as an export has them, one at a time, on every rank's device.

        Rank 0's `assets` tell how the model's base stores them. A refusal is raised at once.
        """
        biases = [buffer for name, buffer in self._model.buffers().items() if name in self._outline.selection_biases]
        require_exportable(self._outline, any(self._mesh.all_reduce_max(any(bias.any() for bias in biases))))
        base = None
        with self._mesh.sync_errors():
            if self._mesh.rank == 0:
                record = assets.base_record()
                base = (assets.base_config(), record) if record else self._base_in_files
        config, record = self._mesh.broadcast_object(base) or ({}, None)
        return self._stream(dtype, BaseLayout(self._outline, config, record))

    @functools.cached_property
    def _base_in_files(self) -> tuple[dict[str, Any], BaseRecord] | None:
        """Checkpoints of earlier releases have no record of their base. Only a multimodal one cannot do without."""
        cfg = self._outline.cfg
        try:
            return (read_config(cfg.pretrained), BaseRecord.of(cfg.pretrained)) if cfg.pretrained else None
        except MegatronPPError:
            if cfg.family and cfg.family == self._outline.names.family.multimodal_type:
                raise
            return None

    def _stream(self, dtype: torch.dtype, layout: BaseLayout) -> Iterator[tuple[str, Tensor]]:
        outline = self._outline
        pairs = adapter_parts(outline)
        of_weights = functools.cache(lambda dtype: self._chunks(outline.base_shapes, dtype == torch.float32))
        of_adapters = self._chunks(outline.shapes.keys() - outline.base_shapes.keys(), most_precise=True)

        def merged(part: Stacked, output: Exported) -> Tensor:
            chunks = of_weights(output.dtype)[output.source] if output.source else []
            weight = self._gather(chunks, part, output.dtype)
            own = {key: pairs[key] for key in adapter_pair_names(part.name) if key in pairs}
            pair = {key: self._gather(of_adapters[name], side, torch.float32) for key, (name, side) in own.items()}
            merge_adapter(part.name, weight, pair, outline)
            return weight

        for output in exported_tensors(outline, dtype, layout):
            yield output.name, output.join([merged(part, output) for part in output.parts])

    def _chunks(self, names: Collection[str], most_precise: bool) -> defaultdict[str, list[Chunk]]:
        """Of these parameters, and of all buffers."""
        chunks, buffers = defaultdict(list), self._state.buffer_chunks() if self._mesh.stage.rank == 0 else ()
        for chunk in (*self._state.weight_chunks(names, most_precise), *buffers):
            chunks[chunk.name].append(chunk)
        return chunks

    def _gather(self, chunks: list[Chunk], part: Stacked, dtype: torch.dtype) -> Tensor:
        """Each element is on one rank, which fills it into zeros. So a sum of the bytes puts the tensor together."""
        whole = torch.zeros(part.shape, dtype=dtype, device=self._mesh.device)
        for chunk in chunks:
            if overlap := part.overlap(chunk.region):
                whole[overlap[1]] = chunk.values[overlap[0]]
        self._mesh.sum(whole.view(-1).view(torch.uint8))
        return whole


def _slabs(name: str, shape: tuple[int, ...]) -> Iterator[Stacked]:
    """Runs of a tensor's rows."""
    if not shape:
        yield Stacked(name, (), (), None)
        return
    step, across = max(1, _SLAB_ELEMENTS // math.prod(shape[1:])), shape[1:]
    for start in range(0, shape[0], step):
        yield Stacked(name, (start, *[0] * len(across)), (min(step, shape[0] - start), *across), None)
