"""Adapts modules that were written for plain PyTorch, with `nn.Linear`s and a `forward` that may take no pack."""

import inspect
from typing import TypeGuard

from torch import Tensor, nn

from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.modules.pack import Pack


class PlainLinear(Linear):
    """A replacement for an `nn.Linear` that Muon, LoRA and FP8 recognise.

    Its owner may call it any number of times, on any shape, or read its weight. So its gradient goes through autograd.
    """

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features, start=None)
        del self.weight, self.bias
        vars(self).update(vars(plain))  # takes over its weight and bias, and any hook or attribute that its owner added
        self.defers_weight_gradient = False

    def apply_weight(self, x: Tensor) -> Tensor:
        return super().apply_weight(x[None])[0] if x.ndim == 1 else super().apply_weight(x)


def _is_replaceable(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Returns whether it is an unmodified `nn.Linear`. A subclass, other parameters or another `forward` may differ."""
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    return dict(module.named_parameters()).keys() - {"bias"} == {"weight"}


def with_our_linears(module: nn.Module) -> nn.Module:
    """Returns the module with each `nn.Linear` replaced by a `PlainLinear`."""
    if _is_replaceable(module):
        return PlainLinear(module)
    plain = {name: child for name, child in module.named_modules(remove_duplicate=False) if _is_replaceable(child)}
    ours = {child: PlainLinear(child) for child in plain.values()}
    for name, child in plain.items():
        module.set_submodule(name, ours[child])
    return module


def takes_pack(module: nn.Module) -> bool:
    """Returns whether the module's `forward` has a parameter named `pack`."""
    return "pack" in inspect.signature(module.forward).parameters


def call(module: nn.Module, with_pack: bool, x: Tensor, pack: Pack) -> Tensor:
    """Calls a module with or without the pack. `with_pack` comes from `takes_pack`, which compiled code cannot run."""
    return module(x, pack=pack) if with_pack else module(x)
