"""Gathers full (unsharded) tensors from the shards of a live model, one at a time and under any parallelism."""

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

_SLAB_ELEMENTS = 1 << 26  # an adapter's tensor is gathered in slabs of rows, of up to this many elements


class FullWeights:
    """Gathers a model's full tensors. Every rank calls each method together."""

    def __init__(self, model: RankModel, state: ModelState, mesh: Mesh) -> None:
        self._model, self._outline, self._state, self._mesh = model, model.outline, state, mesh

    def adapter(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns the adapter's tensors under our names, in rank 0's host memory. The other ranks get an empty dict."""
        chunks = self._chunks(self._model.own_names, most_precise=True)
        full = {}
        for name, shape in self._outline.adapter_shapes.items():
            own_dtype = torch.float32 if name in self._outline.selection_biases else dtype
            slabs = [
                slab.cpu() if self._mesh.rank == 0 else None
                for slab in (self._gather(chunks[name], part, own_dtype) for part in _slabs(name, shape))
            ]
            if self._mesh.rank == 0:
                full[name] = torch.cat([slab.flatten() for slab in slabs if slab is not None]).view(shape)
        return full

    def exported(self, dtype: torch.dtype, assets: Assets) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's own tensors as an export has them, one at a time, on every rank's device.

        Rank 0's `assets` tell how the base stores them. A model that cannot be exported raises here, before iteration.
        """
        biases = [buffer for name, buffer in self._model.buffers().items() if name in self._outline.selection_biases]
        require_exportable(self._outline, any(self._mesh.all_reduce_max(any(bias.any() for bias in biases))))
        config, record = self._mesh.broadcast_result(lambda: self._base_of(assets)) or ({}, None)
        return self._stream(dtype, BaseLayout(self._outline, config, record))

    def _base_of(self, assets: Assets) -> tuple[dict[str, Any], BaseRecord] | None:
        """Returns the config.json and the record of the model's base, if it has one."""
        record = assets.base_record()
        return (assets.base_config(), record) if record else self._base_in_files

    @functools.cached_property
    def _base_in_files(self) -> tuple[dict[str, Any], BaseRecord] | None:
        """The base's config.json and record, read from its own files, since earlier releases kept no record.

        Only a multimodal base is needed, so the errors of reading any other are ignored.
        """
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
        """Returns this rank's chunks of the named parameters, and of all buffers, by name."""
        chunks = defaultdict(list)
        buffers = self._state.buffer_chunks() if self._mesh.stage.rank == 0 else ()
        for chunk in (*self._state.weight_chunks(names, most_precise), *buffers):
            chunks[chunk.name].append(chunk)
        return chunks

    def _gather(self, chunks: list[Chunk], part: Stacked, dtype: torch.dtype) -> Tensor:
        """Returns the full values of `part` on every rank.

        Each element is on one rank, which writes it into zeros. An all-reduce of the bytes then assembles the tensor.
        """
        full = torch.zeros(part.shape, dtype=dtype, device=self._mesh.device)
        for chunk in chunks:
            if overlap := part.overlap(chunk.region):
                in_chunk, in_part = overlap
                full[in_part] = chunk.values[in_chunk]
        self._mesh.sum(full.view(-1).view(torch.uint8))
        return full


def _slabs(name: str, shape: tuple[int, ...]) -> Iterator[Stacked]:
    """Yields a tensor's rows in consecutive slabs."""
    if not shape:
        yield Stacked(name, (), (), None)
        return
    row_shape = shape[1:]
    rows = max(1, _SLAB_ELEMENTS // math.prod(row_shape))
    for start in range(0, shape[0], rows):
        yield Stacked(name, (start, *[0] * len(row_shape)), (min(rows, shape[0] - start), *row_shape), None)
