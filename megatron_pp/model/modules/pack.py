"""Sequence packing: what every layer needs to know about the documents in a micro-batch of [batch, seq] tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.device.accelerator import to_device
from megatron_pp.kernels.attention.packed_attention import Documents, is_document_start
from megatron_pp.kernels.dropout import salted
from megatron_pp.model.modules.rope import Rotation

PADDING = -1
"""The document id of padding tokens."""


class Pack(NamedTuple):
    """The document boundaries, positions and dropout seeds of one micro-batch. Every layer is given it."""

    positions: Tensor
    """Each token's position, of [batch, seq]. By default it counts from 0 in each document."""
    document_ids: Tensor
    """Each token's document, of [batch, seq]. Two tokens of a row are in one document if their ids are equal."""
    documents: Documents
    """The same boundaries, in the form that attention kernels take."""
    is_real: Tensor
    """A mask that is false for padding. It covers the tokens of this rank's hidden states."""
    dropout_seeds: Tensor | None = None
    """The dropout seed of each row. None turns dropout off."""
    router_loss_scale: Tensor | None = None
    """One over the number of real tokens in the global batch. None leaves out the routers' losses and statistics."""
    rotation: Rotation | None = None
    """The rotary angles of `positions`. The decoder fills it in, once for all its layers."""
    cache: dict[nn.Module, Any] | None = None
    """In generation, what each module keeps of the earlier tokens, such as a KV cache. In training it is None."""

    @staticmethod
    def of(document_ids: Tensor, device: torch.device, positions: Tensor | None = None) -> "Pack":
        """Builds one from document ids on the host. Positions restart with each document unless they are given."""
        is_start = is_document_start(document_ids)
        if positions is None:
            index = torch.arange(document_ids.shape[1], device="cpu")
            positions = index - (index * is_start).cummax(dim=1).values
        is_real = to_device(document_ids != PADDING, device)
        numbers = to_device(is_start.cumsum(1), device)
        return Pack(to_device(positions, device), numbers, Documents.find(document_ids, device), is_real)

    def seeds(self, site: int) -> Tensor | None:
        """Returns the dropout seeds for one place in a module. Each place must pass a `site` number of its own."""
        return salted(self.dropout_seeds, site)

    def for_part(self, site: int) -> "Pack":
        """Returns the pack for a submodule, with new seeds so that its dropout does not repeat another's."""
        return Pack(*self[:4], self.seeds(site), *self[5:])
