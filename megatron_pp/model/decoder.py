"""The decoder-only transformer, or the part of it that forms one pipeline stage."""

from collections import Counter
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.loss.cross_entropy import ChunkedCrossEntropy, z_loss_on
from megatron_pp.kernels.loss.logprobs import target_logprobs
from megatron_pp.kernels.loss.z_loss import ZLoss
from megatron_pp.model.block import DecoderStyle, Layer
from megatron_pp.model.modules.auxiliary_loss import with_auxiliary_loss
from megatron_pp.model.modules.layers import Embedding, Linear, ValueHead
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.modules.rope import Rotary
from megatron_pp.model.multi_token_prediction import MTPInputs

TIED_WEIGHT = "embedding.weight"
VALUE_WEIGHT = "value_head.weight"


class Decoder(nn.Module):
    """Consecutive layers of the model, with the embedding on the first stage and the head on the last.

    Layers keep their global numbers, so a stage's parameter names are those of the whole model. The multi-token
    prediction (MTP) layers are numbered after the model's own, and are in the last stage.
    """

    def __init__(
        self,
        cfg: MegatronPPModelConfig,
        style: DecoderStyle,
        layers: Mapping[int, Layer],
        is_first: bool,
        is_last: bool,
    ) -> None:
        super().__init__()
        self.is_first, self.is_last = is_first, is_last
        self.has_head = is_last and not cfg.value_head
        self.fp32_residual = cfg.fp32_residual_connection
        self.embedding_scale = cfg.hidden_size**0.5 if style.scales_embedding else None
        self.mtp_layers = cfg.mtp_layers if is_last else range(0)
        self.lowest_trained_layer = -1
        """The layers below this one run without gradients, and keep no activations."""
        self._z_loss_coeff = cfg.z_loss_coeff
        self._rotaries = [Rotary.of(cfg)]
        if cfg.sliding_rope_theta:
            self._rotaries.append(Rotary.of(cfg, is_sliding=True))
        self._rotary_of = {number: -1 if cfg.layer_type(number) == "sliding_attention" else 0 for number in layers}
        """Each layer's index in `_rotaries`. A sliding-window layer takes the last, which may be the only one."""
        if is_first or (is_last and cfg.embeds_at_both_ends):
            self.embedding = Embedding(cfg.sizes.vocab, cfg.hidden_size)
        self.layers = nn.ModuleDict({str(number): layer for number, layer in layers.items()})
        if is_last:
            self.final_norm = style.norm(cfg)
        if self.has_head:
            self.head = Linear(cfg.hidden_size, cfg.sizes.vocab, split="columns", role="embedding")
            self.cross_entropy = ChunkedCrossEntropy()
            if cfg.tie_embeddings:
                self.head.weight = self.embedding.weight
        elif is_last:
            self.value_head = ValueHead(cfg.hidden_size)

    def blocks(self) -> list[tuple[int, Layer]]:
        """Returns this stage's layers, each with its global number."""
        return [(int(number), cast(Layer, layer)) for number, layer in self.layers.items()]

    def has_backward(self, layer: int) -> bool:
        """Returns whether the backward reaches this layer: whether it or anything below it has a trained weight."""
        return layer >= self.lowest_trained_layer

    def vocabulary_uses(self) -> Counter[Tensor]:
        """Returns how many gradients one micro-batch adds to the embedding and the head. Other parameters get one."""
        uses: Counter[Tensor] = Counter()
        if self.has_head:
            uses[self.head.weight] += 1 + len(self.mtp_layers)
        if self.is_first:
            uses[self.embedding.weight] += 1
        if self.mtp_layers:
            uses[self.embedding.weight] += len(self.mtp_layers)
        return uses

    def forward(
        self,
        x: Tensor,
        pack: Pack,
        fused_loss: tuple[Tensor, Tensor] | None = None,
        logprobs_of: Tensor | None = None,
        ahead: MTPInputs | None = None,
        z_loss: ZLoss | None = None,
        target_rows: Tensor | None = None,
    ) -> Tensor:
        """Runs this stage. `x` is token ids on the first stage, and hidden states of [batch, seq, hidden] on others.

        Every stage but the last returns hidden states. The last returns one of these:

        1. The log-probabilities of the targets in `logprobs_of`, if that is given.
        2. The loss, if `fused_loss` gives its targets and its scale.
        3. Otherwise the logits, or the values if it has a value head.

        With `ahead`, the backward of the result also backpropagates the multi-token prediction losses. In the first two
        cases it also backpropagates `z_loss`, and the head multiplies only `target_rows`; see `rows_with_targets`.
        """
        hidden = self._embed(x) if self.is_first else x
        if self.fp32_residual:
            hidden = hidden.float()
        packs = self.with_rotations(pack)
        for number, layer in self.blocks():
            if number not in self.mtp_layers:
                with torch.set_grad_enabled(torch.is_grad_enabled() and self.has_backward(number)):
                    hidden = layer(_requiring_grad(hidden), packs[self._rotary_of[number]].for_part(number))
        if not self.is_last:
            return hidden
        if pack.cache is not None:  # only the last token's logits are sampled from
            hidden = hidden[:, -1:]
        hidden = self.final_norm(_requiring_grad(hidden))
        if not self.has_head:
            return self.value_head(hidden)  # [batch, seq]
        if ahead is not None:
            hidden = with_auxiliary_loss(hidden, self._mtp_loss(hidden, packs, ahead))
        head = self.head
        if logprobs_of is not None:
            return target_logprobs(
                head.gathered(hidden),
                head.weight,
                head.main_grad,
                logprobs_of,
                self.cross_entropy,
                head.spare_rows,
                z_loss,
                target_rows,
            )
        if fused_loss is not None:
            return self._fused_loss(hidden, *fused_loss, z_loss, target_rows)
        return head(hidden)  # [batch, seq, vocab]

    def with_z_loss(self, logits: Tensor, targets: Tensor, z_loss: ZLoss | None) -> Tensor:
        """Returns `logits` for a caller's loss, such that their backward also backpropagates any `z_loss`."""
        if z_loss is None:
            return logits
        # The z-loss is computed by a cross-entropy of weight 0. That overwrites its logits, so it gets a copy.
        only_z_loss = self.cross_entropy.from_logits(logits.clone(), targets, z_loss.weights.new_zeros(()), z_loss)
        return with_auxiliary_loss(logits, only_z_loss)

    def with_rotations(self, pack: Pack) -> list[Pack]:
        """Returns the pack with its RoPE angles, and a second if sliding-window layers have their own frequencies."""
        self._rotaries = [rotary.to(pack.positions.device) for rotary in self._rotaries]
        return [pack._replace(rotation=rotary.at(pack.positions)) for rotary in self._rotaries]

    def _embed(self, ids: Tensor) -> Tensor:
        embedded = self.embedding(ids)
        if self.embedding_scale is None:
            return embedded
        # The scale is rounded to the weights' dtype, as the published models were trained.
        return embedded * torch.tensor(self.embedding_scale, dtype=embedded.dtype, device="cpu").item()

    def _fused_loss(
        self, hidden: Tensor, targets: Tensor, scale: Tensor, z_loss: ZLoss | None, rows: Tensor | None
    ) -> Tensor:
        head = self.head
        return self.cross_entropy.from_hidden(
            head.gathered(hidden), head.weight, targets, scale, head.spare_rows, head.main_grad, z_loss, rows
        )

    def _mtp_loss(self, hidden: Tensor, packs: list[Pack], ahead: MTPInputs) -> Tensor:
        """Returns the sum of the multi-token prediction layers' scaled losses, and adds it to `ahead.total`."""
        losses = []
        per_layer = zip(self.mtp_layers, ahead.input_ids, ahead.targets, ahead.scales, ahead.target_rows, strict=True)
        for number, ids, targets, scale, rows in per_layer:
            hidden = self.layers[str(number)](hidden, packs[self._rotary_of[number]].for_part(number), self._embed(ids))
            # These logits come from a norm of their own, and could drift while the main ones stay.
            z_loss = z_loss_on(targets, self._z_loss_coeff * scale) if self._z_loss_coeff else None
            losses.append(self._fused_loss(hidden, targets, scale, z_loss, rows))
        loss = torch.stack(losses).sum()
        ahead.total.add_(loss.detach())
        return loss


def _requiring_grad(hidden: Tensor) -> Tensor:
    """Makes `hidden` require a gradient, so that the lowest trained layer shares the graph of the layers above it."""
    return hidden.requires_grad_() if torch.is_grad_enabled() else hidden
