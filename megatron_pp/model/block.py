"""The layers of a decoder. They hold no layer number, so that all of one kind share their compiled graphs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.mixers.attention import Attention
from megatron_pp.model.mixers.gated_delta_net import GatedDeltaNet
from megatron_pp.model.mixers.latent_attention import LatentAttention
from megatron_pp.model.modules.activation_checkpointing import recomputed
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.model.modules.layers import Dropout, RMSNorm
from megatron_pp.model.modules.mlp import SwiGLU
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.modules.plain_modules import call, takes_pack
from megatron_pp.model.moe.layer import MoE, Routed

# What a family's decoder does around its mixers and MLPs.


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


Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
PartCost = Callable[[nn.Module], ModuleCost]


class Layer(nn.Module):
    """One step of the residual stream: `forward(hidden, pack)` takes [batch, seq, hidden] and returns the same."""

    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        super().__init__()
        self.width, self.recomputes = cfg.hidden_size, cfg.recompute == "full"

    def parts(self) -> list[nn.Module]:
        """The modules that a family or a plug-in supplied. They decide which splits the layer supports."""
        raise NotImplementedError

    def compile_with(self, compile: Compile) -> None:
        """Only functions inside `forward` are compiled, so names stay as they are and hooks run outside the graph."""
        raise NotImplementedError

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        raise NotImplementedError

    def sublayers(self, cfg: MegatronPPModelConfig) -> "tuple[Layer, Layer] | None":
        """Two layers over this one's modules that compute the same in turn, or None if it cannot be cut."""
        return None

    def outside_parts(self) -> list[nn.Module]:
        """The parts that this package did not write."""
        return [
            part for part in self.parts() if type(part) not in (Attention, LatentAttention, GatedDeltaNet, SwiGLU, MoE)
        ]

    def kind(self) -> tuple[object, ...]:
        """Layers of one kind differ only in the values of their weights, so they cost and compile alike."""
        settings = (
            (name, type(module), *(item for item in vars(module).items() if isinstance(item[1], int | float | str)))
            for name, module in self.named_modules()
        )
        return *settings, *(parameter.shape for parameter in self.parameters())

    def warm_up(self, hidden: Tensor, pack: Pack) -> None:
        """Runs what compiles, with no hook and no effect on a parameter's gradient."""
        output = self.forward(hidden, pack)
        if output.requires_grad:
            torch.autograd.grad(output, hidden, torch.zeros_like(output))


class CustomLayer(Layer):
    """Holds a whole block that a family or a plug-in supplied."""

    def __init__(self, cfg: MegatronPPModelConfig, block: nn.Module) -> None:
        super().__init__(cfg)
        self.block, self.block_takes_pack = block, takes_pack(block)
        self._run: Callable[..., Tensor] = CustomLayer._run_block

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return self._run(self, hidden, pack)

    def _run_block(self, hidden: Tensor, pack: Pack) -> Tensor:
        output = recomputed(self.recomputes, lambda x: call(self.block, self.block_takes_pack, x, pack), hidden)
        return output.to(hidden.dtype)

    def parts(self) -> list[nn.Module]:
        return [self.block]

    def compile_with(self, compile: Compile) -> None:
        self._run = compile(CustomLayer._run_block)

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        return cost_of(self.block) + ModuleCost(kept_bytes=self.width * setting.hidden_state_bytes)


class Block(Layer):
    """A mixer and then an MLP, each with its norms, and added to the stream. Any mixer is named `attention`.

    Where a stage ends between the two, each side has a block with one of them, under the same names.
    """

    def __init__(
        self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module | None, mlp: nn.Module | None
    ) -> None:
        super().__init__(cfg)
        self.style, self.dropout = style, Dropout(cfg.hidden_dropout)
        self.has_mixer, self.has_mlp = mixer is not None, mlp is not None
        if mixer is not None:
            self.attention_norm = style.norm(cfg) if style.norms_before else None
            self.attention, self.mixer_takes_pack = mixer, takes_pack(mixer)
            self.attention_out_norm = style.norm(cfg) if style.norms_after else None
        if mlp is not None:
            self.mlp_norm = style.norm(cfg) if style.norms_before else None
            self.mlp = mlp
            self.mlp_out_norm = style.norm(cfg) if style.norms_after else None

    def _mix(self, hidden: Tensor, pack: Pack) -> Tensor:
        x = _input_of_part(hidden, self.attention_norm, self.attention_out_norm)
        mixed = call(self.attention, self.mixer_takes_pack, x, pack.for_part(3))
        return hidden + self.dropout(_normed(mixed, self.attention_out_norm), pack.seeds(1)).to(hidden.dtype)

    def _input_of_mlp(self, hidden: Tensor) -> Tensor:
        return _input_of_part(hidden, self.mlp_norm, self.mlp_out_norm)

    def parts(self) -> list[nn.Module]:
        return ([self.attention] if self.has_mixer else []) + ([self.mlp] if self.has_mlp else [])

    def sublayers(self, cfg: MegatronPPModelConfig) -> tuple[Layer, Layer]:
        first, second = MixerBlock(cfg, self.style, self.attention), type(self)(cfg, self.style, None, self.mlp)
        first.attention_norm, first.attention_out_norm = self.attention_norm, self.attention_out_norm
        second.mlp_norm, second.mlp_out_norm = self.mlp_norm, self.mlp_out_norm
        return first, second

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        norm_and_sum = ModuleCost(kept_bytes=self.width * setting.hidden_state_bytes, moves=5 * self.width)
        if self.style.norms_after:
            norm_and_sum += ModuleCost(kept_bytes=self.width * setting.element_bytes, moves=self.width)
        return sum((norm_and_sum + cost_of(part) for part in self.parts()), ModuleCost())


def _input_of_part(hidden: Tensor, before: RMSNorm | None, after: RMSNorm | None) -> Tensor:
    """The stream may be fp32, and a mixer or MLP takes the dtype of the weights."""
    if before is not None:
        return before(hidden)
    return hidden if after is None else hidden.to(after.weight.dtype)


def _normed(output: Tensor, norm: RMSNorm | None) -> Tensor:
    return output if norm is None else norm(output)


class MixerBlock(Block):
    """The first half of a dense or an MoE block."""

    def __init__(self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module) -> None:
        super().__init__(cfg, style, mixer, None)
        self._run: Callable[..., Tensor] = MixerBlock._mix_alone

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return self._run(self, hidden, pack)

    def _mix_alone(self, hidden: Tensor, pack: Pack) -> Tensor:
        return recomputed(self.recomputes, lambda x: self._mix(x, pack), hidden)

    def compile_with(self, compile: Compile) -> None:
        self._run = compile(MixerBlock._mix_alone)


class DenseBlock(Block):
    def __init__(
        self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module | None, mlp: nn.Module
    ) -> None:
        super().__init__(cfg, style, mixer, mlp)
        self.recomputes_mlp, self.mlp_takes_pack = cfg.recompute == "selective", takes_pack(mlp)
        # A half has a function of its own, since Dynamo limits the graphs of each.
        self._plain = DenseBlock._mix_and_feed if self.has_mixer else DenseBlock._feed_alone
        self._run: Callable[..., tuple[Tensor, ...]] = self._plain

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return self._run(self, hidden, pack)[0]

    def _mix_and_feed(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """Also returns the stream between the mixer and the MLP, so that the compiler keeps that for the backward.

        It would otherwise keep the two terms of that sum, and read both twice.
        """

        def layer(hidden: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self._mix(hidden, pack)
            return self._feed(hidden, pack), hidden.detach()

        return recomputed(self.recomputes, layer, hidden)

    def _feed_alone(self, hidden: Tensor, pack: Pack) -> tuple[Tensor]:
        return (recomputed(self.recomputes, lambda x: self._feed(x, pack), hidden),)

    def _feed(self, hidden: Tensor, pack: Pack) -> Tensor:
        def mlp(x: Tensor) -> Tensor:
            return call(self.mlp, self.mlp_takes_pack, x, pack.for_part(4))

        fed = _normed(recomputed(self.recomputes_mlp, mlp, self._input_of_mlp(hidden)), self.mlp_out_norm)
        return hidden + self.dropout(fed, pack.seeds(2)).to(hidden.dtype)

    def compile_with(self, compile: Compile) -> None:
        self._run = compile(self._plain)

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        mlp = cost_of(self.mlp)
        return replace(
            super().cost(setting, cost_of),
            selective_multiplications=mlp.multiplications - mlp.closing_multiplications,
            selective_bytes=mlp.kept_bytes,
            selective_gathered=mlp.gathered,
        )


class MoEBlock(Block):
    """Compiled on both sides of its experts, whose row count changes and may cross ranks."""

    mlp: MoE

    def __init__(self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module | None, mlp: MoE) -> None:
        super().__init__(cfg, style, mixer, mlp)
        self._plain_before = MoEBlock._before_experts if self.has_mixer else MoEBlock._route_alone
        self._before: Callable[..., tuple[Tensor, Routed]] = self._plain_before
        self._after: Callable[..., Tensor] = MoEBlock._after_experts

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        def layer(hidden: Tensor) -> Tensor:
            hidden, routed = self._before(self, hidden, pack)
            return self._after(self, hidden, self.mlp.run_experts(routed, pack.for_part(4)), pack)

        return recomputed(self.recomputes, layer, hidden)

    def _before_experts(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Routed]:
        return self._route_alone(self._mix(hidden, pack), pack)

    def _route_alone(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Routed]:
        return hidden, self.mlp.route(self._input_of_mlp(hidden), pack.for_part(4))

    def _after_experts(self, hidden: Tensor, terms: list[Tensor], pack: Pack) -> Tensor:
        fed = _normed(self.mlp.merge(terms), self.mlp_out_norm)
        return hidden + self.dropout(fed.to(hidden.dtype), pack.seeds(2))

    def compile_with(self, compile: Compile) -> None:
        self._before, self._after = compile(self._plain_before), compile(MoEBlock._after_experts)
        self.mlp.compile_with(compile)

    def warm_up(self, hidden: Tensor, pack: Pack) -> None:
        tally = self.mlp.tally
        super().warm_up(hidden, pack)
        self.mlp.tally = tally
