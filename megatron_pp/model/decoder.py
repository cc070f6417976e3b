"""The decoder, or any run of its layers."""

from typing import cast

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.cross_entropy import ChunkedCrossEntropy
from megatron_pp.kernels.dropout import salted
from megatron_pp.kernels.logprobs import target_logprobs
from megatron_pp.kernels.main_grad import main_grad_of
from megatron_pp.model.block import Block, MoEBlock
from megatron_pp.model.layers import Embedding, Linear, RMSNorm
from megatron_pp.model.pack import Pack
from megatron_pp.model.rotary import rotary_frequencies, rotation_at

TIED_WEIGHT = "embedding.weight"


class Decoder(nn.Module):
    """Layers keep their global numbers, so a stage's parameter names are those of the whole model."""

    def __init__(
        self, cfg: MegatronPPModelConfig, layers: range | None = None, is_first: bool = True, is_last: bool = True
    ) -> None:
        super().__init__()
        self.is_first, self.is_last = is_first, is_last
        self.fp32_residual = cfg.fp32_residual_connection
        self.frequencies = rotary_frequencies(cfg)
        if is_first or (is_last and cfg.tie_embeddings):
            self.embedding = Embedding(cfg.sizes.vocab, cfg.hidden_size)
        layers = range(cfg.num_layers) if layers is None else layers
        self.layers = nn.ModuleDict(
            {str(layer): (MoEBlock if cfg.has_experts(layer) else Block)(cfg) for layer in layers}
        )
        if is_last:
            self.final_norm = RMSNorm(cfg.hidden_size, cfg.norm_eps)
            self.head = Linear(cfg.hidden_size, cfg.sizes.vocab)
            self.cross_entropy = ChunkedCrossEntropy()
            if cfg.tie_embeddings:
                self.head.weight = self.embedding.weight

    def blocks(self) -> list[tuple[int, Block]]:
        return [(int(layer), cast(Block, block)) for layer, block in self.layers.items()]

    def forward(
        self, x: Tensor, pack: Pack, fused_loss: tuple[Tensor, Tensor] | None = None, logprobs_of: Tensor | None = None
    ) -> Tensor:
        """Takes token ids on the first stage, else the residual stream, [batch, seq, hidden].

        Returns that stream, except on the last stage: the logits, or the loss if `fused_loss` gives its
        targets and scale.
        """
        hidden = self.embedding(x) if self.is_first else x
        if torch.is_grad_enabled():
            hidden.requires_grad_()  # even from a frozen embedding, so that the first block shares the others' graph
        if self.fp32_residual:
            hidden = hidden.float()
        self.frequencies = self.frequencies.to(hidden.device)
        rotation = rotation_at(pack.positions, self.frequencies)
        for layer, block in self.blocks():
            hidden = block(hidden, rotation, pack._replace(dropout_seeds=salted(pack.dropout_seeds, layer)))
        if not self.is_last:
            return hidden
        hidden = self.final_norm(hidden)
        if logprobs_of is not None:
            head, loss = self.head, self.cross_entropy
            main_grad = main_grad_of(head.weight)
            return target_logprobs(head.gathered(hidden), head.weight, main_grad, logprobs_of, loss, head.spare_rows)
        if fused_loss is None:
            return self.head(hidden)  # [batch, seq, vocab]
        head = self.head
        return self.cross_entropy.from_hidden(head.gathered(hidden), head.weight, *fused_loss, head.spare_rows)


def parameter_shapes(cfg: MegatronPPModelConfig) -> list[tuple[str, tuple[int, ...]]]:
    """Of the whole model without adapters, which is not allocated."""
    with torch.device("meta"):
        return [(name, tuple(parameter.shape)) for name, parameter in Decoder(cfg).named_parameters()]
