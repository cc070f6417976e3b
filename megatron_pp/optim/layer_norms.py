"""Per-layer statistics: the L2 norms of each layer's weights, gradient and update, summed over the ranks' shards."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from megatron_pp.device.host_memory import host_buffer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.optimizer.update import ROW
from megatron_pp.optim.optimizer_offloading import Work, pieces_in
from megatron_pp.parallel.cost_model.state_memory import WINDOW_ELEMENTS
from megatron_pp.parallel.zero.buckets import Bucket

_KINDS = _WEIGHT, _GRAD, _UPDATE = "weight_norm", "grad_norm", "update_norm"


class LayerNorms:
    """Accumulates each layer's sums of squares over one step. A replicated shard is counted on only one rank."""

    def __init__(self, names: Iterable[str], mesh: Mesh) -> None:
        """Takes the `names` of the whole model's trained parameters, in the same order on every rank."""
        self._mesh = mesh
        self._has_gradients = False
        self._columns = {layer: column for column, layer in enumerate(dict.fromkeys(map(_layer_name, names)))}
        self._squares = torch.zeros(len(_KINDS), len(self._columns), dtype=torch.float64, device=mesh.device)

    def add_gradients(self, buckets: Sequence[Bucket]) -> None:
        """Measures the gradients. An optimizer step calls this first, and it discards what earlier steps added."""
        self._has_gradients = True
        self._squares.zero_()
        self._add_shards(_GRAD, {bucket: bucket.own_grads for bucket in buckets})

    def add_change(self, bucket: Bucket, name: str, old: Tensor, new: Tensor) -> None:
        """Measures the update of a part of one parameter's master weights. `old` may be on the host and `new` not."""
        if not bucket.is_replica:
            for old_window, new_window in zip(*(t.flatten().split(WINDOW_ELEMENTS) for t in (old, new)), strict=True):
                self._add(_UPDATE, name, new_window - old_window.to(new_window.device))

    def finish(self, masters: Mapping[Bucket, Tensor]) -> dict[str, float]:
        """Returns the norms under their keys in metrics.jsonl. Every rank must call it.

        If there was no optimizer step, it returns only the norms of the weights.
        """
        self._add_shards(_WEIGHT, masters)
        norms = dict(zip(_KINDS, self._mesh.sum(self._squares).sqrt().tolist(), strict=True))
        kinds = _KINDS if self._has_gradients else (_WEIGHT,)
        return {f"{kind}/{layer}": norms[kind][column] for kind in kinds for layer, column in self._columns.items()}

    def _add_shards(self, kind: str, shards: Mapping[Bucket, Tensor]) -> None:
        for bucket, shard in shards.items():
            if not bucket.is_replica:
                for slot, _, in_shard in bucket.pieces():
                    self._add(kind, slot.name, shard[in_shard])

    def _add(self, kind: str, name: str, flat: Tensor) -> None:
        # Rows are summed in fp32 and their sums in fp64, which is accurate without an fp64 copy of the values.
        whole = len(flat) - len(flat) % ROW
        parts = torch.cat([torch.linalg.vector_norm(flat[:whole].view(-1, ROW), dim=1), flat[whole:]])
        self._squares[_KINDS.index(kind), self._columns[_layer_name(name)]].add_(parts.double().square_().sum())


def measuring(norms: LayerNorms | None, work: Work, buckets: Sequence[Bucket], masters: Sequence[Tensor]) -> Work:
    """Wraps `work` to report its change of the master weights to any `norms`, copying one window at a time."""
    if norms is None:
        return work

    def measured(number: int, window: slice, grads: Tensor) -> Tensor | None:
        bucket = buckets[number]
        master = masters[number][window]
        if bucket.is_replica:
            return work(number, window, grads)
        before = _copy_of(master)
        result = work(number, window, grads)
        for slot, elements in pieces_in(bucket, window):
            norms.add_change(bucket, slot.name, before[elements], master[elements])
        return result

    return measured


def _copy_of(master: Tensor) -> Tensor:
    """Returns a copy, which is on the host if it is large, as an embedding's is.

    Updating it in smaller windows would save that memory too, but might change the update's rounding.
    """
    if len(master) <= WINDOW_ELEMENTS:
        return master.clone()
    return host_buffer(len(master), master.dtype, master.device, pinned=False).copy_(master)


def _layer_name(parameter: str) -> str:
    """Returns a name like `layers.3`, or the module outside the layers: `embedding`, `final_norm`, or a head."""
    path = parameter.split(".")
    return ".".join(path[:2]) if path[0] == "layers" else path[0]
