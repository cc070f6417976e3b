"""Defines the plug-ins that supply a custom transformer block, or a part of one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_pp.config.schema.plugins import PlugIn

if TYPE_CHECKING:
    from torch import nn


@dataclass
class BlockPlugIn(PlugIn):
    """Supplies whole blocks, which take the hidden states and return them."""

    def build(self, cfg: Any, layer: int) -> "nn.Module | None":
        """Returns the block of `layer`, or None to keep the family's. `cfg` is the resolved `MegatronPPModelConfig`."""
        raise NotImplementedError


@dataclass
class MixerPlugIn(PlugIn):
    """Supplies the part of a block that mixes tokens, in place of attention."""

    def build(self, cfg: Any, layer: int) -> "nn.Module | None":
        """Returns the mixer of `layer`, or None to keep the family's. `cfg` is the resolved `MegatronPPModelConfig`."""
        raise NotImplementedError


@dataclass
class MLPPlugIn(PlugIn):
    """Supplies the part of a block that follows the mixer, in place of its MLP or experts."""

    def build(self, cfg: Any, layer: int) -> "nn.Module | None":
        """Returns the MLP of `layer`, or None to keep the family's. `cfg` is the resolved `MegatronPPModelConfig`."""
        raise NotImplementedError
