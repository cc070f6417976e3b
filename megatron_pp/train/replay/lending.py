"""Puts made-up weights in the place of a module's own for a while, and catches its weight gradients."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from megatron_pp.kernels.device import to_device
from megatron_pp.kernels.main_grad import MainGrad, WeightQueue
from megatron_pp.model.layers import DirectGradient, Linear, Projection
from megatron_pp.model.moe import MoE

_PERIOD = 65_521  # a prime, so that no two rows of a matrix are alike


def noise(shape: Sequence[int], seed: int, std: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same bits on every rank. It repeats a draw of the host's, since a GPU's depends on its model."""
    count = math.prod(shape)
    drawn = torch.randn(min(count, _PERIOD), generator=torch.Generator().manual_seed(seed), device="cpu") * std
    return to_device(drawn.to(dtype), device).repeat(-(-count // _PERIOD))[:count].view(*shape)


def spare_rows_of(module: nn.Module) -> int:
    return module.spare_rows if isinstance(module, Linear) else 0


@contextlib.contextmanager
def lent(module: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """The parameters stay the same objects, so compiled graphs accept them. Their own values are not touched."""
    own = {parameter: parameter.data for parameter in module.parameters()}
    try:
        for name, parameter in module.named_parameters():
            parameter.data = weights[name]
        for part in module.modules():
            if isinstance(part, MoE):
                part.deals_tokens = True
        yield
    finally:
        for parameter, values in own.items():
            parameter.data = values
        for part in module.modules():  # as the end of a pass leaves them
            if isinstance(part, MoE):
                part.deals_tokens = False
            if isinstance(part, Projection):
                part.converted = ()
            if isinstance(part, Linear):
                part.taps = None


@contextlib.contextmanager
def catching_gradients(module: nn.Module, take: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Gives `take` each weight gradient that bypasses autograd, as it is made. They share one buffer."""
    layers = {name: part for name, part in module.named_modules() if isinstance(part, DirectGradient)}
    own = {name: layer.main_grad for name, layer in layers.items() if layer.main_grad}
    sizes = [layers[name].weight.numel() + spare_rows_of(layers[name]) * layers[name].weight.shape[-1] for name in own]
    buffer = next(module.parameters()).new_zeros(max(sizes), dtype=torch.float32) if own else torch.empty(0)

    def added(name: str, total: Tensor) -> None:
        take(f"{name}.weight".lstrip("."), total)
        total.zero_()

    try:
        for name in own:
            total = buffer[: layers[name].weight.numel()].view(layers[name].weight.shape)
            layers[name].main_grad = MainGrad(total, functools.partial(added, name, total), WeightQueue())
        yield
    finally:
        for name, main_grad in own.items():
            layers[name].main_grad = main_grad
