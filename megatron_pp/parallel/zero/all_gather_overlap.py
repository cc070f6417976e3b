"""Readies each layer's weights just before its forward, so that the later layers' can still be on their way.

After an update, the other ranks' shards of a weight must arrive. Then its FP8 copy, if it has one, is made anew.
"""

import atexit
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import Projection
from megatron_pp.parallel.zero.buckets import Bucket, finish_gathers


class ReadyWeights:
    """The copies are kept by the weights' buckets, so adapters over one base share them."""

    def __init__(self, stages: Iterable[Decoder], buckets: Sequence[Bucket]) -> None:
        homes = {slot.parameter: bucket for bucket in buckets for slot in bucket.slots}
        self._units: dict[nn.Module, _Unit] = {}
        for stage in stages:
            parts: dict[nn.Module, list[nn.Module]] = {layer: [layer] for layer in stage.layers.values()}
            if stage.is_first:
                parts[stage.embedding] = [stage.embedding]
            if stage.is_last:  # the fused loss reads the head without calling it
                parts[stage.final_norm] = [child for child in stage.children() if child is not stage.layers]
            for first, modules in parts.items():
                self._units[first] = _Unit(modules, homes)
                first.register_forward_pre_hook(self._units[first].ready)
        # A rank that left early would cut its peers' gathers off. The last handler in runs first, so before shutdown.
        atexit.register(weakref.finalize(self, _finish_quietly, list(buckets)))

    def ready(self, layer: nn.Module) -> None:
        """For a layer that is about to run without its hooks."""
        self._units[layer].ready()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Layers hold the copies only during a pass, so that an update or an offload frees them."""
        try:
            yield
        finally:
            for unit in self._units.values():
                unit.release()


class _Unit:
    def __init__(self, modules: list[nn.Module], homes: dict[nn.Parameter, Bucket]) -> None:
        self._buckets = list(dict.fromkeys(homes[each] for module in modules for each in module.parameters()))
        self._linears = [
            (linear, homes[linear.weight])
            for module in modules
            for linear in module.modules()
            if isinstance(linear, Projection)
        ]

    def ready(self, *_: object) -> None:
        finish_gathers(self._buckets)
        for linear, bucket in self._linears:
            if convert := linear.matmuls.convert:  # read each time, since loading a checkpoint may change the recipe
                linear.converted = bucket.converted(linear.weight, convert)

    def release(self) -> None:
        for linear, _ in self._linears:
            linear.converted = ()


def _finish_quietly(buckets: list[Bucket]) -> None:
    with contextlib.suppress(RuntimeError):  # nobody will read these weights, and a peer's death is reported elsewhere
        finish_gathers(buckets)
