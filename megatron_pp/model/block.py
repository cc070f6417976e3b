"""The transformer blocks of a decoder.

A block has two sublayers: a mixer, which is attention or another module that mixes tokens, and then an MLP. Each has
its norms and a residual connection.

`Layer` is the interface that the decoder, the planner and the compiler use.
`DenseBlock` and `MoEBlock` are the two built-in kinds of block.
`MixerBlock` is a mixer alone, for a pipeline stage that ends in the middle of a block.
`CustomLayer` wraps a whole block that a family or a plug-in supplies.

A layer does not know its own number, so all layers of one kind share their compiled graphs. Each `forward` calls a
function that is stored in an attribute such as `_run`, and `compile_with` replaces that with its compiled form.
"""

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


class DecoderStyle(NamedTuple):
    """The choices in which families differ outside their mixers and MLPs: the norms, and the embedding's scale."""

    norms_before: bool = True
    """Whether the input of each mixer and MLP is normalised (pre-norm)."""
    norms_after: bool = False
    """Whether the output of each is normalised before it is added to the hidden states."""
    zero_centred_norms: bool = False
    scales_embedding: bool = False
    """Whether the embedding's output is multiplied by the square root of its width."""

    def norm(self, cfg: MegatronPPModelConfig) -> RMSNorm:
        return RMSNorm(cfg.hidden_size, cfg.norm_eps, zero_centred=self.zero_centred_norms)


Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
PartCost = Callable[[nn.Module], ModuleCost]


class Layer(nn.Module):
    """A layer of the decoder. `forward(hidden, pack)` takes and returns hidden states of [batch, seq, hidden]."""

    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        super().__init__()
        self.width = cfg.hidden_size
        self.recomputes = cfg.recompute == "full"

    def parts(self) -> list[nn.Module]:
        """Returns the modules that a family or a plug-in supplied. They decide which parallelism the layer supports."""
        raise NotImplementedError

    def compile_with(self, compile: Compile) -> None:
        """Compiles the functions that `forward` calls.

        The module itself is not wrapped, so its parameters keep their names and its hooks run outside the graph.
        """
        raise NotImplementedError

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        """Returns the cost of one token in this layer. `cost_of` gives the cost of each of its parts."""
        raise NotImplementedError

    def sublayers(self, cfg: MegatronPPModelConfig) -> "tuple[Layer, Layer] | None":
        """Returns two layers that share this one's modules and together compute the same, or None if it has none."""
        return None

    def user_parts(self) -> list[nn.Module]:
        """Returns the parts that are not this package's own modules."""
        return [
            part for part in self.parts() if type(part) not in (Attention, LatentAttention, GatedDeltaNet, SwiGLU, MoE)
        ]

    def kind(self) -> tuple[object, ...]:
        """Returns a key that is equal for layers that differ only in their weights, and so cost and compile alike."""
        settings = []
        for name, module in self.named_modules():
            scalars = [(key, value) for key, value in vars(module).items() if isinstance(value, int | float | str)]
            settings.append((name, type(module), *scalars))
        return *settings, *(parameter.shape for parameter in self.parameters())

    def warm_up(self, hidden: Tensor, pack: Pack) -> None:
        """Runs a forward and a backward to compile them, without running hooks or adding to a weight gradient."""
        output = self.forward(hidden, pack)
        if output.requires_grad:
            torch.autograd.grad(output, hidden, torch.zeros_like(output))


class CustomLayer(Layer):
    """A layer that wraps a whole block that a family or a plug-in supplied."""

    def __init__(self, cfg: MegatronPPModelConfig, block: nn.Module) -> None:
        super().__init__(cfg)
        self.block = block
        self.block_takes_pack = takes_pack(block)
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
    """A mixer and then an MLP, each with its norms and a residual connection. Any mixer is named `attention`.

    Where a pipeline stage ends between the two, each stage has a block with only one of them, under the same names.
    """

    def __init__(
        self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module | None, mlp: nn.Module | None
    ) -> None:
        super().__init__(cfg)
        self.style = style
        self.dropout = Dropout(cfg.hidden_dropout)
        self.has_mixer = mixer is not None
        self.has_mlp = mlp is not None
        if mixer is not None:
            self.attention_norm = style.norm(cfg) if style.norms_before else None
            self.attention = mixer
            self.mixer_takes_pack = takes_pack(mixer)
            self.attention_out_norm = style.norm(cfg) if style.norms_after else None
        if mlp is not None:
            self.mlp_norm = style.norm(cfg) if style.norms_before else None
            self.mlp = mlp
            self.mlp_out_norm = style.norm(cfg) if style.norms_after else None

    def _mixer_sublayer(self, hidden: Tensor, pack: Pack) -> Tensor:
        x = _input_of_part(hidden, self.attention_norm, self.attention_out_norm)
        mixed = call(self.attention, self.mixer_takes_pack, x, pack.for_part(3))
        return hidden + self.dropout(_normed(mixed, self.attention_out_norm), pack.seeds(1)).to(hidden.dtype)

    def _input_of_mlp(self, hidden: Tensor) -> Tensor:
        return _input_of_part(hidden, self.mlp_norm, self.mlp_out_norm)

    def parts(self) -> list[nn.Module]:
        return ([self.attention] if self.has_mixer else []) + ([self.mlp] if self.has_mlp else [])

    def sublayers(self, cfg: MegatronPPModelConfig) -> tuple[Layer, Layer]:
        first = MixerBlock(cfg, self.style, self.attention)
        second = type(self)(cfg, self.style, None, self.mlp)
        first.attention_norm, first.attention_out_norm = self.attention_norm, self.attention_out_norm
        second.mlp_norm, second.mlp_out_norm = self.mlp_norm, self.mlp_out_norm
        return first, second

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        norm_and_sum = ModuleCost(kept_bytes=self.width * setting.hidden_state_bytes, moves=5 * self.width)
        if self.style.norms_after:
            norm_and_sum += ModuleCost(kept_bytes=self.width * setting.element_bytes, moves=self.width)
        return sum((norm_and_sum + cost_of(part) for part in self.parts()), ModuleCost())


def _input_of_part(hidden: Tensor, before: RMSNorm | None, after: RMSNorm | None) -> Tensor:
    """Returns the input of a mixer or an MLP in the dtype of its weights, since the hidden states may be fp32."""
    if before is not None:
        return before(hidden)
    return hidden if after is None else hidden.to(after.weight.dtype)


def _normed(output: Tensor, norm: RMSNorm | None) -> Tensor:
    return output if norm is None else norm(output)


class MixerBlock(Block):
    """The first sublayer of a dense or an MoE block, without the MLP."""

    def __init__(self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module) -> None:
        super().__init__(cfg, style, mixer, None)
        self._run: Callable[..., Tensor] = MixerBlock._mixer_alone

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return self._run(self, hidden, pack)

    def _mixer_alone(self, hidden: Tensor, pack: Pack) -> Tensor:
        return recomputed(self.recomputes, lambda x: self._mixer_sublayer(x, pack), hidden)

    def compile_with(self, compile: Compile) -> None:
        self._run = compile(MixerBlock._mixer_alone)


class DenseBlock(Block):
    """A block with a dense MLP. It is compiled as one graph."""

    def __init__(
        self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module | None, mlp: nn.Module
    ) -> None:
        super().__init__(cfg, style, mixer, mlp)
        self.recomputes_mlp = cfg.recompute == "selective"
        self.mlp_takes_pack = takes_pack(mlp)
        # An MLP sublayer alone has a function of its own, since Dynamo limits the number of graphs for each function.
        self._uncompiled = DenseBlock._mixer_and_mlp if self.has_mixer else DenseBlock._mlp_alone
        self._run: Callable[..., tuple[Tensor, ...]] = self._uncompiled

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        return self._run(self, hidden, pack)[0]

    def _mixer_and_mlp(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """Returns the block's output, and the hidden states between the mixer and the MLP.

        Returning the latter makes the compiler save that residual sum for the backward. It would otherwise save the
        sum's two terms, and read both twice.
        """

        def layer(hidden: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self._mixer_sublayer(hidden, pack)
            return self._mlp_sublayer(hidden, pack), hidden.detach()

        return recomputed(self.recomputes, layer, hidden)

    def _mlp_alone(self, hidden: Tensor, pack: Pack) -> tuple[Tensor]:
        return (recomputed(self.recomputes, lambda x: self._mlp_sublayer(x, pack), hidden),)

    def _mlp_sublayer(self, hidden: Tensor, pack: Pack) -> Tensor:
        def mlp(x: Tensor) -> Tensor:
            return call(self.mlp, self.mlp_takes_pack, x, pack.for_part(4))

        output = _normed(recomputed(self.recomputes_mlp, mlp, self._input_of_mlp(hidden)), self.mlp_out_norm)
        return hidden + self.dropout(output, pack.seeds(2)).to(hidden.dtype)

    def compile_with(self, compile: Compile) -> None:
        self._run = compile(self._uncompiled)

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        mlp = cost_of(self.mlp)
        return replace(
            super().cost(setting, cost_of),
            selective_multiplications=mlp.multiplications - mlp.closing_multiplications,
            selective_bytes=mlp.kept_bytes,
            selective_gathered=mlp.gathered,
        )


class MoEBlock(Block):
    """A block whose MLP is a mixture of experts.

    What comes before the experts and what comes after them are compiled separately, because the number of rows that the
    experts get varies, and those rows may be sent to other ranks.
    """

    mlp: MoE

    def __init__(self, cfg: MegatronPPModelConfig, style: DecoderStyle, mixer: nn.Module | None, mlp: MoE) -> None:
        super().__init__(cfg, style, mixer, mlp)
        self._uncompiled_before = MoEBlock._before_experts if self.has_mixer else MoEBlock._route_alone
        self._before: Callable[..., tuple[Tensor, Routed]] = self._uncompiled_before
        self._after: Callable[..., Tensor] = MoEBlock._after_experts

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        def layer(hidden: Tensor) -> Tensor:
            hidden, routed = self._before(self, hidden, pack)
            return self._after(self, hidden, self.mlp.run_experts(routed, pack.for_part(4)), pack)

        return recomputed(self.recomputes, layer, hidden)

    def _before_experts(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Routed]:
        return self._route_alone(self._mixer_sublayer(hidden, pack), pack)

    def _route_alone(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Routed]:
        return hidden, self.mlp.route(self._input_of_mlp(hidden), pack.for_part(4))

    def _after_experts(self, hidden: Tensor, terms: list[Tensor], pack: Pack) -> Tensor:
        output = _normed(self.mlp.merge(terms), self.mlp_out_norm)
        return hidden + self.dropout(output.to(hidden.dtype), pack.seeds(2))

    def compile_with(self, compile: Compile) -> None:
        self._before, self._after = compile(self._uncompiled_before), compile(MoEBlock._after_experts)
        self.mlp.compile_with(compile)

    def warm_up(self, hidden: Tensor, pack: Pack) -> None:
        tally = self.mlp.tally  # the warm-up must not count in the router's statistics
        super().warm_up(hidden, pack)
        self.mlp.tally = tally
