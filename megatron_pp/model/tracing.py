"""Traces a user's module on the meta device, to count its cost and to refuse what would depend on the layout."""

import copy
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.model.float16_module import Float16Module
from megatron_pp.model.mixers.attention import Attention
from megatron_pp.model.mixers.attention_core import AttentionCore
from megatron_pp.model.modules.described import CostSetting, DescribedModule, ModuleCost
from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.modules.plain_modules import call, takes_pack
from megatron_pp.model.modules.rope import Rotary
from megatron_pp.utils import torch_internals

_META = torch.device("meta")


class Trace(NamedTuple):
    """What one traced forward showed."""

    cost: ModuleCost
    unseeded: set[str]
    """The names, within the module, of the linears that were called without dropout seeds."""


def cost_of(part: nn.Module, cfg: MegatronPPModelConfig, setting: CostSetting) -> ModuleCost:
    """Returns the cost that a part declares, or else the traced one, plus what its linears and their adapters add."""
    declared = part.cost(setting) if isinstance(part, DescribedModule) else None
    total = declared or trace(part, cfg, setting.seq_len).cost
    if not declared:
        for inner in part.modules():
            if isinstance(inner, Attention):  # the trace counted its projections, and skipped its core
                total += replace(inner.cost(setting), multiplications=0)
    for linear in part.modules():
        if isinstance(linear, Linear) and linear.is_adapter:  # the narrow activation between an A and its B
            total += ModuleCost(kept_bytes=min(linear.weight.shape) * setting.element_bytes / 2)
        if isinstance(linear, Linear) and linear.defers_weight_gradient and not linear.is_adapter:
            inputs, outputs = linear.in_features, linear.out_features
            # A row-parallel linear keeps the gradient of its output for the whole sequence.
            deferred = inputs + outputs * (setting.tp if linear.split == "rows" else 1)
            has_weight_gradient = setting.is_trained or linear.lora is not None
            total += ModuleCost(
                deferred_bytes=deferred * setting.element_bytes if has_weight_gradient else 0,
                gathered=inputs if linear.split == "columns" else 0,
                scattered=outputs if linear.split == "rows" else 0,
            )
    return total


def trace(part: nn.Module, cfg: MegatronPPModelConfig, seq_len: int) -> Trace:
    """Runs one forward of a copy of `part`, without its adapters, and counts its FLOPs and saved activations.

    `part` must be on the meta device. Raises ConfigError if it does something that is not supported.
    """
    _require_movable_tensors(part)
    module = Float16Module(copy.deepcopy(part), cfg.params_dtype).module
    for core in (inner for inner in module.modules() if isinstance(inner, AttentionCore)):
        core.kernel = _skip_attention
    calls = _LinearCalls(module, seq_len)
    x = torch.empty(1, seq_len, cfg.hidden_size, dtype=to_dtype(cfg.params_dtype), device=_META, requires_grad=True)
    kept: dict[int, Any] = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[id(storage)] = storage
        return tensor

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        FlopCounterMode(display=False) as flops,
        torch_internals.EffectsOfOps() as effects,
    ):
        y = _forward(module, x, cfg)
    name = type(part).__name__
    if not isinstance(y, Tensor) or y.shape != x.shape:
        found = list(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise ConfigError(
            f"{name} returns {found} for an input of {list(x.shape)}", advice="return one tensor of that shape"
        )
    _require_no_effects(name, module, effects)
    calls.require_one_each(name)
    for held in (x, *module.parameters(), *module.buffers()):
        kept.pop(id(held.untyped_storage()), None)
    kept_bytes = sum(storage.nbytes() for storage in kept.values()) / seq_len
    cost = ModuleCost(multiplications=flops.get_total_flops() / 2 / seq_len, kept_bytes=kept_bytes)
    return Trace(replace(cost, moves=2 * kept_bytes / x.itemsize), calls.unseeded)  # each is written, and read


def _skip_attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    """Stands in for attention. Its plain form would count a matrix of scores, which the real kernels never keep."""
    return q if q.shape[-1] == v.shape[-1] else q[..., :1].expand(*q.shape[:-1], v.shape[-1])


def _forward(module: nn.Module, x: Tensor, cfg: MegatronPPModelConfig) -> Any:
    pack = Pack.of(torch.zeros(x.shape[:2], dtype=torch.int64, device="cpu"), _META)
    rotation = Rotary.of(cfg).to(_META).at(pack.positions)
    pack = pack._replace(rotation=rotation, dropout_seeds=torch.zeros(1, dtype=torch.int64, device=_META))
    try:
        return call(module, takes_pack(module), x, pack)
    except MegatronPPError:
        raise
    except Exception as error:  # it is the user's code, and may raise anything
        raise ConfigError(
            f"{type(module).__name__} fails on a meta tensor of {list(x.shape)}: {type(error).__name__}: {error}. Its "
            "forward must take (x) or (x, pack), and no shape or branch in it may depend on a tensor's values"
        ) from error


def _require_movable_tensors(part: nn.Module) -> None:
    for module in part.modules():
        if names := [name for name, value in vars(module).items() if isinstance(value, Tensor)]:
            raise ConfigError(
                f"{type(module).__name__}.{names[0]} is a bare tensor, which would be neither moved nor saved",
                advice="make it an nn.Buffer or an nn.Parameter",
            )
        if names := [name for name, value in module.named_parameters(recurse=False) if not value.is_floating_point()]:
            raise ConfigError(
                f"{type(module).__name__}.{names[0]} is a parameter that model_cfg.params_dtype cannot hold",
                advice="make it an nn.Buffer, or give it real floating-point values",
            )
        if isinstance(module, nn.RNNBase):
            raise ConfigError(
                f"{type(module).__name__} keeps its weights in memory of its own, so they cannot be sharded, and "
                "PyTorch does not compile it",
                advice="loop over a cell, such as nn.GRUCell",
            )


def _require_no_effects(name: str, module: nn.Module, effects: torch_internals.EffectsOfOps) -> None:
    """Raises ConfigError if the forward drew random numbers or wrote to a buffer."""
    if effects.random_ops:
        raise ConfigError(
            f"{name} draws random numbers in its forward ({effects.random_ops[0]}), so the layout would change the "
            "result",
            advice="remove that, and use model_cfg.hidden_dropout for dropout",
        )
    for buffer_name, buffer in module.named_buffers():
        if any(buffer.untyped_storage() is written for written in effects.written):
            raise ConfigError(
                f"{name} updates its buffer {buffer_name} in its forward, so the layout would change the result",
                advice="keep no running statistics",
            )


class _LinearCalls:
    """Records how a module calls its linears during a trace."""

    def __init__(self, module: nn.Module, tokens: int) -> None:
        self._names = {linear: name for name, linear in module.named_modules() if isinstance(linear, Linear)}
        self._tokens = tokens
        self._calls_on_all_tokens: Counter[Linear] = Counter()
        self._calls: Counter[Linear] = Counter()
        self.unseeded: set[str] = set()
        for linear in self._names:
            linear.lora = None
            linear.register_forward_pre_hook(self._record, with_kwargs=True)

    def _record(self, linear: Linear, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, *seeds = *args, *kwargs.values()
        self._calls[linear] += 1
        if x.shape[:-1] == (1, self._tokens):
            self._calls_on_all_tokens[linear] += 1
        if not seeds or seeds[0] is None:
            self.unseeded.add(self._names[linear])

    def require_one_each(self, owner: str) -> None:
        """Raises ConfigError unless each linear that defers its weight gradient was called once, on all tokens.

        A second call would add its input and its gradient to those in the first call's weight-gradient hooks.
        """
        for linear, name in self._names.items():
            if (
                linear.defers_weight_gradient
                and not linear.is_adapter
                and not self._calls[linear] == self._calls_on_all_tokens[linear] == 1
            ):
                raise ConfigError(
                    f"{owner}.{name} is a megatron_pp.Linear, which each forward must call once, on [batch, seq, "
                    "features]",
                    advice="use torch.nn.Linear for anything else",
                )
