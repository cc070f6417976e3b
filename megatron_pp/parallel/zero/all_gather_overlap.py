"""Overlaps the all-gather of updated weights with the next forward, as Megatron's `--overlap-param-gather` does.

After an optimizer step, the other ranks' shards of each weight must arrive. Each layer waits for its own weights just
before its forward, while those of later layers are still in flight. It then casts them to FP8 again, if it uses FP8.
"""

import atexit
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import Projection
from megatron_pp.parallel.zero.buckets import Bucket, buckets_by_parameter, finish_gathers


class ReadyWeights:
    """Forward pre-hooks that wait for each layer's weights, and hand the layer their FP8 copies.

    The FP8 copies belong to the weights' buckets, so adapters over one base share them.
    """

    def __init__(self, stages: Iterable[Decoder], buckets: Sequence[Bucket]) -> None:
        bucket_of = buckets_by_parameter(buckets)
        self._groups: dict[nn.Module, _WeightGroup] = {}
        for stage in stages:
            parts: dict[nn.Module, list[nn.Module]] = {layer: [layer] for layer in stage.layers.values()}
            if stage.is_first:
                parts[stage.embedding] = [stage.embedding]
            if stage.is_last:  # the fused loss reads the head without calling it
                parts[stage.final_norm] = [child for child in stage.children() if child is not stage.layers]
            for first, modules in parts.items():
                self._groups[first] = _WeightGroup(modules, bucket_of)
                first.register_forward_pre_hook(self._groups[first].ready)
        # A rank that exited early would cut off its peers' all-gathers. Exit handlers run in reverse order, so this one
        # runs before the process groups shut down.
        atexit.register(weakref.finalize(self, _finish_quietly, list(buckets)))

    def ready(self, layer: nn.Module) -> None:
        """Does the hook's work for a layer that is about to run without its hooks."""
        self._groups[layer].ready()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Wraps a pass. Afterwards the layers let go of their FP8 copies, so that an update or offload frees them."""
        try:
            yield
        finally:
            for group in self._groups.values():
                group.drop_fp8_copies()


class _WeightGroup:
    """The weights that one hook waits for: those of a layer, of the embedding, or of all that follows the layers."""

    def __init__(self, modules: list[nn.Module], bucket_of: dict[nn.Parameter, Bucket]) -> None:
        self._buckets = list(dict.fromkeys(bucket_of[each] for module in modules for each in module.parameters()))
        self._linears = [
            (linear, bucket_of[linear.weight])
            for module in modules
            for linear in module.modules()
            if isinstance(linear, Projection)
        ]

    def ready(self, *_: object) -> None:
        finish_gathers(self._buckets)
        for linear, bucket in self._linears:
            if convert := linear.matmuls.convert:  # read each time, since loading a checkpoint may change the recipe
                linear.converted = bucket.converted(linear.weight, convert)

    def drop_fp8_copies(self) -> None:
        for linear, _ in self._linears:
            linear.converted = ()


def _finish_quietly(buckets: list[Bucket]) -> None:
    with contextlib.suppress(RuntimeError):  # nobody will read these weights, and a peer's death is reported elsewhere
        finish_gathers(buckets)
