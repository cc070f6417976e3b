"""Refuses a split that a layer does not support, or that does not fit its sizes."""

import math
from collections.abc import Iterator, Mapping

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema.keys import divisors, one_of
from megatron_pp.errors import ConfigError
from megatron_pp.model.block import Layer
from megatron_pp.model.modules.described import DescribedModule, Feature, own_declarations, supports
from megatron_pp.model.modules.layers import Linear


def require_splits(layers: Mapping[int, Layer], parallel: ParallelConfig) -> None:
    """Pipeline, data and expert parallelism ask nothing of a module."""
    sizes: dict[Feature, int] = {"tp": parallel.tp, "cp": parallel.cp}
    splits = {split: size for split, size in sizes.items() if size > 1}
    if not splits:
        return
    for number, layer in layers.items():
        for part in layer.parts():
            for split, size in splits.items():
                if not supports(part, split):
                    raise ConfigError(
                        f"model_cfg.parallel.{split}={size} cannot split layer {number}: {type(part).__name__} does "
                        "not support it",
                        advice=f"use {split}=1, or make it a DescribedModule with {split!r} in its SUPPORTS",
                    )
    if parallel.tp > 1:
        widths = [named for number, layer in layers.items() for named in _split_widths(number, layer)]
        for name, width in widths:
            if width % parallel.tp:
                fitting = one_of(divisors(math.gcd(*(width for _, width in widths))))
                raise ConfigError(
                    f"model_cfg.parallel.tp={parallel.tp} does not divide {name}={width}", advice=f"use tp={fitting}"
                )
    for layer in layers.values():
        for module in layer.modules():
            if isinstance(module, DescribedModule):
                module.check_split(parallel)


def _split_widths(number: int, layer: Layer) -> Iterator[tuple[str, int]]:
    """A module comes before its children, so its own name for a width is the one that an error gives."""
    for path, module in layer.named_modules(prefix=f"layers.{number}"):
        if isinstance(module, Linear) and module.split and type(module) is not Linear:
            raise ConfigError(
                f"tp cannot split {path}, a subclass of Linear", advice="hold a Linear instead, or use tp=1"
            )
        if isinstance(module, DescribedModule):
            yield from module.split_widths.items()
        for name, parameter, declaration in own_declarations(module):
            if (dim := declaration.split_dim) is not None:
                for width in (dim == 0 and declaration.fused) or [parameter.shape[dim]]:
                    yield f"the split width of {path}.{name}", width
