"""Plug-ins that supply a block, or a part of one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_pp.config.schema.plugins import PlugIn

if TYPE_CHECKING:
    from torch import nn


@dataclass
class BlockPlugIn(PlugIn):
    """Supplies whole blocks, which take the hidden states and return them."""

    def build(self, cfg: Any, layer: int) -> "nn.Module | None":
        """`cfg` is the resolved `MegatronPPModelConfig`. None leaves this layer as the family has it."""
        raise NotImplementedError


@dataclass
class MixerPlugIn(PlugIn):
    """Supplies the part of a block that mixes tokens, in place of attention."""

    def build(self, cfg: Any, layer: int) -> "nn.Module | None":
        """`cfg` is the resolved `MegatronPPModelConfig`. None leaves this layer as the family has it."""
        raise NotImplementedError


@dataclass
class MLPPlugIn(PlugIn):
    """Supplies the part of a block that follows the mixer, in place of its MLP or experts."""

    def build(self, cfg: Any, layer: int) -> "nn.Module | None":
        """`cfg` is the resolved `MegatronPPModelConfig`. None leaves this layer as the family has it."""
        raise NotImplementedError
