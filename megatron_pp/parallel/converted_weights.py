"""The FP8 copies of weights. Each is made at the first pass after its weight changed, so once a step."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.layers import Projection
from megatron_pp.parallel.buckets import Bucket


class ConvertedWeights:
    """The copies are kept by the weights' buckets, so adapters over one base share them."""

    def __init__(self, stages: Iterable[Decoder], buckets: Iterable[Bucket]) -> None:
        homes = {slot.parameter: (bucket, slot.name) for bucket in buckets for slot in bucket.slots}
        self._linears = [
            (module, module.products.convert, *homes[module.weight])
            for stage in stages
            for module in stage.modules()
            if isinstance(module, Projection) and module.products.convert
        ]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Layers hold the copies only during a pass, so that an update or an offload frees them."""
        try:
            for linear, convert, bucket, name in self._linears:
                if name not in bucket.converted:
                    with torch.no_grad():
                        bucket.converted[name] = convert(linear.weight.detach())
                linear.converted = bucket.converted[name]
            yield
        finally:
            for linear, *_ in self._linears:
                linear.converted = ()
