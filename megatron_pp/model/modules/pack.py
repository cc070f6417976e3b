"""What every layer needs to know of a [batch, seq] pack of documents."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.device.accelerator import to_device
from megatron_pp.kernels.attention.packed_attention import Documents, is_document_start
from megatron_pp.kernels.dropout import salted
from megatron_pp.model.modules.rope import Rotation

PADDING = -1
"""The document id of tokens that only fill a sequence up."""


class Pack(NamedTuple):
    positions: Tensor
    """[batch, seq]: each token's position, by default from 0 in its document."""
    document_ids: Tensor
    """[batch, seq]: within a row, two tokens are of one document if their ids are equal."""
    documents: Documents
    """The same, as attention kernels want it."""
    is_real: Tensor
    """False for padding. It covers the tokens of this rank's residual stream."""
    dropout_seeds: Tensor | None = None
    """One for each row. None turns dropout off."""
    router_loss_scale: Tensor | None = None
    """1 / the real tokens of the global batch. None leaves out the routers' losses and statistics."""
    rotation: Rotation | None = None
    """The rotary angles of `positions`. The decoder fills it in, once for all its layers."""
    cache: dict[nn.Module, Any] | None = None
    """While generating: what each module remembers of the earlier tokens. None in training."""

    @staticmethod
    def of(document_ids: Tensor, device: torch.device, positions: Tensor | None = None) -> "Pack":
        """From ids on the host. Positions restart with each document unless they are given."""
        is_start = is_document_start(document_ids)
        if positions is None:
            index = torch.arange(document_ids.shape[1], device="cpu")
            positions = index - (index * is_start).cummax(dim=1).values
        is_real, numbers = to_device(document_ids != PADDING, device), to_device(is_start.cumsum(1), device)
        return Pack(to_device(positions, device), numbers, Documents.find(document_ids, device), is_real)

    def seeds(self, site: int) -> Tensor | None:
        """Dropout seeds for one place in a module. Each place has a number of its own."""
        return salted(self.dropout_seeds, site)

    def for_part(self, site: int) -> "Pack":
        """The pack for one of a module's parts, whose dropout must not repeat another part's."""
        return Pack(*self[:4], self.seeds(site), *self[5:])
