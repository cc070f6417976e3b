"""What a family's decoder does around its mixers and MLPs."""

from typing import NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.modules.layers import RMSNorm


class DecoderStyle(NamedTuple):
    norms_before: bool = True
    """Whether the input of each mixer and MLP is normalised."""
    norms_after: bool = False
    """Whether its output is, before it is added to the stream."""
    zero_centred_norms: bool = False
    scales_embedding: bool = False
    """By the square root of its width."""

    def norm(self, cfg: MegatronPPModelConfig) -> RMSNorm:
        return RMSNorm(cfg.hidden_size, cfg.norm_eps, zero_centred=self.zero_centred_norms)
