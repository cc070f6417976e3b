"""Reads the tensors that an export takes from the files of its base, one at a time."""

import contextlib
import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.checkpoint.huggingface.base_files import Base, folder_on_disk, folder_with, require_unchanged
from megatron_pp.checkpoint.huggingface.base_layout import BaseLayout
from megatron_pp.checkpoint.huggingface.tower_adapter import TowerAdapter
from megatron_pp.checkpoint.weight_files import FLOAT_DTYPES, SCALE_SUFFIX, WeightFiles
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.errors import MegatronPPError
from megatron_pp.families.base_config import model_of
from megatron_pp.families.quantization import block_size_of
from megatron_pp.families.registry import text_config
from megatron_pp.model.shard import Stacked
from megatron_pp.outline import Outline

logger = logging.getLogger(__name__)


class Carried(NamedTuple):
    """A tensor that is copied from the base's files into an export."""

    name: str
    dtype: torch.dtype
    bytes: int


class BaseTensors:
    """The base's own files, as a source of the tensors that the run did not train."""

    def __init__(self, base: Base, layout: BaseLayout, outline: Outline, towers: list[TowerAdapter]) -> None:
        """Raises CheckpointError if the export needs the base's files, and they are gone or are another model's."""
        self._base, self._layout, self._outline, self._towers = base, layout, outline, towers
        self._names = list(layout.carried)
        self._folder = folder_with(base, self._names) if self._names else folder_on_disk(base)
        if self._names:
            logger.info("taking %d tensors that the run did not train from %s", len(self._names), self._folder)
        if layout.unused and self._folder and self._has_the_rope_of_its_base():
            with contextlib.suppress(MegatronPPError):  # an export does not fail for lack of unused tensors
                require_unchanged(base, self._folder, layout.unused)
                self._names += layout.unused

    def carried(self, dtype: torch.dtype, is_dtype_asked: bool) -> list[Carried]:
        """Returns the tensors to copy. Each keeps its dtype, unless it is quantized or the user asked for `dtype`."""
        carried = []
        bias = self._outline.names.family.selection_bias_name
        for name in self._names:
            assert self._files is not None
            stored = self._files.outline_of(name)
            own = stored.dtype
            if name + SCALE_SUFFIX in self._base.record.dtypes:
                own = dtype
            elif is_dtype_asked and own in FLOAT_DTYPES.values() and not (bias and name.endswith(bias)):
                own = self._layout.dtype_of(name, dtype)
            carried.append(Carried(name, own, stored.numel() * own.itemsize))
        return carried

    def read(self, tensor: Carried) -> Tensor:
        """Returns the tensor's values, with any vision-tower adapter merged in."""
        assert self._files is not None
        weight = self._files.read_full(tensor.name).to(tensor.dtype)
        for tower in self._towers:
            weight = tower.merged(self._outline.names.family, tensor.name, weight)
        return weight

    def undo_rounding(self, name: str, part: Stacked, weight: Tensor) -> None:
        """Restores the precision that a frozen weight lost when it was loaded, if the base's files are on disk.

        `weight` is a part of the exported tensor `name`. It changes only if the base's values round to exactly its own.
        """
        params_dtype = to_dtype(self._outline.cfg.params_dtype)
        may_have_lost = (
            params_dtype not in (weight.dtype, torch.float32) and self._layout.dtype_in_base(name) == weight.dtype
        )
        if may_have_lost and torch.equal(weight, weight.to(params_dtype).to(weight.dtype)) and self._files:
            with contextlib.suppress(MegatronPPError, ValueError):  # the weight is then as training saw it
                original = self._files.read(part, tuple(slice(0, size) for size in part.shape))
                if torch.equal(original.to(params_dtype), weight.to(params_dtype)):
                    weight.copy_(original)

    @functools.cached_property
    def _files(self) -> WeightFiles | None:
        folder, cfg = self._folder, self._outline.cfg
        if folder is None:
            return None
        family, fields = text_config(self._base.config)
        experts = cfg.moe.num_experts if cfg.moe else 0
        with contextlib.suppress(MegatronPPError):  # `folder_with` has checked a folder that is needed
            return WeightFiles(str(folder), self._outline.names, experts, block_size_of(fields, family))
        return None

    def _has_the_rope_of_its_base(self) -> bool:
        ours = self._outline.cfg
        theirs = model_of(self._base.config, ours)
        return (ours.rope_theta, ours.rope_scaling) == (theirs.rope_theta, theirs.rope_scaling)
