"""The decoder, or any run of its layers."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.cross_entropy import ChunkedCrossEntropy
from megatron_pp.kernels.logprobs import target_logprobs
from megatron_pp.model.block import Layer
from megatron_pp.model.layers import Embedding, Linear, RMSNorm, ValueHead
from megatron_pp.model.pack import Pack
from megatron_pp.model.rotary import rotary_frequencies, rotation_at

TIED_WEIGHT = "embedding.weight"
VALUE_WEIGHT = "value_head.weight"


class Decoder(nn.Module):
    """Layers keep their global numbers, so a stage's parameter names are those of the whole model."""

    def __init__(self, cfg: MegatronPPModelConfig, layers: Mapping[int, Layer], is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.is_first, self.is_last, self.has_head = is_first, is_last, is_last and not cfg.value_head
        self.fp32_residual = cfg.fp32_residual_connection
        self.frequencies = rotary_frequencies(cfg)
        if is_first or (is_last and cfg.tie_embeddings):
            self.embedding = Embedding(cfg.sizes.vocab, cfg.hidden_size)
        self.layers = nn.ModuleDict({str(number): layer for number, layer in layers.items()})
        if is_last:
            self.final_norm = RMSNorm(cfg.hidden_size, cfg.norm_eps)
        if self.has_head:
            self.head = Linear(cfg.hidden_size, cfg.sizes.vocab, split="columns", role="embedding")
            self.cross_entropy = ChunkedCrossEntropy()
            if cfg.tie_embeddings:
                self.head.weight = self.embedding.weight
        elif is_last:
            self.value_head = ValueHead(cfg.hidden_size)

    def blocks(self) -> list[tuple[int, Layer]]:
        return [(int(number), cast(Layer, layer)) for number, layer in self.layers.items()]

    def forward(
        self, x: Tensor, pack: Pack, fused_loss: tuple[Tensor, Tensor] | None = None, logprobs_of: Tensor | None = None
    ) -> Tensor:
        """Takes token ids on the first stage, else the residual stream, [batch, seq, hidden], and returns that stream.

        The last stage returns logits or values instead; or the loss, if `fused_loss` gives its targets and scale; or
        the log-probabilities of the targets in `logprobs_of`.
        """
        hidden = self.embedding(x) if self.is_first else x
        if torch.is_grad_enabled():
            hidden.requires_grad_()  # even from a frozen embedding, so that the first block shares the others' graph
        if self.fp32_residual:
            hidden = hidden.float()
        pack = self.with_rotation(pack)
        for number, layer in self.blocks():
            hidden = layer(hidden, pack.for_part(number))
        if not self.is_last:
            return hidden
        if pack.cache is not None:  # only the last token's logits are sampled from
            hidden = hidden[:, -1:]
        hidden = self.final_norm(hidden)
        if not self.has_head:
            return self.value_head(hidden)  # [batch, seq]
        head, loss = self.head, self.cross_entropy
        if logprobs_of is not None:
            return target_logprobs(
                head.gathered(hidden), head.weight, head.main_grad, logprobs_of, loss, head.spare_rows
            )
        if fused_loss is not None:
            return loss.from_hidden(head.gathered(hidden), head.weight, *fused_loss, head.spare_rows, head.main_grad)
        return head(hidden)  # [batch, seq, vocab]

    def with_rotation(self, pack: Pack) -> Pack:
        self.frequencies = self.frequencies.to(pack.positions.device)
        return pack._replace(rotation=rotation_at(pack.positions, self.frequencies))
