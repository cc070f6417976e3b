"""Checks that every layer supports the requested tensor and context parallelism, and that its sizes divide."""

import math
from collections.abc import Iterator, Mapping

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema.keys import divisors, one_of
from megatron_pp.errors import ConfigError
from megatron_pp.model.block import Layer
from megatron_pp.model.modules.described import DescribedModule, Feature, own_declarations, supports
from megatron_pp.model.modules.layers import Linear


def require_parallel_support(layers: Mapping[int, Layer], parallel: ParallelConfig) -> None:
    """Raises ConfigError if a layer cannot run under `parallel`.

    Only tensor and context parallelism are checked. Pipeline, data and expert parallelism work with any module.
    """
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
        _require_divisible_widths(layers, parallel.tp)
    for layer in layers.values():
        for module in layer.modules():
            if isinstance(module, DescribedModule):
                module.check_split(parallel)


def _require_divisible_widths(layers: Mapping[int, Layer], tp: int) -> None:
    widths = [named for number, layer in layers.items() for named in _split_widths(number, layer)]
    for name, width in widths:
        if width % tp:
            fitting = one_of(divisors(math.gcd(*(width for _, width in widths))))
            raise ConfigError(f"model_cfg.parallel.tp={tp} does not divide {name}={width}", advice=f"use tp={fitting}")


def _split_widths(number: int, layer: Layer) -> Iterator[tuple[str, int]]:
    """Yields the name and size of each width that `tp` must divide.

    A module comes before its children, so an error gives the module's own name for a width.
    """
    for path, module in layer.named_modules(prefix=f"layers.{number}"):
        if isinstance(module, Linear) and module.split and type(module) is not Linear:
            raise ConfigError(
                f"tp cannot split {path}, a subclass of Linear", advice="hold a Linear instead, or use tp=1"
            )
        if isinstance(module, DescribedModule):
            yield from module.split_widths.items()
        for name, parameter, declaration in own_declarations(module):
            if (dim := declaration.split_dim) is not None:
                splits_fused_rows = dim == 0 and declaration.fused
                for width in declaration.fused if splits_fused_rows else [parameter.shape[dim]]:
                    yield f"the split width of {path}.{name}", width
